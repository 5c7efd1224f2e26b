//! Runs a CPU kernel on Burn tensors without copying them, and joins it to Burn's autodiff graph.

use std::fmt::Debug;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::{Autodiff, Flex, TensorMetadata};
use burn::tensor::{Tensor, TensorData};
use ndarray::{Array, Array2, ArrayView2, Dimension};

const ON_THE_CPU: &str = "the tuned ops take f32 tensors on the CPU";

/// A differentiable function of `N` matrices with contiguous rows.
pub trait Kernel<const N: usize>: Debug + Send + 'static {
    fn forward(&self, inputs: [ArrayView2<f32>; N]) -> Array2<f32>;

    /// The gradient of each input, from that of the output.
    fn backward(&self, inputs: [ArrayView2<f32>; N], upstream: ArrayView2<f32>)
    -> [Array2<f32>; N];
}

/// The contiguous memory of a tensor on the CPU.
#[derive(Clone, Debug)]
pub struct HostTensor(FlexTensor);

impl HostTensor {
    /// Takes a tensor that no gradient flows through.
    pub fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        Self::contiguous(
            tensor
                .without_autodiff()
                .try_into_primitive::<Flex>()
                .expect(ON_THE_CPU),
        )
    }

    fn contiguous(tensor: FlexTensor) -> Self {
        Self(if tensor.is_contiguous() {
            tensor
        } else {
            tensor.to_contiguous()
        })
    }

    pub fn values(&self) -> &[f32] {
        self.0.as_slice().expect(ON_THE_CPU)
    }

    pub fn matrix(&self) -> ArrayView2<'_, f32> {
        ArrayView2::from_shape(self.0.shape().dims::<2>(), self.values())
            .expect("the shape is the tensor's own")
    }
}

fn primitive(array: Array<f32, impl Dimension>) -> FlexTensor {
    assert!(array.is_standard_layout());
    let shape = array.shape().to_vec();
    FlexTensor::from_data(TensorData::new(array.into_raw_vec_and_offset().0, shape))
}

/// Hands a kernel's result to Burn.
pub fn into_tensor<const D: usize>(array: Array<f32, impl Dimension>) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(primitive(array))
}

/// Runs `kernel`, recording it for the backward pass if any input is under autodiff.
pub fn apply<const N: usize>(kernel: impl Kernel<N>, inputs: [Tensor<2>; N]) -> Tensor<2> {
    if !inputs.iter().any(Tensor::is_autodiff) {
        let inputs = inputs.map(HostTensor::new);
        return into_tensor(kernel.forward(inputs.each_ref().map(HostTensor::matrix)));
    }
    let tracked = inputs.map(|input| {
        input
            .autodiff()
            .try_into_primitive::<Autodiff<Flex>>()
            .expect(ON_THE_CPU)
    });
    let inputs = tracked
        .each_ref()
        .map(|input| HostTensor::contiguous(input.primitive().clone()));
    let output = primitive(kernel.forward(inputs.each_ref().map(HostTensor::matrix)));
    let step =
        Recorded(kernel).prepare::<NoCheckpointing>(tracked.each_ref().map(|input| input.node()));
    Tensor::from_primitive::<Autodiff<Flex>>(match step.compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish(inputs, output),
        OpsKind::UnTracked(step) => step.finish(output),
    })
}

#[derive(Debug)]
struct Recorded<K>(K);

impl<const N: usize, K: Kernel<N>> Backward<Flex, N> for Recorded<K> {
    type State = [HostTensor; N];

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let upstream = HostTensor::contiguous(gradients.consume::<Flex>(&ops.node));
        let results = self.0.backward(
            ops.state.each_ref().map(HostTensor::matrix),
            upstream.matrix(),
        );
        for (parent, gradient) in ops.parents.into_iter().zip(results) {
            if let Some(parent) = parent {
                gradients.register::<Flex>(parent.id, primitive(gradient));
            }
        }
    }
}
