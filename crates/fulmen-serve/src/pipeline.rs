//! Takes one request from its body to its answer: parse, tokenize, queue, and wait for a worker.

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::FromRequest;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use fulmen_decision::{Attachments, Request, RequestError};
use fulmen_engine::CacheOwner;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tower_http::request_id::RequestId;

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::body::{DecodedBody, RawBody};
use crate::memory_budget::MemoryCharge;
use crate::metrics::RequestStage;
use crate::models::{ServedModel, ServedModels};
use crate::open_connections::Connection;
use crate::preparation::PreparationTurn;
use crate::queue::{Answered, QueuedRequest, ReplySender};

/// A request whose whole body has arrived.
pub struct ReceivedRequest {
    id: RequestId,
    owner: CacheOwner,
    connection: Arc<Connection>,
    body: RawBody,
    arrived: Instant,
}

impl FromRequest<Arc<AppState>> for ReceivedRequest {
    type Rejection = ApiError;

    async fn from_request(
        mut request: axum::extract::Request,
        app: &Arc<AppState>,
    ) -> Result<Self, ApiError> {
        const SET_EARLIER: &str = "the connection and the middleware add these to every request";

        let extensions = request.extensions_mut();
        let id = extensions.remove().expect(SET_EARLIER);
        let owner = extensions.remove().expect(SET_EARLIER);
        let connection = extensions.remove().expect(SET_EARLIER);
        let body = RawBody::receive(app, request).await?;
        Ok(Self {
            id,
            owner,
            connection,
            body,
            arrived: Instant::now(),
        })
    }
}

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
    request: ReceivedRequest,
    parse: RequestParser<T>,
) -> Result<(Answered, T), ApiError> {
    let queue_slot = app.queue.try_reserve_slot().ok_or(ApiError::Busy)?;
    let _in_use = request.connection.keep_open();

    let answer = prepare_and_wait(app, request, parse);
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
    request: ReceivedRequest,
    parse: RequestParser<T>,
) -> Result<(Answered, T), ApiError> {
    let arrived = request.arrived;
    // Dropping this future drops the receiver, which tells the preparation to stop.
    let (caller, _still_here) = watch::channel(());
    let turn = app.preparation_lanes.enter(caller).await;
    let (reply_sender, reply_receiver) = oneshot::channel();
    let blocking_app = app.clone();
    let prepare = move || prepare(&blocking_app, request, parse, &turn, reply_sender);
    let (mut queued, route_data) = tokio::task::spawn_blocking(prepare)
        .await
        .map_err(|_| ApiError::Crashed)??;
    app.metrics
        .record_stage(RequestStage::Preparing, arrived.elapsed());

    // The waiting time starts where the preparing time ends, so that the two do not overlap.
    queued.queued_at = Instant::now();
    app.queue.push(queued);
    let answered = reply_receiver.await.map_err(|_| ApiError::Crashed)??;
    Ok((answered, route_data))
}

/// Turns a body into prompts, whose memory takes the place of the body's in the budget.
fn prepare<T>(
    app: &AppState,
    received: ReceivedRequest,
    parse: RequestParser<T>,
    turn: &PreparationTurn,
    reply: ReplySender,
) -> Result<(QueuedRequest, T), ApiError> {
    if !turn.next_step_of(received.body.byte_len()) {
        return Err(RequestError::Abandoned.into());
    }
    let DecodedBody {
        text,
        attachments,
        byte_len,
        mut memory,
    } = Handle::current().block_on(received.body.decode())?;
    if !turn.next_step_of(byte_len) {
        return Err(RequestError::Abandoned.into());
    }
    let ParsedRequest {
        request,
        model,
        route_data,
    } = parse(&text, attachments, app.models()?)?;
    drop(text);

    let decider = &model.decider;
    let mut inquiry = decider.prepare(request, received.arrived, &|| turn.next_step())?;
    // The body's own size stands for its questions and its images' files.
    memory.try_set(byte_len + inquiry.byte_len())?;
    let queued = QueuedRequest {
        id: received.id,
        owner: received.owner,
        size: decider.size_of(&mut inquiry, received.owner),
        model,
        inquiry,
        memory,
        queued_at: Instant::now(),
        reply,
    };
    Ok((queued, route_data))
}

/// A JSON response whose bytes stay charged until the client has taken them.
pub fn charged_json(value: &impl Serialize, mut memory: MemoryCharge) -> axum::response::Response {
    struct ChargedBytes {
        bytes: Vec<u8>,
        _memory: MemoryCharge,
    }

    impl AsRef<[u8]> for ChargedBytes {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    let bytes = serde_json::to_vec(value).expect("a response has only text for keys");
    memory.set(bytes.capacity());
    let body = Body::from(Bytes::from_owner(ChargedBytes {
        bytes,
        _memory: memory,
    }));
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}
