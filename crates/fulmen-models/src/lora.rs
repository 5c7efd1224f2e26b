//! The two matrices of a LoRA branch, in host memory.

use burn::tensor::Tensor;
use fulmen_kernels::Ops;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut2, Axis};
use rand::{Rng, RngExt};

/// One module's LoRA branch, which adds `scale * up · down` to the module's weight.
#[derive(Clone, Debug)]
pub struct LoraPair {
    /// PEFT's `lora_A`, `[rank, inputs]`.
    pub down: Array2<f32>,
    /// PEFT's `lora_B`, `[outputs, rank]`.
    pub up: Array2<f32>,
}

impl LoraPair {
    /// PEFT's initialization: `down` is uniform within `±1 / sqrt(inputs)`, and `up` is zero.
    pub fn fresh([outputs, inputs]: [usize; 2], rank: usize, rng: &mut impl Rng) -> Self {
        let bound = (inputs as f32).sqrt().recip();
        Self {
            down: Array2::from_shape_simple_fn((rank, inputs), || rng.random_range(-bound..bound)),
            up: Array2::zeros((outputs, rank)),
        }
    }

    /// The inner dimension of `up · down`.
    pub fn rank(&self) -> usize {
        self.down.nrows()
    }

    /// Adds `scale * up · down` to `values`, which holds the given rows of the module's weight.
    pub(crate) fn merge_into(&self, scale: f32, rows: &[usize], values: &mut [f32]) {
        let shape = (rows.len(), self.down.ncols());
        let mut values = ArrayViewMut2::from_shape(shape, values).expect("values holds whole rows");
        let up_rows = self.up.select(Axis(0), rows);
        general_mat_mul(scale, &up_rows, &self.down, 1.0, &mut values);
    }
}

/// Copies one matrix of a [`LoraPair`] to a device.
pub(crate) fn array_to_tensor(values: &Array2<f32>, ops: &Ops) -> Tensor<2> {
    let shape = [values.nrows(), values.ncols()];
    ops.tensor(values.iter().copied().collect(), shape)
}
