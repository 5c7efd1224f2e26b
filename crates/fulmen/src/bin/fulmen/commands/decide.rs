use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_decision::{MAX_BODY_BYTES, Request, RequestError};
use fulmen_formats::{IoContext, text};

use crate::model_args::AnsweringArgs;
use crate::output::print_json;

#[derive(clap::Args)]
pub struct Args {
    /// A JSON request, or - for standard input
    request: PathBuf,
    #[command(flatten)]
    answering: AnsweringArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let limit = MAX_BODY_BYTES as u64;
        let body = if self.request == Path::new("-") {
            let (name, mut bytes) = (Path::new("standard input"), Vec::new());
            if std::io::stdin()
                .take(limit + 1)
                .read_to_end(&mut bytes)
                .reading(name)?
                > MAX_BODY_BYTES
            {
                return Err(RequestError::TooLarge.into());
            }
            text::decode(name, &bytes)?
        } else {
            text::decode(&self.request, &text::read_bytes(&self.request, limit)?)?
        };
        let request = Request::parse(&body)?;
        let devices = self.answering.device.open()?;
        print_json(
            &devices
                .load(self.answering.convert(self.answering.open()?)?)?
                .decide(request)?,
        )
    }
}
