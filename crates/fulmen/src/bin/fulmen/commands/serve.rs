use std::net::TcpListener;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use fulmen_engine::{Decider, Devices, Package, log};
use fulmen_serve::Options;

use crate::model_args::AnsweringArgs;
use crate::output::notice;
use crate::profile_args::TIMEOUT_VARIABLE;

const USUAL_TIMEOUT: &str = "600";

#[derive(clap::Args)]
pub struct Args {
    /// Also serve this adapter on the model's weights, for requests whose `model` is NAME; repeatable
    #[arg(long, value_name = "[NAME=]ADAPTER")]
    adapter: Vec<String>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    answering: AnsweringArgs,
}

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8741)]
    port: u16,
    /// Require this bearer token on every route but /health and the playground's page
    #[arg(
        long,
        value_name = "KEY",
        env = "FULMEN_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// The most requests in the server at once; further ones get 429
    #[arg(long, value_name = "REQUESTS", default_value = "128")]
    queue: NonZeroU16,
    /// Waiting requests are read together while they have no more tokens than this
    #[arg(long, value_name = "TOKENS", default_value_t = 1024)]
    batch_tokens: usize,
    /// Memory for the states of recent records, so that further questions about them are quick; 0 is off
    #[arg(long, value_name = "MIB", default_value_t = 384)]
    cache_mib: u32,
    /// Answer 502 after this long; 0 waits for ever
    #[arg(long, value_name = "SECONDS", env = TIMEOUT_VARIABLE, default_value = USUAL_TIMEOUT, value_parser = seconds)]
    timeout: Duration,
    /// Append each answer's logits, without its record, to a file that `calibrate --labels` reads
    #[arg(long, value_name = "FILE")]
    log_reads: Option<PathBuf>,
    /// Serve without running the model's self-checks and probes
    #[arg(long)]
    no_self_check: bool,
    /// Log no line for each request
    #[arg(long)]
    quiet: bool,
}

fn seconds(text: &str) -> Result<Duration> {
    // A variable that is set to nothing counts as unset.
    let text = Some(text.trim())
        .filter(|text| !text.is_empty())
        .unwrap_or(USUAL_TIMEOUT);
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl ServerArgs {
    fn options(self) -> Options {
        Options {
            api_key: self.api_key,
            queue: self.queue.get().into(),
            batch_tokens: self.batch_tokens,
            cache_bytes: (self.cache_mib as usize) << 20,
            timeout: Some(self.timeout).filter(|timeout| !timeout.is_zero()),
            read_log: self.log_reads,
            self_check: !self.no_self_check,
            access_log: !self.quiet,
        }
    }

    /// The usual options, without a key, a timeout, self-checks or a log.
    pub fn quiet_options() -> Options {
        let flags = <Self as clap::Args>::augment_args(clap::Command::new("")).get_matches_from([
            "",
            "--quiet",
            "--no-self-check",
            "--timeout=0",
        ]);
        Options {
            api_key: None,
            ..<Self as clap::FromArgMatches>::from_arg_matches(&flags)
                .expect("these flags are valid")
                .options()
        }
    }

    pub fn listen(&self) -> Result<TcpListener> {
        let Self {
            host,
            port,
            api_key,
            ..
        } = self;
        let is_token =
            |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            api_key.iter().all(is_token),
            "--api-key (or FULMEN_API_KEY) must be printable ASCII without spaces, and not empty"
        );
        TcpListener::bind((host.as_str(), *port)).map_err(|error| {
            anyhow!("cannot listen on {host}:{port}: {error}; choose another --host or --port")
        })
    }

    /// `open` gives the model and its further adapters.
    pub fn serve(
        self,
        listener: TcpListener,
        devices: Devices,
        open: impl FnOnce() -> Result<(Package, Vec<Package>)> + Send + 'static,
    ) -> Result<()> {
        crate::interrupts::hand_over();
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() && self.api_key.is_none() {
            notice(
                "the server has no authentication, and is open to other machines; pass --api-key",
            );
        }
        log(format_args!(
            "warming up; {address} answers 503 until that is done"
        ));
        let options @ Options { cache_bytes, .. } = self.options();
        let load = move || {
            let (mut base, adapters) = open()?;
            let adapter_bytes = adapters.iter().map(Package::adapter_bytes).sum::<usize>();
            let replicas = devices.place(&mut base, (cache_bytes + adapter_bytes) as u64)?;
            anyhow::Ok(Decider::family(base, adapters, &replicas))
        };
        Ok(fulmen_serve::serve(listener, options, || {
            load().map_err(|error| format!("{error:#}"))
        })?)
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        // Tried first, so that a taken port is reported before any download.
        self.server.listen()?;
        let (base, devices) = (self.answering.open()?, self.answering.device.open()?);
        let adapters = self
            .adapter
            .iter()
            .map(|given| open_adapter(given, &base))
            .collect::<Result<Vec<_>>>()?;
        for (at, adapter) in adapters.iter().enumerate() {
            let name = &adapter.decision.name;
            let is_new = adapters[..at]
                .iter()
                .chain([&base])
                .all(|other| other.decision.name != *name);
            ensure!(
                is_new,
                "two models are called {name}; name each adapter, as in --adapter NAME=ADAPTER"
            );
            adapter
                .answering_notices()
                .iter()
                .for_each(|text| notice(format_args!("{name}: {text}")));
        }
        let (listener, answering) = (self.server.listen()?, self.answering);
        self.server.serve(listener, devices, move || {
            Ok((answering.convert(base)?, adapters))
        })
    }
}

fn open_adapter(given: &str, base: &Package) -> Result<Package> {
    let named = given
        .split_once('=')
        .filter(|(name, _)| !name.is_empty() && !std::path::Path::new(given).exists());
    let (name, location) = named.map_or((None, given), |(name, location)| (Some(name), location));
    Ok(base.open_adapter(location, name)?)
}
