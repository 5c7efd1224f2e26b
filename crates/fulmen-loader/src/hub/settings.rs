//! The environment variables of the hub, with the meanings that `huggingface_hub` gives them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const LISTING_TIMEOUT_SECONDS: u32 = 20;
const DOWNLOAD_TIMEOUT_SECONDS: u32 = 60;

/// The hub's URL.
pub fn endpoint() -> String {
    first_set(&["HF_ENDPOINT"]).unwrap_or(DEFAULT_ENDPOINT.into())
}

/// Whether the hub must not be asked.
pub fn is_offline() -> bool {
    is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

/// The folder that holds a folder for each repository.
pub fn cache_folder() -> PathBuf {
    path_in("HF_HUB_CACHE")
        .or_else(|| path_in("HUGGINGFACE_HUB_CACHE"))
        .unwrap_or_else(|| home().join("hub"))
}

/// The user's token, from the environment or from the file that `hf auth login` writes.
pub fn token() -> Option<String> {
    if is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let cleaned = |text: String| {
        let token = text.replace(['\r', '\n'], "").trim().to_owned();
        (!token.is_empty()).then_some(token)
    };
    if let Some(token) = first_set(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(cleaned) {
        return Some(token);
    }
    let file = path_in("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    fs::read_to_string(file).ok().and_then(cleaned)
}

/// How long to wait for a commit, or for a page of its listing.
pub fn listing_timeout() -> Duration {
    seconds_in("HF_HUB_ETAG_TIMEOUT", LISTING_TIMEOUT_SECONDS)
}

/// How long to wait for the next bytes of a file.
pub fn download_timeout() -> Duration {
    seconds_in("HF_HUB_DOWNLOAD_TIMEOUT", DOWNLOAD_TIMEOUT_SECONDS)
}

fn home() -> PathBuf {
    path_in("HF_HOME").unwrap_or_else(|| {
        let caches = path_in("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache"));
        caches.join("huggingface")
    })
}

/// The value of the first of these variables that is neither unset nor empty.
fn first_set(names: &[&str]) -> Option<String> {
    let mut values = names.iter().filter_map(|name| env::var(name).ok());
    values.find(|value| !value.is_empty())
}

fn is_true(names: &[&str]) -> bool {
    first_set(names)
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn seconds_in(name: &str, default: u32) -> Duration {
    let given = first_set(&[name]).and_then(|text| text.trim().parse::<u32>().ok());
    let seconds = given.filter(|&seconds| seconds > 0).unwrap_or(default);
    Duration::from_secs(seconds.into())
}

fn path_in(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(match value.to_str() {
        Some(text) => expand(text),
        None => value.into(),
    })
}

/// Replaces `~` and `$NAME`, which a Dockerfile or a service's unit leaves as they are.
fn expand(path: &str) -> PathBuf {
    let with_home = shellexpand::tilde(path).into_owned();
    let value_of = |name: &str| env::var(name).ok();
    let expanded = shellexpand::env_with_context_no_errors(&with_home, value_of);
    expanded.into_owned().into()
}
