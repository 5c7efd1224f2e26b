//! A recipe: the TOML file that names the model, the data and the settings of each stage of a run.

use std::path::{Path, PathBuf};

use anyhow::Context;
use fulmen_calibrate::FitOptions;
use fulmen_data::TextEncoding;
use fulmen_formats::{FormatError, text, with_suggestion};
use fulmen_train::TrainingSettings;
use serde::Deserialize;

/// The content of a recipe. Paths in the file are relative to the recipe's folder, and
/// [`Recipe::open`] resolves them.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// A path or a hub id.
    pub model: Option<String>,
    /// How the model is prompted: a contract file, or the name of a built-in contract.
    pub contract: Option<String>,
    /// A file of temperatures to use instead of the model's own. `data.calibration` is a file of
    /// rows instead.
    pub calibration: Option<PathBuf>,
    /// The model's unknown keys that are to be ignored.
    #[serde(default)]
    pub ignore_keys: Vec<String>,
    #[serde(default)]
    pub data: DataFiles,
    #[serde(default)]
    pub train: TrainingSettings,
    #[serde(default)]
    pub calibrate: FitOptions,
    #[serde(default)]
    pub export: fulmen_export::ExportSettings,
}

/// A recipe's `[data]` table, which names the files of labelled rows.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataFiles {
    pub train: Option<PathBuf>,
    /// Earlier training rows to mix in, so that the model does not forget them.
    pub replay: Option<PathBuf>,
    /// The rows that are scored during training, to choose the best step.
    pub validation: Option<PathBuf>,
    /// The rows on which the temperatures are fitted, and the export's quantization is tuned.
    pub calibration: Option<PathBuf>,
    /// The rows on which the release is scored and checked.
    pub test: Option<PathBuf>,
    /// The questions for rows that do not contain their own, such as those of a CSV file.
    pub questions: Option<PathBuf>,
    /// The sheet to read from each workbook.
    pub sheet: Option<String>,
    /// The encoding of the text files that have no byte-order mark.
    pub encoding: Option<TextEncoding>,
    /// Whether bad lines are skipped, instead of stopping the command.
    #[serde(default)]
    pub skip_bad: bool,
}

impl Recipe {
    /// Reads and validates a recipe.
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
        recipe.resolve_paths(path.parent().unwrap_or(Path::new("")));
        Ok(recipe)
    }

    /// Reads the recipe at `path`, or returns an empty recipe if there is no path.
    pub fn open_or_default(path: Option<&Path>) -> Result<Self, FormatError> {
        match path {
            Some(path) => Self::open(path),
            None => Ok(Self::default()),
        }
    }

    /// The model that the flag `--model` names, or else the recipe.
    pub fn choose_model(&self, flag: Option<&str>) -> anyhow::Result<String> {
        let model = flag.or(self.model.as_deref());
        let model = model.context("the recipe names no model; pass --model")?;
        Ok(model.to_owned())
    }

    /// Joins each relative path to the recipe's `folder`.
    fn resolve_paths(&mut self, folder: &Path) {
        let paths = [
            &mut self.data.train,
            &mut self.data.replay,
            &mut self.data.validation,
            &mut self.data.calibration,
            &mut self.data.test,
            &mut self.data.questions,
            &mut self.calibration,
            &mut self.export.imatrix,
            &mut self.export.card,
        ];
        for path in paths.into_iter().flatten() {
            *path = folder.join(&path);
        }
        // The model may be a hub id and the contract a built-in name, so each of them counts as a
        // path only if that path exists.
        for name in [&mut self.model, &mut self.contract].into_iter().flatten() {
            let path = folder.join(&name);
            if path.exists() {
                *name = path.display().to_string();
            }
        }
    }
}
