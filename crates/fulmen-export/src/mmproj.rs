//! Writes the `mmproj` file, from which llama.cpp and Fulmen load a GGUF model's vision tower.
//!
//! The *vision tower* is the model's image encoder. A *mix* is llama.cpp's rule for which type each
//! tensor gets.

use std::path::Path;

use fulmen_formats::{Encoding, TensorHeader, gguf};
use fulmen_loader::LoadError;
use fulmen_models::{GgufMix, KeptUpdate, Precision};

use crate::error::ExportError;
use crate::plan::ExportPlan;
use crate::settings::ExportSettings;
use crate::target::ExportTarget;

/// The tower is `F16`, as in H2O's releases, unless the release has an `F32` model.
fn tower_mix(settings: &ExportSettings) -> GgufMix {
    let f32_target = ExportTarget::Fixed(Precision::Gguf(GgufMix::F32));
    if settings.to.contains(&f32_target) {
        GgufMix::F32
    } else {
        GgufMix::F16
    }
}

fn tensor_encoding(mix: GgufMix, name: &str, shape: &[usize]) -> Encoding {
    // Only the linear layers are `F16`. llama.cpp adds the position embeddings to `f32` values, and
    // runs the patch kernels, which have more than two dimensions, as a separate convolution.
    let is_linear = shape.len() == 2 && !name.contains("position_embd");
    if mix == GgufMix::F16 && is_linear {
        Encoding::F16
    } else {
        Encoding::F32
    }
}

/// The name of the `mmproj` file, or `None` if the release has no GGUF model that could use one.
pub fn file_name(model_name: &str, settings: &ExportSettings) -> Option<String> {
    if !settings.has_gguf_target() {
        return None;
    }
    let target = ExportTarget::Fixed(Precision::Gguf(tower_mix(settings)));
    Some(format!(
        "mmproj-{}",
        target.artifact_path(model_name, &target.to_string())
    ))
}

/// Writes the `mmproj` file into `folder` if the release needs one, and returns its name.
pub fn write(plan: &ExportPlan, folder: &Path) -> Result<Option<String>, ExportError> {
    let Some(tower) = &plan.model_files.vision else {
        return Ok(None);
    };
    let Ok(sizing) = plan.model_files.prompter.sizing() else {
        return Ok(None);
    };
    let Some(file) = file_name(&plan.decision.name, plan.settings) else {
        return Ok(None);
    };

    let mix = tower_mix(plan.settings);
    let mut metadata = tower.config.gguf_keys(&sizing);
    metadata.set("general.name", plan.decision.name.as_str());
    metadata.set("general.file_type", mix.file_type());
    let mut headers = Vec::new();
    for (name, shape) in tower.config.gguf_plan() {
        let encoding = tensor_encoding(mix, &name, &shape);
        headers.push(TensorHeader {
            name,
            encoding,
            shape,
        });
    }
    let adapter = plan
        .model_files
        .adapter
        .as_ref()
        .map(|(adapter, _)| adapter);
    let mut kept_update = KeptUpdate::default();
    gguf::write(&folder.join(&file), &metadata, &headers, |index, out| {
        let header: &TensorHeader = &headers[index];
        let recode = tower.recode(&header.name, header.encoding, adapter);
        kept_update += recode.write(out)?.kept_update;
        Ok(())
    })?;
    if let Some(kept_share) = kept_update.refused_share() {
        let error = LoadError::UpdateLost {
            format: "a vision tower in F16".into(),
            kept_share,
            remedy: Precision::Gguf(GgufMix::F32),
        };
        return Err(error.into());
    }
    Ok(Some(file))
}
