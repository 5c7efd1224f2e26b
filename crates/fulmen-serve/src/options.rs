//! The settings of a server.

use std::path::PathBuf;
use std::time::Duration;

use fulmen_loader::ErrorFormatter;

use crate::sites::{AllowedHost, AllowedOrigin};

/// How a server runs.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// The bearer tokens, of which every route requires one, except `/health` and the playground's
    /// files. Each has cached records of its own. Without any, no route requires a token.
    pub api_keys: Vec<String>,
    /// The names by which a server without a key may be called, besides addresses and `localhost`.
    pub allowed_hosts: Vec<AllowedHost>,
    /// The other sites whose pages may call the server.
    pub allowed_origins: Vec<AllowedOrigin>,
    /// The memory for all requests together, from their first bytes to their responses' last.
    pub request_memory_bytes: usize,
    /// The maximum number of requests that are being prepared, waiting or running at one time.
    pub queue_capacity: usize,
    /// The maximum number of tokens in a batch of requests. A larger request runs alone.
    pub batch_tokens: usize,
    /// The memory for the KV caches of recent records. It is divided evenly among the models.
    pub cache_bytes: usize,
    /// How long a request may wait for its answer. `None` means no limit.
    pub timeout: Option<Duration>,
    /// The file to which the label logits of every answer are appended.
    pub read_log: Option<PathBuf>,
    /// Whether each model is tested at start-up, on the requests and texts whose expected answers
    /// and tokens are stored with the model.
    pub self_check: bool,
    /// Whether each request gets a line on standard error.
    pub access_log: bool,
    /// Writes the text of each error and notice that reaches a client or the server's log. The
    /// command line uses this function to add hints about its flags.
    pub describe_error: ErrorFormatter,
}
