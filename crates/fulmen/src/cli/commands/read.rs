//! `fulmen read`: stores the reads (the raw label logits) of labelled rows in a file, so that
//! `calibrate` and `eval` can use them without running the model again.

use std::path::PathBuf;

use anyhow::Result;
use fulmen_calibrate::ReadChecks;
use fulmen_data::{DataShard, ReadJournal, ReadsHeader};
use fulmen_formats::stored::Stored;
use serde_json::json;

use crate::cli::hints::data::with_hints;
use crate::cli::output::{OutputFormat, notice};
use crate::cli::output_file::OutputFile;
use crate::cli::ranks;
use crate::cli::reads_args::ReadsArgs;

#[derive(clap::Args)]
pub struct ReadCommand {
    /// Where to write the reads. After a crash, the same command resumes where it stopped
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Divide the rows into N equal, consecutive parts, and read only part I; 0/N means N/N
    #[arg(long, value_name = "I/N", conflicts_with = "reads")]
    shard: Option<DataShard>,
    #[command(flatten)]
    reads_args: ReadsArgs,
}

impl ReadCommand {
    pub fn run(mut self, output: OutputFormat) -> Result<()> {
        self.reads_args.include_boxes();
        // With `--shard`, the user has divided the work, and each process has an output of its own.
        if self.shard.is_none() && self.reads_args.runs_model() {
            let ranks = ranks::join_to_write(&self.out)?;
            if !ranks.is_root() {
                return self.reads_args.open_resumable(None, None).map(drop);
            }
        }
        let inputs = self.reads_args.input_files();
        let out = OutputFile::claim(&self.out, ReadsHeader::FORMAT, &inputs)?;
        let resumable_out = (!out.is_stream()).then_some(self.out.as_path());
        let reads = self.reads_args.open_resumable(resumable_out, self.shard)?;
        let mut checks = ReadChecks::default();
        reads.save(out.path()?, |read| checks.add(read))?;
        let header = reads.header;
        // The journal, a file beside `--out` with the progress so far, is only needed to resume,
        // and the reads are now saved.
        if self.reads_args.runs_inference() && resumable_out.is_some() {
            ReadJournal::remove(&self.out)?;
        }

        let findings = with_hints(checks.findings(&header), &header);
        for finding in &findings {
            notice(&finding.message);
        }
        let count = header.count;
        output.show(
            &json!({"out": self.out.to_string_lossy(), "count": count, "findings": findings}),
            format!("wrote {count} reads to {}", self.out.display()),
        )
    }
}
