//! `fulmen calibrate`: fits temperatures to reads (stored label logits), and writes them to a file
//! or into a model.
//!
//! A policy is one way to turn the fit into a calibration, for example with or without a floor on
//! the confidence of yes/no answers.

mod questions;
mod tables;
mod undo;
mod written;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fulmen_calibrate::{
    CalibrationChoice, CalibrationPolicy, Finding, FitOptions, TargetAccuracy, report,
};
use fulmen_data::Reads;
use fulmen_decision::{Calibration, QuestionType};
use fulmen_export::{ApplyReport, CalibrationDestination};
use fulmen_formats::identity::ModelIdentity;
use fulmen_formats::stored::Stored;
use fulmen_loader::ModelOverrides;
use serde_json::json;

use crate::cli::hints::data::findings;
use crate::cli::output::{CommandReport, OutputFormat, notice, notices};
use crate::cli::output_file::OutputFile;
use crate::cli::reads_args::ReadsArgs;
pub use questions::{report_questions, scope_name};
pub use tables::{fits_table, notice_unfitted, values_table};
use written::Writes;

#[derive(clap::Args)]
#[command(mut_group("source", |group| group.required(false)))]
#[command(group = clap::ArgGroup::new("target").args(["apply", "undo"]))]
pub struct CalibrateCommand {
    /// Where to write the calibration. Without --out or --apply, the fit is only shown
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Where to write an HTML page with the evidence for the fit
    #[arg(long, value_name = "FILE.html", requires = "source")]
    report: Option<PathBuf>,
    /// Write the result into a model's or release's folder, or into a GGUF file. If no reads are
    /// given, write the temperatures in the file of --calibration instead
    #[arg(long, value_name = "MODEL", required_unless_present_any = ["source", "undo"])]
    apply: Option<PathBuf>,
    /// Restore what the latest --apply replaced in this model. Each further use goes back one more
    #[arg(
        long,
        value_name = "MODEL",
        conflicts_with_all = [
            "source", "calibration", "out", "report", "policy", "per_question", "automate",
            "always_refit", "no_bands",
        ]
    )]
    undo: Option<PathBuf>,
    /// Show what --apply or --undo would change, and leave the model as it is
    #[arg(long, requires = "target")]
    dry_run: bool,
    /// Which values to write: calibrated (the fitted temperatures, without a yes/no floor), floor
    /// (the same, with the floor that JevBench rewards) or board (tuned for JevBench's leaderboard)
    /// [default: the fitted temperatures, with the model's own yes/no floor]
    #[arg(long, value_name = "NAME", requires = "source")]
    policy: Option<CalibrationPolicy>,
    /// Use every fitted temperature, even where cross-validation shows no clear gain over the
    /// model's current one
    #[arg(long)]
    always_refit: bool,
    /// Do not fit bands, which are separate temperatures for questions with different numbers of
    /// options
    #[arg(long)]
    no_bands: bool,
    /// Also fit each recurring question by itself: its own temperature, and a bias for each option
    #[arg(long, requires = "source")]
    per_question: bool,
    /// Find the top probability above which answers have this accuracy, such as 0.95, with 95%
    /// confidence. Answers then say whether they can be automated
    #[arg(long, value_name = "ACCURACY", requires = "source")]
    automate: Option<TargetAccuracy>,
    #[command(flatten)]
    reads_args: ReadsArgs,
}

/// A fit, with the reads that it was made on.
struct FittedReads {
    reads: Reads,
    /// Warnings about the reads, such as too few questions.
    findings: Vec<Finding>,
    choice: CalibrationChoice,
}

impl CalibrateCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let inputs = self.reads_args.input_files();
        let out = OutputFile::claim_optional(self.out.as_deref(), Calibration::FORMAT, &inputs)?;
        let page = OutputFile::claim_optional(self.report.as_deref(), report::FORMAT, &inputs)?;
        let overrides = self.reads_args.model_overrides()?;
        if let Some(target) = &self.undo {
            return undo::run(target, &overrides, self.dry_run, output);
        }
        let destination = self
            .apply
            .as_deref()
            .map(|model| CalibrationDestination::open(model, &overrides, self.dry_run))
            .transpose()?;

        let fitted = if self.reads_args.has_source() {
            Some(self.fit(destination.as_ref())?)
        } else {
            None
        };
        let calibration = match &fitted {
            Some(fitted) => fitted.choice.calibration.clone(),
            None => self
                .reads_args
                .open_calibration()?
                .context("--apply needs reads to fit on, or a --calibration to write")?,
        };
        let levels = match (&fitted, &destination) {
            (Some(fitted), _) => fitted.reads.header.levels.clone(),
            (None, Some(destination)) => destination.level_names(),
            (None, None) => Default::default(),
        };

        if let Some(out) = &out {
            calibration.save(out.path()?)?;
        }
        let applied = destination.map(|model| self.apply_to(model, &calibration, &overrides));

        let mut result = CommandReport::new(json!({}));
        if let Some(fitted) = &fitted {
            let writes = Writes {
                out: self.out.as_deref(),
                applied: self.apply.as_deref().zip(applied.as_ref()),
                is_dry_run: self.dry_run,
            };
            // The page comes last, so that it says what was written. It also keeps the evidence of
            // a fit that the model has refused.
            if let Some(file) = &page {
                let html = writes.page(fitted);
                file.write(|out| out.write_all(html.as_bytes()))?;
            }
            result = fitted.describe(&writes.summary());
        }
        if let Some(applied) = applied.transpose()? {
            notices(&applied.notices);
            let changes = tables::describe_changes(&applied, &levels, self.dry_run);
            result.sections.push(changes);
            result.json["applied"] = json!(applied);
        }
        output.show_report(&result)
    }

    /// Fits the calibration to write. `destination` is the model that `--apply` names.
    fn fit(&self, destination: Option<&CalibrationDestination>) -> Result<FittedReads> {
        let reads = self.open_reads(destination)?;
        let findings = findings(&reads);
        for finding in &findings {
            notice(&finding.message);
        }

        let cannot_store_bands = destination.is_some_and(|model| !model.supports_bands());
        let options = FitOptions {
            no_bands: self.no_bands || cannot_store_bands,
            always_refit: self.always_refit,
            per_question: self.per_question,
            automate: self.automate,
        };
        let choice = CalibrationChoice::new(&reads, options, self.policy)?;
        Ok(FittedReads {
            reads,
            findings,
            choice,
        })
    }

    fn apply_to(
        &self,
        mut destination: CalibrationDestination,
        calibration: &Calibration,
        overrides: &ModelOverrides,
    ) -> Result<ApplyReport> {
        // Without `--calibration`, the fit started from the model's own values, and only the values
        // that it changed are written. With that flag, all values are written.
        let is_refit = self.reads_args.calibration_file().is_none();
        if self.automate.is_some() || !is_refit {
            destination.offer_thresholds(calibration, overrides);
        }
        let calibration = destination.admit(calibration, overrides)?;
        Ok(destination.apply(&calibration, is_refit)?)
    }

    /// Opens the reads, with the calibration in their header that the fit is to be compared with.
    fn open_reads(&self, destination: Option<&CalibrationDestination>) -> Result<Reads> {
        let mut reads = self.reads_args.open()?;
        if self.out.is_some() || destination.is_some() {
            ensure!(
                // `tempered` logits are still divided by a server's unknown temperatures.
                !reads.header.tempered,
                "these reads hold the server's temperatures, so a fit is only a factor on those; \
                 name them with --applied (1 if there were none)"
            );
        }
        if let Some(destination) = destination {
            let (name, current_calibration) = destination.current();
            // Reads that know their model by its hashes are checked by those, and not by its name.
            let is_identified = ModelIdentity::recorded_in(&reads.header.made_from).names_a_model();
            if !is_identified && !reads.header.model.is_empty() && reads.header.model != name {
                notice(format!(
                    "the reads are of {:?}, and --apply names {name:?}",
                    reads.header.model
                ));
            }
            // Compare with the destination's calibration, not with the one stored in the reads, so
            // that a fit whose verdict is to keep the current temperature leaves the destination
            // unchanged.
            reads.header.calibration = self.reads_args.open_calibration()?.or(current_calibration);
            if reads
                .reads
                .iter()
                .any(|read| read.kind == QuestionType::Score)
            {
                reads.header.levels.fill_from(destination.level_names());
            }
        }
        Ok(reads)
    }
}

impl FittedReads {
    /// Prints the notices about the fit, and returns its tables and its JSON. `summary` says where
    /// the chosen values were written.
    fn describe(&self, summary: &str) -> CommandReport {
        let choice = &self.choice;
        notice_unfitted(&choice.fits);
        // The JSON has the fits at its top level, so the calibration does not repeat them.
        let calibration_without_fits = Calibration {
            fits: Vec::new(),
            ..choice.calibration.clone()
        };
        let mut result = CommandReport::new(json!({
            "values": choice.values,
            "fits": choice.fits,
            "findings": self.findings,
            "policies": choice.policies,
            "calibration": calibration_without_fits,
        }));
        result.sections = vec![
            fits_table(&choice.fits),
            tables::policies_table(&choice.policies, choice.fits[0].attention_mode),
        ];
        let levels = &self.reads.header.levels;
        report_questions(&choice.evidence, levels, "--per-question", &mut result);
        result.sections.push(values_table(&choice.values));
        result.sections.push(summary.to_owned());
        result
    }
}
