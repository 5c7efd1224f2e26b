//! `calibrate --undo`: restores the bytes that a model's latest refit replaced.

use std::fs;
use std::path::{Path, PathBuf};

use fulmen_decision::ServeConfig;
use fulmen_formats::manifest::FileListing;
use fulmen_formats::{FormatError, IoContext, Manifest, SharedBytes, StagedFile};

use super::edited_file::{EditedFile, FileRole, FileState, path_of};
use super::history::{CalibrationHistory, HistoryEntry, Refit};
use super::output::ApplyOutput;
use super::refusal::ApplyRefusal;
use super::{ApplyReport, CalibrationDestination, ChangedValue, manifests};
use crate::card::CARD_FILES;
use crate::error::ExportError;

/// What undoing a refit did, or would do.
pub struct UndoReport {
    /// The refit, as the history had it.
    pub refit: Refit,
    /// The values and files that change back.
    pub restored: ApplyReport,
}

/// A file that is still as the refit left it.
struct RestorableFile<'a> {
    path: PathBuf,
    edited: &'a EditedFile,
    content: SharedBytes,
}

impl CalibrationDestination {
    /// Restores what the latest refit replaced, and takes that refit out of the history. A dry run
    /// only reports what would change.
    pub fn undo(&self) -> Result<UndoReport, ExportError> {
        let mut history = CalibrationHistory::open(self.history_owner())?;
        let Some(entry) = history.take_latest() else {
            let history = history.path();
            let refusal = ApplyRefusal::NothingToUndo { history };
            return Err(FormatError::invalid(&self.path, refusal).into());
        };
        self.check_covers(&entry.refit)?;

        let mut report = ApplyReport::default();
        let files = self.restorable_files(&entry, &history.path(), &mut report.notices)?;
        if files.is_empty() {
            report.notices.push(format!(
                "the files are already as they were before the refit of {}; undo again for the \
                 refit before it",
                entry.refit.time
            ));
        } else {
            report.changes = self.reversed_changes(&entry.refit);
        }
        for file in &files {
            report.files.push(file.path.display().to_string());
        }
        if let Some(output) = &self.output {
            self.restore(output, &files, &history.path(), &mut report)?;
            history.save()?;
        }
        Ok(UndoReport {
            refit: entry.refit,
            restored: report,
        })
    }

    /// Fails if this is one artifact of a release, and `refit` was applied to anything else.
    fn check_covers(&self, refit: &Refit) -> Result<(), FormatError> {
        let artifact = self.artifact();
        if artifact.is_none() || artifact == refit.artifact {
            return Ok(());
        }
        let name = refit.artifact.as_deref().unwrap_or_default();
        let target = path_of(self.history_owner(), name);
        let refusal = ApplyRefusal::LaterRefit { target };
        Err(FormatError::invalid(&self.path, refusal))
    }

    fn reversed_changes(&self, refit: &Refit) -> Vec<ChangedValue> {
        let mut changes = refit.changes.clone();
        for change in &mut changes {
            let path = path_of(self.history_owner(), &change.file);
            change.file = path.display().to_string();
            std::mem::swap(&mut change.before, &mut change.after);
        }
        changes
    }

    /// The files of `entry` that are to be restored. Fails if that would lose a later change.
    fn restorable_files<'a>(
        &self,
        entry: &'a HistoryEntry,
        history: &Path,
        notices: &mut Vec<String>,
    ) -> Result<Vec<RestorableFile<'a>>, FormatError> {
        let owner = self.history_owner();
        let editable = self.editable_files();
        let mut files = Vec::new();
        for edited in &entry.files {
            let path = edited.path(owner);
            // A history may come with a download, and must not reach any other file.
            let state = if editable.contains(&path) {
                edited.state(owner)?
            } else {
                FileState::Other
            };
            match state {
                FileState::AsApplied(content) => files.push(RestorableFile {
                    path,
                    edited,
                    content,
                }),
                FileState::Other if edited.role.is_essential() => {
                    let history = history.into();
                    let refusal = ApplyRefusal::ChangedSinceRefit { history };
                    return Err(FormatError::invalid(&path, refusal));
                }
                FileState::Other if edited.role == FileRole::ModelCard => notices.push(format!(
                    "{} has been edited, so it stays, with the temperatures of the refit",
                    path.display()
                )),
                FileState::Other | FileState::AsBefore => {}
            }
        }
        Ok(files)
    }

    /// Every file that a refit of this destination can change.
    fn editable_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for store in &self.stores {
            files.push(store.path.clone());
            if store.path.ends_with(ServeConfig::FILE) {
                files.push(store.path.with_file_name(ServeConfig::TWO_WAY_FILE));
            }
            let folders = store.path.ancestors().skip(1).take(2);
            files.extend(folders.filter_map(FileListing::find_h2o));
        }
        if let Some(release) = &self.release {
            files.push(release.join(Manifest::FILE));
            files.extend(CARD_FILES.map(|card| release.join(card)));
        }
        files
    }

    /// Swaps the earlier versions of all `files` in together.
    fn restore(
        &self,
        output: &ApplyOutput,
        files: &[RestorableFile],
        history: &Path,
        report: &mut ApplyReport,
    ) -> Result<(), FormatError> {
        let mut staged = Vec::new();
        let mut created = Vec::new();
        for file in files {
            if file.edited.reversal.before.is_some() {
                staged.push(self.stage_earlier_version(output, file, history)?);
            } else {
                created.push(&file.path);
            }
        }
        // H2O's manifest may have changed since, by the refit of another model that it lists.
        for edit in manifests::update_h2o(&staged)? {
            if staged.iter().all(|file| file.target() != edit.path()) {
                report.files.push(edit.path().display().to_string());
                staged.push(edit.stage(output)?);
            }
        }
        output.check_held()?;
        if !staged.is_empty() {
            output.commit(staged)?;
        }
        for path in created {
            fs::remove_file(path).writing(path)?;
        }
        Ok(())
    }

    fn stage_earlier_version(
        &self,
        output: &ApplyOutput,
        file: &RestorableFile,
        history: &Path,
    ) -> Result<StagedFile, FormatError> {
        let reversal = file.edited.whole_reversal(self.history_owner())?;
        let Some(restored) = reversal.restore(&file.content) else {
            return Err(FormatError::invalid(history, ApplyRefusal::DamagedHistory));
        };
        let staged = output.stage(&file.path, |out| {
            out.write_all(&restored.head)?;
            out.write_all(restored.tail)
        });
        file.content.check()?;
        staged
    }
}
