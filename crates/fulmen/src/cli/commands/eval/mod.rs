//! `fulmen eval`: scores reads (a model's label logits for labelled rows), and optionally compares
//! them with a second set of reads, or with several.

mod answers_csv;
mod questions;
mod served_span;
mod several;
mod tables;

use std::path::PathBuf;

use anyhow::Result;
use fulmen_calibrate::{
    BoxScores, ComparedModels, Evaluation, Evaluator, Finding, NamedReads, PairedComparison,
    ReadChecks, compare_paired, report,
};
use fulmen_data::{ReadStream, Reads};
use serde_json::json;

use crate::cli::hints::data::{self, describe_notice, with_hints};
use crate::cli::output::{CommandReport, OutputFormat, notice, notices};
use crate::cli::output_file::OutputFile;
use crate::cli::reads_args::{ReadsArgs, name_files};
pub use questions::promises_table;
use served_span::ServedSpan;
use several::{FurtherArgs, FurtherModels};
pub use tables::metrics_by_type_table;

/// Reads that include a server's temperatures are a problem for fitting, but not here: their scores
/// are those of the answers as they were served.
const TEMPERED_FINDING: &str = "tempered";

#[derive(clap::Args)]
pub struct EvalCommand {
    /// Files with other reads of the same rows, to compare with. Those reads keep their own
    /// temperatures
    #[arg(long, value_name = "FILE", num_args = 1..)]
    against: Vec<PathBuf>,
    #[command(flatten)]
    further: FurtherArgs,
    /// Where to write an HTML page with the scores and their diagrams
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Where to write each question's answer, for a spreadsheet
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    reads_args: ReadsArgs,
}

impl EvalCommand {
    pub fn run(mut self, output: OutputFormat) -> Result<()> {
        self.reads_args.include_boxes();
        self.reads_args.score_as_served();
        let inputs = [
            self.reads_args.input_files(),
            self.against.clone(),
            self.further.input_files(),
        ]
        .concat();
        let report_file =
            OutputFile::claim_optional(self.report.as_deref(), report::FORMAT, &inputs)?;
        let csv_file =
            OutputFile::claim_optional(self.csv.as_deref(), answers_csv::FORMAT_MARKER, &inputs)?;
        let other_reads = if self.against.is_empty() {
            None
        } else {
            Some(self.reads_args.open_for_comparison(&self.against)?)
        };
        let further = self.further.open(&mut self.reads_args)?;
        let mut stream = self.reads_args.open_resumable(None, None)?;
        if let Some(other_reads) = &other_reads {
            let names = other_reads.header.levels.clone();
            stream.header.levels.fill_from(names);
        }
        // Pairing and the report's charts go back and forth between the reads.
        let holds_reads = other_reads.is_some() || further.is_some() || report_file.is_some();
        if holds_reads {
            stream.hold()?;
        }

        // Findings are warnings about the reads, such as too few questions.
        let (evaluation, mut findings) = score(&stream)?;
        findings.retain(|finding| finding.kind != TEMPERED_FINDING);
        // The findings about several models are printed together, once all have been read.
        let printed_findings: &[Finding] = if further.is_some() { &[] } else { &findings };
        self.print_notices(&stream, printed_findings, other_reads.as_ref());
        if let Some(file) = &csv_file {
            file.write(|out| answers_csv::write(&stream, out))?;
        }

        let span = ServedSpan::of(&stream.header);
        let levels = json!(stream.header.levels);
        let mut comparison = None;
        let mut models = None;
        let mut listing = None;
        if let Some(further) = further {
            let reads = stream.into_reads()?;
            listing = Some(self.list_models(&reads, further, report_file.as_ref())?);
        } else if holds_reads {
            let reads = stream.into_reads()?;
            comparison = compare(&reads, other_reads.as_ref())?;
            models = other_reads
                .as_ref()
                .map(|other| self.name_models(&reads, other));
            if let Some(file) = &report_file {
                let both = other_reads.as_ref().zip(models.as_ref());
                let other = both.map(|(other_reads, models)| report::Comparison {
                    other_reads,
                    models,
                    paired: comparison.as_ref(),
                });
                let warnings = report_warnings(&findings, other_reads.as_ref());
                let page = report::evaluation_page(&reads, &warnings, &evaluation, other);
                file.write(|out| out.write_all(page.as_bytes()))?;
            }
        }

        let mut result = CommandReport {
            json: json!(evaluation),
            sections: tables::evaluation_sections(&evaluation),
        };
        result.json["findings"] = json!(findings);
        result.json["levels"] = levels;
        if let Some(span) = span {
            result.sections.insert(0, span.to_string());
            result.json["served"] = json!(span);
        }
        if let Some(models) = &models {
            result.sections.push(tables::describe_models(models));
            result.json["compared"] = json!(models);
        }
        if let Some(comparison) = &comparison {
            result
                .sections
                .push(tables::describe_comparison(comparison));
            result.json["against"] = json!(comparison);
        }
        if let Some(other_reads) = &other_reads
            && let Some(box_scores) = BoxScores::of(&other_reads.boxes)
        {
            result.sections.push(format!("In B, {}", box_scores.text()));
            result.json["against_boxes"] = json!(box_scores);
        }
        if let Some(listing) = listing {
            result.sections.extend(listing.sections);
            result.json["models"] = listing.json;
        }
        output.show_report(&result)?;
        questions::ensure_promises_hold(&evaluation.thresholds)
    }

    /// Reads the further models, and pairs each with the first, whose reads are `reads`.
    fn list_models(
        &self,
        reads: &Reads,
        further: FurtherModels,
        report_file: Option<&OutputFile>,
    ) -> Result<CommandReport> {
        let first = NamedReads {
            reads,
            source: &self.reads_args.source_name(&reads.header),
            calibration_file: self.reads_args.calibration_file(),
        };
        further.compare_with(first, report_file)
    }

    fn name_models(&self, reads: &Reads, other_reads: &Reads) -> ComparedModels {
        let own = NamedReads {
            reads,
            source: &self.reads_args.source_name(&reads.header),
            calibration_file: self.reads_args.calibration_file(),
        };
        let other = NamedReads {
            reads: other_reads,
            source: &name_files(&self.against),
            calibration_file: None,
        };
        ComparedModels::new(own, other)
    }

    fn print_notices(&self, reads: &ReadStream, findings: &[Finding], other_reads: Option<&Reads>) {
        let is_uncalibrated = reads.header.calibration.is_none() && !reads.header.tempered;
        if is_uncalibrated && !reads.tally.has_served_values {
            notice("the model is not calibrated, so these scores are at temperature 1");
        }
        for finding in findings {
            notice(&finding.message);
        }
        if let Some(other_reads) = other_reads {
            notices(other_reads.header.notes.iter().map(describe_notice));
        }
        if self.csv.is_some() && !reads.boxes.is_empty() {
            notice("--csv has no lines for box questions; `fulmen read` stores their answers");
        }
    }
}

/// The warnings about the reads. In a comparison, each says which side it is about.
fn report_warnings(findings: &[Finding], other_reads: Option<&Reads>) -> Vec<String> {
    let messages = findings.iter().map(|finding| finding.message.clone());
    let Some(other_reads) = other_reads else {
        return messages.collect();
    };
    let mut warnings = Vec::from_iter(messages.map(|message| format!("A: {message}")));
    for finding in data::findings(other_reads) {
        if finding.kind != TEMPERED_FINDING {
            warnings.push(format!("B: {}", finding.message));
        }
    }
    warnings
}

/// Scores and checks the reads in one pass.
fn score(stream: &ReadStream) -> Result<(Evaluation, Vec<Finding>)> {
    let header = &stream.header;
    let mut evaluator = Evaluator::new(header);
    let mut checks = ReadChecks::default();
    for read in stream.reads("scoring") {
        let read = read?;
        evaluator.add(&read);
        checks.add(&read);
    }
    let findings = with_hints(checks.findings(header), header);
    Ok((evaluator.finish(&stream.boxes), findings))
}

/// Compares two sets of reads question by question.
fn compare(reads: &Reads, other_reads: Option<&Reads>) -> Result<Option<PairedComparison>> {
    let Some(other_reads) = other_reads else {
        return Ok(None);
    };
    // Box questions are not paired, so there is nothing to pair when only boxes are compared.
    if reads.reads.is_empty() && !other_reads.boxes.is_empty() {
        return Ok(None);
    }
    Ok(Some(compare_paired(reads, other_reads)?))
}
