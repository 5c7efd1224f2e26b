//! Why a model could not be fetched from the hub.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use fulmen_formats::FormatError;

use crate::file_names::is_mmproj;

/// Why a model could not be fetched from the hub. In the messages, "it" is the repository.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum HubError {
    #[error("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set; unset it, or pass a folder")]
    Offline,
    #[error("HF_ENDPOINT is not an http or https URL")]
    InvalidEndpoint,
    #[error("{0:?} is not the name of a branch, a tag or a commit")]
    InvalidRevision(String),
    #[error("{0}")]
    Request(#[from] RequestError),

    #[error("the model is not in it")]
    NotCached,
    #[error(
        "it may have only some of the model's files; run once with access to the hub, or pass {} \
         to use them as they are",
        folder.display()
    )]
    MayBePartial { folder: PathBuf },
    /// The hub could not be asked, and the cache has the fault `gap`.
    #[error("{cause}. The cache cannot stand in: {gap}")]
    NoStandIn {
        cause: Box<HubError>,
        gap: Box<HubError>,
    },
    #[error("{0}; set HF_HUB_CACHE to a folder that can take the model")]
    Cache(#[from] FormatError),

    /// Only the small files were asked for, and the model is a GGUF file.
    #[error("it has no config.json; name the checkpoint's repository")]
    NoConfig,
    #[error("it has no GGUF files; leave out :{tag}")]
    TagWithoutGguf { tag: String },
    #[error("the id names a file already; leave out :{tag}")]
    TagWithFile { tag: String },
    #[error(
        "it has no safetensors or GGUF weights{}{}",
        path.as_ref().map_or(String::new(), |path| format!(" at {path}")),
        suggestions(others)
    )]
    NoWeights {
        path: Option<String>,
        /// The ids of the repository's folders that hold a model.
        others: Vec<String>,
    },
    #[error("no file has the tag {tag}; its files are {}", files.join(", "))]
    UnknownTag { tag: String, files: Vec<String> },
    #[error("the tag {tag} fits {}; name one of them", files.join(", "))]
    AmbiguousTag { tag: String, files: Vec<String> },
    #[error("every artifact failed its gate; to use one anyway, add its format, as in :{format}")]
    EveryArtifactFailed { format: String },
    #[error(
        "it lacks {file}, which the model needs{}",
        if is_mmproj(file) { " unless it is opened for text only" } else { "" }
    )]
    Missing { file: String },
    /// The model's config or manifest is one that opening the model would refuse too.
    #[error("{0}")]
    Refused(FormatError),

    #[error("{file}: {cause}{}", resumption(*kept_bytes))]
    Download {
        file: String,
        cause: RequestError,
        kept_bytes: u64,
    },
    #[error("{file}: it arrived damaged, and was deleted; run the command again")]
    WrongHash { file: String },
    #[error("{file}: the hub gives no hash to check it by; download it, and pass its folder")]
    NoHash { file: String },
}

impl HubError {
    /// Adds why the cache could not be used in place of the hub.
    pub(super) fn with_cache_gap(self, gap: Self) -> Self {
        match (self, gap) {
            (Self::Offline, refusal @ Self::Refused(_)) => refusal,
            (cause @ Self::Request(_), Self::NotCached) => cause,
            (cause, gap) => Self::NoStandIn {
                cause: Box::new(cause),
                gap: Box::new(gap),
            },
        }
    }

    /// Whether the user may not download from the repository, or may not write to the cache.
    pub(super) fn bars_update(&self) -> bool {
        match self {
            Self::Request(cause) | Self::Download { cause, .. } => cause.denies_access(),
            Self::Cache(_) => true,
            _ => false,
        }
    }
}

/// Why one request to the hub failed. An `answer` is a status code with the hub's explanation.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum RequestError {
    #[error(
        "the hub cannot be reached (no answer in {seconds} s); check the network and HF_ENDPOINT, \
         or pass a folder"
    )]
    Timeout { seconds: u64 },
    #[error(
        "the hub cannot be reached ({}); check the network and HF_ENDPOINT, or pass a folder",
        root_cause(.0)
    )]
    Unreachable(reqwest::Error),
    #[error("the connection to the hub broke ({})", root_cause(.0))]
    Broken(io::Error),
    #[error("the hub answered {answer}; {}", when_to_retry(*wait))]
    Busy {
        answer: String,
        wait: Option<Duration>,
    },
    #[error("the hub sent another size than it lists; check HF_ENDPOINT and any proxy")]
    WrongSize,
    #[error("the answer is not that of a hub; check HF_ENDPOINT and any proxy")]
    NotAHub,
    #[error("the hub answered {answer}; check HF_ENDPOINT and any proxy")]
    UnexpectedStatus { answer: String },
    #[error("its list of files has over {pages} pages; download the model, and pass its folder")]
    TooManyFiles { pages: usize },

    #[error("the repository does not exist, or is private; check the id and HF_TOKEN")]
    NoRepository,
    #[error("it has no revision {0}")]
    NoRevision(String),
    #[error("the hub lists this file, but does not have it; try again later")]
    NoFile,
    #[error("the token is not valid; set HF_TOKEN to another, or run `hf auth login`")]
    InvalidToken,
    #[error(
        "the repository is gated; accept its terms on its page of the hub, {}",
        if *has_token { "with the account that the token is for" } else { "and set HF_TOKEN" }
    )]
    Gated { has_token: bool },
    #[error(
        "the hub answered {answer}; check that HF_TOKEN may read the repository, and accept its \
         terms if it is gated"
    )]
    Forbidden { answer: String },
}

impl RequestError {
    /// Whether the same request may succeed a moment later.
    pub(super) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Timeout { .. }
                | Self::Unreachable(_)
                | Self::Broken(_)
                | Self::Busy { .. }
                | Self::WrongSize
        )
    }

    /// How long the hub asked the client to wait.
    pub(super) fn asked_wait(&self) -> Option<Duration> {
        match self {
            Self::Busy { wait, .. } => *wait,
            _ => None,
        }
    }

    fn denies_access(&self) -> bool {
        matches!(
            self,
            Self::NoRepository | Self::InvalidToken | Self::Gated { .. } | Self::Forbidden { .. }
        )
    }
}

fn suggestions(ids: &[String]) -> String {
    match ids {
        [] => String::new(),
        ids => format!("; name one of {}", ids.join(", ")),
    }
}

fn resumption(kept_bytes: u64) -> String {
    match kept_bytes {
        0 => String::new(),
        start => format!("; the same command goes on from byte {start}"),
    }
}

fn when_to_retry(wait: Option<Duration>) -> String {
    match wait.map(|wait| wait.as_secs()) {
        Some(seconds @ 1..) => format!("try again in {seconds} s"),
        _ => "try again later".into(),
    }
}

/// The innermost cause of a failed request, such as "connection refused".
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    let mut cause = error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    cause
}
