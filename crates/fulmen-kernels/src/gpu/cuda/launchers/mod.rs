//! The functions that launch the kernels of the folder `kernels`, and cuBLASLt.
//!
//! Each has a `repr(C)` copy of its kernel's `Arguments`. The kernel's source describes the fields.

mod attention_backward;
mod delta_backward;
mod delta_net;
mod delta_rule;
mod flash_attention;
mod heads;
mod kv_cache;
mod lora;
mod matmul;
mod rows;

pub use attention_backward::attention_with_backward;
pub use delta_backward::{delta_rule_with_backward, fits_delta_backward};
pub use delta_net::{CudaDeltaNet, CudaDeltaState, CudaTreeTables, fits_delta_net};
pub use flash_attention::{attend, fits_flash_attention};
pub use heads::{CudaHeads, CudaRotation};
pub use kv_cache::CudaKvCache;
pub use lora::{fits_lora_linear, lora_linear};
pub use matmul::tensor_matmul;
pub use rows::{CudaResidual, gated_input, gated_norm};

/// The threads in a warp.
const WARP: usize = 32;
