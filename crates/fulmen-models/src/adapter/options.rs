//! The allow list of the options in `adapter_config.json`, which are the fields of PEFT's
//! `LoraConfig`.

use serde_json::{Map, Value};

use super::error::AdapterError;

/// The options that Fulmen reads. It applies or refuses each of their values.
const READ: [&str; 17] = [
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "ensure_weight_tying",
    "init_lora_weights",
    // This option matters only if the adapter holds a bias, and such a tensor is refused.
    "bias",
];

/// The options that do not change what a trained adapter computes.
const HARMLESS: [&str; 14] = [
    // These describe the file, or matter only in training.
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "merge_weights",
    "runtime_config",
    // PEFT ignores this for a `Linear`.
    "fan_in_fan_out",
    // These only tune what `megatron_config`, `use_qalora` or `init_lora_weights` has to turn on.
    "megatron_core",
    "qalora_group_size",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
];

/// The options that turn on something other than plain LoRA.
const UNSUPPORTED: [&str; 14] = [
    "alora_invocation_tokens",
    "arrow_config",
    "enable_lora",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
];

/// The values of `init_lora_weights` that leave the base model's weights alone, besides booleans.
const PLAIN_INITIALIZATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The values of `task_type` for which PEFT adds no head to the model.
const HEADLESS_TASKS: [&str; 3] = ["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"];

/// Fails with the first option that is in use and that Fulmen cannot apply. Returns the names of
/// those that are in use and that it does not know.
pub(super) fn check(options: &Map<String, Value>) -> Result<Vec<String>, AdapterError> {
    let value_of = |key: &str| options.get(key).cloned().unwrap_or_default();

    let found = value_of("peft_type");
    if found != "LORA" {
        return Err(AdapterError::PeftType { found });
    }
    let found = value_of("task_type");
    if !found.is_null() && !HEADLESS_TASKS.iter().any(|task| found == *task) {
        return Err(AdapterError::TaskType { found });
    }
    let found = value_of("init_lora_weights");
    if !is_plain_initialization(&found) {
        return Err(AdapterError::Initialization { found });
    }

    let mut unknown_keys = Vec::new();
    for (key, value) in options {
        // PEFT saves all of its options, so each new release adds some that are not in use.
        if !is_in_use(value) || READ.contains(&key.as_str()) || HARMLESS.contains(&key.as_str()) {
            continue;
        }
        let key = key.clone();
        if UNSUPPORTED.contains(&key.as_str()) {
            return Err(AdapterError::UnsupportedOption { key });
        }
        unknown_keys.push(key);
    }
    Ok(unknown_keys)
}

fn is_plain_initialization(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(_) => true,
        Value::String(name) => PLAIN_INITIALIZATIONS.contains(&name.to_lowercase().as_str()),
        _ => false,
    }
}

/// PEFT writes an option that is off as null, false or an empty list. An empty object is in use,
/// because PEFT fills it with the defaults of a variant.
fn is_in_use(option: &Value) -> bool {
    match option {
        Value::Null | Value::Bool(false) => false,
        Value::Array(entries) => !entries.is_empty(),
        _ => true,
    }
}
