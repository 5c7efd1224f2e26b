//! The GPU backend: each op as kernels in CubeCL, which compiles them for CUDA or WebGPU at run
//! time.
//!
//! CubeCL calls a thread block a *cube* and a thread a *unit*. In a kernel, `CUBE_POS` is the
//! block's index, `UNIT_POS` the thread's index within its block, and `ABSOLUTE_POS` the thread's
//! index within the whole launch. `sync_cube()` is CUDA's `__syncthreads()`.
//!
//! A `#[comptime]` parameter is compiled into its kernel. The number of tokens is never such a
//! parameter, so a new sequence length compiles nothing.
//!
//! A kernel takes every size as an argument. It never asks a buffer for its length, which describes
//! the allocation and not the tensor. A test checks all kernels for this.
#![allow(
    clippy::too_many_arguments,
    reason = "a kernel takes its buffers and sizes one by one"
)]
#![allow(
    clippy::manual_is_multiple_of,
    clippy::manual_div_ceil,
    clippy::needless_range_loop,
    reason = "kernels have no such methods"
)]

mod adam_w;
mod attention;
mod autodiff;
mod blocks;
mod buffer;
mod cat;
mod convolution;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta_rule;
mod fp8;
mod gated;
mod gather;
pub(crate) mod glue;
mod kernel_times;
mod kv_cache;
mod launch;
mod linear;
mod matmul;
mod norm;
mod rotary;
pub mod runtime;
mod split;
mod sum;

pub(crate) use adam_w::adam_w;
pub(crate) use attention::{TiledMask, attention};
#[cfg(feature = "cuda")]
pub(crate) use buffer::GpuBuffer;
pub(crate) use cat::cat;
pub(crate) use convolution::{conv_silu, next_conv_history};
pub(crate) use delta_rule::{MAX_KEY_DIM, delta_rule};
pub(crate) use fp8::round_to_fp8;
pub(crate) use gated::{gated, gelu};
pub(crate) use gather::{gather_columns, gather_rows};
pub(crate) use kv_cache::KvCacheBuffer;
pub use linear::PackedWeight;
pub(crate) use linear::trained_linear;
pub(crate) use norm::{layer_norm, rms_norm};
pub(crate) use rotary::rotary;
pub(crate) use split::split_columns;
pub(crate) use sum::{mean_pool, sum};
