//! The gated delta rule by chunks. Only the state passes from one chunk to the next; all else is done for all at once.

mod chunk;
mod gradients;
mod scan;

use burn::tensor::{Device, Tensor};

use super::bridge::record;
use super::buffer::{Buffer, cubes, units};
use super::glue::scale;
use crate::{DeltaInputs, TokenTree};
use chunk::{CHUNK, CHUNK_WORDS, Sizes, TABLES_LEN};

/// The largest key whose part of the state fits in shared memory.
pub const MAX_KEY_DIM: usize = 256;
/// Slot 0 holds the carried state.
const TRUNK_SLOT: usize = 1;

/// A tree's chunks, and how many slots they keep states in.
struct Chunks {
    words: Buffer,
    slots: usize,
}

impl Chunks {
    /// Unless it `keeps_all`, a branch reuses its slot, and all branches that no other continues share one.
    fn new(tree: &TokenTree, keeps_all: bool, device: &Device) -> Self {
        let (last_children, mut words, mut ends, mut slots, mut shared) = (
            tree.last_children(),
            Vec::new(),
            Vec::new(),
            TRUNK_SLOT,
            None,
        );
        for (at, branch) in tree.branches().iter().enumerate() {
            let mut from = branch.parent.map_or(0, |parent| ends[parent]);
            for start in branch.rows.clone().step_by(CHUNK) {
                let to = match (keeps_all, start == branch.rows.start) {
                    (false, false) => from,
                    (false, true) if at > 0 && last_children[at].is_none() => {
                        *shared.get_or_insert(slots)
                    }
                    _ => slots,
                };
                words.extend([start, branch.rows.end.min(start + CHUNK), from, to]);
                (from, slots) = (to, slots.max(to + 1));
            }
            ends.push(from);
        }
        Self {
            words: Buffer::of_indices(words, device),
            slots,
        }
    }

    fn count(&self) -> usize {
        self.words.count() / CHUNK_WORDS
    }
}

struct Rule {
    inputs: [Buffer; 5],
    carried: Buffer,
    sizes: Sizes,
}

impl Rule {
    fn scan_cubes(&self) -> cubecl::CubeCount {
        cubes(self.sizes.heads * self.sizes.value_dim.div_ceil(scan::COLUMNS))
    }

    /// The chunks' tables, the states, and each token's output or write.
    fn run(&self, chunks: &Chunks, keeps_writes: bool) -> [Buffer; 3] {
        let ([query, key, value, log_decay, beta], sizes) = (&self.inputs, self.sizes);
        let tables = value.blank([chunks.count() * sizes.heads, TABLES_LEN]);
        let (states, output) = (
            value.blank([chunks.slots * sizes.heads, sizes.key_dim, sizes.value_dim]),
            value.blank(value.dims()),
        );
        chunk::prepare_kernel::launch(
            value.client(),
            cubes(chunks.count() * sizes.heads),
            units(),
            query.argument(),
            key.argument(),
            log_decay.argument(),
            beta.argument(),
            chunks.words.argument(),
            tables.argument(),
            chunks.count(),
            sizes,
        );
        scan::forward_kernel::launch(
            value.client(),
            self.scan_cubes(),
            units(),
            query.argument(),
            key.argument(),
            value.argument(),
            beta.argument(),
            chunks.words.argument(),
            tables.argument(),
            self.carried.argument(),
            states.argument(),
            output.argument(),
            chunks.count(),
            sizes,
            keeps_writes,
        );
        [tables, states, output]
    }

    /// It runs the rule again, as every chunk's state is too much to keep for all layers.
    fn backward(&self, tree: &TokenTree, upstream: &Buffer) -> [Buffer; 5] {
        let (
            [query, key, value, _, beta],
            sizes @ Sizes {
                heads,
                key_heads,
                key_dim,
                value_dim,
            },
        ) = (&self.inputs, self.sizes);
        let (chunks, tokens) = (
            Chunks::new(tree, true, &value.tensor::<2>().device()),
            tree.rows(),
        );
        let [tables, states, writes] = self.run(&chunks, true);
        let (of_states, of_surprises) = (
            Buffer::of(&states.tensor::<3>().zeros_like()),
            value.blank(value.dims()),
        );
        scan::backward_kernel::launch(
            value.client(),
            self.scan_cubes(),
            units(),
            query.argument(),
            key.argument(),
            beta.argument(),
            upstream.argument(),
            chunks.words.argument(),
            tables.argument(),
            of_states.argument(),
            of_surprises.argument(),
            chunks.count(),
            sizes,
        );
        let [of_query, of_key] =
            [(); 2].map(|()| value.blank([tokens * key_heads, heads / key_heads, key_dim]));
        let of_gates = value.blank([tokens, 2 * heads]);
        gradients::gradients_kernel::launch(
            value.client(),
            cubes(chunks.count() * heads),
            units(),
            query.argument(),
            key.argument(),
            beta.argument(),
            upstream.argument(),
            writes.argument(),
            of_surprises.argument(),
            chunks.words.argument(),
            tables.argument(),
            states.argument(),
            of_states.argument(),
            of_query.argument(),
            of_key.argument(),
            of_gates.argument(),
            chunks.count(),
            sizes,
        );
        let by_head = |rows: &Buffer| rows.tensor::<2>().reshape([tokens * heads, value_dim]);
        let through_values = (by_head(&of_surprises) * by_head(value))
            .sum_dim(1)
            .reshape([tokens, heads]);
        let [of_query, of_key] = [of_query, of_key]
            .map(|by_value_head| by_value_head.tensor::<3>().sum_dim(1).reshape(key.dims()));
        let of_value = (by_head(&of_surprises) * beta.tensor::<2>().reshape([tokens * heads, 1]))
            .reshape(value.dims());
        let [of_log_decay, of_beta] =
            [0, heads].map(|start| of_gates.tensor::<2>().narrow(1, start, heads));
        [
            &of_query,
            &of_key,
            &of_value,
            &of_log_decay,
            &(of_beta + through_values),
        ]
        .map(Buffer::of)
    }
}

pub fn delta_rule(
    inputs: DeltaInputs,
    state: Tensor<3>,
    tree: &TokenTree,
) -> (Tensor<2>, Tensor<3>) {
    let (
        DeltaInputs {
            query,
            key,
            value,
            log_decay,
            beta,
        },
        [heads, key_dim, value_dim],
    ) = (inputs, state.dims());
    let sizes = Sizes {
        heads,
        key_heads: key.dims()[1] / key_dim,
        key_dim,
        value_dim,
    };
    let inputs = [query, key, value, log_decay, beta];
    let (rule, tree) = (
        Rule {
            inputs: inputs.each_ref().map(Buffer::of),
            carried: Buffer::of(&state),
            sizes,
        },
        tree.clone(),
    );
    let [_, states, output] = rule.run(&Chunks::new(&tree, false, &state.device()), false);
    // A copy, as a view would keep every slot alive.
    let slot = states
        .tensor::<3>()
        .narrow(0, TRUNK_SLOT * heads, heads)
        .flatten(1, 2);
    let after_trunk = scale(&slot, 1.0, false).reshape([heads, key_dim, value_dim]);
    (
        record(inputs, output, move |upstream| {
            rule.backward(&tree, &upstream)
        }),
        after_trunk,
    )
}
