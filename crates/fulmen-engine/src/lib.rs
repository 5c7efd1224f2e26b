//! Finds a model's files, contract and calibration, puts the model on its devices, and runs it.
//!
//! - [`Package`] is an opened model whose weights are only memory-mapped.
//! - [`Devices`] decides where its layers go.
//! - [`Engine`] is one copy of the model on a device. It *reads* prompts: it runs each through the
//!   model and returns the logits of that prompt's answer labels.
//! - [`Decider`] joins a package with its engines, and answers requests.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod batch;
mod decider;
mod devices;
mod engine;
mod error;
mod file_names;
mod generate;
pub mod gguf_keys;
mod hub;
mod images;
mod license;
mod memory_plan;
mod overrides;
mod package;
mod parallel;
mod probes;
mod progress;
mod reading;
mod record_cache;
mod scheduler;
pub mod self_check;
mod serving;
mod source;
mod vision;
mod warm_up;
mod weights;

pub use batch::{TokenBatch, logits_of_rows};
pub use decider::Decider;
pub use devices::Devices;
pub use engine::{Engine, PASS_TOKENS};
pub use error::{BoxedError, DeviceListError, EngineError, SelfCheckFailure};
pub use hub::{FetchScope, HubError, is_in_hub_cache};
pub use images::{EncodedImages, EncodedPrompts, ImageEncoder};
pub use memory_plan::{DeviceAllocation, MemoryDemand, MemoryPlan, MemoryPlanError};
pub use overrides::ModelOverrides;
pub use package::{ConvertedMatrices, Package};
pub use parallel::map_on_threads;
pub use progress::{Progress, log};
pub use record_cache::RecordCacheUsage;
pub use source::{ModelSource, ReleaseEntry};
