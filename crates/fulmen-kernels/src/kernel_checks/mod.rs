//! Checks a backend's kernels, and their gradients, against the reference backend on the CPU.
//!
//! The tests of this crate run these checks, and so does `fulmen doctor` on a user's device.

mod cases;
mod comparison;
mod fused_cases;
mod small_op_cases;
#[cfg(test)]
mod tests;

pub use comparison::KernelAgreement;

use crate::error::DeviceError;
use crate::ops::{ActivationFormat, Ops};
use comparison::KernelComparison;

/// The largest relative difference that `f32` rounding explains.
const FLOAT_LIMIT: f32 = 2e-5;
/// The same for matmuls on tensor cores. `bf16` keeps eight bits, and LoRA's gradients are rounded
/// to `bf16` three times.
const TENSOR_CORE_LIMIT: f32 = 2e-2;

/// A family of cases, which is one line of `doctor`'s report.
struct KernelCheck {
    /// The name in the report.
    name: &'static str,
    kind: KernelKind,
    run_cases: fn(&mut KernelComparison),
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum KernelKind {
    /// A linear layer or attention, which a GPU may run on tensor cores.
    Matmul,
    /// A fused op, which has kernels of its own only for inference on tensor cores.
    Fused,
    /// Any other op for which both the CPU and the GPU backend have a kernel.
    Float,
    /// Ops for which only the GPU backend has kernels. The CPU backend runs the reference
    /// implementation, so there the check would compare that code with itself.
    GpuOnly,
}

static CHECKS: [KernelCheck; 16] = [
    KernelCheck {
        name: "linear",
        kind: KernelKind::Matmul,
        run_cases: cases::frozen_linear,
    },
    KernelCheck {
        name: "linear, scaled or reordered",
        kind: KernelKind::Matmul,
        run_cases: cases::scaled_or_reordered_linear,
    },
    KernelCheck {
        name: "linear, trained",
        kind: KernelKind::Matmul,
        run_cases: cases::trained_linear,
    },
    KernelCheck {
        name: "norm",
        kind: KernelKind::Float,
        run_cases: cases::rms_norm,
    },
    KernelCheck {
        name: "gated activation",
        kind: KernelKind::Float,
        run_cases: cases::gated_activation,
    },
    KernelCheck {
        name: "rotary",
        kind: KernelKind::Float,
        run_cases: cases::rotary,
    },
    KernelCheck {
        name: "attention",
        kind: KernelKind::Matmul,
        run_cases: cases::causal_attention,
    },
    KernelCheck {
        name: "attention, both ways",
        kind: KernelKind::Matmul,
        run_cases: cases::two_way_attention,
    },
    KernelCheck {
        name: "convolution",
        kind: KernelKind::Float,
        run_cases: cases::convolution,
    },
    KernelCheck {
        name: "delta rule",
        kind: KernelKind::Float,
        run_cases: cases::delta_rule,
    },
    KernelCheck {
        name: "sums, gates and joins",
        kind: KernelKind::GpuOnly,
        run_cases: small_op_cases::small_ops,
    },
    KernelCheck {
        name: "AdamW",
        kind: KernelKind::GpuOnly,
        run_cases: cases::adam_w,
    },
    KernelCheck {
        name: "fused residual and norm",
        kind: KernelKind::Fused,
        run_cases: fused_cases::add_and_norm,
    },
    KernelCheck {
        name: "fused linear layers",
        kind: KernelKind::Fused,
        run_cases: fused_cases::linears,
    },
    KernelCheck {
        name: "fused attention",
        kind: KernelKind::Fused,
        run_cases: fused_cases::self_attention,
    },
    KernelCheck {
        name: "fused Gated DeltaNet",
        kind: KernelKind::Fused,
        run_cases: fused_cases::gated_delta_net,
    },
];

/// Compares each op that has a kernel on the backend of `ops` with its reference implementation.
/// Each comparison runs when the iterator reaches it.
///
/// The int16 GEMM (the CPU's matmul in 16-bit integers) is turned off for the comparison, as it
/// rounds far more than `f32` does.
pub fn compare_kernels(
    ops: &Ops,
) -> impl ExactSizeIterator<Item = Result<KernelAgreement, DeviceError>> {
    let ops = ops.with_activations(ActivationFormat::Auto);
    let checks: Vec<&'static KernelCheck> = CHECKS
        .iter()
        .filter(|check| match check.kind {
            KernelKind::Matmul | KernelKind::Float => true,
            KernelKind::GpuOnly => ops.is_gpu(),
            KernelKind::Fused => ops.runs_fused_kernels(),
        })
        .collect();
    checks.into_iter().map(move |check| {
        let (ops, limit) = match check.kind {
            KernelKind::Fused => (ops.clone(), TENSOR_CORE_LIMIT),
            KernelKind::Matmul if ops.uses_tensor_cores() => {
                (ops.for_training(), TENSOR_CORE_LIMIT)
            }
            _ => (ops.for_training(), FLOAT_LIMIT),
        };
        let mut comparison = KernelComparison::new(&ops, check.name, limit);
        (check.run_cases)(&mut comparison);
        comparison.finish()
    })
}
