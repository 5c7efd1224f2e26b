//! Weight files in the hub's cache, downloaded so that an interrupted one goes on. The hub's client would start it again.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use fulmen_formats::sha256_files;
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::RANGE;
use reqwest::redirect::Policy;

use crate::{Progress, log};

const USUAL_ENDPOINT: &str = "https://huggingface.co";
/// For the connection, and for each read from it.
const SILENCE: Duration = Duration::from_secs(60);
/// In a row, of attempts that bring no new bytes.
const MAX_FRUITLESS: usize = 3;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn authorized(request: RequestBuilder) -> RequestBuilder {
    let file = variable("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), Into::into);
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(file).ok());
    match token.filter(|_| variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none()) {
        Some(token) => request.bearer_auth(token.trim()),
        None => request,
    }
}

/// A file's SHA-256 and size. The hub gives them with its redirection to another host.
fn describe(url: &str) -> Option<(String, u64)> {
    let on_the_hub = Policy::custom(|attempt| {
        match attempt.url().origin() == attempt.previous()[0].origin()
            && attempt.previous().len() < 5
        {
            true => attempt.follow(),
            false => attempt.stop(),
        }
    });
    let response = authorized(
        Client::builder()
            .redirect(on_the_hub)
            .timeout(SILENCE)
            .build()
            .ok()?
            .head(url),
    )
    .send()
    .ok()?;
    let header = |names: [&str; 2]| {
        names
            .into_iter()
            .find_map(|name| response.headers().get(name)?.to_str().ok())
    };
    let hash = header(["x-linked-etag", "etag"])?
        .trim_start_matches("W/")
        .trim_matches('"');
    let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    Some((
        hash.into(),
        header(["x-linked-size", "content-length"])?.parse().ok()?,
    ))
    .filter(|_| is_hash)
}

/// Appends what one request brings.
fn append(url: &str, mut partial: &File, size: u64, progress: &Progress) -> io::Result<()> {
    let request = Client::builder()
        .timeout(SILENCE)
        .build()
        .map_err(io::Error::other)?
        .get(url);
    let request =
        authorized(request).header(RANGE, format!("bytes={}-", partial.metadata()?.len()));
    let response = request
        .send()
        .and_then(|response| response.error_for_status())
        .map_err(|error| io::Error::other(error.without_url()))?;
    if response.status() != StatusCode::PARTIAL_CONTENT {
        partial.set_len(0)?;
    }
    let (mut done, mut buffer) = (partial.metadata()?.len(), vec![0; 1 << 20]);
    let mut body = response.take(size - done);
    while let count @ 1.. = body.read(&mut buffer)? {
        partial.write_all(&buffer[..count])?;
        done += count as u64;
        progress.reach(done);
    }
    if done == size {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Puts the file among `blobs` under its hash, where the hub's client finds it. One without a hash is left to that client.
pub fn fetch_blob(repository: &str, revision: &str, file: &str, blobs: &Path) -> io::Result<()> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or(USUAL_ENDPOINT.into());
    let url = format!(
        "{}/{repository}/resolve/{}/{file}",
        endpoint.trim_end_matches('/'),
        revision.replace('/', "%2F")
    );
    let Some((hash, size)) = describe(&url).filter(|(hash, _)| !blobs.join(hash).exists()) else {
        return Ok(());
    };
    let (blob, path) = (blobs.join(&hash), blobs.join(format!("{hash}.partial")));
    fs::create_dir_all(blobs)?;
    let partial = File::options().create(true).append(true).open(&path)?;
    if matches!(partial.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        log(format_args!("waiting for another download of {file}"));
        partial.lock()?;
    }
    if blob.exists() {
        return Ok(());
    }

    let (progress, mut fruitless) = (Progress::bytes(&format!("downloading {file}"), size), 0);
    let mut most = partial.metadata()?.len();
    progress.start_at(most as usize);
    while partial.metadata()?.len() < size {
        let Err(error) = append(&url, &partial, size, &progress) else {
            break;
        };
        let length = partial.metadata()?.len();
        (fruitless, most) = if length > most {
            (0, length)
        } else {
            (fruitless + 1, most)
        };
        if fruitless == MAX_FRUITLESS {
            return Err(io::Error::other(format!(
                "{error}; the same command goes on from byte {length} of {size}"
            )));
        }
        std::thread::sleep(Duration::from_millis(500 * fruitless as u64));
    }
    if sha256_files(&[&path]).map_err(io::Error::other)? != hash {
        fs::remove_file(&path)?;
        return Err(io::Error::other(
            "it arrived damaged, and was deleted; run the command again",
        ));
    }
    partial.sync_all().and_then(|()| fs::rename(&path, blob))
}
