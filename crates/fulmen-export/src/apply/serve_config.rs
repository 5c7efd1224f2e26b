//! Writes temperatures into H2O's `serve_config.json` and `serve_config_two_way.json`, and leaves
//! every other byte of those files as it is.
//!
//! The values for two-way (bidirectional) attention are either in the second file, or in a
//! `two_way` block of the first.

use std::path::Path;

use fulmen_decision::{AttentionMode, Calibration, QuestionType, ServeConfig, Temperatures};
use fulmen_formats::{FormatError, JsonText, text};
use serde_json::json;

use super::edit::{CalibrationUpdate, FileEdit};

/// The JSON paths of one attention mode's values.
struct TemperaturePaths {
    by_type: &'static [&'static str],
    noul_floor: &'static [&'static str],
    image: &'static [&'static str],
}

const TOP_LEVEL: TemperaturePaths = TemperaturePaths {
    by_type: &["temperature"],
    noul_floor: &["noul_floor"],
    image: &["image", "temperature"],
};
const TWO_WAY_BLOCK: TemperaturePaths = TemperaturePaths {
    by_type: &["two_way", "temperature"],
    noul_floor: &["two_way", "noul_floor"],
    image: &["two_way", "image_temperature"],
};

/// The text of a model's one or two config files.
pub(super) struct ServeConfigFiles {
    main: JsonText,
    two_way: Option<JsonText>,
}

impl ServeConfigFiles {
    /// Opens the `serve_config.json` at `path`, and the two-way file if one is beside it.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let main = JsonText::open(path)?;
        let two_way_path = path.with_file_name(ServeConfig::TWO_WAY_FILE);
        let two_way = if two_way_path.exists() {
            Some(JsonText::open(&two_way_path)?)
        } else {
            None
        };
        Ok(Self { main, two_way })
    }

    pub fn model_name(&self) -> String {
        self.main
            .get(&["model"])
            .as_str()
            .unwrap_or_default()
            .into()
    }

    /// The calibration that the files' current text describes.
    pub fn calibration(&self) -> Result<Calibration, FormatError> {
        let main = parse(&self.main)?;
        let two_way = self.two_way.as_ref().map(parse).transpose()?;
        let calibration = main.calibration(two_way.as_ref());
        calibration.validate(&self.main.path)?;
        Ok(calibration)
    }

    /// Works out the edits that give the files the `wanted` calibration.
    pub fn update(
        mut self,
        wanted: &Calibration,
    ) -> Result<CalibrationUpdate<'static>, FormatError> {
        let before = self.calibration()?;
        let main_text_before = self.main.text.clone();
        let two_way_text_before = self.two_way.as_ref().map(|file| file.text.clone());
        set_changed_values(&mut self.main, &TOP_LEVEL, &before.causal, &wanted.causal);

        // A two-way block inherits what it lacks from the one-way values, so the edit above may
        // have changed the two-way values too, and they are read again. A config without two-way
        // values gets none, because adding them would turn two-way attention on.
        if let Some(current) = self.calibration()?.bidirectional {
            let wanted_two_way = wanted
                .bidirectional
                .as_ref()
                .unwrap_or(before.for_mode(AttentionMode::Bidirectional));
            match &mut self.two_way {
                Some(file) => set_changed_values(file, &TOP_LEVEL, &current, wanted_two_way),
                None => {
                    set_changed_values(&mut self.main, &TWO_WAY_BLOCK, &current, wanted_two_way)
                }
            }
        }

        let stored = self.calibration()?;
        let mut edits = Vec::new();
        if self.main.text != main_text_before {
            edits.push(FileEdit::Text {
                path: self.main.path,
                text: self.main.text,
            });
        }
        if let Some(file) = self.two_way
            && Some(&file.text) != two_way_text_before.as_ref()
        {
            edits.push(FileEdit::Text {
                path: file.path,
                text: file.text,
            });
        }
        Ok(CalibrationUpdate { edits, stored })
    }
}

fn parse(file: &JsonText) -> Result<ServeConfig, FormatError> {
    let root = file.get(&[]);
    text::from_value(&root).map_err(|reason| FormatError::invalid(&file.path, reason))
}

/// Writes each value of `wanted` that differs from `current`.
fn set_changed_values(
    file: &mut JsonText,
    paths: &TemperaturePaths,
    current: &Temperatures,
    wanted: &Temperatures,
) {
    for kind in QuestionType::ALL {
        if current.of_type(kind) == wanted.of_type(kind) {
            continue;
        }
        if file.get(paths.by_type).is_object() {
            let path = [paths.by_type, &[kind.name()]].concat();
            file.set(&path, json!(wanted.of_type(kind)));
        } else {
            // The file has one temperature for all types, or none. It gets one for each type.
            file.set(paths.by_type, json!(wanted.by_type()));
        }
    }
    if current.noul_floor != wanted.noul_floor {
        file.set(paths.noul_floor, json!(wanted.noul_floor));
    }
    // A config without an `image` block refuses images, so none may be added.
    if let Some(temperature) = wanted.image
        && current.image != wanted.image
        && file.get(&["image"]).is_object()
    {
        file.set(paths.image, json!(temperature));
    }
}
