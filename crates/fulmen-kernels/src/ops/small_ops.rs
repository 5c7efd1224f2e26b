//! The small ops between the large ones: element-wise arithmetic, sums, gathers and `cat`.
//!
//! The CPU backend has no kernels for these ops. The GPU backend has its own `sum` and `cat`, and
//! for inference its own kernels for the other ops too.

use std::ops::Range;

use burn::tensor::activation::{log_sigmoid, sigmoid};
use burn::tensor::{Int, Tensor, TensorData};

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

    /// Adds `bias` to each row.
    ///
    /// # Shapes
    /// - `input`: `[tokens, width]`; returns the same shape
    /// - `bias`: `[width]`
    pub fn add_bias(&self, input: Tensor<2>, bias: &Tensor<1>) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&input]) && is_inference([bias]) => {
                glue::add_bias(&input, bias)
            }
            _ => input + bias.clone().unsqueeze(),
        }
    }

    /// `(row − means) · scales` for each row.
    ///
    /// # Shapes
    /// - `input`: `[tokens, width]`; returns the same shape
    /// - `means`, `scales`: `[width]`
    pub fn standardize(
        &self,
        input: Tensor<2>,
        means: &Tensor<1>,
        scales: &Tensor<1>,
    ) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&input]) && is_inference([means, scales]) => {
                glue::standardize(&input, means, scales)
            }
            _ => (input - means.clone().unsqueeze()) * scales.clone().unsqueeze(),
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

    /// The mean of each `group_size` consecutive rows.
    ///
    /// # Shapes
    /// - `input`: `[groups × group_size, width]`; returns `[groups, width]`
    pub fn mean_pool(&self, input: Tensor<2>, group_size: usize) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&input]) => crate::gpu::mean_pool(&input, group_size),
            _ => {
                let [rows, width] = input.dims();
                let groups = rows / group_size;
                let by_group = input.reshape([groups, group_size, width]);
                by_group.mean_dim(1).reshape([groups, width])
            }
        }
    }

    /// Gathers `indices` along the first dimension, as PyTorch's `index_select(0, indices)` does.
    pub fn select<const D: usize>(&self, tensor: Tensor<D>, indices: &[usize]) -> Tensor<D> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&tensor]) => crate::gpu::gather_rows(&tensor, indices),
            _ => {
                let shape = [indices.len()];
                let indices: Vec<i32> = indices.iter().map(|&index| index as i32).collect();
                let indices = TensorData::new(indices, shape);
                tensor.select(0, Tensor::<1, Int>::from_data(indices, &self.device))
            }
        }
    }

    /// A range of a matrix's columns, which must not be empty.
    ///
    /// For inference, use this instead of `Tensor::narrow`, which on a GPU may have to compile a
    /// kernel for a new number of rows.
    pub fn columns(&self, input: &Tensor<2>, columns: Range<usize>) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([input]) => crate::gpu::gather_columns(input, columns),
            _ => input.clone().narrow(1, columns.start, columns.len()),
        }
    }

    /// Splits a matrix into parts of these widths, which must add up to its own.
    pub fn split_columns<const N: usize>(
        &self,
        input: Tensor<2>,
        widths: [usize; N],
    ) -> [Tensor<2>; N] {
        assert_eq!(widths.iter().sum::<usize>(), input.dims()[1]);
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if input.is_autodiff() => crate::gpu::split_columns(input, widths),
            _ => std::array::from_fn(|index| {
                let start: usize = widths[..index].iter().sum();
                self.columns(&input, start..start + widths[index])
            }),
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
