//! Tiny models with random weights, for checking a device without downloading anything.

use fulmen_formats::{Encoding, StoredTensor};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::plan::Conversion;
use crate::{Architecture, Checkpoint, ModelConfig, Origin};

impl Checkpoint {
    /// A model of the same sizes as the test checkpoints. Its matrices have the given encoding.
    pub fn tiny(architecture: Architecture, encoding: Encoding) -> Self {
        let config = match architecture {
            Architecture::Qwen3_5 => include_str!("../../../tests/fixtures/qwen3_5/config.json"),
            Architecture::Gemma4 => include_str!("../../../tests/fixtures/gemma4/config.json"),
            Architecture::Llama => include_str!("../../../tests/fixtures/llama/config.json"),
        };
        let config = ModelConfig::from_json(&serde_json::from_str(config).expect("valid JSON"))
            .expect("a valid config");
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let tensors = config.plan().into_iter().map(|spec| {
            let range = match spec.shape[..] {
                _ if spec.conversion == Conversion::NegativeExp => -0.2..-0.01,
                [_] => 0.4..1.0,
                _ => {
                    let bound = (3.0 / spec.shape[1..].iter().product::<usize>() as f32).sqrt();
                    -bound..bound
                }
            };
            let values: Vec<f32> = (0..spec.shape.iter().product())
                .map(|_| random.random_range(range.clone()))
                .collect();
            let encoding = if spec.is_matrix() {
                encoding
            } else {
                Encoding::F32
            };
            let tensor = StoredTensor::encode(encoding, spec.shape.clone(), &values);
            (spec, tensor.into())
        });
        Self::new(config, tensors, Origin::Generated)
    }
}
