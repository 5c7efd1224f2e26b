mod tables;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fulmen_calibrate::{FitOptions, Policy, calibrate, findings, policies, report};
use fulmen_decision::Calibration;
use fulmen_export::Destination;
use fulmen_formats::stored::Stored;
use fulmen_formats::{check_writable, write_atomically};
use serde_json::{Value, json};

use crate::output::{Output, notice};
use crate::reads_args::ReadsArgs;
pub use tables::fits;

#[derive(clap::Args)]
#[command(mut_group("source", |group| group.required(false)))]
pub struct Args {
    /// Where to write the calibration; without it or --apply, the fit is only shown
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Where to write a page with the evidence
    #[arg(long, value_name = "FILE.html", requires = "source")]
    report: Option<PathBuf>,
    /// Write the result into a model's or release's folder, or a GGUF file. Without reads, write --calibration
    #[arg(long, value_name = "MODEL", required_unless_present = "source")]
    apply: Option<PathBuf>,
    /// Show what --apply would change, and change nothing
    #[arg(long, requires = "apply")]
    dry_run: bool,
    /// calibrated, floor or board: a line of the policy table [default: the fit, with the model's own floor]
    #[arg(long, value_name = "NAME", requires = "source")]
    policy: Option<Policy>,
    /// Take each fitted temperature, even where the verdict is to keep the shipped one
    #[arg(long)]
    always_refit: bool,
    /// Fit no temperatures by number of options
    #[arg(long)]
    no_bands: bool,
    #[command(flatten)]
    reads: ReadsArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        self.out
            .iter()
            .try_for_each(|out| check_writable(out, Calibration::FORMAT))?;
        self.report
            .iter()
            .try_for_each(|page| check_writable(page, report::FORMAT))?;
        let destination = self.apply.as_deref().map(Destination::open).transpose()?;
        let (mut result, mut sections) = (json!({}), Vec::new());
        let calibration = match self.reads.is_empty() {
            true => self
                .reads
                .calibration()?
                .context("--apply needs reads to fit on, or a --calibration to write")?,
            false => self.fit(destination.as_ref(), &mut result, &mut sections)?,
        };
        self.out.iter().try_for_each(|out| calibration.save(out))?;
        if let Some(destination) = destination {
            let applied = destination.apply(
                &calibration,
                self.reads.calibration()?.is_none(),
                self.dry_run,
            )?;
            applied.notices.iter().for_each(notice);
            sections.push(tables::changes(&applied, self.dry_run));
            result["applied"] = json!(applied);
        }
        output.show(&result, sections.join("\n\n"))
    }

    /// The calibration to write. The fits and policies go into `result` and `sections`.
    fn fit(
        &self,
        destination: Option<&Destination>,
        result: &mut Value,
        sections: &mut Vec<String>,
    ) -> Result<Calibration> {
        let mut reads = self.reads.open()?;
        ensure!(
            !reads.header.tempered || (self.out.is_none() && destination.is_none()),
            "these reads hold the server's temperatures, so a fit is only a factor on those; name them with --applied (1 if there were none)"
        );
        if let Some((name, current)) = destination.map(Destination::current) {
            if !reads.header.model.is_empty() && reads.header.model != name {
                notice(format!(
                    "the reads are of {:?}, and --apply names {name:?}",
                    reads.header.model
                ));
            }
            // A verdict of keep must leave this model as it is.
            reads.header.calibration = self.reads.calibration()?.or(current);
        }
        let findings = findings(&reads);
        findings.iter().for_each(|finding| notice(&finding.message));
        let no_bands =
            self.no_bands || destination.is_some_and(|destination| !destination.holds_bands());
        let (mut calibration, fits) = calibrate(
            &reads,
            FitOptions {
                no_bands,
                always_refit: self.always_refit,
            },
        )?;
        let policies = policies(&reads, &calibration, &fits);
        if let Some(row) = policies.iter().find(|row| Some(row.policy) == self.policy) {
            (calibration.causal, calibration.bidirectional) = (
                row.temperatures.causal.clone(),
                row.temperatures.bidirectional.clone(),
            );
            calibration
                .made_from
                .insert("policy".into(), row.policy.to_string());
        }
        if let Some(page) = &self.report {
            write_atomically(page, |out| {
                out.write_all(report::of_fits(&reads, &findings, &fits, &policies).as_bytes())
            })?;
        }
        sections.extend([
            tables::fits(&fits),
            tables::policies(&policies, fits[0].attention_mode),
        ]);
        let chosen = Calibration {
            fits: Vec::new(),
            ..calibration.clone()
        };
        *result = json!({"fits": fits, "findings": findings, "policies": policies, "calibration": chosen});
        Ok(calibration)
    }
}
