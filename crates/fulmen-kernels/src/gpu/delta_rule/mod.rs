//! The gated delta rule of Gated DeltaNet, in its chunkwise parallel form.
//!
//! For each token and value head, with `S` the `[key_dim, value_dim]` state:
//!
//! ```text
//! S ← exp(g)·S
//! S ← S + k·(β·(v − Sᵀ·k))ᵀ
//! o = Sᵀ·q
//! ```
//!
//! The tokens are cut into chunks ([`schedule`]). Only the state passes sequentially from one chunk
//! to the next ([`scan`]). The tables within each chunk ([`chunk`]) and the gradients of the inputs
//! ([`gradients`]) are computed for all chunks in parallel.
//!
//! The chunkwise form is that of Yang et al., "Parallelizing Linear Transformers with the Delta
//! Rule over Sequence Length" and "Gated Delta Networks".
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. Its
//! *trunk* is its first branch, from whose end a later pass can continue. A *slot* is room for one
//! state in the scan's buffer.

mod chunk;
mod gradients;
mod scan;
mod schedule;

use burn::tensor::{DType, Tensor};
use cubecl::CubeCount;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::gather::gather_columns;
use super::launch::{block_dim, grid};
use crate::{DeltaRuleInputs, TokenTree};
use chunk::{DeltaHeadDims, TABLES_LEN};
use schedule::{ChunkSchedule, KeptStates, TRUNK_SLOT};

/// The largest `key_dim` for which a thread block's columns of the state fit in shared memory.
pub const MAX_KEY_DIM: usize = 256;

/// Runs the gated delta rule along each sequence of `tree`. Returns the output, and the state after
/// the tree's first branch.
///
/// # Shapes
/// - `state`: `[value_heads, key_dim, value_dim]`; the returned state has the same shape
/// - the output: `[tokens, value_heads × value_dim]`
pub fn delta_rule(
    inputs: DeltaRuleInputs,
    state: Tensor<3>,
    tree: &TokenTree,
) -> (Tensor<2>, Tensor<3>) {
    let DeltaRuleInputs {
        query,
        key,
        value,
        log_decay,
        beta,
    } = inputs;
    let [value_heads, key_dim, value_dim] = state.dims();
    let operands = DeltaOperands {
        q: GpuBuffer::from_tensor(&query),
        k: GpuBuffer::from_tensor(&key),
        v: GpuBuffer::from_tensor(&value),
        g: GpuBuffer::from_tensor(&log_decay),
        beta: GpuBuffer::from_tensor(&beta),
        initial_state: GpuBuffer::from_tensor(&state),
        dims: DeltaHeadDims {
            value_heads,
            key_heads: key.dims()[1] / key_dim,
            key_dim,
            value_dim,
        },
    };
    let schedule = ChunkSchedule::new(tree, KeptStates::BranchEnds, &state.device());
    let (states, output) = {
        let tables = operands.tables(&schedule);
        operands.scan(&schedule, &tables, ScanOutput::Output)
    };

    // The trunk's state is copied, since a view would keep the memory of every slot alive.
    let state_len = value_heads * key_dim * value_dim;
    let all_slots = states.view([1, states.num_elements()], DType::F32);
    let trunk_slot = TRUNK_SLOT * state_len..(TRUNK_SLOT + 1) * state_len;
    let trunk_state = gather_columns(&all_slots.to_tensor(), trunk_slot).reshape(state.dims());

    let tree = tree.clone();
    let inputs = [query, key, value, log_decay, beta];
    let output = with_backward(inputs, output, move |grad_output| {
        operands.backward(&tree, &grad_output)
    });
    (output, trunk_state)
}

/// What the forward scan stores for each token.
#[derive(Clone, Copy, Eq, PartialEq)]
enum ScanOutput {
    /// The op's output, `o`.
    Output,
    /// `β·(v − Sᵀ·k)`, the value that the token writes to the state. The backward pass needs it.
    VNew,
}

/// The inputs of the delta rule, which are also all that is saved for the backward pass.
struct DeltaOperands {
    /// `[tokens, key_heads × key_dim]`
    q: GpuBuffer,
    /// `[tokens, key_heads × key_dim]`
    k: GpuBuffer,
    /// `[tokens, value_heads × value_dim]`
    v: GpuBuffer,
    /// The log decay: `[tokens, value_heads]`
    g: GpuBuffer,
    /// The write strength: `[tokens, value_heads]`
    beta: GpuBuffer,
    /// `[value_heads, key_dim, value_dim]`
    initial_state: GpuBuffer,
    dims: DeltaHeadDims,
}

impl DeltaOperands {
    /// Computes the tables of every chunk and value head, which [`chunk`] describes.
    fn tables(&self, schedule: &ChunkSchedule) -> GpuBuffer {
        let tasks = schedule.chunk_count() * self.dims.value_heads;
        let tables = self.v.new_empty([tasks, TABLES_LEN]);
        chunk::delta_tables_kernel::launch(
            self.v.client(),
            grid(tasks),
            block_dim(),
            self.q.as_arg(),
            self.k.as_arg(),
            self.g.as_arg(),
            self.beta.as_arg(),
            schedule.chunks.as_arg(),
            tables.as_arg(),
            schedule.chunk_count(),
            self.dims,
        );
        tables
    }

    /// The scans have one thread block for each value head and group of state columns.
    fn scan_grid(&self) -> CubeCount {
        grid(self.dims.value_heads * self.dims.value_dim.div_ceil(scan::BLOCK_COLUMNS))
    }

    /// Runs the forward scan. Returns the state slots, `[slots × value_heads, key_dim, value_dim]`,
    /// and the `wanted` values, which have the shape of `v`.
    fn scan(
        &self,
        schedule: &ChunkSchedule,
        tables: &GpuBuffer,
        wanted: ScanOutput,
    ) -> (GpuBuffer, GpuBuffer) {
        let dims = self.dims;
        let state_count = schedule.slot_count * dims.value_heads;
        let states = self
            .v
            .new_empty([state_count, dims.key_dim, dims.value_dim]);
        let output = self.v.new_empty(self.v.dims());
        scan::delta_scan_kernel::launch(
            self.v.client(),
            self.scan_grid(),
            block_dim(),
            self.q.as_arg(),
            self.k.as_arg(),
            self.v.as_arg(),
            self.beta.as_arg(),
            schedule.chunks.as_arg(),
            tables.as_arg(),
            self.initial_state.as_arg(),
            states.as_arg(),
            output.as_arg(),
            schedule.chunk_count(),
            dims,
            wanted == ScanOutput::VNew,
        );
        (states, output)
    }

    /// Runs the backward scan. Returns the gradients of `states`, and of the residual `R` that
    /// [`scan`] defines.
    fn scan_backward(
        &self,
        schedule: &ChunkSchedule,
        tables: &GpuBuffer,
        states: &GpuBuffer,
        grad_output: &GpuBuffer,
    ) -> (GpuBuffer, GpuBuffer) {
        let grad_states = GpuBuffer::from_tensor(&states.to_tensor::<3>().zeros_like());
        let grad_residual = self.v.new_empty(self.v.dims());
        scan::delta_scan_backward_kernel::launch(
            self.v.client(),
            self.scan_grid(),
            block_dim(),
            self.q.as_arg(),
            self.k.as_arg(),
            self.beta.as_arg(),
            grad_output.as_arg(),
            schedule.chunks.as_arg(),
            tables.as_arg(),
            grad_states.as_arg(),
            grad_residual.as_arg(),
            schedule.chunk_count(),
            self.dims,
        );
        (grad_states, grad_residual)
    }

    /// Returns the gradients of `q`, `k`, `v`, `g` and `beta`, in that order.
    fn backward(&self, tree: &TokenTree, grad_output: &GpuBuffer) -> [GpuBuffer; 5] {
        let DeltaHeadDims {
            value_heads,
            key_heads,
            key_dim,
            value_dim,
        } = self.dims;
        let tokens = tree.rows();

        // The forward pass is recomputed, since saving every chunk's state in every layer would
        // take too much memory.
        let device = self.v.to_tensor::<2>().device();
        let schedule = ChunkSchedule::new(tree, KeptStates::EveryChunk, &device);
        let tables = self.tables(&schedule);
        let (states, v_new) = self.scan(&schedule, &tables, ScanOutput::VNew);
        let (grad_states, grad_residual) =
            self.scan_backward(&schedule, &tables, &states, grad_output);

        let per_value_head_shape = [tokens * key_heads, value_heads / key_heads, key_dim];
        let grad_q_parts = self.v.new_empty(per_value_head_shape);
        let grad_k_parts = self.v.new_empty(per_value_head_shape);
        let grad_gates = self.v.new_empty([tokens, 2 * value_heads]);
        gradients::delta_gradients_kernel::launch(
            self.v.client(),
            grid(schedule.chunk_count() * value_heads),
            block_dim(),
            self.q.as_arg(),
            self.k.as_arg(),
            self.beta.as_arg(),
            grad_output.as_arg(),
            v_new.as_arg(),
            grad_residual.as_arg(),
            schedule.chunks.as_arg(),
            tables.as_arg(),
            states.as_arg(),
            grad_states.as_arg(),
            grad_q_parts.as_arg(),
            grad_k_parts.as_arg(),
            grad_gates.as_arg(),
            schedule.chunk_count(),
            self.dims,
        );

        // R contains the term β·v, so v gets the gradient β·dR, and β gets v·dR.
        let head_rows = tokens * value_heads;
        let by_head = |rows: &GpuBuffer| rows.to_tensor::<2>().reshape([head_rows, value_dim]);
        let grad_beta_via_v = (by_head(&grad_residual) * by_head(&self.v))
            .sum_dim(1)
            .reshape([tokens, value_heads]);
        let grad_q = self.sum_over_value_heads(grad_q_parts);
        let grad_k = self.sum_over_value_heads(grad_k_parts);
        let beta = self.beta.to_tensor::<2>().reshape([head_rows, 1]);
        let grad_v = (by_head(&grad_residual) * beta).reshape(self.v.dims());
        let grad_g = grad_gates.to_tensor::<2>().narrow(1, 0, value_heads);
        let grad_beta_via_k = grad_gates
            .to_tensor::<2>()
            .narrow(1, value_heads, value_heads);
        let grad_beta = grad_beta_via_k + grad_beta_via_v;
        [&grad_q, &grad_k, &grad_v, &grad_g, &grad_beta].map(GpuBuffer::from_tensor)
    }

    /// Sums a gradient of `q` or `k` over the value heads that share each key head.
    ///
    /// # Shapes
    /// - `parts`: `[tokens × key_heads, value_heads / key_heads, key_dim]`
    /// - returns `[tokens, key_heads × key_dim]`
    fn sum_over_value_heads(&self, parts: GpuBuffer) -> Tensor<2> {
        parts.to_tensor::<3>().sum_dim(1).reshape(self.k.dims())
    }
}
