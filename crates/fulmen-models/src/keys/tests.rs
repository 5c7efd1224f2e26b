//! No value of any key makes the readers of a config panic.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::architectures::Architecture;
use crate::config::ModelConfig;
use crate::layer_config::attention_layers;

const CONFIGS_PER_ARCHITECTURE: usize = 1500;

/// The JSON pointers of all values within `value`, whose own pointer is `pointer`.
fn pointers_in(value: &Value, pointer: &str) -> Vec<String> {
    let mut pointers = Vec::new();
    for (key, inner) in value.as_object().into_iter().flatten() {
        let inner_pointer = format!("{pointer}/{key}");
        pointers.extend(pointers_in(inner, &inner_pointer));
        pointers.push(inner_pointer);
    }
    pointers
}

fn config_with_yarn(architecture: Architecture) -> Value {
    let mut config: Value = serde_json::from_str(architecture.family().tiny_config).unwrap();
    let yarn = json!({
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    });
    match architecture {
        Architecture::Llama => config["rope_parameters"] = yarn,
        Architecture::Qwen3_5 => config["text_config"]["rope_parameters"] = yarn,
        Architecture::Gemma4 => {
            config["text_config"]["rope_parameters"]["sliding_attention"] = yarn;
        }
    }
    config
}

#[test]
fn a_damaged_config_is_refused_or_has_finite_rotary_tables() {
    let odd_values = json!([
        null,
        true,
        0,
        1,
        3,
        -1,
        1e-44,
        1e300,
        u64::MAX,
        "yarn",
        [],
        {}
    ]);
    let odd_values = odd_values.as_array().unwrap();
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    for architecture in Architecture::ALL {
        let original = config_with_yarn(architecture);
        let pointers = pointers_in(&original, "");
        let mut accepted = 0;
        for _ in 0..CONFIGS_PER_ARCHITECTURE {
            let mut config = original.clone();
            for _ in 0..rng.random_range(1..=3) {
                if let Some(value) = config.pointer_mut(pointers.choose(&mut rng).unwrap()) {
                    *value = odd_values.choose(&mut rng).unwrap().clone();
                }
            }
            let Ok(model) = ModelConfig::from_json(&config) else {
                continue;
            };
            accepted += 1;
            for layer in attention_layers(&model.layers) {
                let frequencies = layer.rope.frequencies();
                assert!(frequencies.into_iter().all(f32::is_finite), "{config}");
                assert!(layer.rope.magnitude.is_finite(), "{config}");
            }
        }
        assert!((1..CONFIGS_PER_ARCHITECTURE).contains(&accepted));
    }
}
