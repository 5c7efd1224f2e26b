//! A recipe: the model, the data and the settings of a run.

use std::path::{Path, PathBuf};

use fulmen_calibrate::FitOptions;
use fulmen_formats::{FormatError, text, with_suggestion};
use fulmen_train::Settings;
use serde::Deserialize;

/// Paths in the file are relative to it; here they have been resolved.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub model: Option<String>,
    pub contract: Option<String>,
    pub calibration: Option<PathBuf>,
    #[serde(default)]
    pub data: DataFiles,
    #[serde(default)]
    pub train: Settings,
    #[serde(default)]
    pub calibrate: FitOptions,
    #[serde(default)]
    pub export: fulmen_export::Settings,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataFiles {
    pub train: Option<PathBuf>,
    pub replay: Option<PathBuf>,
    pub validation: Option<PathBuf>,
    pub calibration: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub questions: Option<PathBuf>,
    #[serde(default)]
    pub skip_bad: bool,
}

impl Recipe {
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let mut recipe: Self = toml::from_str(&text::read(path)?)
            .map_err(|error| FormatError::invalid(path, with_suggestion(error)))?;
        recipe
            .train
            .validate()
            .map_err(|reason| FormatError::invalid(path, reason))?;
        recipe
            .export
            .validate()
            .map_err(|reason| FormatError::invalid(path, reason))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let DataFiles {
            train,
            replay,
            validation,
            calibration,
            test,
            questions,
            ..
        } = &mut recipe.data;
        for file in [
            train,
            replay,
            validation,
            calibration,
            test,
            questions,
            &mut recipe.calibration,
            &mut recipe.export.imatrix,
            &mut recipe.export.card,
        ]
        .into_iter()
        .flatten()
        {
            *file = folder.join(&file);
        }
        // These may instead be a hub id and a built-in name.
        for name in [&mut recipe.model, &mut recipe.contract]
            .into_iter()
            .flatten()
        {
            if folder.join(&name).exists() {
                *name = folder.join(&name).display().to_string();
            }
        }
        Ok(recipe)
    }
}
