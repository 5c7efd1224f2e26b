//! Puts the errors and notices of opening and running a model in terms of the command line's flags.
//!
//! "Tower" means a model's vision tower, which encodes images. A GGUF model keeps its tower in a
//! separate file, which llama.cpp calls "mmproj".

use std::error::Error;
use std::sync::Arc;

use fulmen_engine::{CpuFallback, DeviceListError, EngineError, MemoryPlanError};
use fulmen_formats::identity::CalibrationMismatch;
use fulmen_loader::{LoadError, ModelNotice, NoTowerReason};
use fulmen_models::{ConfigError, UnknownKeys};

use super::data;

/// The advice to append to an error or a notice of the loader or the engine, if there is any.
pub fn hint(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(error) = downcast::<MemoryPlanError>(error) {
        return Some(memory_plan_hint(error));
    }
    if let Some(fallback) = downcast::<CpuFallback>(error) {
        return data::hint(&*fallback.reason);
    }
    if let Some(unknown) = downcast::<UnknownKeys>(error) {
        let keys = unknown.shown().join(",");
        return Some(format!(
            "if you know that it does not, pass --ignore-key {keys}"
        ));
    }
    let hint = if let Some(error) = downcast::<LoadError>(error) {
        load_hint(error)
    } else if let Some(error) = downcast::<EngineError>(error) {
        engine_hint(error)
    } else if let Some(notice) = downcast::<ModelNotice>(error) {
        notice_hint(notice)
    } else if let Some(reason) = downcast::<NoTowerReason>(error) {
        no_tower_hint(reason)
    } else if downcast::<CalibrationMismatch>(error).is_some() {
        Some("or pass --allow-other-model")
    } else if let Some(ConfigError::NotCausal { .. }) = downcast::<ConfigError>(error) {
        Some("that is --attention-mode two-way")
    } else {
        None
    };
    hint.map(String::from)
}

/// The whole text for an error or a notice that is about a flag itself. This text replaces the
/// library's, which cannot name the flag.
pub fn in_terms_of_flags(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(EngineError::DeviceList(error)) = downcast::<EngineError>(error) {
        return Some(match error {
            DeviceListError::RepeatedGpu(name) => {
                format!("--device names {name} twice; name each GPU once")
            }
            DeviceListError::GpuOfTwoRanks { .. } => return None,
            DeviceListError::SpreadOverOneDevice => {
                "--spread needs several devices, as in --device cuda:0,cuda:1".into()
            }
            DeviceListError::MixedWithoutMemoryLimit => {
                format!("{error}; to mix them with other devices, pass --device-memory")
            }
        });
    }
    if let Some(LoadError::AdapterOnAdapter { adapter }) = downcast::<LoadError>(error) {
        return Some(format!(
            "{}: --adapter needs the base as --model; name this one with --adapter too",
            adapter.display()
        ));
    }
    if let Some(ModelNotice::ContextPastPositions {
        context,
        max_positions,
    }) = downcast::<ModelNotice>(error)
    {
        return Some(format!(
            "--context {context} is more than the {max_positions} positions that the model was \
             made for"
        ));
    }
    if let Some(NoTowerReason::TextOnly) = downcast::<NoTowerReason>(error) {
        return Some("it was opened with --text-only".into());
    }
    None
}

/// Returns `error` as a `T`. A source that is stored in a `Box` or an `Arc` has that pointer's type
/// in the chain of sources, so those types are tried too.
fn downcast<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    if let Some(boxed) = error.downcast_ref::<Box<T>>() {
        return Some(boxed.as_ref());
    }
    if let Some(shared) = error.downcast_ref::<Arc<T>>() {
        return Some(shared.as_ref());
    }
    error.downcast_ref::<T>()
}

fn load_hint(error: &LoadError) -> Option<&'static str> {
    match error {
        _ if error.is_peer_model() => Some("describe its prompt in a file, and pass --contract"),
        LoadError::Base(_) => Some("name another with --base"),
        LoadError::NoBase { .. } => Some("pass --base"),
        LoadError::BaseIsAdapter { .. } => {
            Some("export that to safetensors and pass it with --base")
        }
        LoadError::BaseChanged { .. } => {
            Some("use the adapter's own base, or pass --allow-other-model")
        }
        LoadError::ChatTemplate { .. } | LoadError::ChatTemplateOutsideContract { .. } => {
            Some("describe the prompt in a contract file, and pass it with --contract")
        }
        LoadError::WrongReference { .. } => Some("or pass --allow-other-model"),
        LoadError::NotAnAdapter { .. } => Some("leave out --base"),
        LoadError::SeveralTowers { .. } => Some("name one with --mmproj"),
        LoadError::TowerOfAnotherModel { .. } => Some("name the right one with --mmproj"),
        LoadError::OutputHoldsModel { .. } => Some("choose another --out"),
        _ => None,
    }
}

fn engine_hint(error: &EngineError) -> Option<&'static str> {
    match error {
        EngineError::NoFp8Weights { .. } => Some("pass --weights fp8, or leave out --activations"),
        EngineError::SelfCheck { .. } => Some(
            "unless the file or its manifest was changed, this device or build computes wrongly, \
             so try another --device",
        ),
        _ => None,
    }
}

fn memory_plan_hint(error: &MemoryPlanError) -> String {
    match error {
        MemoryPlanError::ContextPastIndices { max_tokens, .. } => {
            format!("pass --context {max_tokens} or less")
        }
        MemoryPlanError::PassPastIndices { max_tokens, .. } => {
            format!("keep --pass-tokens and each row's prompts under {max_tokens} tokens")
        }
        MemoryPlanError::TooLargeForInference { .. } => {
            "use smaller weights such as fp8, a shorter --context, or more devices".into()
        }
        MemoryPlanError::TooLargeForTraining { .. } => {
            "use LoRA on a quantized model, fewer --pass-tokens, or more devices".into()
        }
    }
}

fn notice_hint(notice: &ModelNotice) -> Option<&'static str> {
    match notice {
        ModelNotice::TowerGuessed { .. } => Some("--mmproj names another file"),
        ModelNotice::NotCalibrated => Some("see `fulmen calibrate`"),
        ModelNotice::NeedsImportanceMatrix { .. } => Some("export it with --data"),
        _ => None,
    }
}

fn no_tower_hint(reason: &NoTowerReason) -> Option<&'static str> {
    match reason {
        NoTowerReason::NoImagesAllowed => Some("pass --max-images"),
        NoTowerReason::NoMmprojFile => Some("name one with --mmproj"),
        _ => None,
    }
}
