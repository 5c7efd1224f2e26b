//! Loads a model's weights from its files onto a device.
//!
//! The *vision tower* is the model's image encoder.

use std::sync::Arc;

use fulmen_kernels::Ops;
use fulmen_loader::{ConvertedMatrices, ModelFiles};
use fulmen_models::{TextModel, VisionTower};

use crate::engine::Engine;
use crate::images::ImageEncoder;

/// Loads the text model onto a device as it is stored, with its adapter frozen.
pub fn load_text_model(files: &ModelFiles, ops: &Ops) -> TextModel {
    load_converted_text_model(files, &ConvertedMatrices::new(), ops)
}

/// Loads the text model onto a device, with `replacements` in place of the stored matrices.
pub fn load_converted_text_model(
    files: &ModelFiles,
    replacements: &ConvertedMatrices,
    ops: &Ops,
) -> TextModel {
    let mut checkpoint = files.checkpoint.clone();
    for (name, matrix) in replacements {
        checkpoint.replace(name, matrix.clone());
    }
    let mut model = TextModel::load(&checkpoint, ops);
    if let Some((adapter, _)) = &files.adapter {
        // The replacements have the adapter merged in, so they get no LoRA branch.
        let mut unmerged = adapter.clone();
        unmerged
            .pairs
            .retain(|module, _| !replacements.contains_key(&format!("{module}.weight")));
        // `false` keeps the adapter frozen.
        model.attach(&unmerged, false);
    }
    model
}

/// Loads the vision tower onto a device. A model without one gets an encoder for text alone.
pub fn load_image_encoder(files: &ModelFiles, ops: &Ops) -> Arc<ImageEncoder> {
    let tower = files
        .vision
        .as_ref()
        .map(|weights| VisionTower::load(weights, ops));
    Arc::new(ImageEncoder::new(tower))
}

/// Loads the whole model onto a device as it is stored, and prefills its system-prompt prefix.
pub fn load_engine(files: &ModelFiles, ops: &Ops) -> Engine {
    Engine::new(
        load_text_model(files, ops),
        load_image_encoder(files, ops),
        files.prompter.system_prefix().to_vec(),
    )
    .with_mapped_files(&files.mapped_files)
}
