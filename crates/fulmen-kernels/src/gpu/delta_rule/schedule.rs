//! Cuts the branches of a token tree into chunks, and assigns their states to slots.
//!
//! A slot is room for one state, `[value_heads, key_dim, value_dim]`, in the scan's `states`
//! buffer. The trunk is the tree's first branch, whose final state the op returns.

use burn::tensor::Device;

use super::chunk::{CHUNK, CHUNK_FIELDS};
use crate::TokenTree;
use crate::gpu::buffer::GpuBuffer;

/// The slot of the state that an earlier forward pass left.
const INITIAL_SLOT: usize = 0;
/// The slot of the trunk's final state, under [`KeptStates::BranchEnds`].
pub const TRUNK_SLOT: usize = 1;

/// Which states are still in their slots after the scan.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum KeptStates {
    /// The state after every chunk, which the backward pass needs.
    EveryChunk,
    /// The final state of the trunk, and of each branch that another branch continues. A branch
    /// updates its slot in place, and all leaf branches other than the trunk share one slot.
    BranchEnds,
}

/// The chunks of a token tree, in the order in which the scan takes them.
pub struct ChunkSchedule {
    /// The fields of each [`Chunk`](super::chunk::Chunk).
    pub chunks: GpuBuffer,
    pub slot_count: usize,
}

impl ChunkSchedule {
    pub fn new(tree: &TokenTree, kept: KeptStates, device: &Device) -> Self {
        let last_children = tree.last_children();
        let mut fields = Vec::new();
        // The slot of each branch's final state.
        let mut final_slots: Vec<usize> = Vec::new();
        // The number of slots in use is also the index of the next free slot.
        let mut slot_count = INITIAL_SLOT + 1;
        let mut leaf_slot = None;

        for (index, branch) in tree.branches().iter().enumerate() {
            let is_trunk = index == 0;
            let is_leaf = last_children[index].is_none();
            let mut input_slot = match branch.parent {
                Some(parent) => final_slots[parent],
                None => INITIAL_SLOT,
            };
            for start in branch.rows.clone().step_by(CHUNK) {
                let length = CHUNK.min(branch.rows.end - start);
                let output_slot = if kept == KeptStates::EveryChunk {
                    slot_count
                } else if start > branch.rows.start {
                    input_slot
                } else if is_leaf && !is_trunk {
                    *leaf_slot.get_or_insert(slot_count)
                } else {
                    slot_count
                };
                fields.extend([start, length, input_slot, output_slot]);
                input_slot = output_slot;
                slot_count = slot_count.max(output_slot + 1);
            }
            final_slots.push(input_slot);
        }
        Self {
            chunks: GpuBuffer::from_indices(fields, device),
            slot_count,
        }
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.num_elements() / CHUNK_FIELDS
    }
}
