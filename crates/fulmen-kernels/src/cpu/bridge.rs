//! Runs a CPU kernel on Burn tensors without copying them, and adds it to Burn's autodiff graph.
//!
//! The tensors must be on `Flex`, which is Burn's CPU backend.

use std::fmt::Debug;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops as AutodiffStep, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::{Autodiff, Flex, TensorMetadata};
use burn::tensor::{Tensor, TensorData};
use ndarray::{Array, Array2, ArrayView2, Dimension};

const EXPECTED_CPU_F32: &str = "the CPU backend takes f32 tensors on the CPU";

/// A differentiable function of `N` contiguous matrices, like PyTorch's `autograd.Function`.
pub trait CpuKernel<const N: usize>: Debug + Send + 'static {
    fn forward(&self, inputs: [ArrayView2<f32>; N]) -> Array2<f32>;

    /// Returns the gradient of each input, given the gradient of the output.
    fn backward(
        &self,
        inputs: [ArrayView2<f32>; N],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; N];
}

/// A tensor on the CPU whose memory is contiguous.
#[derive(Clone, Debug)]
pub struct HostTensor(FlexTensor);

impl HostTensor {
    /// Takes a tensor out of autodiff, so that no gradient flows through it.
    pub fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        let primitive = tensor
            .without_autodiff()
            .try_into_primitive::<Flex>()
            .expect(EXPECTED_CPU_F32);
        Self::contiguous(primitive)
    }

    fn contiguous(tensor: FlexTensor) -> Self {
        if tensor.is_contiguous() {
            Self(tensor)
        } else {
            Self(tensor.to_contiguous())
        }
    }

    /// All elements, in row-major order.
    pub fn values(&self) -> &[f32] {
        self.0.as_slice().expect(EXPECTED_CPU_F32)
    }

    /// A view of a tensor that has two dimensions.
    pub fn matrix(&self) -> ArrayView2<'_, f32> {
        ArrayView2::from_shape(self.0.shape().dims::<2>(), self.values())
            .expect("the shape is the tensor's own")
    }
}

fn into_flex_tensor(array: Array<f32, impl Dimension>) -> FlexTensor {
    assert!(array.is_standard_layout());
    let shape = array.shape().to_vec();
    let (values, _offset) = array.into_raw_vec_and_offset();
    FlexTensor::from_data(TensorData::new(values, shape))
}

/// Turns a kernel's result into a Burn tensor, without a copy.
pub fn into_tensor<const D: usize>(array: Array<f32, impl Dimension>) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(into_flex_tensor(array))
}

/// Runs `kernel`, and records it for the backward pass if any input is under autodiff.
pub fn run_kernel<const N: usize>(kernel: impl CpuKernel<N>, inputs: [Tensor<2>; N]) -> Tensor<2> {
    if !inputs.iter().any(Tensor::is_autodiff) {
        let inputs = inputs.map(HostTensor::new);
        return into_tensor(kernel.forward(inputs.each_ref().map(HostTensor::matrix)));
    }
    let autodiff_inputs = inputs.map(|input| {
        input
            .autodiff()
            .try_into_primitive::<Autodiff<Flex>>()
            .expect(EXPECTED_CPU_F32)
    });
    let inputs = autodiff_inputs
        .each_ref()
        .map(|input| HostTensor::contiguous(input.primitive().clone()));
    let output = into_flex_tensor(kernel.forward(inputs.each_ref().map(HostTensor::matrix)));

    let parents = autodiff_inputs.each_ref().map(|input| input.node());
    let step = KernelBackward(kernel).prepare::<NoCheckpointing>(parents);
    let output = match step.compute_bound().stateful() {
        // Some input needs a gradient, so the inputs are saved for the backward pass.
        OpsKind::Tracked(step) => step.finish(inputs, output),
        OpsKind::UnTracked(step) => step.finish(output),
    };
    Tensor::from_primitive::<Autodiff<Flex>>(output)
}

/// A kernel's backward pass, as a node of Burn's autodiff graph.
#[derive(Debug)]
struct KernelBackward<K>(K);

impl<const N: usize, K: CpuKernel<N>> Backward<Flex, N> for KernelBackward<K> {
    /// The inputs of the forward pass.
    type State = [HostTensor; N];

    fn backward(
        self,
        step: AutodiffStep<Self::State, N>,
        gradients: &mut Gradients,
        _: &mut Checkpointer,
    ) {
        let Self(kernel) = self;
        let grad_output = HostTensor::contiguous(gradients.consume::<Flex>(&step.node));
        let inputs = step.state.each_ref().map(HostTensor::matrix);
        let grad_inputs = kernel.backward(inputs, grad_output.matrix());
        for (parent, grad_input) in step.parents.into_iter().zip(grad_inputs) {
            // An input that needs no gradient has no parent node.
            if let Some(parent) = parent {
                gradients.register::<Flex>(parent.id, into_flex_tensor(grad_input));
            }
        }
    }
}
