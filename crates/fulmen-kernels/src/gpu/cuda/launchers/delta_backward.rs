//! The gated delta rule for `f32` tensors, with its backward pass.
//!
//! Each branch of the token tree is cut into *segments*, and the forward pass keeps the state at
//! the end of each. Only the state's gradient then has to go through all tokens in order.

use burn::tensor::Tensor;

use super::delta_rule::{
    DELTA_RULE, DELTA_STATE, DeltaInputs, DeltaInputsArgument, FIRST_KEPT_SLOT, INITIAL_SLOT,
    MIN_HEAD_DIM, NO_SLOT, RecurrenceBuffers, StateTiling,
};
use super::flash_attention::ASYNC_COPY;
use crate::gpu::autodiff::with_backward;
use crate::gpu::buffer::GpuBuffer;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::queue::CudaQueue;
use crate::gpu::gather_columns;
use crate::{DeltaRuleInputs, TokenTree};

const STATE_GRADIENT: KernelSource = KernelSource {
    name: "delta_state_gradient",
    parts: &[
        ASYNC_COPY,
        DELTA_RULE,
        DELTA_STATE,
        include_str!("../kernels/delta_state_gradient.cu"),
    ],
};
const KEY_GRADIENTS: KernelSource = KernelSource {
    name: "delta_key_gradients",
    parts: &[
        ASYNC_COPY,
        DELTA_RULE,
        DELTA_STATE,
        include_str!("../kernels/delta_key_gradients.cu"),
    ],
};
const GATE_GRADIENTS: KernelSource = KernelSource {
    name: "delta_gate_gradients",
    parts: &[
        DELTA_RULE,
        include_str!("../kernels/delta_gate_gradients.cu"),
    ],
};

/// The most tokens in a segment. The kept states of the 4B then take as much memory as its queries,
/// keys and values do.
const SEGMENT_TOKENS: usize = 64;
/// The rows of a larger head would not fit the registers of `delta_key_gradients`.
const MAX_HEAD_DIM: usize = 128;
const GATE_THREADS: usize = 256;
/// `NO_SEGMENT` in `delta_rule.cuh`.
const NO_SEGMENT: usize = u32::MAX as usize;

/// Whether the kernels take heads of these sizes.
pub fn fits_delta_backward(key_dim: usize, value_dim: usize) -> bool {
    let fits = |dim: usize| dim.is_power_of_two() && (MIN_HEAD_DIM..=MAX_HEAD_DIM).contains(&dim);
    fits(key_dim) && fits(value_dim)
}

/// `Segment` in `delta_rule.cuh`.
struct Segment {
    first_token: usize,
    end_token: usize,
    parent: Option<usize>,
    last_child: Option<usize>,
}

impl Segment {
    fn all_of(tree: &TokenTree) -> Vec<Self> {
        let mut segments: Vec<Self> = Vec::new();
        let mut last_of_branch = Vec::new();
        for branch in tree.branches() {
            let mut parent: Option<usize> = branch.parent.map(|parent| last_of_branch[parent]);
            for first_token in branch.rows.clone().step_by(SEGMENT_TOKENS) {
                let index = segments.len();
                if let Some(parent) = parent {
                    segments[parent].last_child = Some(index);
                }
                segments.push(Self {
                    first_token,
                    end_token: branch.rows.end.min(first_token + SEGMENT_TOKENS),
                    parent,
                    last_child: None,
                });
                parent = Some(index);
            }
            last_of_branch.push(segments.len() - 1);
        }
        segments
    }

    fn fields(&self) -> [usize; 4] {
        [
            self.first_token,
            self.end_token,
            self.parent.unwrap_or(NO_SEGMENT),
            self.last_child.unwrap_or(NO_SEGMENT),
        ]
    }

    /// The segment at `index` as a `Branch` of `delta_recurrence.cu`.
    fn branch_fields(&self, index: usize) -> [usize; 3] {
        let input_slot = match self.parent {
            None => INITIAL_SLOT,
            Some(parent) if parent + 1 == index => NO_SLOT,
            Some(parent) => FIRST_KEPT_SLOT + parent,
        };
        [self.end_token, input_slot, FIRST_KEPT_SLOT + index]
    }
}

/// See `gpu::delta_rule`.
pub fn delta_rule_with_backward(
    queue: &'static CudaQueue,
    inputs: DeltaRuleInputs,
    state: &Tensor<3>,
    tree: &TokenTree,
) -> (Tensor<2>, Tensor<3>) {
    let [value_heads, key_dim, value_dim] = state.dims();
    let tensors = [
        inputs.query,
        inputs.key,
        inputs.value,
        inputs.log_decay,
        inputs.beta,
    ];
    let operands = tensors.each_ref().map(GpuBuffer::from_tensor);
    let [q, k, v, g, beta] = &operands;
    let [tokens, key_width] = k.dims();
    assert_eq!(tokens, tree.rows());
    assert_eq!(q.dims(), k.dims());
    assert_eq!(v.dims(), [tokens, value_heads * value_dim]);
    assert_eq!([g.dims(), beta.dims()], [[tokens, value_heads]; 2]);

    // One upload has the table of the backward pass, and then that of the forward pass.
    let segments = Segment::all_of(tree);
    let mut tables: Vec<usize> = segments.iter().flat_map(Segment::fields).collect();
    let branches_start = tables.len() * size_of::<u32>();
    for (index, segment) in segments.iter().enumerate() {
        tables.extend(segment.branch_fields(index));
    }
    let tables = GpuBuffer::from_indices(tables, &state.device());

    let state_len = value_heads * key_dim * value_dim;
    let output = v.new_empty(v.dims());
    let errors = v.new_empty(v.dims());
    let states = v.new_empty([1, segments.len() * state_len]);
    let initial_state = GpuBuffer::from_tensor(state);
    let [queries, keys, values, log_decay, beta] = queue.borrow_all(operands.each_ref());
    let [tables, initial_state, borrowed_output, errors, kept_states] =
        queue.borrow_all([&tables, &initial_state, &output, &errors, &states]);
    let saved = SavedDeltaRule {
        inputs: DeltaInputs {
            queries,
            keys,
            values,
            log_decay,
            beta,
            key_stride: key_width,
            value_stride: value_heads * value_dim,
            tokens,
            key_heads: key_width / key_dim,
            value_heads,
            key_dim,
            value_dim,
        },
        segments: tables,
        segment_count: segments.len(),
        initial_state,
        states: kept_states,
        output: borrowed_output,
        errors,
        _unchanged: [output.clone(), GpuBuffer::from_tensor(state)],
        operands,
    };
    let buffers = RecurrenceBuffers {
        branches: &saved.segments.skip(branches_start),
        initial_state: Some(&saved.initial_state),
        trunk_state: None,
        kept_states: &saved.states,
        output: &saved.output,
        errors: Some(&saved.errors),
    };
    // SAFETY: the sizes were checked above, and each segment has a state and names no other slot.
    unsafe { saved.inputs.recur(buffers) };
    let output = queue.finish(output, &saved.output);
    let states = queue.finish(states, &saved.states);

    // The trunk's state is copied, since a view would keep the memory of every state alive.
    let trunk_end = tree.trunk().rows.len().div_ceil(SEGMENT_TOKENS) * state_len;
    let trunk_state = gather_columns(&states.to_tensor(), trunk_end - state_len..trunk_end);
    let output = with_backward(tensors, output, move |grad_output| {
        saved.backward(&grad_output)
    });
    (output, trunk_state.reshape(state.dims()))
}

/// What the forward pass saves for the backward pass.
struct SavedDeltaRule {
    inputs: DeltaInputs,
    segments: CudaBuffer,
    segment_count: usize,
    initial_state: CudaBuffer,
    /// The state at the end of each segment.
    states: CudaBuffer,
    output: CudaBuffer,
    errors: CudaBuffer,
    /// `q`, `k`, `v`, `g` and `β`. Burn may overwrite a tensor that has no other owner, and a
    /// borrowed buffer does not count as one.
    operands: [GpuBuffer; 5],
    /// The output and the initial state, which are held for the same reason.
    _unchanged: [GpuBuffer; 2],
}

/// The gradients that `delta_state_gradient` reads and writes, from which all others follow.
struct StateGradients {
    grad_output: CudaBuffer,
    grad_updates: CudaBuffer,
    grad_states: CudaBuffer,
}

#[repr(C)]
struct StateGradientArguments {
    inputs: DeltaInputsArgument,
    segments: Address,
    grad_output: Address,
    grad_updates: Address,
    grad_states: Address,
    segment_count: u32,
}

#[repr(C)]
struct KeyGradientsArguments {
    inputs: DeltaInputsArgument,
    segments: Address,
    initial_state: Address,
    states: Address,
    grad_states: Address,
    errors: Address,
    grad_output: Address,
    grad_updates: Address,
    grad_queries: Address,
    grad_keys: Address,
}

#[repr(C)]
struct GateGradientsArguments {
    inputs: DeltaInputsArgument,
    segments: Address,
    states: Address,
    grad_states: Address,
    output: Address,
    errors: Address,
    grad_output: Address,
    grad_updates: Address,
    grad_values: Address,
    grad_log_decay: Address,
    grad_beta: Address,
}

impl SavedDeltaRule {
    /// Returns the gradients of `q`, `k`, `v`, `g` and `β`, in that order.
    fn backward(&self, grad_output: &GpuBuffer) -> [GpuBuffer; 5] {
        let queue = self.output.queue();
        let inputs = &self.inputs;
        let state_len = inputs.value_heads * inputs.key_dim * inputs.value_dim;
        let grad_updates = grad_output.new_empty(grad_output.dims());
        let grad_states = grad_output.new_empty([self.segment_count, state_len]);
        let gradients = self
            .operands
            .each_ref()
            .map(|operand| operand.new_empty(operand.dims()));
        let results = queue.borrow_all(gradients.each_ref());
        let [grad_output, grad_updates, grad_states] =
            queue.borrow_all([grad_output, &grad_updates, &grad_states]);
        let of_state = StateGradients {
            grad_output,
            grad_updates,
            grad_states,
        };

        let [grad_q, grad_k, grad_v, grad_g, grad_beta] = &results;
        self.launch_state_gradient(&of_state);
        self.launch_key_gradients(&of_state, [grad_q, grad_k]);
        self.launch_gate_gradients(&of_state, [grad_v, grad_g, grad_beta]);
        std::array::from_fn(|index| queue.finish(gradients[index].clone(), &results[index]))
    }

    fn launch_state_gradient(&self, of_state: &StateGradients) {
        let inputs = &self.inputs;
        let mut launch = Launch::new(self.output.queue());
        let arguments = StateGradientArguments {
            inputs: inputs.as_argument(&mut launch),
            segments: launch.read(&self.segments),
            grad_output: launch.read(&of_state.grad_output),
            grad_updates: launch.write(&of_state.grad_updates),
            grad_states: launch.write(&of_state.grad_states),
            segment_count: self.segment_count as u32,
        };
        let tiling = inputs.column_tiling();
        let kernel = Kernel {
            source: &STATE_GRADIENT,
            threads: tiling.threads(),
            constants: &inputs.constants(tiling, &[]),
            shared_bytes: inputs.column_shared_bytes(),
        };
        // SAFETY: the forward pass has checked the inputs against the segments, and each gradient
        // has the size of its tensor.
        unsafe { launch.run(&kernel, inputs.column_blocks(), arguments) };
    }

    fn launch_key_gradients(&self, of_state: &StateGradients, [grad_q, grad_k]: [&CudaBuffer; 2]) {
        let inputs = &self.inputs;
        let mut launch = Launch::new(self.output.queue());
        let arguments = KeyGradientsArguments {
            inputs: inputs.as_argument(&mut launch),
            segments: launch.read(&self.segments),
            initial_state: launch.read(&self.initial_state),
            states: launch.read(&self.states),
            grad_states: launch.read(&of_state.grad_states),
            errors: launch.read(&self.errors),
            grad_output: launch.read(&of_state.grad_output),
            grad_updates: launch.read(&of_state.grad_updates),
            grad_queries: launch.write(grad_q),
            grad_keys: launch.write(grad_k),
        };
        let tiling = StateTiling {
            line_length: inputs.value_dim,
            block_lines: 64,
            thread_lines: 4,
            stage_tokens: 16,
        };
        let tiling = tiling.within(inputs.key_dim);
        let rows = tiling.block_lines;
        // A stage has three vectors, the block's part of a query and a key, and two gates for each
        // token. Each of the segment's tokens also has the block's part of both results.
        let stage_values = tiling.stage_tokens * (3 * inputs.value_dim + 2 * rows + 2);
        let kernel = Kernel {
            source: &KEY_GRADIENTS,
            threads: tiling.threads(),
            constants: &inputs.constants(tiling, &[("SEGMENT_TOKENS", SEGMENT_TOKENS)]),
            shared_bytes: (stage_values + SEGMENT_TOKENS * 2 * rows) * size_of::<f32>(),
        };
        let blocks = self.segment_count * inputs.key_heads * inputs.key_dim / rows;
        // SAFETY: as for the state's gradient.
        unsafe { launch.run(&kernel, blocks, arguments) };
    }

    fn launch_gate_gradients(
        &self,
        of_state: &StateGradients,
        [grad_v, grad_g, grad_beta]: [&CudaBuffer; 3],
    ) {
        let inputs = &self.inputs;
        let mut launch = Launch::new(self.output.queue());
        let arguments = GateGradientsArguments {
            inputs: inputs.as_argument(&mut launch),
            segments: launch.read(&self.segments),
            states: launch.read(&self.states),
            grad_states: launch.read(&of_state.grad_states),
            output: launch.read(&self.output),
            errors: launch.read(&self.errors),
            grad_output: launch.read(&of_state.grad_output),
            grad_updates: launch.read(&of_state.grad_updates),
            grad_values: launch.write(grad_v),
            grad_log_decay: launch.write(grad_g),
            grad_beta: launch.write(grad_beta),
        };
        let kernel = Kernel {
            source: &GATE_GRADIENTS,
            threads: GATE_THREADS,
            constants: &[
                ("KEY_DIM", inputs.key_dim),
                ("VALUE_DIM", inputs.value_dim),
                ("SEGMENT_TOKENS", SEGMENT_TOKENS),
            ],
            shared_bytes: (GATE_THREADS / super::WARP + SEGMENT_TOKENS) * size_of::<f32>(),
        };
        let blocks = self.segment_count * inputs.value_heads;
        // SAFETY: as for the state's gradient.
        unsafe { launch.run(&kernel, blocks, arguments) };
    }
}
