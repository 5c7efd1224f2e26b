//! `fulmen decide`: answers one `/v1/systemone` request without starting a server.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_decision::{MAX_BODY_BYTES, Request, RequestError};
use fulmen_formats::{IoContext, text};

use crate::cli::model_args::InferenceArgs;
use crate::cli::output::print_json;

#[derive(clap::Args)]
pub struct DecideCommand {
    /// A file with a JSON request, or - for standard input
    request: PathBuf,
    #[command(flatten)]
    inference: InferenceArgs,
}

impl DecideCommand {
    pub fn run(self) -> Result<()> {
        let body = if self.request == Path::new("-") {
            read_standard_input()?
        } else {
            let bytes = text::read_bytes(&self.request, MAX_BODY_BYTES as u64)?;
            text::decode(&self.request, &bytes)?
        };
        let request = Request::parse(&body)?;
        let decider = self.inference.load()?;
        print_json(&decider.decide(request)?)
    }
}

fn read_standard_input() -> Result<String> {
    let name_in_errors = Path::new("standard input");
    let mut bytes = Vec::new();
    // Reading one byte more than the limit shows whether the input exceeds the limit.
    std::io::stdin()
        .take(MAX_BODY_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .reading(name_in_errors)?;
    if bytes.len() > MAX_BODY_BYTES {
        return Err(RequestError::TooLarge.into());
    }
    Ok(text::decode(name_in_errors, &bytes)?)
}
