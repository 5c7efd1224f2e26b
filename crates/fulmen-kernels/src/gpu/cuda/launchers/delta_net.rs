//! Gated DeltaNet for inference: one launch for the convolution, the norms and the gates, and one
//! for the recurrence.

use super::WARP;
use super::flash_attention::ASYNC_COPY;
use crate::TokenTree;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::{
    CudaMatrix, CudaNorm, Element, MatrixArgument, NormArgument, VECTOR,
};
use crate::gpu::cuda::queue::CudaQueue;

const DELTA_INPUTS: KernelSource = KernelSource {
    name: "delta_inputs",
    parts: &[include_str!("../kernels/delta_inputs.cu")],
};
const DELTA_RECURRENCE: KernelSource = KernelSource {
    name: "delta_recurrence",
    parts: &[ASYNC_COPY, include_str!("../kernels/delta_recurrence.cu")],
};

const INPUT_THREADS: usize = 128;
/// A block of `delta_inputs` loads its taps once for this many tokens.
const BLOCK_TOKENS: usize = 4;
/// The most taps that a thread's registers hold.
const MAX_TAPS: usize = 8;
/// A block of `delta_recurrence` takes this many columns of one head's state.
const BLOCK_COLUMNS: usize = 16;
/// The most lanes that share a column. More would spend their time on shuffles, and with fewer the
/// 4B's 4,096 columns would leave much of an H100 idle.
const MAX_LANES: usize = 8;
const STAGE_TOKENS: usize = 16;

// The slots of `delta_recurrence.cu`.
const NO_SLOT: usize = 0;
const INITIAL_SLOT: usize = 1;
const TRUNK_SLOT: usize = 2;
const FIRST_FORK_SLOT: usize = 3;

/// Whether the kernels take a layer of these sizes. A head must fill a run of a warp's lanes.
pub fn fits_delta_net(key_dim: usize, value_dim: usize, taps: usize) -> bool {
    let fits = |dim: usize| dim.is_power_of_two() && (BLOCK_COLUMNS..=WARP * VECTOR).contains(&dim);
    fits(key_dim) && fits(value_dim) && (2..=MAX_TAPS).contains(&taps)
}

/// A token tree as both kernels read it. All layers of a pass share one.
#[derive(Debug)]
pub struct CudaTreeTables {
    windows: CudaBuffer,
    branches: CudaBuffer,
    fork_count: usize,
    tokens: usize,
    trunk_tokens: usize,
}

impl CudaTreeTables {
    /// `windows` are those of the tree's convolution.
    pub fn new(queue: &'static CudaQueue, tree: &TokenTree, windows: Vec<usize>) -> Self {
        let last_children = tree.last_children();
        let mut fields = Vec::new();
        let mut output_slots = Vec::new();
        let mut fork_count = 0;
        for (index, branch) in tree.branches().iter().enumerate() {
            let input_slot = match branch.parent {
                None => INITIAL_SLOT,
                Some(parent) if parent + 1 == index => NO_SLOT,
                Some(parent) => output_slots[parent],
            };
            let output_slot = if index == 0 {
                TRUNK_SLOT
            } else if last_children[index].is_some_and(|child| child > index + 1) {
                fork_count += 1;
                FIRST_FORK_SLOT + fork_count - 1
            } else {
                NO_SLOT
            };
            output_slots.push(output_slot);
            fields.extend([branch.rows.end, input_slot, output_slot]);
        }
        Self {
            windows: queue.upload_indices(windows),
            branches: queue.upload_indices(fields),
            fork_count,
            tokens: tree.rows(),
            trunk_tokens: tree.trunk().rows.end,
        }
    }
}

/// What a later pass continues from, in `f32`.
pub struct CudaDeltaState {
    /// `[taps - 1, channels]`
    pub history: CudaMatrix,
    /// `[value_heads × key_dim, value_dim]`
    pub recurrent: CudaMatrix,
}

/// The projections of a layer, and its small weights.
pub struct CudaDeltaNet {
    /// `[tokens, channels]`: the queries, the keys and then the values.
    pub qkv: CudaMatrix,
    /// `[tokens, value_heads]`
    pub a: CudaMatrix,
    /// `[tokens, value_heads]`
    pub b: CudaMatrix,
    /// `[taps, channels]`
    pub conv_weight: CudaBuffer,
    pub dt_bias: CudaBuffer,
    pub decay_rates: CudaBuffer,
    pub query_norm: CudaNorm,
    pub key_norm: CudaNorm,
    pub taps: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

#[repr(C)]
struct DeltaInputsArguments {
    projected: MatrixArgument,
    history: MatrixArgument,
    a: MatrixArgument,
    b: MatrixArgument,
    taps: Address,
    windows: Address,
    query_norm: NormArgument,
    key_norm: NormArgument,
    dt_bias: Address,
    decay_rates: Address,
    convolved: Address,
    gates: Address,
    next_history: Address,
    trunk_token: u32,
    tokens: u32,
    channels: u32,
    key_width: u32,
    value_heads: u32,
}

#[repr(C)]
struct DeltaRecurrenceArguments {
    convolved: Address,
    gates: Address,
    branches: Address,
    initial_state: Address,
    trunk_state: Address,
    fork_states: Address,
    output: Address,
    tokens: u32,
    key_heads: u32,
    value_heads: u32,
    value_dim: u32,
}

/// The inputs of the recurrence, in `f32`.
struct RecurrenceInputs {
    /// `[tokens, channels]`
    convolved: CudaMatrix,
    /// `[tokens, value_heads × 2]`
    gates: CudaMatrix,
}

impl CudaDeltaNet {
    /// Returns the delta rule's output, `[tokens, value_heads × value_dim]`, and the state at the
    /// end of the tree's trunk.
    pub fn run(
        &self,
        tree: &CudaTreeTables,
        past: Option<&CudaDeltaState>,
    ) -> (CudaMatrix, CudaDeltaState) {
        let [tokens, channels] = self.qkv.dims();
        let [_, value_heads] = self.a.dims();
        assert_eq!(tokens, tree.tokens);
        assert_eq!(
            channels,
            2 * self.key_heads * self.key_dim + value_heads * self.value_dim
        );
        let (inputs, history) = self.convolve(tree, past.map(|past| &past.history));
        let (output, recurrent) = self.recur(&inputs, tree, past.map(|past| &past.recurrent));
        (output, CudaDeltaState { history, recurrent })
    }

    fn convolve(
        &self,
        tree: &CudaTreeTables,
        history: Option<&CudaMatrix>,
    ) -> (RecurrenceInputs, CudaMatrix) {
        let queue = self.qkv.queue();
        let [tokens, channels] = self.qkv.dims();
        let [_, value_heads] = self.a.dims();
        let convolved = CudaMatrix::empty(queue, [tokens, channels], Element::F32);
        let gates = CudaMatrix::empty(queue, [tokens, value_heads * 2], Element::F32);
        let next_history = CudaMatrix::empty(queue, [self.taps - 1, channels], Element::F32);

        let mut launch = Launch::new(queue);
        let arguments = DeltaInputsArguments {
            projected: launch.read_matrix(&self.qkv),
            history: launch.read_matrix(history),
            a: launch.read_matrix(&self.a),
            b: launch.read_matrix(&self.b),
            taps: launch.read(&self.conv_weight),
            windows: launch.read(&tree.windows),
            query_norm: launch.read_norm(&self.query_norm),
            key_norm: launch.read_norm(&self.key_norm),
            dt_bias: launch.read(&self.dt_bias),
            decay_rates: launch.read(&self.decay_rates),
            convolved: launch.write(convolved.buffer()),
            gates: launch.write(gates.buffer()),
            next_history: launch.write(next_history.buffer()),
            trunk_token: tree.trunk_tokens as u32 - 1,
            tokens: tokens as u32,
            channels: channels as u32,
            key_width: (self.key_heads * self.key_dim) as u32,
            value_heads: value_heads as u32,
        };
        let kernel = Kernel {
            source: &DELTA_INPUTS,
            threads: INPUT_THREADS,
            constants: &[
                ("TAPS", self.taps),
                ("KEY_DIM", self.key_dim),
                ("BLOCK_TOKENS", BLOCK_TOKENS),
            ],
            shared_bytes: 0,
        };
        let blocks = tokens.div_ceil(BLOCK_TOKENS) * (channels / VECTOR).div_ceil(INPUT_THREADS);
        // SAFETY: `run` has checked the sizes against the tree, whose windows stay within the
        // history and the tokens. The weights and the history are those of a layer of these sizes.
        unsafe { launch.run(&kernel, blocks, arguments) };
        (RecurrenceInputs { convolved, gates }, next_history)
    }

    fn recur(
        &self,
        inputs: &RecurrenceInputs,
        tree: &CudaTreeTables,
        initial: Option<&CudaMatrix>,
    ) -> (CudaMatrix, CudaMatrix) {
        let queue = self.qkv.queue();
        let [tokens, value_heads] = self.a.dims();
        let value_width = value_heads * self.value_dim;
        let state_dims = [value_heads * self.key_dim, self.value_dim];
        assert!(
            initial.is_none_or(|state| state.dims() == state_dims && state.is_plain(Element::F32))
        );
        let output = CudaMatrix::empty(queue, [tokens, value_width], Element::F32);
        let trunk_state = CudaMatrix::empty(queue, state_dims, Element::F32);
        let fork_states = queue.allocate(tree.fork_count * trunk_state.byte_len());

        let mut launch = Launch::new(queue);
        let arguments = DeltaRecurrenceArguments {
            convolved: launch.read(inputs.convolved.buffer()),
            gates: launch.read(inputs.gates.buffer()),
            branches: launch.read(&tree.branches),
            initial_state: launch.read(initial.map(CudaMatrix::buffer)),
            trunk_state: launch.write(trunk_state.buffer()),
            fork_states: launch.write(&fork_states),
            output: launch.write(output.buffer()),
            tokens: tokens as u32,
            key_heads: self.key_heads as u32,
            value_heads: value_heads as u32,
            value_dim: self.value_dim as u32,
        };
        // A lane holds at least four rows of its column.
        let lanes = MAX_LANES.min(self.key_dim / 4);
        // A stage has a query, a key, the block's values and two gates for each of its tokens.
        let stage_values = STAGE_TOKENS * (2 * self.key_dim + BLOCK_COLUMNS + 2);
        let kernel = Kernel {
            source: &DELTA_RECURRENCE,
            threads: BLOCK_COLUMNS * lanes,
            constants: &[
                ("KEY_DIM", self.key_dim),
                ("COLUMNS", BLOCK_COLUMNS),
                ("LANES", lanes),
                ("STAGE_TOKENS", STAGE_TOKENS),
            ],
            shared_bytes: 2 * stage_values * size_of::<f32>(),
        };
        // SAFETY: `convolve` made the inputs for these sizes, and there is a state for each slot.
        unsafe { launch.run(&kernel, value_width / BLOCK_COLUMNS, arguments) };
        (output, trunk_state)
    }
}
