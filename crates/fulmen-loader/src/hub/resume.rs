//! Downloads weight files into the hub's cache so that an interrupted download resumes. The hub's
//! own client would start the download again from the beginning.
//!
//! A *blob* is a file's content, which the cache stores under its SHA-256 hash.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use fulmen_formats::sha256_files;
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::RANGE;
use reqwest::redirect;

use super::error::BlobError;
use crate::progress::Progress;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The timeout for connecting, and for each read from the connection.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A download is given up after this many attempts in a row that bring no new bytes.
const MAX_STALLED_ATTEMPTS: u32 = 3;
/// The wait before the next attempt grows by this much with each attempt that brought no new bytes.
const RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_REDIRECTS: usize = 5;
const BUFFER_BYTES: usize = 1 << 20;
const SHA256_HEX_DIGITS: usize = 64;

/// What the hub says about a file before it is downloaded.
struct BlobInfo {
    sha256: String,
    size: u64,
}

/// The value of an environment variable, unless it is unset or empty.
fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Adds the user's hub token to `request`, if there is one.
fn with_token(request: RequestBuilder) -> RequestBuilder {
    if env_var("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some() {
        return request;
    }
    let token_file = env_var("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), Into::into);
    match env_var("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok()) {
        Some(token) => request.bearer_auth(token.trim()),
        None => request,
    }
}

/// Asks for a file's hash and size. The hub sends them in the response that redirects to its
/// storage host, so only redirects within the hub are followed.
fn fetch_blob_info(url: &str) -> Option<BlobInfo> {
    let same_origin_only = redirect::Policy::custom(|attempt| {
        let is_same_origin = attempt.url().origin() == attempt.previous()[0].origin();
        if is_same_origin && attempt.previous().len() < MAX_REDIRECTS {
            attempt.follow()
        } else {
            attempt.stop()
        }
    });
    let client = Client::builder()
        .redirect(same_origin_only)
        .timeout(TIMEOUT)
        .build()
        .ok()?;
    let response = with_token(client.head(url)).send().ok()?;
    let header = |name: &str| response.headers().get(name)?.to_str().ok();

    let etag = header("x-linked-etag").or_else(|| header("etag"))?;
    // `W/` marks a weak ETag in HTTP. The hub uses a large file's SHA-256 as its ETag.
    let hash = etag.trim_start_matches("W/").trim_matches('"');
    if hash.len() != SHA256_HEX_DIGITS || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    let size = header("x-linked-size").or_else(|| header("content-length"))?;
    Some(BlobInfo {
        sha256: hash.into(),
        size: size.parse().ok()?,
    })
}

/// Makes one request for the bytes that `partial` lacks, and appends whatever arrives.
fn download_rest(url: &str, mut partial: &File, size: u64, progress: &Progress) -> io::Result<()> {
    let client = Client::builder()
        .timeout(TIMEOUT)
        .build()
        .map_err(io::Error::other)?;
    let range = format!("bytes={}-", partial.metadata()?.len());
    let response = with_token(client.get(url))
        .header(RANGE, range)
        .send()
        .and_then(|response| response.error_for_status())
        .map_err(|error| io::Error::other(error.without_url()))?;
    // A server that ignores the range sends the whole file.
    if response.status() != StatusCode::PARTIAL_CONTENT {
        partial.set_len(0)?;
    }

    let mut downloaded = partial.metadata()?.len();
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut body = response.take(size - downloaded);
    loop {
        let count = body.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        partial.write_all(&buffer[..count])?;
        downloaded += count as u64;
        progress.set_position(downloaded);
    }
    if downloaded == size {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Completes `partial`, retrying for as long as the attempts make progress.
fn download_with_retries(
    url: &str,
    partial: &File,
    size: u64,
    progress: &Progress,
) -> Result<(), BlobError> {
    let mut stalled_attempts = 0;
    let mut most_downloaded = partial.metadata()?.len();
    progress.start_at(most_downloaded as usize);
    while partial.metadata()?.len() < size {
        let Err(cause) = download_rest(url, partial, size, progress) else {
            break;
        };
        let downloaded = partial.metadata()?.len();
        if downloaded > most_downloaded {
            most_downloaded = downloaded;
            stalled_attempts = 0;
        } else {
            stalled_attempts += 1;
        }
        if stalled_attempts == MAX_STALLED_ATTEMPTS {
            return Err(BlobError::Stalled {
                cause,
                downloaded,
                size,
            });
        }
        std::thread::sleep(RETRY_DELAY * stalled_attempts);
    }
    Ok(())
}

/// Downloads `file` into the folder `blobs` under its hash, where the hub's client will find it. A
/// file for which the hub gives no hash is left for that client to download.
pub fn fetch_blob(
    repository: &str,
    revision: &str,
    file: &str,
    blobs: &Path,
) -> Result<(), BlobError> {
    let endpoint = env_var("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
    let url = format!(
        "{}/{repository}/resolve/{}/{file}",
        endpoint.trim_end_matches('/'),
        revision.replace('/', "%2F")
    );
    let Some(BlobInfo { sha256, size }) = fetch_blob_info(&url) else {
        return Ok(());
    };
    let blob_path = blobs.join(&sha256);
    if blob_path.exists() {
        return Ok(());
    }

    fs::create_dir_all(blobs)?;
    let partial_path = blobs.join(format!("{sha256}.partial"));
    let partial = File::options()
        .create(true)
        .append(true)
        .open(&partial_path)?;
    if matches!(partial.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        tracing::info!("waiting for another download of {file}");
        partial.lock()?;
    }
    // Another process may have finished the download in the meantime.
    if blob_path.exists() {
        return Ok(());
    }

    let progress = Progress::bytes(&format!("downloading {file}"), size);
    download_with_retries(&url, &partial, size, &progress)?;
    if sha256_files(&[&partial_path]).map_err(io::Error::other)? != sha256 {
        fs::remove_file(&partial_path)?;
        return Err(BlobError::WrongHash);
    }
    partial.sync_all()?;
    fs::rename(&partial_path, blob_path)?;
    Ok(())
}
