//! The small steps between the large ops. Only inference on a GPU has kernels for them.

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

    /// One or more parts, one after another along `axis`.
    pub fn join(&self, mut parts: Vec<Tensor<2>>, axis: usize) -> Tensor<2> {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu(&parts) {
            return glue::join(&parts, axis);
        }
        Tensor::cat(parts, axis)
    }

    /// The rows of `earlier` and then those of `later`, for keys or values that outlive the pass.
    pub fn append(&self, earlier: Tensor<2>, later: Tensor<2>) -> Tensor<2> {
        let parts = [earlier, later];
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu(&parts) {
            return glue::append(&parts);
        }
        Tensor::cat(parts.into(), 0)
    }
}
