//! The id that names a request in its response's headers, the access log and the log of reads.

use axum::http::HeaderMap;

/// The header in which a client may send an id of its own.
const REQUEST_ID_HEADER: &str = "x-request-id";
/// The response headers that carry the id. OpenAI's SDK reads the first, and TypeSafe's the second.
pub const RESPONSE_ID_HEADERS: [&str; 2] = [REQUEST_ID_HEADER, "x-typesafe-request-id"];
const MAX_ID_BYTES: usize = 128;

/// A request's id. It has only ASCII letters, digits and the characters `-_.:`.
#[derive(Clone)]
pub struct RequestId(String);

impl RequestId {
    /// Returns the id that the client sent if it is valid, and otherwise a new UUID.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let client_id = headers
            .get(REQUEST_ID_HEADER)
            .and_then(|value| value.to_str().ok());
        match client_id {
            Some(id) if is_valid(id) => Self(id.to_owned()),
            _ => Self(uuid::Uuid::now_v7().to_string()),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_valid(id: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(is_allowed)
}
