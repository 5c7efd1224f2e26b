//! `fulmen predict`: answers every row of a file as the server would, and writes the answers.

use std::path::PathBuf;

use anyhow::Result;
use fulmen_data::{DataShard, PredictionFile, UnlabelledRows};
use serde_json::json;

use crate::cli::model_args::InferenceArgs;
use crate::cli::output::{self, OutputFormat};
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
        let mut out = PredictionFile::claim(&self.out, std::slice::from_ref(&self.data))?;
        if out.is_standard_output() {
            output::print_results_to_standard_error();
        }
        let devices = self.inference.open_devices()?;
        let model_files = self.inference.open()?;

        let options = self.row_args.asking_model(&model_files).options();
        let mut rows = UnlabelledRows::open(&self.data, &options, |row| out.add_columns(row))?;
        print_notices(&mut rows.notices);
        if let Some(shard) = self.shard {
            rows.shard(shard)?;
        }

        let converted = self.inference.quantize(&model_files)?;
        // The devices can limit the context, so the prompts are checked once the model is on them.
        let decider = devices.load(model_files, converted)?;
        decider.check_rows(&mut rows)?;
        print_notices(&mut rows.notices);
        decider.predict(&rows, &out)?;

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
