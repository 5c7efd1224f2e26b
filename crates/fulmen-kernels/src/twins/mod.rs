//! Every kernel and its gradients against the plain ops on the CPU.

mod cases;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use burn::tensor::{Device, Tensor};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::{DeviceError, Ops, to_vec};

const FLOAT_LIMIT: f32 = 2e-5;
/// `bf16` keeps eight bits, and LoRA's gradients round three times.
const TENSOR_CORE_LIMIT: f32 = 2e-2;

/// How far one op's kernels are from its plain version.
#[derive(Debug)]
pub struct Agreement {
    /// The op.
    pub name: &'static str,
    /// The largest difference in a result, over the largest value of that result or else 1. NaN counts as infinity.
    pub difference: f32,
    /// The most that rounding explains.
    pub limit: f32,
    /// Where that difference was.
    pub case: String,
}

/// Compares each op in turn.
pub fn compare_kernels(ops: &Ops) -> impl ExactSizeIterator<Item = Result<Agreement, DeviceError>> {
    let ops = ops.exact();
    cases::ALL.into_iter().map(move |(name, run)| {
        let limit = if ops.uses_tensor_cores() && name.starts_with("linear") {
            TENSOR_CORE_LIMIT
        } else {
            FLOAT_LIMIT
        };
        let mut twins = Twins {
            ops: &ops,
            so_far: Ok(Agreement {
                name,
                difference: 0.0,
                limit,
                case: String::new(),
            }),
        };
        run(&mut twins);
        twins.so_far
    })
}

fn random<const D: usize>(shape: [usize; D], seed: u64) -> Tensor<D> {
    let mut generator = Xoshiro256PlusPlus::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| generator.random_range(-1.0..1.0));
    Ops::plain(Device::flex()).tensor(values.collect(), shape)
}

fn placed<const D: usize>(ops: &Ops, tensor: &Tensor<D>) -> Tensor<D> {
    ops.tensor(to_vec(tensor.clone()), tensor.dims())
}

struct Twins<'a> {
    ops: &'a Ops,
    so_far: Result<Agreement, DeviceError>,
}

impl Twins<'_> {
    /// Compares the op's output, and the gradient of each input.
    fn compare<const N: usize>(
        &mut self,
        case: impl Debug,
        inputs: [Tensor<2>; N],
        op: impl Fn(&Ops, [Tensor<2>; N]) -> Tensor<2>,
    ) {
        let Ok(worst) = &mut self.so_far else { return };
        let results = |ops: &Ops| {
            let inputs = inputs.clone().map(|input| placed(ops, &input));
            let leaves = inputs.clone().map(|input| input.autodiff().require_grad());
            let output = op(ops, leaves.clone());
            let gradients = ops
                .sum(output.clone() * placed(ops, &random(output.dims(), 99)))
                .backward();
            let gradients = leaves.map(|leaf| leaf.grad(&gradients).expect("every input matters"));
            std::iter::once(op(ops, inputs)).chain(gradients)
        };
        for (index, (got, want)) in results(self.ops)
            .zip(results(&Ops::plain(Device::flex())))
            .enumerate()
        {
            assert_eq!(got.dims(), want.dims(), "{case:?}");
            let (got, want) = match self.ops.read_back(got) {
                Ok(got) => (got, to_vec(want)),
                Err(error) => return self.so_far = Err(error),
            };
            let largest = want
                .iter()
                .fold(1f32, |largest, value| largest.max(value.abs()));
            // `min` turns NaN into its other argument.
            let gaps = got
                .iter()
                .zip(&want)
                .map(|(got, want)| ((got - want).abs() / largest).min(f32::INFINITY));
            let difference = gaps.fold(0.0, f32::max);
            if difference > worst.difference {
                (worst.difference, worst.case) = (difference, format!("{case:?}, result {index}"));
            }
        }
    }
}
