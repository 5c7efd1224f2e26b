use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_data::{Reads, ReadsHeader};
use fulmen_decision::{Calibration, ProfileChoice};
use fulmen_engine::Decider;
use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use serde_json::json;

use crate::model_args::{DeviceArg, MODEL_HELP, OverrideArgs, WeightsArg, open_data};
use crate::output::{Output, notice};
use crate::profile_args::give_flag;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    /// Labelled rows, as JSON Lines
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Where to write the reads
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    reader: ReaderArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        check_writable(&self.out, ReadsHeader::FORMAT)?;
        let reads = self.reader.read(&self.model, &self.data)?;
        reads.save(&self.out)?;
        let count = reads.reads.len();
        output.show(
            &json!({"out": self.out.to_string_lossy(), "count": count}),
            format!("wrote {count} reads to {}", self.out.display()),
        )
    }
}

/// How a model reads labelled rows.
#[derive(clap::Args)]
struct ReaderArgs {
    /// one-way or two-way [default: the model's own]
    #[arg(long, value_name = "MODE")]
    attention_mode: Option<String>,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    device: DeviceArg,
}

impl ReaderArgs {
    fn read(&self, model: &str, data: &Path) -> Result<Reads> {
        let (data, ops, mut profile) = (open_data(data)?, self.device.open()?, ProfileChoice::default());
        self.attention_mode.iter().try_for_each(|mode| give_flag(&mut profile, "attention_mode", mode))?;
        let package = self.weights.apply(self.overrides.open_under(profile, model)?)?;
        package.reading_notices().iter().for_each(notice);
        Ok(Decider::new(package, &ops).read(&data)?)
    }
}

/// Stored reads, or a model and the rows to read with it.
#[derive(clap::Args)]
pub struct ReadsArgs {
    /// A file that `fulmen read` or `fulmen serve --log-reads` wrote
    #[arg(long, value_name = "FILE", required_unless_present = "model", conflicts_with_all = ["model", "data", "base", "contract", "context", "weights", "attention_mode"])]
    reads: Option<PathBuf>,
    /// For a server's log: rows with a request's "id" and its "labels"
    #[arg(long, value_name = "FILE", requires = "reads", conflicts_with = "model")]
    labels: Option<PathBuf>,
    #[arg(long, help = MODEL_HELP, requires = "data")]
    model: Option<String>,
    /// Labelled rows, as JSON Lines
    #[arg(long, value_name = "FILE", requires = "model")]
    data: Option<PathBuf>,
    #[command(flatten)]
    reader: ReaderArgs,
}

impl ReadsArgs {
    /// The file of reads or of rows.
    fn input(&self) -> &Path {
        self.reads.as_ref().or(self.data.as_ref()).expect("clap requires one")
    }

    /// The reads, with the calibration that `--calibration` names or else the model's own.
    pub fn open(&self) -> Result<Reads> {
        if let Some(model) = &self.model {
            return self.reader.read(model, self.input());
        }
        let mut reads = Reads::open_with_labels(self.input(), self.labels.as_deref())?;
        if let Some(path) = &self.reader.overrides.calibration {
            reads.header.calibration = Some(Calibration::open(path)?);
        }
        Ok(reads)
    }
}
