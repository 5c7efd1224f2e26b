//! The id that names a request in its response's headers, the access log and the log of reads.

use axum::extract::Request;
use axum::http::{self, HeaderName};
use tower_http::request_id::{MakeRequestId, RequestId};

/// The header in which a client may send an id of its own, and in which OpenAI's SDK looks for one.
pub const REQUEST_ID_HEADER: HeaderName = HeaderName::from_static("x-request-id");
/// The header in which TypeSafe's SDK looks for the id.
pub const TYPESAFE_ID_HEADER: HeaderName = HeaderName::from_static("x-typesafe-request-id");
const MAX_ID_BYTES: usize = 128;

/// Makes UUIDs of version 7, which sort by time.
#[derive(Clone, Copy)]
pub struct NewRequestId;

impl MakeRequestId for NewRequestId {
    fn make_request_id<B>(&mut self, _: &http::Request<B>) -> Option<RequestId> {
        let id = uuid::Uuid::now_v7().to_string();
        id.parse().ok().map(RequestId::new)
    }
}

/// Removes a client's id unless it is short and plain, because ids are written to the logs.
pub fn drop_invalid_id(mut request: Request) -> Request {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte);
    if let Some(id) = request.headers().get(REQUEST_ID_HEADER)
        && !((1..=MAX_ID_BYTES).contains(&id.len()) && id.as_bytes().iter().all(is_allowed))
    {
        request.headers_mut().remove(REQUEST_ID_HEADER);
    }
    request
}

/// The id as text.
pub fn id_text(id: &RequestId) -> &str {
    id.header_value().to_str().expect("an id is plain ASCII")
}
