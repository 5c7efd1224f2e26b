use std::net::TcpListener;

use anyhow::{Result, anyhow};
use fulmen_engine::{Decider, log};

use crate::model_args::AnsweringArgs;
use crate::output::notice;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    answering: AnsweringArgs,
    #[command(flatten)]
    address: Address,
}

#[derive(clap::Args)]
pub struct Address {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8741)]
    port: u16,
}

impl Address {
    pub fn listen(&self) -> Result<TcpListener> {
        let Self { host, port } = self;
        TcpListener::bind((host.as_str(), *port)).map_err(|error| {
            anyhow!("cannot listen on {host}:{port}: {error}; choose another --host or --port")
        })
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        // Tried first, so that a taken port is reported before the model loads.
        self.address.listen()?;
        let decider = self.answering.open()?;
        serve(self.address.listen()?, decider)
    }
}

pub fn serve(listener: TcpListener, decider: Decider) -> Result<()> {
    let address = listener.local_addr()?;
    let self_checks = decider.check_self()?;
    if !address.ip().is_loopback() {
        notice("the server has no authentication, and is open to other machines");
    }
    log(format_args!("serving {} at http://{address} (Ctrl-C stops it)", decider.package.decision.name));
    Ok(fulmen_serve::serve(listener, decider, self_checks)?)
}
