//! `POST /v1/decisions`, which takes and answers questions in the format of OpenAI's Decisions API.

mod content;
mod input;
mod params;
mod questions;
mod request;
mod response;

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use fulmen_decision::Attachments;

use crate::access_log::ResponseSummary;
use crate::api_error::{ApiError, ErrorBody, ErrorFormat};
use crate::app::AppState;
use crate::models::ServedModels;
use crate::pipeline::{ParsedRequest, ReceivedRequest, answer_request, charged_json};
use questions::QuestionEcho;
use request::DecisionsRequest;
use response::Decision;

/// Answers questions in the format of OpenAI's Decisions API.
#[utoipa::path(
    post,
    path = "/v1/decisions",
    request_body = DecisionsRequest,
    responses(
        (status = 200, description = "The answers", body = Decision),
        (
            status = "default",
            description = "The same errors as /v1/systemone, and 400 for an unsupported field or \
                           a model that is not served",
            body = ErrorBody
        ),
    )
)]
pub async fn decisions(
    State(app): State<Arc<AppState>>,
    request: Result<ReceivedRequest, ApiError>,
) -> Response {
    // The request is a `Result`, so that a failure to receive it is also sent in OpenAI's format.
    let outcome = match request {
        Ok(request) => answer_request(&app, request, parse_request).await,
        Err(error) => Err(error),
    };
    match outcome {
        // `echoes` holds the names and option values that the answers must repeat.
        Ok((answered, echoes)) => {
            let summary = ResponseSummary::new(&answered.response);
            let decision = Decision::from_native(answered.response, echoes);
            (Extension(summary), charged_json(&decision, answered.memory)).into_response()
        }
        Err(error) => error.into_response_as(ErrorFormat::OpenAi),
    }
}

fn parse_request(
    text: &str,
    attachments: Attachments<'_>,
    models: &ServedModels,
) -> Result<ParsedRequest<Vec<QuestionEcho>>, ApiError> {
    let (request, echoes) = request::parse(text, attachments)?;
    // Unlike `/v1/systemone`, this route never falls back to the default model.
    let model_name = request.model.as_deref().unwrap_or_default();
    let model = models.find(model_name)?.clone();
    Ok(ParsedRequest {
        request,
        model,
        route_data: echoes,
    })
}
