//! Takes one request from its body to its answer: parse, tokenize, queue, and wait for a worker.

use std::sync::Arc;
use std::time::Instant;

use fulmen_decision::{Attachments, Request, Response};
use tokio::sync::oneshot;

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::body::RawBody;
use crate::metrics::RequestStage;
use crate::models::{ServedModel, ServedModels};
use crate::queue::QueuedRequest;
use crate::request_id::RequestId;

/// What a route's parser makes of a request's body.
pub struct ParsedRequest<T> {
    pub request: Request,
    /// The model that is to answer the request.
    pub model: Arc<ServedModel>,
    /// Anything else that the route needs to build its HTTP response.
    pub route_data: T,
}

/// A route's parser. It gets the body's JSON text, any uploaded files, and the served models.
pub type RequestParser<T> =
    fn(&str, Attachments<'_>, &ServedModels) -> Result<ParsedRequest<T>, ApiError>;

/// Answers one request within the server's timeout. Also returns the parser's `route_data`.
///
/// Dropping the future frees the request's slot in the queue, and cancels its work.
pub async fn answer_request<T: Send + 'static>(
    app: &Arc<AppState>,
    id: RequestId,
    mut body: RawBody,
    parse: RequestParser<T>,
) -> Result<(Response, T), ApiError> {
    // Refuse at once if the models are not ready.
    app.models()?;
    let arrived = Instant::now();
    let queue_slot = app.queue.try_reserve_slot().ok_or(ApiError::Busy)?;
    let _large_body_permit = body.take_large_body_permit();

    let answer = prepare_and_wait(app, id, body, parse, arrived);
    let outcome = match app.options.timeout {
        Some(limit) => tokio::time::timeout(limit, answer)
            .await
            .unwrap_or(Err(ApiError::TimedOut(limit))),
        None => answer.await,
    };
    drop(queue_slot);
    outcome.map_err(|error| error.described_by(app.options.describe_error))
}

/// Parses and tokenizes the request on a blocking thread, queues it, and waits for the reply.
async fn prepare_and_wait<T: Send + 'static>(
    app: &Arc<AppState>,
    id: RequestId,
    body: RawBody,
    parse: RequestParser<T>,
    arrived: Instant,
) -> Result<(Response, T), ApiError> {
    let permit = app.preparation_permits.clone().acquire_owned().await;
    let (reply_sender, reply_receiver) = oneshot::channel();
    let blocking_app = app.clone();
    let prepare = move || -> Result<(QueuedRequest, T), ApiError> {
        let _permit = permit;
        let (text, attachments) = body.decode()?;
        let ParsedRequest {
            request,
            model,
            route_data,
        } = parse(&text, attachments, blocking_app.models()?)?;
        drop(text);
        // Preparation stops early if the client disconnects or times out.
        let is_wanted = || !reply_sender.is_closed();
        let inquiry = model.decider.prepare(request, arrived, &is_wanted)?;
        let queued = QueuedRequest {
            id,
            model,
            inquiry,
            queued_at: Instant::now(),
            reply: reply_sender,
        };
        Ok((queued, route_data))
    };
    let (mut queued, route_data) = tokio::task::spawn_blocking(prepare)
        .await
        .map_err(|_| ApiError::Crashed)??;
    app.metrics
        .record_stage(RequestStage::Preparing, arrived.elapsed());

    // The waiting time starts where the preparing time ends, so that the two do not overlap.
    queued.queued_at = Instant::now();
    app.queue.push(queued);
    let response = reply_receiver.await.map_err(|_| ApiError::Crashed)??;
    Ok((response, route_data))
}
