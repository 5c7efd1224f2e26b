//! Tiny models with random weights, for checking a device without downloading anything.

use std::ops::Range;

use fulmen_formats::{Encoding, Matrix, StoredTensor};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::architectures::Architecture;
use crate::checkpoint::{Checkpoint, CheckpointOrigin};
use crate::config::ModelConfig;
use crate::tensor_spec::{Conversion, TensorSpec};

impl Checkpoint {
    /// The architecture's tiny model, whose matrices are stored in `matrix_encoding`.
    pub fn tiny(architecture: Architecture, matrix_encoding: Encoding) -> Self {
        let json: Value = serde_json::from_str(architecture.family().tiny_config)
            .expect("a tiny config is valid JSON");
        let config = ModelConfig::from_json(&json).expect("a tiny config is valid");

        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut tensors = Vec::new();
        for spec in config.plan() {
            let range = value_range(&spec);
            let count: usize = spec.shape.iter().product();
            let values: Vec<f32> = (0..count)
                .map(|_| rng.random_range(range.clone()))
                .collect();
            let encoding = if spec.is_matrix() {
                matrix_encoding
            } else {
                Encoding::F32
            };
            let tensor = StoredTensor::encode(encoding, spec.shape.clone(), &values);
            tensors.push((spec, Matrix::from(tensor)));
        }
        Self::new(config, tensors, CheckpointOrigin::Generated)
    }
}

/// The range that a tensor's values are drawn from, uniformly.
fn value_range(spec: &TensorSpec) -> Range<f32> {
    if spec.conversion == Conversion::NegativeExp {
        // Decay rates are negative.
        -0.2..-0.01
    } else if spec.shape.len() == 1 {
        // Vectors are mostly the gains of norms.
        0.4..1.0
    } else {
        // A variance of `1 / fan_in` keeps the scale of the activations.
        let fan_in: usize = spec.shape[1..].iter().product();
        // The uniform distribution on `-bound..bound` has the variance `bound² / 3`.
        let bound = (3.0 / fan_in as f32).sqrt();
        -bound..bound
    }
}
