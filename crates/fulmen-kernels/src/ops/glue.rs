//! The small steps between the large ops. On a GPU, joins and sums have a kernel, and in inference the others do too.

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, sigmoid};

use crate::Ops;
#[cfg(feature = "gpu")]
use crate::gpu::glue;

impl Ops {
    /// The sum of two tensors of one shape.
    pub fn add(&self, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu([&left, &right]) {
            return glue::add(&left, &right);
        }
        left + right
    }

    /// `input · factor`.
    pub fn scale(&self, input: Tensor<2>, factor: f32) -> Tensor<2> {
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu([&input]) {
            return glue::scale(&input, factor, false);
        }
        input * factor
    }

    /// `tanh(input / cap) · cap`.
    pub fn soft_cap(&self, input: Tensor<2>, cap: f32) -> Tensor<2> {
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu([&input]) {
            return glue::scale(&input, cap, true);
        }
        (input / cap).tanh() * cap
    }

    /// The delta rule's `log_decay`, which is `softplus(step + bias) · rates`, and its `beta`, `sigmoid(strength)`.
    ///
    /// # Shapes
    /// - `step`, `strength` and both results: `[tokens, heads]`
    /// - `bias`, `rates`: `[heads]`
    pub fn delta_gates(
        &self,
        [step, strength]: [Tensor<2>; 2],
        [bias, rates]: [Tensor<1>; 2],
    ) -> [Tensor<2>; 2] {
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu([&step, &strength]) && self.infers_on_gpu([&bias, &rates]) {
            return glue::delta_gates([&step, &strength], [&bias, &rates]);
        }
        let softplus = -log_sigmoid(-(step + bias.unsqueeze()));
        [softplus * rates.unsqueeze(), sigmoid(strength)]
    }

    /// The sum of all of a tensor's values, of which there is at least one. Returns `[1]`.
    pub fn sum<const D: usize>(&self, input: Tensor<D>) -> Tensor<1> {
        #[cfg(feature = "gpu")]
        if self.is_gpu {
            let count = input.shape().num_elements();
            return crate::gpu::sum(input.reshape([1, count])).reshape([1]);
        }
        #[allow(clippy::disallowed_methods, reason = "work on a CPU does not fail")]
        input.sum()
    }

    /// One or more parts, one after another along `axis`.
    pub fn join<const D: usize>(&self, mut parts: Vec<Tensor<D>>, axis: usize) -> Tensor<D> {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        #[cfg(feature = "gpu")]
        if self.is_gpu {
            let mut shape = parts[0].dims();
            shape[axis] = parts.iter().map(|part| part.dims()[axis]).sum();
            // As matrices with one row for each index of the axes before `axis`, the parts lie side by side.
            let rows: usize = shape[..axis].iter().product();
            let as_matrix = |part: Tensor<D>| {
                let columns: usize = part.dims()[axis..].iter().product();
                part.reshape([rows, columns])
            };
            return crate::gpu::join(&Vec::from_iter(parts.into_iter().map(as_matrix)), 1)
                .reshape(shape);
        }
        #[allow(clippy::disallowed_methods, reason = "work on a CPU does not fail")]
        Tensor::cat(parts, axis)
    }
}
