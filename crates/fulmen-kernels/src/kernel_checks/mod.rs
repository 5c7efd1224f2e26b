//! Checks a backend's kernels, and their gradients, against the reference backend on the CPU.
//!
//! The tests of this crate run these checks, and so does `fulmen doctor` on a user's device.

mod cases;
mod comparison;
#[cfg(test)]
mod tests;

pub use comparison::KernelAgreement;

use crate::error::DeviceError;
use crate::ops::Ops;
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
    /// A linear layer, which a GPU may run on tensor cores.
    Matmul,
    /// Any other op for which both the CPU and the GPU backend have a kernel.
    Float,
    /// Ops for which only the GPU backend has kernels. The CPU backend runs the reference
    /// implementation, so there the check would compare that code with itself.
    GpuOnly,
}

static CHECKS: [KernelCheck; 11] = [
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
        kind: KernelKind::Float,
        run_cases: cases::causal_attention,
    },
    KernelCheck {
        name: "attention, both ways",
        kind: KernelKind::Float,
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
        run_cases: cases::small_ops,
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
    let ops = ops.for_training();
    let checks: Vec<&'static KernelCheck> = CHECKS
        .iter()
        .filter(|check| check.kind != KernelKind::GpuOnly || ops.is_gpu())
        .collect();
    checks.into_iter().map(move |check| {
        let limit = if check.kind == KernelKind::Matmul && ops.uses_tensor_cores() {
            TENSOR_CORE_LIMIT
        } else {
            FLOAT_LIMIT
        };
        let mut comparison = KernelComparison::new(&ops, check.name, limit);
        (check.run_cases)(&mut comparison);
        comparison.finish()
    })
}
