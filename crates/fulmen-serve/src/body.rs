//! Receives a request's body, decompresses it within a size limit, and splits multipart uploads.
//!
//! The body is received before the request takes a slot in the queue, so a slow upload keeps no
//! other request out.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName};
use fulmen_decision::{Attachments, MAX_BODY_BYTES, MAX_REQUEST_BYTES, RequestError};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;

use crate::api_error::{ApiError, MalformedBodyError, MultipartError};
use crate::app::AppState;

/// The time limit for the whole body, so that a client cannot hold a buffer by sending slowly.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// Up to this much of an oversized body is read and discarded, because most clients cannot receive
/// a response before they have finished sending.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
/// The base-2 logarithm of the window size of zstd's highest compression level.
const MAX_ZSTD_WINDOW_BITS: u32 = 27;
const BROTLI_BUFFER_BYTES: usize = 4096;

/// The name of the part of a multipart body that holds the JSON.
const REQUEST_PART: &str = "request";
const MAX_PARTS: usize = 32;

/// A request's body as it was sent, which may be compressed or multipart.
pub struct RawBody {
    bytes: Vec<u8>,
    content_encoding: String,
    content_type: String,
    /// Present if the body is over [`MAX_REQUEST_BYTES`], the limit for a request without images.
    large_body_permit: Option<OwnedSemaphorePermit>,
}

impl FromRequest<Arc<AppState>> for RawBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<AppState>) -> Result<Self, ApiError> {
        let (head, mut body) = request.into_parts();
        let content_encoding = joined_header(&head.headers, CONTENT_ENCODING).to_lowercase();
        let content_type = joined_header(&head.headers, CONTENT_TYPE);
        let limit = body_limit(app);

        let mut bytes = Vec::new();
        let mut received = 0;
        let mut large_body_permit = None;
        let receive = async {
            while let Some(frame) = body.frame().await {
                if received > MAX_DISCARDED_BYTES {
                    break;
                }
                let data = frame
                    .map_err(|_| MalformedBodyError::Truncated)?
                    .into_data()
                    .unwrap_or_default();
                let was_small = received <= MAX_REQUEST_BYTES;
                received += data.len();
                let is_small = received <= MAX_REQUEST_BYTES;
                if was_small && !is_small {
                    large_body_permit = app.large_body_permits.clone().try_acquire_owned().ok();
                }
                if received > limit {
                    large_body_permit = None;
                }
                if is_small || large_body_permit.is_some() {
                    bytes.extend_from_slice(&data);
                } else {
                    // The request will be refused, so free its buffer and discard the rest.
                    bytes = Vec::new();
                }
            }
            Ok::<_, ApiError>(())
        };
        tokio::time::timeout(BODY_TIMEOUT, receive)
            .await
            .map_err(|_| ApiError::BodyTimedOut(BODY_TIMEOUT))??;

        if received > limit {
            return Err(RequestError::TooLarge.into());
        }
        // The body was discarded, because no permit for a large body was free.
        if received > bytes.len() {
            return Err(ApiError::Busy);
        }
        Ok(Self {
            bytes,
            content_encoding,
            content_type,
            large_body_permit,
        })
    }
}

/// Returns all the values of a header, separated by commas.
fn joined_header(headers: &HeaderMap, name: HeaderName) -> String {
    let values: Vec<String> = headers
        .get_all(name)
        .into_iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()).trim().to_owned())
        .collect();
    values.join(", ")
}

/// Returns the size limit of a body, which is higher if any served model accepts images.
fn body_limit(app: &AppState) -> usize {
    let accepts_images = app.models().is_ok_and(|models| {
        models
            .all()
            .iter()
            .any(|model| model.decider.files.vision.is_some())
    });
    if accepts_images {
        MAX_BODY_BYTES
    } else {
        MAX_REQUEST_BYTES
    }
}

impl RawBody {
    /// Takes the permit of a large body. Hold the permit for as long as the request's images are in
    /// memory.
    pub fn take_large_body_permit(&mut self) -> Option<OwnedSemaphorePermit> {
        self.large_body_permit.take()
    }

    /// Returns the request's JSON text, and any files that were uploaded with it.
    pub fn decode(self) -> Result<(String, Attachments<'static>), ApiError> {
        let is_multipart = self.content_type.to_lowercase().starts_with("multipart/");
        let boundary = multer::parse_boundary(&self.content_type);
        let mut bytes = self.decompress()?;
        let mut attachments = Attachments::default();
        if is_multipart {
            read_parts(bytes, boundary, &mut attachments)
                .now_or_never()
                .expect("the whole body is in memory, so the parser never waits")
                .map_err(MalformedBodyError::Multipart)?;
            bytes = attachments
                .parts
                .shift_remove(REQUEST_PART)
                .ok_or(MalformedBodyError::MissingPart { name: REQUEST_PART })?
                .into();
        }
        let text = String::from_utf8(bytes).map_err(|_| MalformedBodyError::NotUtf8)?;
        Ok((text, attachments))
    }

    fn decompress(self) -> Result<Vec<u8>, ApiError> {
        // Images hardly compress, so a decompressed body may exceed the limit for text by at most
        // twice its compressed size. That keeps a small body from expanding to the limit for
        // images.
        let limit = MAX_BODY_BYTES.min(MAX_REQUEST_BYTES + 2 * self.bytes.len());
        let compressed = self.bytes.as_slice();
        let read_limited = |reader: &mut dyn Read| {
            let mut bytes = Vec::new();
            reader
                .take(limit as u64 + 1)
                .read_to_end(&mut bytes)
                .map(|_| bytes)
        };
        let decompressed: io::Result<Vec<u8>> = match self.content_encoding.as_str() {
            "" | "identity" => Ok(self.bytes),
            "gzip" | "x-gzip" => {
                read_limited(&mut flate2::bufread::MultiGzDecoder::new(compressed))
            }
            "deflate" => read_limited(&mut flate2::bufread::ZlibDecoder::new(compressed)),
            "br" => read_limited(&mut brotli_decompressor::Decompressor::new(
                compressed,
                BROTLI_BUFFER_BYTES,
            )),
            "zstd" => zstd::Decoder::with_buffer(compressed).and_then(|mut decoder| {
                decoder.window_log_max(MAX_ZSTD_WINDOW_BITS)?;
                read_limited(&mut decoder)
            }),
            _ => return Err(ApiError::UnknownEncoding),
        };
        let bytes = decompressed.map_err(|cause| MalformedBodyError::Decompression {
            encoding: self.content_encoding,
            cause,
        })?;
        if bytes.len() > limit {
            return Err(RequestError::TooLarge.into());
        }
        Ok(bytes)
    }
}

/// Splits a multipart body, and adds each part to `attachments` under the part's name.
async fn read_parts(
    body: Vec<u8>,
    boundary: multer::Result<String>,
    attachments: &mut Attachments<'_>,
) -> Result<(), MultipartError> {
    let stream = futures_util::stream::iter([Ok::<_, io::Error>(body)]);
    let mut parts = multer::Multipart::new(stream, boundary?);
    while let Some(part) = parts.next_field().await? {
        let mut name = part.name().unwrap_or_default().to_owned();
        // A form may give several files one name, such as `images`. Each later file gets a number
        // after that name.
        if attachments.parts.contains_key(&name) {
            if name == REQUEST_PART {
                return Err(MultipartError::DuplicateRequest);
            }
            name += &format!(" ({})", attachments.parts.len());
        }
        attachments.parts.insert(name, part.bytes().await?);
        if attachments.parts.len() > MAX_PARTS {
            return Err(MultipartError::TooManyParts { limit: MAX_PARTS });
        }
    }
    Ok(())
}
