//! `calibrate --apply`: writes a calibration into an existing model, and keeps what it
//! replaces in the model's history, from which `calibrate --undo` restores it.
//!
//! A *store* is a file that holds a model's calibration. A *stock copy* is a GGUF artifact without
//! the *decision keys* (the prompt template, label tokens and temperatures in its metadata), so it
//! loads as an ordinary language model. Such a copy has no temperatures, and is skipped.

mod diff;
mod edit;
mod edited_file;
mod history;
mod manifests;
mod output;
mod pairing;
mod recording;
mod refusal;
mod serve_config;
mod store;
mod thresholds;
mod undo;

use std::path::{Path, PathBuf};

use fulmen_data::LevelNames;
use fulmen_decision::{Calibration, DecisionFile, ServeConfig};
use fulmen_formats::{FormatError, IoContext, Manifest, finish_interrupted_commit, text};
use fulmen_loader::{ModelFiles, ModelOverrides, ModelSource, first_part_in, is_in_hub_cache};
use serde::{Deserialize, Serialize};

use crate::error::ExportError;
use crate::target::STOCK_PREFIX;
use edit::FileEdit;
use edited_file::{EditedFile, FileRole};
pub use history::{CalibrationHistory, Refit};
use manifests::ChangedStore;
use output::ApplyOutput;
use refusal::ApplyRefusal;
use store::CalibrationStore;
use thresholds::ThresholdUse;
pub use undo::UndoReport;

/// The files that store the temperatures of a model, or of all the artifacts of a release.
pub struct CalibrationDestination {
    /// Never empty. The first is the one that Fulmen reads.
    stores: Vec<CalibrationStore>,
    /// The folder of the Fulmen release whose manifest lists the files, if one does.
    release: Option<PathBuf>,
    /// The calibration in the manifest, if the destination is the whole release.
    release_calibration: Option<Calibration>,
    /// The GGUF file or the folder that was named, as a canonical path.
    path: PathBuf,
    /// `None` if the files are only read.
    output: Option<ApplyOutput>,
}

/// One value of a calibration that is changed in one file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ChangedValue {
    /// The file's path.
    pub file: String,
    /// The value's name, such as `choice` or `two-way noul_floor`.
    pub key: String,
    /// `None` if the file had no such value.
    pub before: Option<f64>,
    /// `None` if the value is removed.
    pub after: Option<f64>,
}

impl ChangedValue {
    /// The value's name for people. It has the name of a score's level where `key` has its index.
    pub fn name(&self, levels: &LevelNames) -> String {
        diff::with_level_name(&self.key, levels).unwrap_or_else(|| self.key.clone())
    }
}

/// What applying a calibration did, or would do.
#[derive(Debug, Default, Serialize)]
pub struct ApplyReport {
    /// The values that change.
    pub changes: Vec<ChangedValue>,
    /// The files that are replaced, in order.
    pub files: Vec<String>,
    /// Warnings for the user.
    pub notices: Vec<String>,
}

impl CalibrationDestination {
    /// Opens a GGUF file, a model's or a release's folder, or a config file in a model's folder. A
    /// folder need not contain the weights. Unless this is a `dry_run`, no other command can write
    /// to the model until the result is dropped. `overrides` says how the user opens a model.
    pub fn open(
        given: &Path,
        overrides: &ModelOverrides,
        dry_run: bool,
    ) -> Result<Self, ExportError> {
        // A release is at most two folders above one of its files.
        for folder in std::path::absolute(given)
            .reading(given)?
            .ancestors()
            .take(3)
        {
            finish_interrupted_commit(folder)?;
        }
        if !given.exists() || is_in_hub_cache(given) {
            return Err(FormatError::invalid(given, ApplyRefusal::NotOwnPath).into());
        }
        let found = Self::find(given, overrides)?;
        if dry_run {
            return Ok(found);
        }
        let stores: Vec<PathBuf> = found
            .stores
            .iter()
            .map(|store| store.path.clone())
            .collect();
        let output = ApplyOutput::claim(&found.path, found.release.as_deref(), &stores)?;
        // Another command may have changed the files before they were claimed.
        Ok(Self {
            output: Some(output),
            ..Self::find(given, overrides)?
        })
    }

    /// Reads the calibration of any path that [`open`](Self::open) takes, or of one in the hub's
    /// cache.
    pub fn calibration_of(given: &Path) -> Result<Option<Calibration>, ExportError> {
        Ok(Self::find(given, &ModelOverrides::default())?
            .stores
            .swap_remove(0)
            .calibration)
    }

    fn find(given: &Path, overrides: &ModelOverrides) -> Result<Self, ExportError> {
        let config_files = [
            DecisionFile::FILE,
            ServeConfig::FILE,
            ServeConfig::TWO_WAY_FILE,
        ];
        let is_config = config_files.iter().any(|name| given.ends_with(name));
        let given = std::path::absolute(given).reading(given)?;
        // A config file stands for the folder that it is in.
        let model = match given.parent() {
            Some(folder) if is_config => folder.to_owned(),
            // The first part of a split model has all of its keys.
            _ => first_part_in(&given)?.unwrap_or_else(|| given.clone()),
        };
        let path = model.canonicalize().reading(&given)?;
        if Manifest::is_in(&path) {
            return Self::of_release(path, &given, overrides);
        }
        let release = ModelSource::release_of(&path)?.map(|release| release.folder);
        Ok(Self {
            stores: CalibrationStore::all_in(&path, overrides)?,
            release,
            release_calibration: None,
            path,
            output: None,
        })
    }

    /// The destination for every artifact of the release in `folder`, which the user named `given`.
    fn of_release(
        folder: PathBuf,
        given: &Path,
        overrides: &ModelOverrides,
    ) -> Result<Self, ExportError> {
        let manifest = Manifest::open(&folder)?;
        let mut stores = Vec::new();
        for artifact in &manifest.artifacts {
            if artifact.target.starts_with(STOCK_PREFIX) {
                continue;
            }
            let model = folder.join(&artifact.path);
            if !model.exists() {
                return Err(FormatError::invalid(&model, ApplyRefusal::MissingArtifact).into());
            }
            stores.extend(CalibrationStore::all_in(&model, overrides)?);
        }
        if stores.is_empty() {
            return Err(FormatError::invalid(given, ApplyRefusal::OnlyStockCopies).into());
        }
        let calibration: Calibration = text::from_value(&manifest.calibration)
            .map_err(|reason| FormatError::invalid(&folder.join(Manifest::FILE), reason))?;
        Ok(Self {
            stores,
            release: Some(folder.clone()),
            release_calibration: Some(calibration),
            path: folder,
            output: None,
        })
    }

    /// The model's name, and the calibration that it has now.
    pub fn current(&self) -> (&str, Option<Calibration>) {
        let first = &self.stores[0];
        let calibration = self
            .release_calibration
            .as_ref()
            .or(first.calibration.as_ref());
        (&first.model_name, calibration.cloned())
    }

    /// The names of the levels that the model was trained on. They only make messages clearer, so a
    /// model that cannot be opened has none.
    pub fn level_names(&self) -> LevelNames {
        let store = &self.stores[0];
        let decision = if store.is_gguf() {
            let model_files = ModelFiles::open_path(&store.path).ok();
            model_files.map(|model_files| model_files.decision)
        } else {
            DecisionFile::open(&store.model().join(DecisionFile::FILE)).ok()
        };
        LevelNames::of_trained(&decision.map(|file| file.questions).unwrap_or_default())
    }

    /// Whether every file can store bands, which are temperatures for certain numbers of options.
    /// H2O's configs cannot.
    pub fn supports_bands(&self) -> bool {
        self.stores
            .iter()
            .all(|store| !store.path.ends_with(ServeConfig::FILE))
    }

    /// Writes `calibration` into every file, or in a dry run only reports what would change.
    ///
    /// `is_refit` says that `calibration` was fitted starting from the model's present one. Each
    /// file then takes only the values that differ from the [`current`](Self::current) ones, and
    /// otherwise keeps its own. A file that takes [new thresholds](Self::offer_thresholds) takes
    /// all values.
    pub fn apply(
        &self,
        calibration: &Calibration,
        is_refit: bool,
    ) -> Result<ApplyReport, ExportError> {
        let calibration = &calibration.clone().without_locations();
        let (_, current) = self.current();
        let current = current.unwrap_or_default();
        let mut report = ApplyReport::default();
        let mut edits = Vec::new();
        let mut changed_stores = Vec::new();
        for store in &self.stores {
            let mut offered = calibration.clone();
            if store.threshold_use == ThresholdUse::Refused {
                offered.withdraw_thresholds();
                report.notices.push(format!(
                    "{} does not get the thresholds, which were tested on other weights",
                    store.path.display()
                ));
            }
            let wanted = match &store.calibration {
                Some(own) if is_refit && store.threshold_use != ThresholdUse::Taken => {
                    let mut changed = diff::with_changes(own, &current, &offered);
                    // Without promises that say so, the card would give it the release's thresholds.
                    if store.threshold_use == ThresholdUse::Refused
                        && changed.promises().next().is_none()
                    {
                        for (values, offered) in changed.modes_mut().zip(offered.modes()) {
                            values.thresholds = offered.thresholds.clone();
                        }
                    }
                    changed
                }
                _ => offered,
            };
            let update = store.update(&wanted)?;
            let lost = diff::lost_values(&wanted, &update.stored);
            if !lost.is_empty() {
                let file = store.path.display();
                report
                    .notices
                    .push(format!("{file} has no place for: {}", lost.join(", ")));
            }
            if store.is_gguf() {
                let ignored = diff::ignored_by_llama_server(&update.stored);
                if !ignored.is_empty() {
                    let file = store.path.display();
                    let names = ignored.join(", ");
                    report.notices.push(format!(
                        "{file}: only Fulmen, and not llama-server, applies: {names}"
                    ));
                }
            }
            let changes = list_changes(store, &update.stored);
            if !changes.is_empty() || pairing::names_another_model(store, &update.stored) {
                report.changes.extend(changes);
                edits.extend(update.edits);
                changed_stores.push(ChangedStore {
                    path: &store.path,
                    is_gguf: store.is_gguf(),
                    calibration: update.stored,
                });
            }
        }
        for edit in &edits {
            report.files.push(edit.path().display().to_string());
        }
        if let Some(output) = &self.output
            && !edits.is_empty()
        {
            self.commit(output, &edits, &changed_stores, calibration, &mut report)?;
        }
        Ok(report)
    }

    /// Makes the `edits`, and updates the manifests that list their files. All of them change
    /// together, after the refit has entered the model's history.
    fn commit(
        &self,
        output: &ApplyOutput,
        edits: &[FileEdit],
        changed_stores: &[ChangedStore],
        calibration: &Calibration,
        report: &mut ApplyReport,
    ) -> Result<(), ExportError> {
        let mut staged = Vec::new();
        let mut edited_files = Vec::new();
        let mut keep_replaced = |edit: &FileEdit, role: FileRole| -> Result<(), FormatError> {
            let owner = self.history_owner();
            edited_files.push(EditedFile::new(owner, edit.path(), role, edit.reversal()?));
            Ok(())
        };
        for edit in edits {
            keep_replaced(edit, FileRole::Calibration)?;
            if let FileEdit::Gguf { path, .. } = edit {
                report.notices.extend(pairing::keep_file_hash(path));
            }
            staged.push(edit.stage(output)?);
        }
        let mut manifest_edits = manifests::update_h2o(&staged)?;
        if let Some(release) = &self.release {
            let is_whole_release = self.release_calibration.is_some();
            manifest_edits.extend(manifests::update_release(
                release,
                &staged,
                changed_stores,
                is_whole_release.then_some(calibration),
                &mut report.notices,
            )?);
        }
        for edit in manifest_edits {
            keep_replaced(&edit, FileRole::of_description(edit.path()))?;
            report.files.push(edit.path().display().to_string());
            staged.push(edit.stage(output)?);
        }
        output.check_held()?;
        self.record(calibration, &report.changes, edited_files)?;
        output.commit(staged)?;
        Ok(())
    }
}

/// The values that differ between a store's present calibration and `updated`.
fn list_changes(store: &CalibrationStore, updated: &Calibration) -> Vec<ChangedValue> {
    let before = store
        .calibration
        .as_ref()
        .map(diff::named_values)
        .unwrap_or_default();
    let after = diff::named_values(updated);
    let added_keys = after.keys().filter(|key| !before.contains_key(*key));
    before
        .keys()
        .chain(added_keys)
        .map(|key| ChangedValue {
            file: store.path.display().to_string(),
            key: key.clone(),
            before: before.get(key).copied(),
            after: after.get(key).copied(),
        })
        .filter(|change| change.before != change.after)
        .collect()
}
