//! Joins a kernel's result to Burn's autodiff graph.

use std::fmt;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::tensor::Tensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;

use super::buffer::{Buffer, ON_A_GPU};

/// `output` as a function of `inputs`. `backward` takes its gradient to theirs.
pub fn record<const N: usize>(
    inputs: [Tensor<2>; N],
    output: Buffer,
    backward: impl FnOnce(Buffer) -> [Buffer; N] + Send + 'static,
) -> Tensor<2> {
    if !inputs.iter().any(Tensor::is_autodiff) {
        return output.tensor();
    }
    let tracked = inputs.map(|input| {
        input
            .autodiff()
            .try_into_primitive::<Autodiff<CubeBackend>>()
            .expect(ON_A_GPU)
    });
    let step = Recorded(Box::new(backward))
        .prepare::<NoCheckpointing>(tracked.each_ref().map(|input| input.node()));
    Tensor::from_primitive::<Autodiff<CubeBackend>>(match step.compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish((), output.0),
        OpsKind::UnTracked(step) => step.finish(output.0),
    })
}

struct Recorded<const N: usize>(Box<dyn FnOnce(Buffer) -> [Buffer; N] + Send>);

impl<const N: usize> fmt::Debug for Recorded<N> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a GPU kernel")
    }
}

impl<const N: usize> Backward<CubeBackend, N> for Recorded<N> {
    type State = ();

    fn backward(self, step: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let results = self.0(Buffer(into_contiguous(
            gradients.consume::<CubeBackend>(&step.node),
        )));
        for (parent, gradient) in step.parents.into_iter().zip(results) {
            parent.into_iter().for_each(|parent| {
                gradients.register::<CubeBackend>(parent.id, gradient.0.clone())
            });
        }
    }
}
