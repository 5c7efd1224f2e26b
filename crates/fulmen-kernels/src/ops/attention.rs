//! Scaled dot-product attention, with grouped queries.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;

use super::Ops;
use super::attention_mask::AttentionMask;
use crate::backend::Backend;
use crate::cpu;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::launchers::{attention_with_backward, fits_flash_attention};
use crate::op_inputs::QueryBlock;
use crate::timings::TimedOp;

impl Ops {
    /// `softmax(scale · query · keyᵀ) · value`, where consecutive query heads share a KV head. The
    /// mask must have been made by ops on the same device.
    ///
    /// # Shapes
    /// - `query`: `[queries, heads × head_dim]`; returns the same shape
    /// - `key`, `value`: `[keys, kv_heads × head_dim]`
    pub fn attention(
        &self,
        [query, key, value]: [Tensor<2>; 3],
        head_dim: usize,
        scale: f32,
        mask: &AttentionMask,
    ) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Attention);
        match self.backend {
            Backend::Cpu(settings) => {
                let kernel = cpu::AttentionKernel {
                    isa: settings.isa,
                    blocks: Arc::clone(&mask.blocks),
                    head_dim,
                    scale,
                };
                cpu::run_kernel(kernel, [query, key, value])
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if head_dim <= crate::gpu::TiledMask::MAX_HEAD_DIM => {
                let tiles = Arc::clone(mask.gpu_tiles());
                #[cfg(feature = "cuda")]
                if let Some(queue) = self.queue
                    && fits_flash_attention(head_dim, query.dims()[1] / key.dims()[1])
                {
                    let inputs = [query, key, value];
                    return attention_with_backward(queue, inputs, head_dim, scale, tiles);
                }
                crate::gpu::attention([query, key, value], head_dim, scale, tiles)
            }
            _ => {
                let attend = |block: &QueryBlock| {
                    self.reference_attention([&query, &key, &value], head_dim, scale, block)
                };
                self.cat(mask.blocks.iter().map(attend).collect(), 0)
            }
        }
    }

    /// The attention of one block of queries. Returns `[block's queries, heads × head_dim]`.
    fn reference_attention(
        &self,
        [query, key, value]: [&Tensor<2>; 3],
        head_dim: usize,
        scale: f32,
        block: &QueryBlock,
    ) -> Tensor<2> {
        let heads = query.dims()[1] / head_dim;
        let kv_heads = key.dims()[1] / head_dim;
        let group_size = heads / kv_heads;
        let q_len = block.queries.len();
        let kv_len = block.keys().len();

        // The block's keys or values, as [kv_heads, kv_len, head_dim].
        let gather_by_head = |tensor: &Tensor<2>| {
            self.select(tensor.clone(), block.keys())
                .reshape([kv_len, kv_heads, head_dim])
                .swap_dims(0, 1)
        };
        // The query heads that share a KV head are stacked as extra rows, because Burn's autodiff
        // gives wrong gradients for a matmul that broadcasts over heads.
        let query = query
            .clone()
            .narrow(0, block.queries.start, q_len)
            .reshape([q_len, heads, head_dim])
            .swap_dims(0, 1)
            .reshape([kv_heads, group_size * q_len, head_dim]);
        let scores = (query * scale)
            .matmul(gather_by_head(key).swap_dims(1, 2))
            .reshape([heads, q_len, kv_len]);

        let mut mask_bias = vec![f32::MIN; q_len * kv_len];
        for (row, visible) in mask_bias.chunks_mut(kv_len).zip(&block.visible) {
            row[visible.clone()].fill(0.0);
        }
        let weights = softmax(scores + self.tensor(mask_bias, [1, q_len, kv_len]), 2);

        weights
            .reshape([kv_heads, group_size * q_len, kv_len])
            .matmul(gather_by_head(value))
            .reshape([heads, q_len, head_dim])
            .swap_dims(0, 1)
            .reshape([q_len, heads * head_dim])
    }
}
