//! Puts a model on its devices, and runs its prompts. The model comes from `fulmen-loader`.
//!
//! - [`Devices`] decides where a model's layers go, and returns that as a [`Placement`].
//! - [`Engine`] is one copy of the model on a device. An engine *reads* prompts: it runs each
//!   prompt through the model and returns the logits of that prompt's answer labels.
//! - [`Decider`] joins a model's files with its engines and its calibration, and answers requests.
//!
//! Errors name no command-line flags, because the library's users see them too.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod activations;
mod batch;
mod caller;
mod decider;
mod devices;
mod engine;
mod error;
mod generate;
mod images;
mod load;
mod memory_plan;
mod parallel;
mod placement;
mod predicting;
mod probes;
mod rank_devices;
mod reading;
mod record_cache;
mod request_size;
mod rounds;
mod scheduler;
pub mod self_check;
mod warm_up;

pub use activations::{arithmetic_of, check_activations, has_fp8_weights};
pub use batch::{TokenBatch, logits_of_rows};
pub use caller::{CacheOwner, Caller};
pub use decider::{BatchCallers, Decider};
pub use devices::{CpuFallback, Devices};
pub use engine::{Engine, PASS_TOKENS};
pub use error::{DeviceListError, EngineError, SelfCheckFailure};
pub use images::{EncodedImages, EncodedPrompts, ImageEncoder};
pub use load::{load_converted_text_model, load_engine, load_image_encoder, load_text_model};
pub use memory_plan::{
    DeviceAllocation, DeviceCapacity, MemoryDemand, MemoryPlan, MemoryPlanError, ServerDemand,
    Unpacking,
};
pub use parallel::map_on_threads;
pub use placement::{Placement, TrainingPlacement};
pub use record_cache::RecordCacheUsage;
pub use request_size::RequestSize;
