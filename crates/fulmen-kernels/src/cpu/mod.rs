//! The tuned CPU versions of the ops: fused, threaded, and compiled for each instruction set.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod bridge;
mod convolution;
mod delta_rule;
mod gated;
mod isa;
mod linear;
mod math;
mod matmul;
mod norm;
mod rotary;

pub(crate) use attention::Attention;
pub(crate) use bridge::{HostTensor, apply};
pub(crate) use convolution::causal_conv_silu;
pub(crate) use delta_rule::delta_rule;
pub(crate) use gated::Gated;
pub use isa::Isa;
pub(crate) use linear::{Linear, LoraLinear};
pub(crate) use norm::RmsNorm;
pub(crate) use rotary::Rotary;
