use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_data::{Reads, ReadsHeader};
use fulmen_decision::Calibration;
use fulmen_engine::Decider;
use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use serde_json::json;

use crate::model_args::{DeviceArg, MODEL_HELP, OverrideArgs, WeightsArg, open_data};
use crate::output::{Output, notice};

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
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    device: DeviceArg,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        check_writable(&self.out, ReadsHeader::FORMAT)?;
        let reads = read(&self.model, &self.data, &self.overrides, &self.weights, &self.device)?;
        reads.save(&self.out)?;
        let count = reads.reads.len();
        output.show(
            &json!({"out": self.out.to_string_lossy(), "count": count}),
            format!("wrote {count} reads to {}", self.out.display()),
        )
    }
}

fn read(
    model: &str,
    data: &Path,
    overrides: &OverrideArgs,
    weights: &WeightsArg,
    device: &DeviceArg,
) -> Result<Reads> {
    let (data, ops) = (open_data(data)?, device.open()?);
    let package = weights.apply(overrides.open(model)?)?;
    package.reading_notices().iter().for_each(notice);
    Ok(Decider::new(package, &ops).read(&data)?)
}

/// Stored reads, or a model and the rows to read with it.
#[derive(clap::Args)]
pub struct ReadsArgs {
    /// A file that `fulmen read` wrote
    #[arg(long, value_name = "FILE", required_unless_present = "model", conflicts_with_all = ["model", "data", "base", "contract", "context", "weights"])]
    reads: Option<PathBuf>,
    #[arg(long, help = MODEL_HELP, requires = "data")]
    model: Option<String>,
    /// Labelled rows, as JSON Lines
    #[arg(long, value_name = "FILE", requires = "model")]
    data: Option<PathBuf>,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    device: DeviceArg,
}

impl ReadsArgs {
    /// The file of reads or of rows.
    fn input(&self) -> &Path {
        self.reads.as_ref().or(self.data.as_ref()).expect("clap requires one")
    }

    /// The reads, with the calibration that `--calibration` names or else the model's own.
    pub fn open(&self) -> Result<Reads> {
        if let Some(model) = &self.model {
            return read(model, self.input(), &self.overrides, &self.weights, &self.device);
        }
        let mut reads = Reads::open(self.input())?;
        if let Some(path) = &self.overrides.calibration {
            reads.header.calibration = Some(Calibration::open(path)?);
        }
        Ok(reads)
    }
}
