//! The tuned CPU versions of the ops: fused, threaded, and compiled for each instruction set.

mod attention;
mod bridge;
mod convolution;
mod delta_rule;
mod gated;
mod linear;
mod math;
mod matmul;
mod norm;
mod output;
mod rotary;
mod rounded;

pub(crate) use attention::Attention;
pub(crate) use bridge::{HostTensor, apply};
pub(crate) use convolution::ConvSilu;
pub(crate) use delta_rule::delta_rule;
use fulmen_simd::Isa;
pub(crate) use gated::Gated;
pub(crate) use linear::{Linear, LoraLinear, TrainedLinear};
pub(crate) use norm::{RmsNorm, TrainedNorm};
pub(crate) use rotary::Rotary;
