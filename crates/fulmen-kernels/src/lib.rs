//! The tensor operations ("ops") that models are written in.
//!
//! A model calls the methods of [`Ops`], which runs each op on one [`Backend`]:
//!
//! - The reference backend uses only Burn's built-in operations. Its code is in `ops`, beside each
//!   op's signature.
//! - The CPU backend has fused, multi-threaded kernels for the large ops, in `cpu`.
//! - The GPU backend has CubeCL kernels, in `gpu`. On tensor cores it also has cuBLASLt and kernels
//!   in CUDA C++, in `gpu::cuda`.
//!
//! A decoder layer is written in a few *fused ops*, such as [`Ops::add_and_norm`]. For inference on
//! tensor cores, each is one to three launches. Everywhere else, each runs its plain sequence of
//! the simple ops.
//!
//! [`compare_kernels`] checks a backend's kernels against the reference implementation.
//!
//! Activations are `f32` matrices with one row for each token, `[tokens, width]`. All arithmetic is
//! in `f32` too, with three exceptions. The CPU backend can multiply by quantized weights in 16-bit
//! integers. A GPU's tensor cores multiply in `bf16`, and the fused kernels keep the results so.
//! And the input of FP8 weights can be rounded to FP8, which [`ActivationFormat`] sets.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod backend;
mod cpu;
mod device;
mod error;
#[cfg(feature = "gpu")]
mod gpu;
mod kernel_checks;
mod nccl_group;
mod op_inputs;
mod open_device;
mod ops;
mod timings;
mod tree;

pub use backend::{Backend, CpuBackend};
#[cfg(feature = "gpu")]
pub use backend::{GpuBackend, MatmulDType};
pub use device::{DeviceName, DeviceRequirement, MAX_GPU_VALUES, ParseDeviceError};
pub use error::DeviceError;
pub use fulmen_simd::Isa;
pub use kernel_checks::{KernelAgreement, compare_kernels};
pub use nccl_group::NcclGroup;
pub use op_inputs::{Activation, DeltaRuleInputs, RotaryAngles};
pub use ops::{
    ActivationFormat, Activations, AdamWMoments, AdamWStep, AttentionMask, DeltaNetProjections,
    DeltaNetState, DeltaNetWeights, InputFormat, KvCache, LinearInput, LinearWeight, LoraMatrices,
    LoraWeights, Norm, Ops, Projection, ProjectionWeight, ResidentAngles, ResidentTensor, Residual,
    RowSelection, SelfAttention, TreeTables, fp8_scaling, to_vec, try_to_vec,
};
pub use timings::{GemmFlops, OpTimings, TimingTotals, measure_peak_flops};
pub use tree::{TokenBranch, TokenTree};
