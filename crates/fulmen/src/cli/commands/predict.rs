//! `fulmen predict`: answers every row of a file as the server would, and writes the answers.

use std::path::PathBuf;

use anyhow::Result;
use fulmen_data::{DataShard, PredictionFile, UnlabelledRows};
use serde_json::json;

use crate::cli::model_args::InferenceArgs;
use crate::cli::output::{self, OutputFormat};
use crate::cli::ranks;
use crate::cli::row_args::{RowArgs, print_notices};

#[derive(clap::Args)]
pub struct PredictCommand {
    /// The rows, whose labels are ignored: JSON Lines, JSON, CSV, TSV, a workbook, Parquet, Arrow
    /// or a saved dataset. Rows without questions are asked those that the model was trained on
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Where to write the answers: a .jsonl, .csv or .parquet file. After a crash, the same command
    /// resumes where it stopped
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Divide the rows into N equal, consecutive parts, and answer only part I; 0/N means N/N
    #[arg(long, value_name = "I/N")]
    shard: Option<DataShard>,
    #[command(flatten)]
    row_args: RowArgs,
    #[command(flatten)]
    inference: InferenceArgs,
}

impl PredictCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        // With `--shard`, the user has divided the work, and each process has an output of its own.
        if self.shard.is_none() {
            ranks::join_to_write(&self.out)?;
        }
        let ranks = ranks::current();
        let claim = || PredictionFile::claim(&self.out, std::slice::from_ref(&self.data));
        let mut out = ranks.is_root().then(claim).transpose()?;
        if out.as_ref().is_some_and(PredictionFile::is_standard_output) {
            output::print_results_to_standard_error();
        }
        let devices = self.inference.open_devices()?;
        let model_files = self.inference.open()?;

        let options = self.row_args.asking_model(&model_files).options();
        let mut rows = UnlabelledRows::open(&self.data, &options, |row| match &mut out {
            Some(out) => out.add_columns(row),
            None => Ok(()),
        })?;
        print_notices(&mut rows.notices);
        if let Some(shard) = self.shard {
            rows.shard(shard)?;
        }

        let converted = self.inference.quantize(&model_files)?;
        // The devices can limit the context, so the prompts are checked once the model is on them.
        let decider = devices.load(model_files, converted)?;
        decider.check_rows(&mut rows)?;
        print_notices(&mut rows.notices);
        decider.predict_with_ranks(&rows, out.as_ref(), ranks)?;
        if !ranks.is_root() {
            return Ok(());
        }

        let count = rows.count();
        output.show(
            &json!({"out": self.out.to_string_lossy(), "count": count}),
            format!(
                "wrote the answers to {count} rows to {}",
                self.out.display()
            ),
        )
    }
}
