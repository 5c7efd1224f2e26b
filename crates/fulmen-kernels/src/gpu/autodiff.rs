//! Registers a kernel and its backward pass in Burn's autodiff graph, like a custom
//! `torch.autograd.Function`.

use std::fmt;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::tensor::Tensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;

use super::buffer::{EXPECTED_GPU_TENSOR, GpuBuffer};

/// Returns `output` as a tensor that autodiff treats as a function of `inputs`.
///
/// `backward` maps the gradient of the output to the gradients of the inputs, in their order. It is
/// dropped without being called if no input uses autodiff.
pub fn with_backward<const N: usize>(
    inputs: [Tensor<2>; N],
    output: GpuBuffer,
    backward: impl FnOnce(GpuBuffer) -> [GpuBuffer; N] + Send + 'static,
) -> Tensor<2> {
    if !inputs.iter().any(Tensor::is_autodiff) {
        return output.to_tensor();
    }
    let tracked_inputs = inputs.map(|input| {
        input
            .autodiff()
            .try_into_primitive::<Autodiff<CubeBackend>>()
            .expect(EXPECTED_GPU_TENSOR)
    });
    let op = GpuKernelBackward(Box::new(backward))
        .prepare::<NoCheckpointing>(tracked_inputs.each_ref().map(|input| input.node()));
    Tensor::from_primitive::<Autodiff<CubeBackend>>(match op.compute_bound().stateful() {
        OpsKind::Tracked(op) => op.finish((), output.0),
        OpsKind::UnTracked(op) => op.finish(output.0),
    })
}

/// The backward pass of a kernel with `N` inputs. The closure owns all that was saved for it.
struct GpuKernelBackward<const N: usize>(Box<dyn FnOnce(GpuBuffer) -> [GpuBuffer; N] + Send>);

impl<const N: usize> fmt::Debug for GpuKernelBackward<N> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a GPU kernel")
    }
}

impl<const N: usize> Backward<CubeBackend, N> for GpuKernelBackward<N> {
    type State = ();

    fn backward(self, op: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let grad_output = GpuBuffer(into_contiguous(gradients.consume::<CubeBackend>(&op.node)));
        let grad_inputs = (self.0)(grad_output);
        for (parent, grad_input) in op.parents.into_iter().zip(grad_inputs) {
            // An input that needs no gradient has no node in the graph.
            if let Some(parent) = parent {
                gradients.register::<CubeBackend>(parent.id, grad_input.0.clone());
            }
        }
    }
}
