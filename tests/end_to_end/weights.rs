//! Making and changing checkpoints.

use std::path::Path;

use fulmen_formats::{Encoding, Matrix, StoredTensor, TensorHeader, safetensors};
use fulmen_models::{FolderConfig, text_name};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::support::*;

/// The last layers of the vision towers, whose outputs are as wide as the text model.
const TOWER_OUTPUTS: [&str; 2] = ["merger.linear_fc2.", "embed_vision.embedding_projection."];

/// Writes named tensors to a safetensors file.
pub fn write_weights(path: &str, tensors: &[(String, StoredTensor)]) {
    let header = |(name, tensor): &(String, StoredTensor)| TensorHeader {
        name: name.clone(),
        encoding: tensor.encoding(),
        shape: tensor.shape().into(),
    };
    let headers: Vec<_> = tensors.iter().map(header).collect();
    safetensors::write(Path::new(path), &headers, |index, out| {
        out.write_all(tensors[index].1.bytes())
    })
    .unwrap();
}

/// The named tensors of a safetensors file.
pub fn weights_of(file: &str) -> Vec<(String, StoredTensor)> {
    safetensors::open(Path::new(file))
        .unwrap()
        .into_iter()
        .collect()
}

/// A tensor's values, decoded to `f32`.
pub fn values_of(tensor: &StoredTensor) -> Vec<f32> {
    Matrix::from(tensor.clone()).to_f32()
}

/// Rewrites the tensors of a checkpoint.
pub fn edit_weights(folder: &str, change: impl FnOnce(&mut Vec<(String, StoredTensor)>)) {
    let file = format!("{folder}/model.safetensors");
    let mut tensors = weights_of(&file);
    change(&mut tensors);
    write_weights(&file, &tensors);
}

/// Replaces the values of the first tensor whose name contains `name_part`, and stores it in BF16.
pub fn edit_tensor(folder: &str, name_part: &str, change: impl FnOnce(&mut [f32])) {
    edit_weights(folder, |tensors| {
        let (_, tensor) = tensors
            .iter_mut()
            .find(|(name, _)| name.contains(name_part))
            .unwrap();
        let mut values = values_of(tensor);
        change(&mut values);
        *tensor = StoredTensor::encode(Encoding::BF16, tensor.shape().into(), &values);
    });
}

/// Writes a checkpoint with random weights to the folder `wide`, and returns its path.
///
/// Its matrices' rows are multiples of 256 long, as the block quantization formats need. `change`
/// can edit its config first.
pub fn wide_model(
    scratch: &Scratch,
    architecture: &str,
    change: impl FnOnce(&mut Value),
) -> String {
    let folder = scratch.copy(architecture, "wide");
    let mut config = read_json(&fixture(&format!("codecs/{architecture}-wide.config.json")));
    change(&mut config);
    let config_path = scratch.write("wide/config.json", config.to_string());
    let config = FolderConfig::open(Path::new(&config_path)).unwrap().model;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    edit_weights(&folder, |tensors| {
        // The text model's tensors are replaced, and the others, such as the vision tower's, stay.
        tensors.retain(|(name, _)| text_name(name).is_none() && name != "lm_head.weight");
        for (name, tensor) in tensors.iter_mut() {
            if TOWER_OUTPUTS.iter().any(|part| name.contains(part)) {
                let mut shape = tensor.shape().to_vec();
                shape[0] = config.hidden_size;
                let repeated = values_of(tensor).into_iter().cycle();
                let values: Vec<f32> = repeated.take(shape.iter().product()).collect();
                *tensor = StoredTensor::encode(Encoding::BF16, shape, &values);
            }
        }
        for spec in config.plan() {
            let bound = (1.5 / spec.shape[spec.shape.len() - 1] as f32).sqrt();
            let range = if spec.shape.len() == 1 {
                0.3..0.9
            } else {
                -bound..bound
            };
            let values: Vec<_> = (0..spec.shape.iter().product())
                .map(|_| random.random_range(range.clone()))
                .collect();
            let name = spec.full_name(config.architecture.prefix());
            tensors.push((
                name,
                StoredTensor::encode(Encoding::BF16, spec.shape, &values),
            ));
        }
    });
    folder
}

/// A [`wide_model`] like those that `make_bfloat16.py` measures. Gemma does not scale its attention
/// scores, so its queries are made smaller. Its softmax would otherwise be so sharp that PyTorch's
/// error in `bf16` is as large as the logits, and any answer would pass.
pub fn well_conditioned_model(
    scratch: &Scratch,
    architecture: &str,
    change: impl FnOnce(&mut Value),
) -> String {
    let folder = wide_model(scratch, architecture, change);
    if architecture == "gemma4" {
        edit_weights(&folder, |tensors| {
            for (name, tensor) in tensors {
                if name.contains("q_norm") {
                    let gains: Vec<f32> = values_of(tensor).iter().map(|gain| gain / 4.0).collect();
                    *tensor = StoredTensor::encode(Encoding::BF16, vec![gains.len()], &gains);
                }
            }
        });
    }
    folder
}
