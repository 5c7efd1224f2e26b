//! The forward pass of attention on tensor cores.

use std::sync::Arc;

use super::WARP;
use super::heads::PreparedHeads;
use super::rows::{ROW_BLOCK, row_kernel};
use crate::InputFormat;
use crate::gpu::TiledMask;
use crate::gpu::attention::MaskTiling;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::{CudaInput, Element, InputArgument, VECTOR};

pub(super) const ASYNC_COPY: &str = include_str!("../kernels/async_copy.cuh");
pub(super) const TENSOR_CORES: &str = include_str!("../kernels/tensor_cores.cuh");
const FLASH_ATTENTION: KernelSource = KernelSource {
    name: "flash_attention",
    parts: &[
        ASYNC_COPY,
        TENSOR_CORES,
        include_str!("../kernels/flash_attention.cu"),
    ],
};

const MERGE_ATTENTION: KernelSource = KernelSource {
    name: "merge_attention",
    parts: &[ROW_BLOCK, include_str!("../kernels/merge_attention.cu")],
};

/// With fewer keys in a part, merging the parts would cost about what they save.
const MIN_PART_KEYS: usize = 512;
/// The side of the pieces that tensor cores multiply.
pub(super) const PIECE: usize = 16;
/// A block has this many pairs of a query and a head.
const BLOCK_ROWS: usize = 64;
/// The most dimensions of the output that a warp's registers hold.
const MAX_WARP_DIM: usize = 256;

/// Whether the kernels take heads of this size, of which `group_size` share a KV head.
pub fn fits_flash_attention(head_dim: usize, group_size: usize) -> bool {
    head_dim.is_multiple_of(VECTOR) && head_dim <= 2 * MAX_WARP_DIM && group_size <= BLOCK_ROWS
}

/// The shared memory that one head takes in a tile: `HEAD_BYTES` in `tensor_cores.cuh`.
pub(super) fn tile_row_bytes(padded_dim: usize) -> usize {
    padded_dim * Element::Bf16.bytes() + 16
}

/// The inputs of attention in `bf16`, and their sizes.
pub(super) struct AttentionOperands<'a> {
    /// `[queries, heads, head_dim]`
    pub queries: &'a CudaBuffer,
    /// `[keys, kv_heads, head_dim]`
    pub keys: &'a CudaBuffer,
    /// `[keys, kv_heads, head_dim]`
    pub values: &'a CudaBuffer,
    pub mask: &'a TiledMask,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
}

/// Where the kernel writes its results.
pub(super) enum AttentionOutput<'a> {
    /// For inference.
    Input {
        /// It must have `bf16` values.
        output: &'a CudaInput,
        gates: Option<&'a CudaBuffer>,
    },
    /// For training, and for parts of the keys that are merged afterwards.
    F32 {
        key_parts: usize,
        output: &'a CudaBuffer,
        logsumexp: &'a CudaBuffer,
    },
}

#[repr(C)]
struct FlashAttentionArguments {
    queries: Address,
    gates: Address,
    keys: Address,
    values: Address,
    tiles: Address,
    visible: Address,
    key_rows: Address,
    output: InputArgument,
    largest: Address,
    finished_blocks: Address,
    f32_output: Address,
    logsumexp: Address,
    query_count: u32,
    key_parts: u32,
    heads: u32,
    kv_heads: u32,
    scale: f32,
}

impl AttentionOperands<'_> {
    fn tiling(&self) -> Arc<MaskTiling> {
        let group_size = self.heads / self.kv_heads;
        self.mask.query_tiles(BLOCK_ROWS / group_size)
    }

    /// Into how many parts to cut the keys, so that each multiprocessor gets a block.
    fn key_parts(&self) -> usize {
        let tiling = self.tiling();
        let blocks = tiling.tile_count() * self.kv_heads;
        let wanted = self.queries.queue().multiprocessors() / blocks;
        wanted.min(tiling.longest_segment() / MIN_PART_KEYS).max(1)
    }

    pub fn forward(&self, results: AttentionOutput) {
        let queue = self.queries.queue();
        let splits = self.head_dim.div_ceil(MAX_WARP_DIM);
        let padded_dim = self.head_dim.next_multiple_of(PIECE * splits);
        let shared_bytes = |step_keys| (BLOCK_ROWS + 2 * step_keys) * tile_row_bytes(padded_dim);
        // Longer steps need fewer barriers and loads, but a step's scores must fit the registers.
        // The shortest are for heads of 512 on sm_89 and sm_120, with 99 KiB of shared memory.
        let step_keys = if padded_dim <= 128 {
            64
        } else if shared_bytes(32) <= queue.max_shared_bytes() {
            32
        } else {
            16
        };
        let tiling = self.tiling();

        let key_parts = match results {
            AttentionOutput::Input { .. } => 1,
            AttentionOutput::F32 { key_parts, .. } => key_parts,
        };
        let (input, gates, f32_output, logsumexp) = match results {
            AttentionOutput::Input { output, gates } => (Some(output), gates, None, None),
            AttentionOutput::F32 {
                output, logsumexp, ..
            } => (None, None, Some(output), Some(logsumexp)),
        };
        let is_fp8 = input.is_some_and(|input| input.fp8.is_some());
        let parts = self.mask.query_count() * self.heads * splits;
        let largest = is_fp8.then(|| queue.allocate(parts * size_of::<f32>()));

        let mut launch = Launch::new(queue);
        let arguments = FlashAttentionArguments {
            queries: launch.read(self.queries),
            gates: launch.read(gates),
            keys: launch.read(self.keys),
            values: launch.read(self.values),
            tiles: launch.read(tiling.tiles.on(queue)),
            visible: launch.read(self.mask.visible.on(queue)),
            key_rows: launch.read(self.mask.key_rows.on(queue)),
            output: launch.write_input(input),
            largest: launch.write(&largest),
            // The kernel leaves these as it found them, so they count as an input.
            finished_blocks: launch.read(is_fp8.then(|| tiling.counters(queue))),
            f32_output: launch.write(f32_output),
            logsumexp: launch.write(logsumexp),
            query_count: self.mask.query_count() as u32,
            key_parts: key_parts as u32,
            heads: self.heads as u32,
            kv_heads: self.kv_heads as u32,
            scale: self.scale,
        };
        let kernel = Kernel {
            source: &FLASH_ATTENTION,
            threads: BLOCK_ROWS / PIECE * splits * WARP,
            constants: &[
                ("HEAD_DIM", self.head_dim),
                ("PADDED_DIM", padded_dim),
                ("ROWS", BLOCK_ROWS),
                ("STEP_KEYS", step_keys),
                ("SPLITS", splits),
            ],
            shared_bytes: shared_bytes(step_keys),
        };
        let blocks = tiling.tile_count() * key_parts * self.kv_heads;
        // SAFETY: the callers have checked that the operands have the rows that the mask refers to,
        // and have given the outputs a row for each query.
        unsafe { launch.run(&kernel, blocks, arguments) };
    }
}

#[repr(C)]
struct MergeArguments {
    outputs: Address,
    logsumexp: Address,
    gates: Address,
    output: InputArgument,
    parts: u32,
}

/// Attention under `mask`, times the sigmoid of any gates, as the input of a matmul.
pub fn attend(
    heads: &PreparedHeads,
    scale: f32,
    mask: &TiledMask,
    format: InputFormat,
) -> CudaInput {
    let queries = &heads.queries;
    let keys = heads.cache.keys();
    let values = heads.cache.values();
    let [query_count, query_width] = queries.dims();
    let [key_count, kv_width] = keys.dims();
    mask.assert_fits(query_count, key_count);
    let operands = AttentionOperands {
        queries: queries.buffer(),
        keys: keys.buffer(),
        values: values.buffer(),
        mask,
        heads: query_width / heads.head_dim,
        kv_heads: kv_width / heads.head_dim,
        head_dim: heads.head_dim,
        scale,
    };
    let queue = queries.queue();
    let gates = heads.gates.as_ref().map(|gates| gates.buffer());
    // The FP8 codes are made from the `bf16` values.
    let with_bf16 = InputFormat {
        bf16: true,
        ..format
    };
    let output = CudaInput::empty(queue, queries.dims(), with_bf16);
    let constants = [("WIDTH", query_width), ("HEAD_DIM", heads.head_dim)];
    let merge = row_kernel(&MERGE_ATTENTION, &constants);

    let key_parts = operands.key_parts();
    if key_parts == 1 {
        // A warm-up has no prompt long enough to need this kernel, and no later one should wait for
        // it to be compiled.
        queue.load_kernel(&merge, size_of::<MergeArguments>());
        operands.forward(AttentionOutput::Input {
            output: &output,
            gates,
        });
        return output;
    }

    let part_heads = key_parts * query_count * operands.heads;
    let outputs = queue.allocate(part_heads * heads.head_dim * size_of::<f32>());
    let logsumexp = queue.allocate(part_heads * size_of::<f32>());
    operands.forward(AttentionOutput::F32 {
        key_parts,
        output: &outputs,
        logsumexp: &logsumexp,
    });
    let mut launch = Launch::new(queue);
    let arguments = MergeArguments {
        outputs: launch.read(&outputs),
        logsumexp: launch.read(&logsumexp),
        gates: launch.read(gates),
        output: launch.write_input(&output),
        parts: key_parts as u32,
    };
    // SAFETY: all buffers were allocated above, or by `prepare`, for these sizes.
    unsafe { launch.run(&merge, query_count, arguments) };
    output
}
