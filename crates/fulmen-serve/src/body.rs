//! A request's body: received without holding a place in the queue, and unpacked within a limit.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::HeaderName;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use fulmen_decision::{Attachments, MAX_BODY_BYTES, MAX_REQUEST_BYTES, RequestError};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;

use crate::app::App;
use crate::error::ServeError;

/// For the whole body, so that a caller cannot hold its buffer by trickling.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// This much of an oversized body is read and dropped, as most clients cannot take an answer before they finish.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
/// The window of zstd's highest level.
const MAX_ZSTD_WINDOW_BITS: u32 = 27;

/// The part of a multipart body that holds the JSON.
const REQUEST_PART: &str = "request";
const MAX_PARTS: usize = 32;

/// A body as it was sent.
pub struct Payload {
    bytes: Vec<u8>,
    encoding: String,
    content_type: String,
    large_place: Option<OwnedSemaphorePermit>,
}

impl FromRequest<Arc<App>> for Payload {
    type Rejection = ServeError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ServeError> {
        let (head, mut body) = request.into_parts();
        let header = |name: HeaderName| {
            let values = head
                .headers
                .get_all(name)
                .into_iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()).trim().to_owned());
            Vec::from_iter(values).join(", ")
        };
        let (encoding, content_type) = (
            header(CONTENT_ENCODING).to_lowercase(),
            header(CONTENT_TYPE),
        );
        let reads_images = app.models().is_ok_and(|models| {
            models
                .0
                .iter()
                .any(|model| model.decider.package.vision.is_some())
        });
        let limit = if reads_images {
            MAX_BODY_BYTES
        } else {
            MAX_REQUEST_BYTES
        };
        let (mut bytes, mut total, mut large_place) = (Vec::new(), 0, None);
        let receive = async {
            while let Some(frame) = body.frame().await.filter(|_| total <= MAX_DISCARDED_BYTES) {
                let data = frame
                    .map_err(|_| malformed("the body was cut off; send it again"))?
                    .into_data()
                    .unwrap_or_default();
                total += data.len();
                if (total - data.len()..total).contains(&MAX_REQUEST_BYTES) {
                    large_place = app.large_bodies.clone().try_acquire_owned().ok();
                }
                large_place.take_if(|_| total > limit);
                match total <= MAX_REQUEST_BYTES || large_place.is_some() {
                    true => bytes.extend_from_slice(&data),
                    false => bytes = Vec::new(),
                }
            }
            Ok::<_, ServeError>(())
        };
        tokio::time::timeout(BODY_TIMEOUT, receive)
            .await
            .map_err(|_| ServeError::Stalled)??;
        match total {
            _ if total > limit => Err(RequestError::TooLarge.into()),
            _ if total > bytes.len() => Err(ServeError::Busy),
            _ => Ok(Self {
                bytes,
                encoding,
                content_type,
                large_place,
            }),
        }
    }
}

fn malformed(reason: impl Into<String>) -> ServeError {
    RequestError::Malformed(reason.into()).into()
}

impl Payload {
    /// It is to be held for as long as the request's images are.
    pub fn take_large_place(&mut self) -> Option<OwnedSemaphorePermit> {
        self.large_place.take()
    }

    /// The JSON, and any files that were uploaded with it.
    pub fn open(self) -> Result<(String, Attachments<'static>), ServeError> {
        let is_multipart = self.content_type.to_lowercase().starts_with("multipart/");
        let (boundary, mut bytes, mut attachments) = (
            multer::parse_boundary(&self.content_type),
            self.unpack()?,
            Attachments::default(),
        );
        if is_multipart {
            let parts = read_parts(bytes, boundary, &mut attachments)
                .now_or_never()
                .expect("the whole body is here");
            parts.map_err(|reason| {
                malformed(format!("the multipart body cannot be read: {reason}"))
            })?;
            let request = attachments.parts.shift_remove(REQUEST_PART);
            bytes = request
                .ok_or_else(|| {
                    malformed(format!(
                        "the multipart body has no part called {REQUEST_PART}; put the JSON there"
                    ))
                })?
                .into();
        }
        Ok((
            String::from_utf8(bytes)
                .map_err(|_| malformed("the request is not UTF-8 text; send JSON"))?,
            attachments,
        ))
    }

    fn unpack(self) -> Result<Vec<u8>, ServeError> {
        // Images hardly shrink, so a small body cannot unpack to more than text may.
        let (packed, limit) = (
            self.bytes.as_slice(),
            MAX_BODY_BYTES.min(MAX_REQUEST_BYTES + 2 * self.bytes.len()),
        );
        let unpack = |reader: &mut dyn Read| {
            let mut bytes = Vec::new();
            reader
                .take(limit as u64 + 1)
                .read_to_end(&mut bytes)
                .map(|_| bytes)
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
        let bytes = bytes.map_err(|error| {
            malformed(format!("the body is not valid {}: {error}", self.encoding))
        })?;
        if bytes.len() > limit {
            Err(RequestError::TooLarge.into())
        } else {
            Ok(bytes)
        }
    }
}

async fn read_parts(
    body: Vec<u8>,
    boundary: multer::Result<String>,
    attachments: &mut Attachments<'_>,
) -> Result<(), Box<dyn std::error::Error>> {
    let mut parts = multer::Multipart::new(
        futures_util::stream::iter([Ok::<_, io::Error>(body)]),
        boundary?,
    );
    while let Some(part) = parts.next_field().await? {
        let mut name = part.name().unwrap_or_default().to_owned();
        // A form may give several files one name, such as `images`.
        if attachments.parts.contains_key(&name) {
            if name == REQUEST_PART {
                return Err("it has two requests; send one".into());
            }
            name += &format!(" ({})", attachments.parts.len());
        }
        attachments.parts.insert(name, part.bytes().await?);
        if attachments.parts.len() > MAX_PARTS {
            return Err(format!("it has over {MAX_PARTS} parts; send fewer").into());
        }
    }
    Ok(())
}
