//! The small ops between the large ones: element-wise arithmetic, `sum` and `cat`.
//!
//! The CPU backend has no kernels for these ops. The GPU backend has its own `sum` and `cat`, and
//! for inference its own element-wise kernels too.

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, sigmoid};

use super::Ops;
#[cfg(feature = "gpu")]
use super::is_inference;
use crate::backend::Backend;
#[cfg(feature = "gpu")]
use crate::gpu::glue;

impl Ops {
    /// `left + right`, for two tensors of the same shape.
    pub fn add(&self, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&left, &right]) => glue::add(&left, &right),
            _ => left + right,
        }
    }

    /// `input · factor`.
    pub fn scale(&self, input: Tensor<2>, factor: f32) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&input]) => glue::scale(&input, factor),
            _ => input * factor,
        }
    }

    /// `tanh(input / cap) · cap`, which limits logits smoothly to `±cap`.
    pub fn soft_cap(&self, input: Tensor<2>, cap: f32) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&input]) => glue::soft_cap(&input, cap),
            _ => (input / cap).tanh() * cap,
        }
    }

    /// The two gates of the delta rule, `[log_decay, beta]`, from the projections `a` and `b`:
    /// `log_decay = softplus(a + dt_bias) · decay_rates` and `beta = sigmoid(b)`.
    ///
    /// # Shapes
    /// - `a`, `b` and both results: `[tokens, heads]`
    /// - `dt_bias`, `decay_rates`: `[heads]`
    pub fn delta_gates(
        &self,
        [a, b]: [Tensor<2>; 2],
        [dt_bias, decay_rates]: [Tensor<1>; 2],
    ) -> [Tensor<2>; 2] {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&a, &b]) && is_inference([&dt_bias, &decay_rates]) => {
                glue::delta_gates(&a, &b, &dt_bias, &decay_rates)
            }
            _ => {
                let softplus = -log_sigmoid(-(a + dt_bias.unsqueeze()));
                [softplus * decay_rates.unsqueeze(), sigmoid(b)]
            }
        }
    }

    /// The sum of all elements of a tensor that is not empty. Returns `[1]`.
    ///
    /// Use this instead of `Tensor::sum`, which on a GPU can return a valid-looking number although
    /// computing its input failed, such as for lack of memory.
    pub fn sum<const D: usize>(&self, input: Tensor<D>) -> Tensor<1> {
        match self.backend {
            #[expect(clippy::disallowed_methods, reason = "work on a CPU does not fail")]
            Backend::Reference | Backend::Cpu(_) => input.sum(),
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => {
                let count = input.shape().num_elements();
                crate::gpu::sum(input.reshape([1, count])).reshape([1])
            }
        }
    }

    /// Concatenates one or more tensors along `axis`.
    ///
    /// Use this instead of `Tensor::cat`, which on a GPU can return a valid-looking tensor although
    /// computing one of the parts failed.
    pub fn cat<const D: usize>(&self, mut parts: Vec<Tensor<D>>, axis: usize) -> Tensor<D> {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        match self.backend {
            #[expect(clippy::disallowed_methods, reason = "work on a CPU does not fail")]
            Backend::Reference | Backend::Cpu(_) => Tensor::cat(parts, axis),
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => cat_on_gpu(parts, axis),
        }
    }
}

/// The GPU's kernel concatenates matrices. So the axes before `axis` are flattened into rows and
/// the others into columns, and the parts are then concatenated along the columns.
#[cfg(feature = "gpu")]
fn cat_on_gpu<const D: usize>(parts: Vec<Tensor<D>>, axis: usize) -> Tensor<D> {
    let mut shape = parts[0].dims();
    shape[axis] = parts.iter().map(|part| part.dims()[axis]).sum();
    let rows: usize = shape[..axis].iter().product();
    let as_matrix = |part: Tensor<D>| {
        let columns: usize = part.dims()[axis..].iter().product();
        part.reshape([rows, columns])
    };
    let matrices: Vec<Tensor<2>> = parts.into_iter().map(as_matrix).collect();
    crate::gpu::cat(&matrices, 1).reshape(shape)
}
