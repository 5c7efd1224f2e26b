use std::path::PathBuf;

use anyhow::Result;
use fulmen_calibrate::findings;
use fulmen_data::{Journal, ReadsHeader, Shard};
use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use serde_json::json;

use crate::output::{Output, notice};
use crate::reads_args::ReadsArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the reads. After a crash, the same command goes on where it was
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Read only the I-th of N equal runs of rows; 0/N is N/N
    #[arg(long, value_name = "I/N", conflicts_with = "reads")]
    shard: Option<Shard>,
    #[command(flatten)]
    reads: ReadsArgs,
}

impl Args {
    pub fn run(mut self, output: Output) -> Result<()> {
        self.reads.keep_boxes();
        check_writable(&self.out, ReadsHeader::FORMAT)?;
        let reads = self.reads.gather(Some(&self.out), self.shard)?;
        reads.save(&self.out)?;
        self.reads
            .reads_afresh()
            .iter()
            .try_for_each(|_| Journal::remove(&self.out))?;
        let (count, findings) = (reads.header.count, findings(&reads));
        findings.iter().for_each(|finding| notice(&finding.message));
        output.show(
            &json!({"out": self.out.to_string_lossy(), "count": count, "findings": findings}),
            format!("wrote {count} reads to {}", self.out.display()),
        )
    }
}
