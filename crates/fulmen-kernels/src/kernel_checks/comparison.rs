//! Runs an op on a backend and on the reference backend, and keeps the largest difference.

use std::fmt::Debug;

use burn::tensor::{Device, Tensor};
use fulmen_formats::Scaling;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::error::DeviceError;
use crate::ops::{ActivationFormat, Ops, to_vec};

/// The seed of the gradient that is sent back through each op.
const GRAD_OUTPUT_SEED: u64 = 99;

/// How far one op's kernels are from its reference implementation.
#[derive(Debug)]
pub struct KernelAgreement {
    /// The name of the op.
    pub name: &'static str,
    /// The largest difference in any result, divided by the largest magnitude in the reference's
    /// result, or by 1 if every magnitude is below 1. A NaN counts as an infinite difference.
    pub difference: f32,
    /// The largest difference that rounding explains.
    pub limit: f32,
    /// The case that had the largest difference, and its result: result 0 is the output, and the
    /// others are the gradients of the inputs.
    pub case: String,
}

/// The comparison of one op over many cases.
pub struct KernelComparison<'a> {
    ops: &'a Ops,
    reference: Ops,
    /// The worst case so far, or the failure of the device, after which no more cases run.
    outcome: Result<KernelAgreement, DeviceError>,
}

impl<'a> KernelComparison<'a> {
    pub fn new(ops: &'a Ops, name: &'static str, limit: f32) -> Self {
        let agreement = KernelAgreement {
            name,
            difference: 0.0,
            limit,
            case: String::new(),
        };
        // The reference rounds to FP8 wherever the device does.
        let activations = if ops.rounds_to_fp8(Scaling::Channel) {
            ActivationFormat::Fp8
        } else {
            ActivationFormat::Bf16
        };
        Self {
            ops,
            reference: Ops::reference(Device::flex()).with_activations(activations),
            outcome: Ok(agreement),
        }
    }

    /// Compares the output of `op` on `inputs`, and the gradient of each input. The `Debug` text of
    /// `case` identifies this call in a report.
    pub fn compare<const N: usize>(
        &mut self,
        case: impl Debug,
        inputs: [Tensor<2>; N],
        op: impl Fn(&Ops, [Tensor<2>; N]) -> Tensor<2>,
    ) {
        self.compare_outputs(case, |ops| output_and_gradients(ops, &inputs, &op));
    }

    /// Compares each of the tensors that `run` returns.
    pub fn compare_outputs(&mut self, case: impl Debug, run: impl Fn(&Ops) -> Vec<Tensor<2>>) {
        let Ok(worst) = &mut self.outcome else {
            return;
        };
        let results = run(self.ops);
        let expected_results = run(&self.reference);
        for (index, (actual, expected)) in results.into_iter().zip(expected_results).enumerate() {
            assert_eq!(actual.dims(), expected.dims(), "{case:?}");
            let actual = match self.ops.read_back(actual) {
                Ok(values) => values,
                Err(error) => {
                    self.outcome = Err(error);
                    return;
                }
            };
            let difference = relative_difference(&actual, &to_vec(expected));
            if difference > worst.difference {
                worst.difference = difference;
                worst.case = format!("{case:?}, result {index}");
            }
        }
    }

    pub fn finish(self) -> Result<KernelAgreement, DeviceError> {
        self.outcome
    }
}

/// The output of `op`, followed by the gradient of each input.
fn output_and_gradients<const N: usize>(
    ops: &Ops,
    inputs: &[Tensor<2>; N],
    op: &impl Fn(&Ops, [Tensor<2>; N]) -> Tensor<2>,
) -> Vec<Tensor<2>> {
    let inputs = inputs.each_ref().map(|input| copy_to(ops, input));

    let leaves = inputs.clone().map(|input| input.autodiff().require_grad());
    let output = op(ops, leaves.clone());
    let grad_output = copy_to(ops, &random(output.dims(), GRAD_OUTPUT_SEED));
    let gradients = ops.sum(output * grad_output).backward();
    let grad_inputs = leaves.map(|leaf| leaf.grad(&gradients).expect("the op uses every input"));

    // The output comes from a second run without autodiff, because some kernels run only then.
    let mut results = vec![op(ops, inputs)];
    results.extend(grad_inputs);
    results
}

/// The measure that [`KernelAgreement::difference`] describes, for one result.
fn relative_difference(actual: &[f32], expected: &[f32]) -> f32 {
    let magnitude = expected
        .iter()
        .fold(1f32, |largest, value| largest.max(value.abs()));
    let mut largest = 0f32;
    for (actual, expected) in actual.iter().zip(expected) {
        let difference = (actual - expected).abs() / magnitude;
        if difference.is_nan() {
            return f32::INFINITY;
        }
        largest = largest.max(difference);
    }
    largest
}

/// A tensor on the CPU whose values are uniform between -1 and 1.
pub fn random<const D: usize>(shape: [usize; D], seed: u64) -> Tensor<D> {
    let mut generator = Xoshiro256PlusPlus::seed_from_u64(seed);
    let count: usize = shape.iter().product();
    let values: Vec<f32> = (0..count)
        .map(|_| generator.random_range(-1.0..1.0))
        .collect();
    Ops::reference(Device::flex()).tensor(values, shape)
}

/// As [`random`], but `bf16` holds each value exactly. A comparison then sees only the kernel's own
/// rounding, which a softmax would otherwise drown in that of its inputs.
pub fn random_bf16<const D: usize>(shape: [usize; D], seed: u64) -> Tensor<D> {
    (random(shape, seed) * 256.0).round() / 256.0
}

/// A copy of `tensor` on the device of `ops`.
pub fn copy_to<const D: usize>(ops: &Ops, tensor: &Tensor<D>) -> Tensor<D> {
    ops.tensor(to_vec(tensor.clone()), tensor.dims())
}
