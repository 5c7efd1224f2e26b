//! The `mmproj` file, from which llama.cpp and Fulmen take a GGUF model's vision tower.

use std::path::Path;

use fulmen_formats::{Encoding, TensorHeader, gguf};
use fulmen_models::{Mix, Precision, Recode, Storage};

use crate::{ExportError, Plan, Settings, Target};

/// Half precision, as H2O's, unless the release has an `F32` file.
fn mix(settings: &Settings) -> Mix {
    if settings
        .to
        .contains(&Target::Fixed(Precision::Gguf(Mix::F32)))
    {
        Mix::F32
    } else {
        Mix::F16
    }
}

/// The file's name, if a release with these settings needs one for its tower.
pub fn file_name(model: &str, settings: &Settings) -> Option<String> {
    let target = Target::Fixed(Precision::Gguf(mix(settings)));
    settings
        .to
        .iter()
        .any(Target::is_gguf)
        .then(|| format!("mmproj-{}", target.path(model, &target.to_string())))
}

impl Plan<'_> {
    /// Writes the file into `folder` if the release has one, and returns its name.
    pub(crate) fn write_mmproj(&self, folder: &Path) -> Result<Option<String>, ExportError> {
        let (Some(tower), Ok(sizing), Some(file)) = (
            &self.package.vision,
            self.package.prompter.sizing(),
            file_name(&self.decision.name, self.settings),
        ) else {
            return Ok(None);
        };
        let (mut keys, mix) = (tower.config.gguf_keys(&sizing), mix(self.settings));
        keys.set("general.name", self.decision.name.as_str());
        keys.set("general.file_type", mix.file_type());
        let headers = Vec::from_iter(tower.config.gguf_plan().into_iter().map(|(name, shape)| {
            // llama.cpp adds the position table to f32 values, and convolves the patch kernels apart.
            let is_halved = mix == Mix::F16 && shape.len() == 2 && !name.contains("position_embd");
            TensorHeader {
                encoding: if is_halved {
                    Encoding::F16
                } else {
                    Encoding::F32
                },
                name,
                shape,
            }
        }));
        gguf::write(&folder.join(&file), &keys, &headers, |at, out| {
            let TensorHeader { name, encoding, .. } = &headers[at];
            let (source, storage) = (tower.matrix(name).clone(), Storage::Plain(*encoding));
            Recode {
                name,
                source,
                adapter: None,
                storage,
                gguf: None,
                importance: None,
            }
            .write(out)
            .map(drop)
        })?;
        Ok(Some(file))
    }
}
