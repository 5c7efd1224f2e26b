mod answers;
mod tables;

use std::path::PathBuf;

use anyhow::Result;
use fulmen_calibrate::{BoxScores, against, evaluate, findings, report};
use fulmen_formats::{check_writable, write_atomically};
use serde_json::json;

use crate::output::{Output, notice};
use crate::reads_args::ReadsArgs;
pub use tables::by_type;

#[derive(clap::Args)]
pub struct Args {
    /// Other reads of the same rows, to compare with at their own temperatures
    #[arg(long, value_name = "FILE", num_args = 1..)]
    against: Vec<PathBuf>,
    /// Where to write a page with the scores and their diagrams
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Where to write each question's answer, for a spreadsheet
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    reads: ReadsArgs,
}

impl Args {
    pub fn run(mut self, output: Output) -> Result<()> {
        self.reads.keep_boxes();
        self.report
            .iter()
            .try_for_each(|page| check_writable(page, report::FORMAT))?;
        self.csv
            .iter()
            .try_for_each(|file| check_writable(file, answers::MARK))?;
        let others = (!self.against.is_empty())
            .then(|| self.reads.open_others(&self.against))
            .transpose()?;
        let reads = self.reads.open()?;
        if reads.header.calibration.is_none() && !reads.header.tempered {
            notice("the model is not calibrated, so these scores are at temperature 1");
        }
        let mut findings = findings(&reads);
        // Scores are then those of the answers as they were served, which is what is wanted.
        findings.retain(|finding| finding.kind != "tempered");
        findings.iter().for_each(|finding| notice(&finding.message));
        others
            .iter()
            .flat_map(|others| &others.header.notes)
            .for_each(notice);

        if self.csv.is_some() && !reads.boxes.is_empty() {
            notice("--csv has no lines for box questions; `fulmen read` stores their answers");
        }

        let paired = others
            .as_ref()
            .filter(|others| !reads.reads.is_empty() || others.boxes.is_empty());
        let (evaluation, comparison) = (
            evaluate(&reads),
            paired.map(|others| against(&reads, others)).transpose()?,
        );
        if let Some(page) = &self.report {
            let text = report::of_scores(
                &reads,
                &findings,
                &evaluation,
                others.as_ref().zip(comparison.as_ref()),
            );
            write_atomically(page, |out| out.write_all(text.as_bytes()))?;
        }
        self.csv
            .iter()
            .try_for_each(|file| write_atomically(file, |out| answers::write(&reads, out)))?;
        let (mut result, mut sections) = (json!(evaluation), tables::all(&evaluation));
        result["findings"] = json!(findings);
        if let Some(comparison) = &comparison {
            result["against"] = json!(comparison);
            sections.push(tables::against(comparison));
        }
        if let Some(boxes) = others.and_then(|others| BoxScores::of(&others.boxes)) {
            sections.push(format!("In the other reads, {}", boxes.text()));
            result["against_boxes"] = json!(boxes);
        }
        output.show(&result, sections.join("\n\n"))
    }
}
