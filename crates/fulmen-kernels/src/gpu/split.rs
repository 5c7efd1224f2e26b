//! Splitting a matrix by columns, with a backward pass that joins the parts' gradients.
//!
//! With Burn's `narrow`, each part's gradient would be padded with zeros to the whole width, and
//! those would then be added up. That moves five times as much memory.

use std::sync::{Arc, Mutex};

use burn::tensor::Tensor;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::cat::cat;

/// See `Ops::split_columns`.
pub fn split_columns<const N: usize>(input: Tensor<2>, widths: [usize; N]) -> [Tensor<2>; N] {
    let [rows, _] = input.dims();
    let device = input.device().without_autodiff();
    let whole = input.clone().without_autodiff();

    // An op in Burn's autodiff has one output. So each part is an op on a single dummy value, and
    // leaves its gradient here for the op that made that value from `input`.
    let gradients = Arc::new(Mutex::new([const { None::<Tensor<2>> }; N]));
    let dummy = GpuBuffer::from_tensor(&Tensor::<2>::zeros([1, 1], &device));
    let collected = Arc::clone(&gradients);
    let link = with_backward([input], dummy.clone(), move |_| {
        let mut gradients = collected.lock().expect("nothing panics under this lock");
        let parts: [Tensor<2>; N] = std::array::from_fn(|index| {
            let unused = || Tensor::zeros([rows, widths[index]], &device);
            gradients[index].take().unwrap_or_else(unused)
        });
        [GpuBuffer::from_tensor(&cat(&parts, 1))]
    });

    std::array::from_fn(|index| {
        let start: usize = widths[..index].iter().sum();
        let part = GpuBuffer::from_tensor(&whole.clone().narrow(1, start, widths[index]));
        let gradients = Arc::clone(&gradients);
        let dummy = dummy.clone();
        with_backward([link.clone()], part, move |gradient| {
            let mut gradients = gradients.lock().expect("nothing panics under this lock");
            gradients[index] = Some(gradient.to_tensor());
            [dummy]
        })
    })
}
