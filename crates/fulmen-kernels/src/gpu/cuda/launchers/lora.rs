//! A frozen linear layer with a LoRA branch that is being trained, as one op of autodiff.
//!
//! With `W` the frozen weight, `A` and `B` the branch's matrices, `s` its scale, and `dX` the
//! gradient of `X`:
//!
//! ```text
//! h  = s·x·Aᵀ        y  = h·Bᵀ + x·Wᵀ
//! dh = s·dy·B        dx = dh·A + dy·W        dA = dhᵀ·x        dB = dyᵀ·h
//! ```
//!
//! The plain ops would round `x` and `dy` once for each product, and add the two terms of `y` and
//! of `dx` in a launch of their own, which reads and writes the whole result again.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::matmul::{Operand, Product};
use crate::LoraMatrices;
use crate::gpu::PackedWeight;
use crate::gpu::autodiff::with_backward;
use crate::gpu::buffer::GpuBuffer;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::{Element, VECTOR};
use crate::gpu::cuda::queue::CudaQueue;
use crate::gpu::matmul::BF16_ALIGNMENT;

const ROUND_TO_BF16: KernelSource = KernelSource {
    name: "round_to_bf16",
    parts: &[include_str!("../kernels/round_to_bf16.cu")],
};
const THREADS: usize = 256;

/// Whether [`lora_linear`] takes this layer.
pub fn fits_lora_linear(weight: &PackedWeight, lora: &LoraMatrices) -> bool {
    let [rank, _] = lora.down.dims();
    weight.unpacks_whole_to_bf16() && rank.is_multiple_of(BF16_ALIGNMENT)
}

/// See `Ops::linear`.
pub fn lora_linear(
    queue: &'static CudaQueue,
    input: Tensor<2>,
    weight: &Arc<PackedWeight>,
    lora: LoraMatrices,
) -> Tensor<2> {
    let [tokens, in_features] = input.dims();
    let [out_features, rank] = lora.up.dims();
    assert_eq!(weight.dims(), [out_features, in_features]);
    assert_eq!(lora.down.dims(), [rank, in_features]);

    let inputs = [input, lora.down, lora.up];
    let [x, a, b] = inputs.each_ref().map(GpuBuffer::from_tensor);
    let output = x.new_empty([tokens, out_features]);
    let [y, w, borrowed @ ..] = queue.borrow_all([&output, &unpack(weight), &x, &a, &b]);
    let [x, a, b] = round_to_bf16(&borrowed, [&x, &a, &b].map(GpuBuffer::dims));
    let h = Product::new(&x, &a).scaled(lora.scale).to_bf16();
    Product::new(&h, &b).write(&y, Element::F32);
    Product::new(&x, &Operand::bf16(w, weight.dims())).add_to(&y);
    let output = queue.finish(output, &y);

    let saved = SavedLora {
        queue,
        weight: Arc::clone(weight),
        scale: lora.scale,
        x,
        a,
        b,
        h,
    };
    with_backward(inputs, output, move |grad_output| {
        saved.backward(&grad_output)
    })
}

fn unpack(weight: &PackedWeight) -> GpuBuffer {
    weight.unpack_whole().expect("the layer fits")
}

/// What the forward pass saves for the backward pass, in `bf16`.
struct SavedLora {
    queue: &'static CudaQueue,
    weight: Arc<PackedWeight>,
    scale: f32,
    x: Operand,
    a: Operand,
    b: Operand,
    h: Operand,
}

impl SavedLora {
    /// Returns the gradients of `x`, `A` and `B`, in that order.
    fn backward(&self, grad_output: &GpuBuffer) -> [GpuBuffer; 3] {
        let gradients = [&self.x, &self.a, &self.b].map(|input| grad_output.new_empty(input.dims));
        let [grad_x, grad_a, grad_b] = &gradients;
        let unpacked = unpack(&self.weight);
        let buffers = [grad_output, &unpacked, grad_x, grad_a, grad_b];
        let [dy, w, results @ ..] = self.queue.borrow_all(buffers);
        let [dx, da, db] = &results;

        let borrowed = [dy];
        let [dy] = round_to_bf16(&borrowed, [grad_output.dims()]);
        let w = Operand::bf16(w, self.weight.dims());
        let dh = Product::new(&dy, &self.b.transposed())
            .scaled(self.scale)
            .to_bf16();
        Product::new(&dy.transposed(), &self.h.transposed()).write(db, Element::F32);
        Product::new(&dh.transposed(), &self.x.transposed()).write(da, Element::F32);
        Product::new(&dh, &self.a.transposed()).write(dx, Element::F32);
        Product::new(&dy, &w.transposed()).add_to(dx);
        std::array::from_fn(|index| self.queue.finish(gradients[index].clone(), &results[index]))
    }
}

#[repr(C)]
struct TensorArgument {
    input: Address,
    output: Address,
    vectors: u64,
}

/// Rounds contiguous `f32` matrices of these dimensions. [`VECTOR`] must divide each one's width.
fn round_to_bf16<const N: usize>(inputs: &[CudaBuffer; N], dims: [[usize; 2]; N]) -> [Operand; N] {
    let queue = inputs[0].queue();
    let vectors = dims.map(|[rows, columns]| {
        assert!(columns.is_multiple_of(VECTOR));
        rows * columns / VECTOR
    });
    let outputs = dims.map(|dims| Operand::empty_bf16(queue, dims));
    let mut launch = Launch::new(queue);
    let arguments: [TensorArgument; N] = std::array::from_fn(|index| TensorArgument {
        input: launch.read(&inputs[index]),
        output: launch.write(&outputs[index].buffer),
        vectors: vectors[index] as u64,
    });
    let kernel = Kernel {
        source: &ROUND_TO_BF16,
        threads: THREADS,
        constants: &[("TENSORS", N)],
        shared_bytes: 0,
    };
    let blocks = vectors.iter().sum::<usize>().div_ceil(THREADS);
    // SAFETY: each input and each output has the values of its dimensions.
    unsafe { launch.run(&kernel, blocks, arguments) };
    outputs
}
