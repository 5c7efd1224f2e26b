//! Attention on tensor cores for `f32` tensors, with its backward pass.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};

use super::flash_attention::{
    ASYNC_COPY, AttentionOperands, AttentionOutput, PIECE, TENSOR_CORES, tile_row_bytes,
};
use crate::gpu::TiledMask;
use crate::gpu::attention::output_dot_gradient;
use crate::gpu::autodiff::with_backward;
use crate::gpu::buffer::GpuBuffer;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::Element;
use crate::gpu::cuda::queue::CudaQueue;
use crate::gpu::matmul::cast;

const BACKWARD: KernelSource = KernelSource {
    name: "flash_attention_backward",
    parts: &[
        ASYNC_COPY,
        TENSOR_CORES,
        include_str!("../kernels/flash_attention_backward.cu"),
    ],
};
const THREADS: usize = 256;

/// See `gpu::attention`. The operands are rounded to `bf16`, and saved so.
pub fn attention_with_backward(
    queue: &'static CudaQueue,
    inputs: [Tensor<2>; 3],
    head_dim: usize,
    scale: f32,
    mask: Arc<TiledMask>,
) -> Tensor<2> {
    let rounded = inputs
        .each_ref()
        .map(|input| cast(&GpuBuffer::from_tensor(input), DType::BF16));
    let [q, k, v] = &rounded;
    let [query_count, width] = q.dims();
    mask.assert_fits(query_count, k.dims()[0]);
    assert_eq!(k.dims(), v.dims());
    let output = q.new_empty(q.dims());
    let logsumexp = q.new_empty([query_count, width / head_dim]);
    let mut saved = SavedAttention {
        queue,
        rounded,
        output,
        logsumexp,
        mask,
        head_dim,
        scale,
    };

    let borrowed = saved.borrow_inputs();
    let [output, logsumexp] = queue.borrow_all([&saved.output, &saved.logsumexp]);
    saved.operands(&borrowed).forward(AttentionOutput::F32 {
        key_parts: 1,
        output: &output,
        logsumexp: &logsumexp,
    });
    saved.output = queue.finish(saved.output, &output);
    saved.logsumexp = queue.finish(saved.logsumexp, &logsumexp);

    with_backward(inputs, saved.output.clone(), move |grad_output| {
        saved.backward(&grad_output)
    })
}

/// What the forward pass saves for the backward pass.
struct SavedAttention {
    queue: &'static CudaQueue,
    /// `Q`, `K` and `V` in `bf16`.
    rounded: [GpuBuffer; 3],
    output: GpuBuffer,
    logsumexp: GpuBuffer,
    mask: Arc<TiledMask>,
    head_dim: usize,
    scale: f32,
}

/// What the backward kernel reads besides the operands of the forward pass.
struct BackwardInputs {
    /// In `bf16`.
    grad_output: CudaBuffer,
    logsumexp: CudaBuffer,
    /// `rowsum(dO ⊙ O)`
    d: CudaBuffer,
}

/// The gradients that one launch computes.
#[derive(Clone, Copy)]
enum Gradients<'a> {
    Queries(&'a CudaBuffer),
    Keys {
        grad_k: &'a CudaBuffer,
        grad_v: &'a CudaBuffer,
        key_count: usize,
    },
}

impl SavedAttention {
    fn borrow_inputs(&self) -> [CudaBuffer; 3] {
        self.queue.borrow_all(self.rounded.each_ref())
    }

    fn operands<'a>(
        &'a self,
        [queries, keys, values]: &'a [CudaBuffer; 3],
    ) -> AttentionOperands<'a> {
        let [q, k, _] = &self.rounded;
        AttentionOperands {
            queries,
            keys,
            values,
            mask: &self.mask,
            heads: q.dims()[1] / self.head_dim,
            kv_heads: k.dims()[1] / self.head_dim,
            head_dim: self.head_dim,
            scale: self.scale,
        }
    }

    /// Returns the gradients of `Q`, `K` and `V`, in that order.
    fn backward(&self, grad_output: &GpuBuffer) -> [GpuBuffer; 3] {
        let queue = self.queue;
        let rounded_gradient = cast(grad_output, DType::BF16);
        // `D` must come from the gradient that the kernel sees, or no row of `dS` would sum to
        // zero.
        let seen_gradient = rounded_gradient.to_tensor::<2>().cast(DType::F32);
        let seen_gradient = GpuBuffer::from_tensor(&seen_gradient);
        let d = output_dot_gradient(&self.output, &seen_gradient, self.head_dim);
        let gradients = self
            .rounded
            .each_ref()
            .map(|input| input.new_empty(input.dims()));

        let [grad_output, logsumexp, d] =
            queue.borrow_all([&rounded_gradient, &self.logsumexp, &d]);
        let inputs = BackwardInputs {
            grad_output,
            logsumexp,
            d,
        };
        let borrowed = self.borrow_inputs();
        let operands = self.operands(&borrowed);
        let results = queue.borrow_all(gradients.each_ref());
        let [grad_q, grad_k, grad_v] = &results;
        let key_count = self.rounded[1].dims()[0];
        launch_backward(&operands, &inputs, Gradients::Queries(grad_q));
        launch_backward(
            &operands,
            &inputs,
            Gradients::Keys {
                grad_k,
                grad_v,
                key_count,
            },
        );
        std::array::from_fn(|index| queue.finish(gradients[index].clone(), &results[index]))
    }
}

#[repr(C)]
struct SideArgument {
    q_or_k: Address,
    do_or_v: Address,
    heads: u32,
}

#[repr(C)]
struct BackwardArguments {
    outer: SideArgument,
    inner: SideArgument,
    logsumexp: Address,
    d: Address,
    tiles: Address,
    segments: Address,
    visible: Address,
    key_rows: Address,
    grad_q_or_k: Address,
    grad_v: Address,
    scale: f32,
}

/// The shared memory for four tiles of heads, and for `P` and `dS`.
fn shared_bytes(tile: usize, padded_dim: usize) -> usize {
    4 * tile * tile_row_bytes(padded_dim) + 2 * tile * (tile * Element::Bf16.bytes() + 16)
}

fn launch_backward(operands: &AttentionOperands, inputs: &BackwardInputs, gradients: Gradients) {
    let queue = operands.queries.queue();
    let mask = operands.mask;
    let padded_dim = operands.head_dim.next_multiple_of(PIECE);
    // Only heads of 512, on a GPU with 99 KiB of shared memory, need the smaller tiles.
    let fits_large_tiles = shared_bytes(2 * PIECE, padded_dim) <= queue.max_shared_bytes();
    let tile = if fits_large_tiles { 2 * PIECE } else { PIECE };
    let (tiling, grad_q_or_k, grad_v) = match gradients {
        Gradients::Queries(grad_q) => (mask.query_tiles(tile), grad_q, None),
        Gradients::Keys {
            grad_k,
            grad_v,
            key_count,
        } => (mask.key_tiles(tile, key_count), grad_k, Some(grad_v)),
    };
    let for_keys = grad_v.is_some();

    let mut launch = Launch::new(queue);
    let query_side = SideArgument {
        q_or_k: launch.read(operands.queries),
        do_or_v: launch.read(&inputs.grad_output),
        heads: operands.heads as u32,
    };
    let key_side = SideArgument {
        q_or_k: launch.read(operands.keys),
        do_or_v: launch.read(operands.values),
        heads: operands.kv_heads as u32,
    };
    let (outer, inner) = if for_keys {
        (key_side, query_side)
    } else {
        (query_side, key_side)
    };
    let blocks = tiling.tile_count() * outer.heads as usize;
    let arguments = BackwardArguments {
        outer,
        inner,
        logsumexp: launch.read(&inputs.logsumexp),
        d: launch.read(&inputs.d),
        tiles: launch.read(tiling.tiles.on(queue)),
        segments: launch.read(tiling.segments().on(queue)),
        visible: launch.read(mask.visible.on(queue)),
        key_rows: launch.read(mask.key_rows.on(queue)),
        grad_q_or_k: launch.write(grad_q_or_k),
        grad_v: launch.write(grad_v),
        scale: operands.scale,
    };
    let kernel = Kernel {
        source: &BACKWARD,
        threads: THREADS,
        constants: &[
            ("HEAD_DIM", operands.head_dim),
            ("PADDED_DIM", padded_dim),
            ("TILE", tile),
            ("FOR_KEYS", for_keys.into()),
        ],
        shared_bytes: shared_bytes(tile, padded_dim),
    };
    // SAFETY: the forward pass has checked the operands against the mask, and each gradient has the
    // shape of its operand.
    unsafe { launch.run(&kernel, blocks, arguments) };
}
