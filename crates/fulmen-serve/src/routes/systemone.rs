//! `POST /v1/systemone`, the main route, which TypeSafe's SDK, JevBench and the Decision Index
//! call.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use fulmen_decision::{Attachments, Request, Response, SystemOneRequest};
use fulmen_formats::identity::ModelIdentity;

use crate::access_log::ResponseSummary;
use crate::api_error::{ApiError, ErrorBody};
use crate::app::AppState;
use crate::models::ServedModels;
use crate::pipeline::{ParsedRequest, ReceivedRequest, answer_request, charged_json};

/// The header that says which model answered, so that a client notices a restart with another.
type IdentityHeader = [(&'static str, String); 1];

/// The JSON response, with a summary that the middleware writes to the access log.
type SystemOneResult = Result<
    (
        IdentityHeader,
        Extension<ResponseSummary>,
        axum::response::Response,
    ),
    ApiError,
>;

/// Answers typed questions about a record.
#[utoipa::path(
    post,
    path = "/v1/systemone",
    request_body = SystemOneRequest,
    responses(
        (status = 200, description = "The answers", body = Response),
        (
            status = "4XX",
            description = "The request is refused. The status is 429 if the server is full",
            body = ErrorBody
        ),
        (
            status = "5XX",
            description = "The model failed, timed out or is not ready",
            body = ErrorBody
        ),
    )
)]
pub async fn systemone(
    State(app): State<Arc<AppState>>,
    request: ReceivedRequest,
) -> SystemOneResult {
    let (answered, header) = answer_request(&app, request, parse_request).await?;
    let summary = Extension(ResponseSummary::new(&answered.response));
    Ok((
        header,
        summary,
        charged_json(&answered.response, answered.memory),
    ))
}

/// Another path for `/v1/systemone`, with the same request and response.
#[utoipa::path(
    post,
    path = "/api/alpha/decisions",
    request_body = SystemOneRequest,
    responses(
        (status = 200, description = "The answers", body = Response),
        (status = "default", description = "The same errors as /v1/systemone", body = ErrorBody),
    )
)]
pub async fn alias(app: State<Arc<AppState>>, request: ReceivedRequest) -> SystemOneResult {
    systemone(app, request).await
}

fn parse_request(
    text: &str,
    attachments: Attachments<'_>,
    models: &ServedModels,
) -> Result<ParsedRequest<IdentityHeader>, ApiError> {
    let request = Request::parse_with(text, attachments)?;
    let model = models.find_or_default(request.model.as_deref())?.clone();
    let header = [(ModelIdentity::HEADER, model.lineage.model.digest())];
    Ok(ParsedRequest {
        request,
        model,
        route_data: header,
    })
}
