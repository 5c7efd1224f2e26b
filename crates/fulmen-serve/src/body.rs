//! A request's body: received without holding a place in the queue, and unpacked within a limit.

use std::io::{self, Read};
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::HeaderName;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use fulmen_decision::{MAX_REQUEST_BYTES, RequestError};
use http_body_util::BodyExt;

use crate::error::ServeError;

/// For the whole body, so that a caller cannot hold its buffer by trickling.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// This much of an oversized body is read and dropped, as most clients cannot take an answer before they finish.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
/// The window of zstd's highest level.
const MAX_ZSTD_WINDOW_BITS: u32 = 27;

/// A body as it was sent.
pub struct Payload {
    bytes: Vec<u8>,
    encoding: String,
}

impl<S: Sync> FromRequest<S> for Payload {
    type Rejection = ServeError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ServeError> {
        let (head, mut body) = request.into_parts();
        let header = |name: HeaderName| {
            let values = head
                .headers
                .get_all(name)
                .into_iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()).trim().to_lowercase());
            Vec::from_iter(values).join(", ")
        };
        let (encoding, is_multipart) =
            (header(CONTENT_ENCODING), header(CONTENT_TYPE).starts_with("multipart/"));
        let (mut bytes, mut total) = (Vec::new(), 0);
        let receive = async {
            while let Some(frame) = body.frame().await.filter(|_| total <= MAX_DISCARDED_BYTES) {
                let data = frame
                    .map_err(|_| malformed("the body was cut off; send it again"))?
                    .into_data()
                    .unwrap_or_default();
                total += data.len();
                match total <= MAX_REQUEST_BYTES {
                    true => bytes.extend_from_slice(&data),
                    false => bytes = Vec::new(),
                }
            }
            Ok::<_, ServeError>(())
        };
        tokio::time::timeout(BODY_TIMEOUT, receive).await.map_err(|_| ServeError::Stalled)??;
        match (total > MAX_REQUEST_BYTES, is_multipart) {
            (true, _) => Err(ServeError::TooLarge),
            (_, true) => Err(RequestError::Images.into()),
            _ => Ok(Self { bytes, encoding }),
        }
    }
}

fn malformed(reason: impl Into<String>) -> ServeError {
    RequestError::Malformed(reason.into()).into()
}

impl Payload {
    pub fn into_text(self) -> Result<String, ServeError> {
        let packed = self.bytes.as_slice();
        let unpack = |reader: &mut dyn Read| {
            let mut bytes = Vec::new();
            reader.take(MAX_REQUEST_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
        };
        let bytes: io::Result<Vec<u8>> = match self.encoding.as_str() {
            "" | "identity" => Ok(self.bytes),
            "gzip" | "x-gzip" => unpack(&mut flate2::bufread::MultiGzDecoder::new(packed)),
            "deflate" => unpack(&mut flate2::bufread::ZlibDecoder::new(packed)),
            "br" => unpack(&mut brotli_decompressor::Decompressor::new(packed, 4096)),
            "zstd" => zstd::Decoder::with_buffer(packed).and_then(|mut decoder| {
                decoder.window_log_max(MAX_ZSTD_WINDOW_BITS)?;
                unpack(&mut decoder)
            }),
            _ => return Err(ServeError::UnknownEncoding),
        };
        let bytes =
            bytes.map_err(|error| malformed(format!("the body is not valid {}: {error}", self.encoding)))?;
        if bytes.len() > MAX_REQUEST_BYTES {
            return Err(ServeError::TooLarge);
        }
        String::from_utf8(bytes).map_err(|_| malformed("the request is not UTF-8 text; send JSON"))
    }
}
