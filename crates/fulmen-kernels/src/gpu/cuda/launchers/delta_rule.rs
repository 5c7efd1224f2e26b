//! The gated delta rule, token by token, for both inference and training.

use super::WARP;
use super::flash_attention::ASYNC_COPY;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};

pub(super) const DELTA_RULE: &str = include_str!("../kernels/delta_rule.cuh");
pub(super) const DELTA_STATE: &str = include_str!("../kernels/delta_state.cuh");
const DELTA_RECURRENCE: KernelSource = KernelSource {
    name: "delta_recurrence",
    parts: &[
        ASYNC_COPY,
        DELTA_RULE,
        DELTA_STATE,
        include_str!("../kernels/delta_recurrence.cu"),
    ],
};

/// The smallest head whose lines fill a warp.
pub(super) const MIN_HEAD_DIM: usize = 16;
/// The most lanes that share a line. More would spend their time on shuffles.
const MAX_LANES: usize = 8;

// The slots of `delta_recurrence.cu`.
pub(super) const NO_SLOT: usize = 0;
pub(super) const INITIAL_SLOT: usize = 1;
pub(super) const TRUNK_SLOT: usize = 2;
pub(super) const FIRST_KEPT_SLOT: usize = 3;

/// How a kernel of `delta_state.cuh` divides a head's state among its blocks and threads.
#[derive(Clone, Copy)]
pub(super) struct StateTiling {
    pub line_length: usize,
    pub block_lines: usize,
    pub thread_lines: usize,
    pub stage_tokens: usize,
}

impl StateTiling {
    fn lanes(&self) -> usize {
        // A lane holds at least four values of a line.
        MAX_LANES.min(self.line_length / 4)
    }

    /// The tiling cut down to a state of `lines` lines, with whole warps in a block.
    pub fn within(mut self, lines: usize) -> Self {
        self.block_lines = self.block_lines.min(lines);
        let most_thread_lines = self.block_lines * self.lanes() / WARP;
        self.thread_lines = self.thread_lines.min(most_thread_lines);
        self
    }

    pub fn threads(&self) -> usize {
        self.block_lines / self.thread_lines * self.lanes()
    }
}

/// The inputs of the delta rule, in `f32`. `DeltaInputs` in `delta_rule.cuh` describes them.
pub(super) struct DeltaInputs {
    pub queries: CudaBuffer,
    pub keys: CudaBuffer,
    pub values: CudaBuffer,
    pub log_decay: CudaBuffer,
    pub beta: CudaBuffer,
    pub key_stride: usize,
    pub value_stride: usize,
    pub tokens: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

#[repr(C)]
pub(super) struct DeltaInputsArgument {
    queries: Address,
    keys: Address,
    values: Address,
    log_decay: Address,
    beta: Address,
    key_stride: u32,
    value_stride: u32,
    tokens: u32,
    key_heads: u32,
    value_heads: u32,
}

/// What the recurrence reads and writes besides its inputs. `delta_recurrence.cu` describes them.
pub(super) struct RecurrenceBuffers<'a> {
    pub branches: &'a CudaBuffer,
    pub initial_state: Option<&'a CudaBuffer>,
    pub trunk_state: Option<&'a CudaBuffer>,
    pub kept_states: &'a CudaBuffer,
    pub output: &'a CudaBuffer,
    pub errors: Option<&'a CudaBuffer>,
}

#[repr(C)]
struct RecurrenceArguments {
    inputs: DeltaInputsArgument,
    branches: Address,
    initial_state: Address,
    trunk_state: Address,
    kept_states: Address,
    output: Address,
    errors: Address,
}

impl DeltaInputs {
    pub fn as_argument<'a>(&'a self, launch: &mut Launch<'a>) -> DeltaInputsArgument {
        DeltaInputsArgument {
            queries: launch.read(&self.queries),
            keys: launch.read(&self.keys),
            values: launch.read(&self.values),
            log_decay: launch.read(&self.log_decay),
            beta: launch.read(&self.beta),
            key_stride: self.key_stride as u32,
            value_stride: self.value_stride as u32,
            tokens: self.tokens as u32,
            key_heads: self.key_heads as u32,
            value_heads: self.value_heads as u32,
        }
    }

    /// The constants of `delta_rule.cuh` and `delta_state.cuh`, and then a kernel's `own`.
    pub fn constants(
        &self,
        tiling: StateTiling,
        own: &[(&'static str, usize)],
    ) -> Vec<(&'static str, usize)> {
        let shared = [
            ("KEY_DIM", self.key_dim),
            ("VALUE_DIM", self.value_dim),
            ("LINE_LENGTH", tiling.line_length),
            ("LINES", tiling.block_lines),
            ("LANES", tiling.lanes()),
            ("THREAD_LINES", tiling.thread_lines),
            ("STAGE_TOKENS", tiling.stage_tokens),
        ];
        [&shared, own].concat()
    }

    /// The tiling of the two kernels that go through all tokens. With more columns in a block, the
    /// 4B's 4,096 would leave some of an H100's multiprocessors idle.
    pub fn column_tiling(&self) -> StateTiling {
        let tiling = StateTiling {
            line_length: self.key_dim,
            block_lines: 32,
            thread_lines: 2,
            stage_tokens: 16,
        };
        tiling.within(self.value_dim)
    }

    /// The shared memory of those kernels: two stages, with a query, a key, the block's values and
    /// two gates for each token.
    pub fn column_shared_bytes(&self) -> usize {
        let tiling = self.column_tiling();
        let token_values = 2 * self.key_dim + tiling.block_lines + 2;
        2 * tiling.stage_tokens * token_values * size_of::<f32>()
    }

    pub fn column_blocks(&self) -> usize {
        self.value_heads * self.value_dim / self.column_tiling().block_lines
    }

    /// Runs the recurrence.
    ///
    /// # Safety
    /// The inputs must have their sizes, the branches must cover their tokens, and there must be a
    /// state for each slot that the branches name.
    pub unsafe fn recur(&self, buffers: RecurrenceBuffers) {
        let mut launch = Launch::new(self.queries.queue());
        let arguments = RecurrenceArguments {
            inputs: self.as_argument(&mut launch),
            branches: launch.read(buffers.branches),
            initial_state: launch.read(buffers.initial_state),
            trunk_state: launch.write(buffers.trunk_state),
            kept_states: launch.write(buffers.kept_states),
            output: launch.write(buffers.output),
            errors: launch.write(buffers.errors),
        };
        let tiling = self.column_tiling();
        let writes_errors = ("WRITES_ERRORS", buffers.errors.is_some().into());
        let kernel = Kernel {
            source: &DELTA_RECURRENCE,
            threads: tiling.threads(),
            constants: &self.constants(tiling, &[writes_errors]),
            shared_bytes: self.column_shared_bytes(),
        };
        // SAFETY: the caller vouches for the buffers.
        unsafe { launch.run(&kernel, self.column_blocks(), arguments) };
    }
}
