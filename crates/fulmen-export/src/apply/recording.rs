//! Makes a refit's entry in the model's history.

use std::path::Path;

use fulmen_decision::Calibration;
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use fulmen_formats::time::Timestamp;

use super::edited_file::{EditedFile, relative_name};
use super::history::{CalibrationHistory, HistoryEntry, Refit};
use super::{CalibrationDestination, ChangedValue};

impl CalibrationDestination {
    /// The release or model whose history has this destination's refits. A release has one history,
    /// because every refit of an artifact changes its manifest too.
    pub(super) fn history_owner(&self) -> &Path {
        self.release.as_deref().unwrap_or(&self.path)
    }

    /// The artifact's path in its release, unless this is a whole release or is in none.
    pub(super) fn artifact(&self) -> Option<String> {
        let owner = self.history_owner();
        (owner != self.path).then(|| relative_name(owner, &self.path))
    }

    /// Adds the refit to the history, before its `files` are committed.
    pub(super) fn record(
        &self,
        applied: &Calibration,
        changes: &[ChangedValue],
        mut files: Vec<EditedFile>,
    ) -> Result<(), FormatError> {
        files.retain(|file| file.reversal.before.as_ref() != Some(&file.reversal.after));
        if files.is_empty() {
            return Ok(());
        }
        let owner = self.history_owner();
        let history = CalibrationHistory::open(owner)?;
        if self.holds_locations() {
            for file in &mut files {
                file.make_private(owner)?;
            }
        }
        let mut changes = changes.to_vec();
        for change in &mut changes {
            change.file = relative_name(owner, Path::new(&change.file));
        }
        let (_, replaced) = self.current();
        let refit = Refit {
            time: Timestamp::now(),
            artifact: self.artifact(),
            changes,
            applied: applied.to_stored(),
            replaced: replaced.unwrap_or_default().without_locations().to_stored(),
        };
        history.record(HistoryEntry { refit, files })
    }

    /// Whether a calibration here names a server or a path, as Fulmen 0.1.0 wrote them.
    fn holds_locations(&self) -> bool {
        self.stores
            .iter()
            .filter_map(|store| store.calibration.as_ref())
            .chain(&self.release_calibration)
            .any(|calibration| calibration.clone().without_locations() != *calibration)
    }
}
