//! The flags of the HTTP server, which `serve` and `run --serve` share.

use std::net::TcpListener;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use fulmen_engine::{Decider, Devices};
use fulmen_loader::{ConvertedWeights, ModelFiles};
use fulmen_serve::{AllowedHost, AllowedOrigin, ModelLoadError, ServerOptions};

use crate::cli::hints;
use crate::cli::interrupts;
use crate::cli::output::notice;
use crate::cli::profile_args::TIMEOUT_VARIABLE;

const DEFAULT_TIMEOUT_SECONDS: &str = "600";
const DEFAULT_QUEUE: NonZeroU16 = NonZeroU16::new(128).unwrap();
const DEFAULT_BATCH_TOKENS: usize = 1024;
const DEFAULT_CACHE_MIB: u32 = 384;
const DEFAULT_REQUEST_MIB: NonZeroU32 = NonZeroU32::new(384).unwrap();
const BYTES_PER_MIB: usize = 1 << 20;

/// The memory that a server keeps for its cache of records, unless `--cache-mib` is given.
pub const DEFAULT_CACHE_BYTES: usize = DEFAULT_CACHE_MIB as usize * BYTES_PER_MIB;

/// The flags of the HTTP server.
#[derive(Args)]
pub struct ServerArgs {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free port
    #[arg(long, default_value_t = 8741)]
    port: u16,
    /// Require this bearer token on every route except /health and the playground's page. Repeat
    /// the flag to give several callers a key each, and cached records of their own
    #[arg(
        long,
        value_name = "KEY",
        env = "FULMEN_API_KEY",
        hide_env_values = true
    )]
    api_key: Vec<String>,
    /// Without a key, also answer requests that call the server by this name; * allows any. The
    /// flag can be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<AllowedHost>,
    /// Let the web pages of this site call the server, as in https://app.example.org; * allows any.
    /// The flag can be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<AllowedOrigin>,
    /// The maximum number of requests in the server at once; further requests get 429
    #[arg(long, value_name = "REQUESTS", default_value_t = DEFAULT_QUEUE)]
    queue: NonZeroU16,
    /// Memory for the bodies, prompts and responses of all requests; past it, requests get 429
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT_REQUEST_MIB)]
    request_mib: NonZeroU32,
    /// Waiting requests are batched together up to this many tokens in total
    #[arg(long, value_name = "TOKENS", default_value_t = DEFAULT_BATCH_TOKENS)]
    batch_tokens: usize,
    /// Memory for the KV caches of recent records, so that further questions about them are quick;
    /// 0 turns the cache off
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT_CACHE_MIB)]
    cache_mib: u32,
    /// Answer 502 if a request takes longer than this; 0 means no limit
    #[arg(
        long,
        value_name = "SECONDS",
        env = TIMEOUT_VARIABLE,
        default_value = DEFAULT_TIMEOUT_SECONDS,
        value_parser = parse_timeout
    )]
    timeout: Duration,
    /// Append each answer's logits, but not its record, to a file that `calibrate --labels` reads
    #[arg(long, value_name = "FILE")]
    pub log_reads: Option<PathBuf>,
    /// Skip the tests at start-up, which compare the model's answers and tokens with those stored
    /// beside it
    #[arg(long)]
    no_self_check: bool,
    /// Do not log a line for each request
    #[arg(long)]
    quiet: bool,
}

fn parse_timeout(text: &str) -> Result<Duration> {
    // An environment variable that is blank counts as unset.
    let seconds = match text.trim() {
        "" => DEFAULT_TIMEOUT_SECONDS,
        seconds => seconds,
    };
    Ok(Duration::try_from_secs_f64(seconds.parse()?)?)
}

/// The models that one server answers with.
pub struct BaseAndAdapters {
    /// The default model.
    pub base: ModelFiles,
    /// The weights of `base` in the precision that `--weights` asks for.
    pub converted: Option<ConvertedWeights>,
    /// Further adapters on the weights of `base`.
    pub adapters: Vec<ModelFiles>,
}

impl ServerArgs {
    fn into_options(self) -> ServerOptions {
        let mut allowed_hosts = self.allow_host;
        // The server answers to the name that it listens on. An address is always allowed.
        allowed_hosts.extend(self.host.parse().ok());
        ServerOptions {
            api_keys: self.api_key,
            allowed_hosts,
            allowed_origins: self.allow_origin,
            request_memory_bytes: self.request_mib.get() as usize * BYTES_PER_MIB,
            queue_capacity: self.queue.get().into(),
            batch_tokens: self.batch_tokens,
            cache_bytes: self.cache_mib as usize * BYTES_PER_MIB,
            timeout: (!self.timeout.is_zero()).then_some(self.timeout),
            read_log: self.log_reads,
            self_check: !self.no_self_check,
            access_log: !self.quiet,
            describe_error: hints::describe,
        }
    }

    /// Returns the default options, but with no API key, timeout, self-checks or access log.
    pub fn quiet_options() -> ServerOptions {
        ServerOptions {
            api_keys: Vec::new(),
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            request_memory_bytes: DEFAULT_REQUEST_MIB.get() as usize * BYTES_PER_MIB,
            queue_capacity: DEFAULT_QUEUE.get().into(),
            batch_tokens: DEFAULT_BATCH_TOKENS,
            cache_bytes: DEFAULT_CACHE_BYTES,
            timeout: None,
            read_log: None,
            self_check: false,
            access_log: false,
            describe_error: hints::describe,
        }
    }

    /// Validates the API keys, and binds the server's socket.
    pub fn listen(&self) -> Result<TcpListener> {
        for key in &self.api_key {
            ensure!(
                !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
                "--api-key (or FULMEN_API_KEY) must be printable ASCII without spaces, and not \
                 empty"
            );
        }
        let host = self.host.as_str();
        let port = self.port;
        TcpListener::bind((host, port)).map_err(|error| {
            anyhow!("cannot listen on {host}:{port}: {error}; choose another --host or --port")
        })
    }

    /// Fails now if [`listen`](Self::listen) would fail later, after a download or a long run.
    pub fn check_can_listen(&self) -> Result<()> {
        self.listen()?;
        Ok(())
    }

    /// Serves until Ctrl-C or SIGTERM. `open_models` runs while the server already answers 503.
    pub fn serve(
        self,
        listener: TcpListener,
        devices: Devices,
        open_models: impl FnOnce() -> Result<BaseAndAdapters> + Send + 'static,
    ) -> Result<()> {
        interrupts::leave_signals_to_server();
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() && self.api_key.is_empty() {
            notice(
                "the server has no authentication, and is open to other machines; pass --api-key",
            );
        }
        tracing::info!("warming up; {address} answers 503 until that is done");
        let options = self.into_options();
        let cache_bytes = options.cache_bytes;
        let load = move || {
            open_models()
                .and_then(|models| load_on_devices(models, &devices, cache_bytes))
                .map_err(ModelLoadError::from)
        };
        Ok(fulmen_serve::serve(listener, options, load)?)
    }
}

/// Loads the models on the devices, and reserves memory for short requests and cached records.
fn load_on_devices(
    models: BaseAndAdapters,
    devices: &Devices,
    cache_bytes: usize,
) -> Result<Vec<Decider>> {
    let BaseAndAdapters {
        base,
        converted,
        adapters,
    } = models;
    let placement = devices.place_for_server(&base, converted.as_ref(), &adapters, cache_bytes)?;
    let deciders = Decider::with_adapters(base, converted, adapters, &placement);
    placement.reserve_memory();
    Ok(deciders)
}
