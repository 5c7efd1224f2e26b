//! The CPU backend: fused, multi-threaded kernels, compiled for each instruction set.
//!
//! The innermost GEMM loops are in `fulmen-simd`. The other loops are ordinary Rust that the
//! compiler vectorizes. Such a loop gets the instruction set's features only if it is inlined into
//! a call of `Isa::vectorize`, which is why the closures and helpers around those calls are marked
//! `#[inline(always)]`.

mod attention;
mod bridge;
mod convolution;
mod delta_rule;
mod gated;
mod int16_gemm;
mod linear;
mod math;
mod matmul;
mod norm;
mod output;
mod rotary;

pub(crate) use attention::AttentionKernel;
pub(crate) use bridge::{HostTensor, into_tensor, run_kernel};
pub(crate) use convolution::ConvSiluKernel;
pub(crate) use delta_rule::delta_rule;
pub(crate) use gated::ActivationKernel;
pub(crate) use linear::{FrozenLinearKernel, LoraLinearKernel, TrainedLinearKernel, joined_linear};
pub(crate) use norm::{RmsNormKernel, TrainedRmsNormKernel};
pub(crate) use rotary::RotaryKernel;
