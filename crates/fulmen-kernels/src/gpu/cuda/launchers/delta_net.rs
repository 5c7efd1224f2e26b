//! Gated DeltaNet for inference: one launch for the convolution, the norms and the gates, and one
//! for the recurrence.

use super::WARP;
use super::delta_rule::{
    DeltaInputs, FIRST_KEPT_SLOT, INITIAL_SLOT, MIN_HEAD_DIM, NO_SLOT, RecurrenceBuffers,
    TRUNK_SLOT,
};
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

const INPUT_THREADS: usize = 128;
/// A block of `delta_inputs` loads its taps once for this many tokens.
const BLOCK_TOKENS: usize = 4;
/// The most taps that a thread's registers hold.
const MAX_TAPS: usize = 8;

/// Whether the kernels take a layer of these sizes. A head must fill a run of a warp's lanes.
pub fn fits_delta_net(key_dim: usize, value_dim: usize, taps: usize) -> bool {
    let fits = |dim: usize| dim.is_power_of_two() && (MIN_HEAD_DIM..=WARP * VECTOR).contains(&dim);
    fits(key_dim) && fits(value_dim) && (2..=MAX_TAPS).contains(&taps)
}

/// A token tree as both kernels read it. All layers of a pass share one.
#[derive(Debug)]
pub struct CudaTreeTables {
    windows: CudaBuffer,
    /// See `history_slots` in `delta_inputs.cu`.
    history_slots: CudaBuffer,
    branches: CudaBuffer,
    /// How many states the recurrence keeps besides the trunk's. Those of the other saved branches
    /// come first, and then those that only a later branch continues from.
    kept_states: usize,
    saved_branches: usize,
    tokens: usize,
}

impl CudaTreeTables {
    /// `windows` are those of the tree's convolution.
    pub fn new(queue: &'static CudaQueue, tree: &TokenTree, windows: Vec<usize>) -> Self {
        let mut output_slots = vec![NO_SLOT; tree.branches().len()];
        let mut history_slots = vec![0; tree.rows()];
        let mut saved_branches = 0;
        for index in tree.saved_branches() {
            output_slots[index] = match saved_branches {
                0 => TRUNK_SLOT,
                _ => FIRST_KEPT_SLOT + saved_branches - 1,
            };
            saved_branches += 1;
            history_slots[tree.branches()[index].rows.end - 1] = saved_branches;
        }

        let last_children = tree.last_children();
        let mut kept_states = saved_branches - 1;
        let mut fields = Vec::new();
        for (index, branch) in tree.branches().iter().enumerate() {
            let input_slot = match branch.parent {
                None => INITIAL_SLOT,
                Some(parent) if parent + 1 == index => NO_SLOT,
                Some(parent) => output_slots[parent],
            };
            let is_needed_later = last_children[index].is_some_and(|child| child > index + 1);
            if is_needed_later && output_slots[index] == NO_SLOT {
                output_slots[index] = FIRST_KEPT_SLOT + kept_states;
                kept_states += 1;
            }
            fields.extend([branch.rows.end, input_slot, output_slots[index]]);
        }

        // Each upload is a round trip to CubeCL's thread, so two tables share one.
        let window_bytes = windows.len() * size_of::<u32>();
        let windows = queue.upload_indices(windows.into_iter().chain(history_slots));
        Self {
            history_slots: windows.skip(window_bytes),
            windows,
            branches: queue.upload_indices(fields),
            kept_states,
            saved_branches,
            tokens: tree.rows(),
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
    log_decay: Address,
    beta: Address,
    next_histories: Address,
    history_slots: Address,
    tokens: u32,
    channels: u32,
    key_width: u32,
    value_heads: u32,
}

impl CudaDeltaNet {
    /// Returns the delta rule's output, `[tokens, value_heads × value_dim]`, and the state at the
    /// end of each of the tree's saved branches.
    pub fn run(
        &self,
        tree: &CudaTreeTables,
        past: Option<&CudaDeltaState>,
    ) -> (CudaMatrix, Vec<CudaDeltaState>) {
        let [tokens, channels] = self.qkv.dims();
        let [_, value_heads] = self.a.dims();
        assert_eq!(tokens, tree.tokens);
        assert_eq!(
            channels,
            2 * self.key_heads * self.key_dim + value_heads * self.value_dim
        );
        let (inputs, histories) = self.convolve(tree, past.map(|past| &past.history));
        let (output, recurrent) = self.recur(&inputs, tree, past.map(|past| &past.recurrent));
        let states = std::iter::zip(histories, recurrent)
            .map(|(history, recurrent)| CudaDeltaState { history, recurrent });
        (output, states.collect())
    }

    fn convolve(
        &self,
        tree: &CudaTreeTables,
        history: Option<&CudaMatrix>,
    ) -> (DeltaInputs, Vec<CudaMatrix>) {
        let queue = self.qkv.queue();
        let [tokens, channels] = self.qkv.dims();
        let [_, value_heads] = self.a.dims();
        let key_width = self.key_heads * self.key_dim;
        let value_bytes = size_of::<f32>();
        let convolved = queue.allocate(tokens * channels * value_bytes);
        let log_decay = queue.allocate(tokens * value_heads * value_bytes);
        let beta = queue.allocate(tokens * value_heads * value_bytes);
        let history_dims = [self.taps - 1, channels];
        let history_bytes = (self.taps - 1) * channels * value_bytes;
        let next_histories = queue.allocate(tree.saved_branches * history_bytes);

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
            convolved: launch.write(&convolved),
            log_decay: launch.write(&log_decay),
            beta: launch.write(&beta),
            next_histories: launch.write(&next_histories),
            history_slots: launch.read(&tree.history_slots),
            tokens: tokens as u32,
            channels: channels as u32,
            key_width: key_width as u32,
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
        let inputs = DeltaInputs {
            keys: convolved.skip(key_width * value_bytes),
            values: convolved.skip(2 * key_width * value_bytes),
            queries: convolved,
            log_decay,
            beta,
            key_stride: channels,
            value_stride: channels,
            tokens,
            key_heads: self.key_heads,
            value_heads,
            key_dim: self.key_dim,
            value_dim: self.value_dim,
        };
        let histories = (0..tree.saved_branches).map(|index| {
            let buffer = next_histories.skip(index * history_bytes);
            CudaMatrix::new(buffer, history_dims, Element::F32)
        });
        (inputs, histories.collect())
    }

    fn recur(
        &self,
        inputs: &DeltaInputs,
        tree: &CudaTreeTables,
        initial: Option<&CudaMatrix>,
    ) -> (CudaMatrix, Vec<CudaMatrix>) {
        let queue = self.qkv.queue();
        let [tokens, value_heads] = self.a.dims();
        let value_width = value_heads * self.value_dim;
        let state_dims = [value_heads * self.key_dim, self.value_dim];
        assert!(
            initial.is_none_or(|state| state.dims() == state_dims && state.is_plain(Element::F32))
        );
        let output = CudaMatrix::empty(queue, [tokens, value_width], Element::F32);
        let trunk_state = CudaMatrix::empty(queue, state_dims, Element::F32);
        let state_bytes = trunk_state.byte_len();
        let kept_states = queue.allocate(tree.kept_states * state_bytes);

        let buffers = RecurrenceBuffers {
            branches: &tree.branches,
            initial_state: initial.map(CudaMatrix::buffer),
            trunk_state: Some(trunk_state.buffer()),
            kept_states: &kept_states,
            output: output.buffer(),
            errors: None,
        };
        // SAFETY: `convolve` made the inputs for these sizes, and there is a state for each slot.
        unsafe { inputs.recur(buffers) };

        // A view would keep all the states alive for as long as any of them is cached.
        let mut saved_states = vec![trunk_state];
        for index in 0..tree.saved_branches - 1 {
            let buffer = kept_states.skip(index * state_bytes);
            saved_states.push(CudaMatrix::new(buffer, state_dims, Element::F32).copied());
        }
        (output, saved_states)
    }
}
