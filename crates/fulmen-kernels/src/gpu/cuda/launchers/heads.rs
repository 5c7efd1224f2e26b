//! The norms, RoPE and KV cache update that come before attention, in one launch.

use super::WARP;
use super::kv_cache::CudaKvCache;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::{
    CudaMatrix, CudaNorm, Element, MatrixArgument, NormArgument, VECTOR,
};

const PREPARE_HEADS: KernelSource = KernelSource {
    name: "prepare_heads",
    parts: &[include_str!("../kernels/prepare_heads.cu")],
};
const THREADS: usize = 128;

/// The angles of RoPE for every token. `partner_offset` must be a multiple of [`VECTOR`].
pub struct CudaRotation {
    /// `[tokens, pairs]`
    pub cos: CudaBuffer,
    /// `[tokens, pairs]`
    pub sin: CudaBuffer,
    pub pairs: usize,
    pub partner_offset: usize,
}

/// The projections of an attention layer, with all that is applied to their heads.
pub struct CudaHeads {
    /// `[queries, heads × head_dim]`, or twice as wide if each head is followed by its gate.
    pub query: CudaMatrix,
    /// `[tokens, kv_heads × head_dim]`
    pub key: CudaMatrix,
    /// `[tokens, kv_heads × head_dim]`
    pub value: CudaMatrix,
    pub query_norm: Option<CudaNorm>,
    pub key_norm: Option<CudaNorm>,
    pub value_norm: Option<CudaNorm>,
    pub rotation: CudaRotation,
    /// The token of each query, unless every token has one.
    pub query_tokens: Option<CudaBuffer>,
    pub head_dim: usize,
    pub has_gate: bool,
}

/// What attention reads, all in `bf16`.
pub struct PreparedHeads {
    /// `[queries, heads × head_dim]`
    pub(super) queries: CudaMatrix,
    /// `[queries, heads × head_dim]`
    pub(super) gates: Option<CudaMatrix>,
    /// The cached tokens, followed by those of this pass.
    pub cache: CudaKvCache,
    pub(super) head_dim: usize,
}

#[repr(C)]
struct CachedHeadsArgument {
    projected: MatrixArgument,
    norm: NormArgument,
    moved: Address,
    cache: Address,
}

#[repr(C)]
struct PrepareHeadsArguments {
    projected_queries: MatrixArgument,
    query_norm: NormArgument,
    keys: CachedHeadsArgument,
    values: CachedHeadsArgument,
    cos: Address,
    sin: Address,
    query_tokens: Address,
    queries: Address,
    gates: Address,
    query_count: u32,
    tokens: u32,
    cached_rows: u32,
    moved_rows: u32,
    heads: u32,
    kv_heads: u32,
}

impl CudaHeads {
    /// If the new keys and values cannot follow those of `past` in place, all of them go to new
    /// buffers, which have room for at least `capacity` tokens.
    pub fn prepare(self, past: Option<CudaKvCache>, capacity: usize) -> PreparedHeads {
        let queue = self.query.queue();
        let head_dim = self.head_dim;
        let [query_count, projected_width] = self.query.dims();
        let [tokens, kv_width] = self.key.dims();
        assert_eq!(self.key.dims(), self.value.dims());
        assert!(head_dim.is_multiple_of(VECTOR));
        assert!(self.rotation.partner_offset.is_multiple_of(VECTOR));
        let query_width = projected_width / if self.has_gate { 2 } else { 1 };
        let heads = query_width / head_dim;
        let kv_heads = kv_width / head_dim;

        let cached_rows = past.as_ref().map_or(0, CudaKvCache::tokens);
        let (cache, moved) = match past.as_ref().and_then(|past| past.try_extend(tokens)) {
            Some(cache) => (cache, None),
            None => (
                CudaKvCache::empty(queue, cached_rows + tokens, kv_width, capacity),
                past,
            ),
        };
        let moved_rows = moved.as_ref().map_or(0, CudaKvCache::tokens);
        let moved_keys = moved.as_ref().map(CudaKvCache::keys);
        let moved_values = moved.as_ref().map(CudaKvCache::values);
        let keys = cache.keys();
        let values = cache.values();
        let empty_queries = || CudaMatrix::empty(queue, [query_count, query_width], Element::Bf16);
        let queries = empty_queries();
        let gates = self.has_gate.then(empty_queries);

        let mut launch = Launch::new(queue);
        let arguments = PrepareHeadsArguments {
            projected_queries: launch.read_matrix(&self.query),
            query_norm: launch.read_norm(&self.query_norm),
            keys: CachedHeadsArgument {
                projected: launch.read_matrix(&self.key),
                norm: launch.read_norm(&self.key_norm),
                moved: launch.read(moved_keys.as_ref().map(CudaMatrix::buffer)),
                cache: launch.write(keys.buffer()),
            },
            values: CachedHeadsArgument {
                projected: launch.read_matrix(&self.value),
                norm: launch.read_norm(&self.value_norm),
                moved: launch.read(moved_values.as_ref().map(CudaMatrix::buffer)),
                cache: launch.write(values.buffer()),
            },
            cos: launch.read(&self.rotation.cos),
            sin: launch.read(&self.rotation.sin),
            query_tokens: launch.read(&self.query_tokens),
            queries: launch.write(queries.buffer()),
            gates: launch.write(gates.as_ref().map(CudaMatrix::buffer)),
            query_count: query_count as u32,
            tokens: tokens as u32,
            cached_rows: cached_rows as u32,
            moved_rows: moved_rows as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
        };
        let kernel = Kernel {
            source: &PREPARE_HEADS,
            threads: THREADS,
            constants: &[
                ("HEAD_DIM", head_dim),
                ("PAIRS", self.rotation.pairs),
                ("PARTNER_OFFSET", self.rotation.partner_offset),
            ],
            shared_bytes: 0,
        };
        let warps = query_count * heads + (2 * tokens + moved_rows) * kv_heads;
        // SAFETY: the outputs were allocated for these counts, which are those of the inputs. The
        // angles and `query_tokens` come from the same pass as the projections.
        unsafe { launch.run(&kernel, warps.div_ceil(THREADS / WARP), arguments) };

        PreparedHeads {
            queries,
            gates,
            cache,
            head_dim,
        }
    }
}
