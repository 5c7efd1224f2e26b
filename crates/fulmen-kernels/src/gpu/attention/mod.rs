//! Attention in the manner of FlashAttention: neither pass stores the matrix of scores.

mod backward;
mod forward;
mod tiles;

use std::sync::Arc;

use burn::tensor::Tensor;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{block_dim, grid};
#[cfg(feature = "cuda")]
pub use tiles::MaskTiling;
use tiles::TILE_ROWS;
pub use tiles::TiledMask;

/// `softmax(scale·Q·Kᵀ)·V` under `mask`, where `inputs` are `Q`, `K` and `V`. Consecutive query
/// heads share a KV head.
///
/// # Shapes
/// - `Q`: `[queries, heads × head_dim]`; returns the same shape
/// - `K`, `V`: `[keys, kv_heads × head_dim]`
pub fn attention(
    inputs: [Tensor<2>; 3],
    head_dim: usize,
    scale: f32,
    mask: Arc<TiledMask>,
) -> Tensor<2> {
    let [q, k, v] = inputs.each_ref().map(GpuBuffer::from_tensor);
    let [queries, width] = q.dims();
    let heads = width / head_dim;
    let kv_heads = k.dims()[1] / head_dim;
    mask.assert_fits(queries, k.dims()[0]);
    let tiling = mask.query_tiles(TILE_ROWS);
    let output = q.new_empty(q.dims());
    let logsumexp = q.new_empty([queries, heads]);
    forward::attention_kernel::launch(
        q.client(),
        grid(tiling.tile_count() * heads),
        block_dim(),
        q.as_arg(),
        k.as_arg(),
        v.as_arg(),
        tiling.tiles.buffer.as_arg(),
        mask.visible.buffer.as_arg(),
        mask.key_rows.buffer.as_arg(),
        output.as_arg(),
        logsumexp.as_arg(),
        tiling.tile_count(),
        heads,
        kv_heads,
        scale,
        head_dim,
    );
    let saved = SavedAttention {
        q,
        k,
        v,
        output: output.clone(),
        logsumexp,
        mask,
        heads,
        kv_heads,
        head_dim,
        scale,
    };
    with_backward(inputs, output, move |grad_output| {
        saved.backward(&grad_output)
    })
}

/// `D = rowsum(dO ⊙ O)`, for each query and head.
pub fn output_dot_gradient(
    output: &GpuBuffer,
    grad_output: &GpuBuffer,
    head_dim: usize,
) -> GpuBuffer {
    let products = grad_output.to_tensor::<2>() * output.to_tensor();
    let by_head = products.reshape([output.num_elements() / head_dim, head_dim]);
    GpuBuffer::from_tensor(&by_head.sum_dim(1))
}

/// What the forward pass saves for the backward pass, whose formulas are in [`backward`].
struct SavedAttention {
    q: GpuBuffer,
    k: GpuBuffer,
    v: GpuBuffer,
    output: GpuBuffer,
    /// The logarithm of each softmax's denominator: `[queries, heads]`
    logsumexp: GpuBuffer,
    mask: Arc<TiledMask>,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    scale: f32,
}

impl SavedAttention {
    /// Returns the gradients of `q`, `k` and `v`, in that order.
    fn backward(&self, grad_output: &GpuBuffer) -> [GpuBuffer; 3] {
        let d = output_dot_gradient(&self.output, grad_output, self.head_dim);
        let grad_q = self.grad_q(grad_output, &d);
        let (grad_k, grad_v) = self.grad_k_and_v(grad_output, &d);
        [grad_q, grad_k, grad_v]
    }

    /// Launches the backward kernel over tiles of queries.
    fn grad_q(&self, grad_output: &GpuBuffer, d: &GpuBuffer) -> GpuBuffer {
        let tiling = self.mask.query_tiles(TILE_ROWS);
        let grad_q = self.q.new_empty(self.q.dims());
        // The kernel takes a buffer for the gradient of `v`, which this launch does not write.
        let unused_grad_v = self.q.new_empty([1usize, 1]);
        let for_keys = false;
        backward::attention_backward_kernel::launch(
            self.q.client(),
            grid(tiling.tile_count() * self.heads),
            block_dim(),
            self.q.as_arg(),
            grad_output.as_arg(),
            self.k.as_arg(),
            self.v.as_arg(),
            self.logsumexp.as_arg(),
            d.as_arg(),
            tiling.tiles.buffer.as_arg(),
            tiling.segments().buffer.as_arg(),
            self.mask.visible.buffer.as_arg(),
            self.mask.key_rows.buffer.as_arg(),
            grad_q.as_arg(),
            unused_grad_v.as_arg(),
            tiling.tile_count(),
            self.heads,
            self.kv_heads,
            self.scale,
            self.head_dim,
            for_keys,
        );
        grad_q
    }

    /// Launches the backward kernel over tiles of keys.
    fn grad_k_and_v(&self, grad_output: &GpuBuffer, d: &GpuBuffer) -> (GpuBuffer, GpuBuffer) {
        let [keys, _] = self.k.dims();
        let tiling = self.mask.key_tiles(TILE_ROWS, keys);
        let grad_k = self.q.new_empty(self.k.dims());
        let grad_v = self.q.new_empty(self.v.dims());
        let for_keys = true;
        backward::attention_backward_kernel::launch(
            self.q.client(),
            grid(tiling.tile_count() * self.kv_heads),
            block_dim(),
            self.k.as_arg(),
            self.v.as_arg(),
            self.q.as_arg(),
            grad_output.as_arg(),
            self.logsumexp.as_arg(),
            d.as_arg(),
            tiling.tiles.buffer.as_arg(),
            tiling.segments().buffer.as_arg(),
            self.mask.visible.buffer.as_arg(),
            self.mask.key_rows.buffer.as_arg(),
            grad_k.as_arg(),
            grad_v.as_arg(),
            tiling.tile_count(),
            self.kv_heads,
            self.heads,
            self.scale,
            self.head_dim,
            for_keys,
        );
        (grad_k, grad_v)
    }
}
