//! Says what `fulmen calibrate` has done with the values that it chose.

use std::path::Path;

use anyhow::Result;
use fulmen_calibrate::report::{self, FileChange, WrittenFiles};
use fulmen_export::ApplyReport;

use super::FittedReads;
use crate::cli::hints;

/// The writes that the command has made or tried.
pub struct Writes<'a> {
    /// The file of `--out`, which has been written.
    pub out: Option<&'a Path>,
    /// The model of `--apply`, and how applying to it has ended.
    pub applied: Option<(&'a Path, &'a Result<ApplyReport>)>,
    pub is_dry_run: bool,
}

impl Writes<'_> {
    /// A sentence for each write.
    pub fn summary(&self) -> String {
        let mut sentences = Vec::new();
        if let Some(out) = self.out {
            let out = out.display();
            sentences.push(format!("The chosen values were written to {out}."));
        }
        if let Some((model, outcome)) = self.applied {
            let model = model.display();
            sentences.push(match outcome {
                Err(error) => format!(
                    "The chosen values were not applied to {model}: {}.",
                    hints::describe(&**error)
                ),
                Ok(_) if self.is_dry_run => format!("This was a dry run, so {model} is unchanged."),
                Ok(applied) if applied.changes.is_empty() => {
                    format!("No value in {model} was changed.")
                }
                Ok(applied) if !applied.notices.is_empty() => {
                    format!("The chosen values were applied to {model}, with warnings.")
                }
                Ok(_) => format!("The chosen values were applied to {model}."),
            });
        }
        if sentences.is_empty() {
            return "The chosen values were not written anywhere; pass --out or --apply.".into();
        }
        sentences.join(" ")
    }

    /// Renders the page of `--report`.
    pub fn page(&self, fitted: &FittedReads) -> String {
        let findings = fitted.findings.iter();
        let mut warnings = Vec::from_iter(findings.map(|finding| finding.message.clone()));
        let mut changes = Vec::new();
        if let Some((model, Ok(applied))) = self.applied {
            warnings.extend(applied.notices.iter().cloned());
            for change in &applied.changes {
                changes.push(FileChange {
                    file: name_in_model(&change.file, model),
                    name: change.name(&fitted.reads.header.levels),
                    before: change.before,
                    after: change.after,
                });
            }
        }
        let written = WrittenFiles {
            summary: self.summary(),
            changes,
            is_dry_run: self.is_dry_run,
        };
        report::calibration_page(&fitted.reads, &warnings, &fitted.choice, &written)
    }
}

/// Shortens the canonical path of one of a model's files, so that it starts with the model's name.
fn name_in_model(file: &str, model: &Path) -> String {
    let model = model.canonicalize().unwrap_or_default();
    let folder = model.parent().unwrap_or(Path::new(""));
    match Path::new(file).strip_prefix(folder) {
        Ok(name) => name.display().to_string(),
        Err(_) => file.to_owned(),
    }
}
