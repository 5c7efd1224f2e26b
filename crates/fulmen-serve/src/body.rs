//! Receives a request's body, decompresses it within a size limit, and splits multipart uploads.
//!
//! The body is received before the request takes a slot in the queue, so a slow upload keeps no
//! other request out. It is decompressed only once it is whole, because a decoder that waits for
//! more input would hold a window of up to 128 MiB.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{self, HeaderMap, HeaderName};
use fulmen_decision::{Attachments, MAX_BODY_BYTES, MAX_REQUEST_BYTES, RequestError};
use http_body_util::BodyExt;
use tower::{ServiceExt, service_fn};
use tower_http::decompression::{DecompressionBody, RequestDecompression};
use tower_http::timeout::TimeoutError;

use crate::api_error::{ApiError, MalformedBodyError, MultipartError};
use crate::app::AppState;
use crate::memory_budget::MemoryCharge;
use crate::models::ServedModels;

/// The time limit for the whole body, so that a client cannot hold a buffer by sending slowly.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The name of the part of a multipart body that holds the JSON.
const REQUEST_PART: &str = "request";
const MAX_PARTS: usize = 32;

/// A request's body as it was sent, which may be compressed or multipart.
pub struct RawBody {
    bytes: Vec<u8>,
    content_encoding: String,
    content_type: String,
    memory: MemoryCharge,
}

/// A request's body, ready to be parsed.
pub struct DecodedBody {
    /// The JSON.
    pub text: String,
    /// Any files that were uploaded with it.
    pub attachments: Attachments<'static>,
    /// The size of the text and the files together.
    pub byte_len: usize,
    pub memory: MemoryCharge,
}

/// Reads `body` into memory that is charged as it is taken. `describe` explains a failure to read.
async fn collect(
    mut body: Body,
    limit: usize,
    memory: &mut MemoryCharge,
    describe: impl FnOnce(axum::Error) -> ApiError,
) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = match frame {
            Ok(frame) => frame.into_data().unwrap_or_default(),
            Err(error) => return Err(describe(error)),
        };
        let needed = bytes.len() + data.len();
        if needed > limit {
            return Err(RequestError::TooLarge.into());
        }
        if needed > bytes.capacity() {
            let capacity = needed.max(2 * bytes.capacity()).min(limit);
            memory.try_set(capacity)?;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

fn describe_broken_upload(error: axum::Error) -> ApiError {
    let first: &(dyn Error + 'static) = &error;
    let mut causes = std::iter::successors(Some(first), |&cause| cause.source());
    if causes.any(|cause| cause.is::<TimeoutError>()) {
        ApiError::BodyTimedOut(BODY_TIMEOUT)
    } else {
        MalformedBodyError::Truncated.into()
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
fn body_limit(models: &ServedModels) -> usize {
    let mut models = models.all().iter();
    let accepts_images = models.any(|model| model.decider.files.vision.is_some());
    if accepts_images {
        MAX_BODY_BYTES
    } else {
        MAX_REQUEST_BYTES
    }
}

impl RawBody {
    /// Receives the body. One whose declared length is too much is refused before it is read.
    pub async fn receive(app: &AppState, request: Request) -> Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let mut limit = body_limit(app.models()?);
        if let Ok(declared) = joined_header(&head.headers, CONTENT_LENGTH).parse() {
            if declared > limit {
                return Err(RequestError::TooLarge.into());
            }
            app.memory_budget.check_room(declared)?;
            limit = declared;
        }
        let mut memory = app.memory_budget.new_charge();
        Ok(Self {
            bytes: collect(body, limit, &mut memory, describe_broken_upload).await?,
            content_encoding: joined_header(&head.headers, CONTENT_ENCODING).to_lowercase(),
            content_type: joined_header(&head.headers, CONTENT_TYPE),
            memory,
        })
    }

    pub fn byte_len(&self) -> usize {
        self.bytes.len()
    }

    /// Decompresses and splits the body. This computes and never waits, so it belongs on a thread
    /// that may block.
    pub async fn decode(mut self) -> Result<DecodedBody, ApiError> {
        let mut bytes = self.bytes;
        if !self.content_encoding.is_empty() {
            bytes = decompress(bytes, self.content_encoding, &mut self.memory).await?;
        }
        let byte_len = bytes.len();
        let mut attachments = Attachments::default();
        if self.content_type.to_lowercase().starts_with("multipart/") {
            let boundary = multer::parse_boundary(&self.content_type);
            read_parts(bytes, boundary, &mut attachments)
                .await
                .map_err(MalformedBodyError::Multipart)?;
            bytes = attachments
                .parts
                .shift_remove(REQUEST_PART)
                .ok_or(MalformedBodyError::MissingPart { name: REQUEST_PART })?
                .into();
        }
        Ok(DecodedBody {
            text: String::from_utf8(bytes).map_err(|_| MalformedBodyError::NotUtf8)?,
            attachments,
            byte_len,
            memory: self.memory,
        })
    }
}

async fn decompress(
    compressed: Vec<u8>,
    encoding: String,
    memory: &mut MemoryCharge,
) -> Result<Vec<u8>, ApiError> {
    // These first bits ask for a window of up to 1 GiB, which the standard for `br` does not allow.
    const LARGE_WINDOW_BROTLI: u8 = 0x11;
    if encoding == "br" && compressed.first() == Some(&LARGE_WINDOW_BROTLI) {
        return Err(ApiError::UnknownEncoding);
    }
    // Images hardly compress, so a decompressed body may exceed the limit for text by at most twice
    // its compressed size. That keeps a small body from expanding to the limit for images.
    let limit = MAX_BODY_BYTES.min(MAX_REQUEST_BYTES + 2 * compressed.len());
    let request = http::Request::builder()
        .header(CONTENT_ENCODING, &encoding)
        .body(Body::from(compressed))
        .map_err(|_| ApiError::UnknownEncoding)?;
    // The decoders come as a middleware, so the service behind it hands the body back.
    let echo = service_fn(async |request: http::Request<DecompressionBody<Body>>| {
        Ok::<_, Infallible>(http::Response::new(Body::new(request.into_body())))
    });
    let Ok(response) = RequestDecompression::new(echo).oneshot(request).await;
    if !response.status().is_success() {
        return Err(ApiError::UnknownEncoding);
    }
    let describe = |cause| MalformedBodyError::Decompression { encoding, cause }.into();
    collect(Body::new(response.into_body()), limit, memory, describe).await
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
