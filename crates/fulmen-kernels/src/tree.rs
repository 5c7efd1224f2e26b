//! The token tree, which packs many sequences into one forward pass.
//!
//! A prefix that several sequences share is stored, and computed, once. Each token of the tree is
//! one row of the pass's activations. A sequence is a path from a root down to some branch.

use std::ops::Range;

/// A node of a [`TokenTree`]: consecutive tokens that continue their parent branch.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct TokenBranch {
    /// The branch's rows of the activations; never empty.
    pub rows: Range<usize>,
    /// The index of an earlier branch, or `None` for a root, which continues the cached tokens.
    pub parent: Option<usize>,
    /// How many tokens precede the branch in its sequences, cached tokens included.
    pub depth: usize,
}

/// How the rows of a forward pass form sequences.
#[derive(Clone, Debug)]
pub struct TokenTree {
    cached_tokens: usize,
    branches: Vec<TokenBranch>,
    /// The branches besides the trunk from whose ends a later pass may continue, in row order.
    saved_branches: Vec<usize>,
}

impl TokenTree {
    /// An empty tree whose sequences all follow `cached_tokens` tokens of an earlier pass.
    pub fn new(cached_tokens: usize) -> Self {
        Self {
            cached_tokens,
            branches: Vec::new(),
            saved_branches: Vec::new(),
        }
    }

    /// Appends a branch of `length` rows and returns its index.
    pub fn push(&mut self, parent: Option<usize>, length: usize) -> usize {
        assert!(length > 0, "a branch has tokens");
        let start = self.rows();
        let depth = match parent {
            Some(index) => self.branches[index].depth + self.branches[index].rows.len(),
            None => self.cached_tokens,
        };
        self.branches.push(TokenBranch {
            rows: start..start + length,
            parent,
            depth,
        });
        self.branches.len() - 1
    }

    /// Asks the pass for a cache at the end of the latest branch too. Returns that cache's index
    /// among those of [`saved_branches`](Self::saved_branches).
    pub fn save_last_branch(&mut self) -> usize {
        let branch = self.branches.len() - 1;
        if self.saved_branches().last() != Some(branch) {
            self.saved_branches.push(branch);
        }
        self.saved_branches.len()
    }

    /// The indices of the branches at whose ends a pass returns a cache. The trunk comes first.
    pub fn saved_branches(&self) -> impl Iterator<Item = usize> + '_ {
        std::iter::once(0).chain(self.saved_branches.iter().copied())
    }

    /// The rows of the sequence that ends with the branch at `index`, without the cached tokens.
    pub fn sequence_rows(&self, index: usize) -> Vec<usize> {
        let mut rows: Vec<usize> = self
            .sequence_rows_reversed(&self.branches[index], 0)
            .collect();
        rows.reverse();
        rows
    }

    /// How many rows the pass has.
    pub fn rows(&self) -> usize {
        self.branches.last().map_or(0, |branch| branch.rows.end)
    }

    /// How many tokens of an earlier pass precede every sequence.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The first branch. A pass always returns the KV cache and the recurrent state at its end.
    pub fn trunk(&self) -> &TokenBranch {
        &self.branches[0]
    }

    /// All branches in row order, so a parent comes before its children.
    pub fn branches(&self) -> &[TokenBranch] {
        &self.branches
    }

    /// Walks the sequence that ends with `branch` from its last token back to its first.
    ///
    /// The items are row indices into a tensor that holds `retained_rows` rows of earlier tokens,
    /// followed by the rows of this pass. [`cached_tokens`](Self::cached_tokens) counts all earlier
    /// tokens, whereas `retained_rows` counts only the rows that the calling op keeps for them. The
    /// two are equal for full attention. Sliding-window attention keeps at most its window, and the
    /// convolution always keeps `kernel_size - 1` rows, which are zeros before the first token.
    pub(crate) fn sequence_rows_reversed<'a>(
        &'a self,
        branch: &'a TokenBranch,
        retained_rows: usize,
    ) -> impl Iterator<Item = usize> + 'a {
        let path_to_root = std::iter::successors(Some(branch), |branch| {
            branch.parent.map(|index| &self.branches[index])
        });
        path_to_root
            .flat_map(|branch| branch.rows.clone().rev())
            .map(move |row| retained_rows + row)
            .chain((0..retained_rows).rev())
    }

    /// For each branch, the index of its last child, or `None` for a leaf.
    pub(crate) fn last_children(&self) -> Vec<Option<usize>> {
        let mut last_children = vec![None; self.branches.len()];
        for (index, branch) in self.branches.iter().enumerate() {
            if let Some(parent) = branch.parent {
                last_children[parent] = Some(index);
            }
        }
        last_children
    }

    /// Runs a recurrence over the branches, and returns the state at the end of the trunk.
    ///
    /// `advance` takes a state through one branch. A root starts from `initial`, and any other
    /// branch from its parent's final state. A state is dropped once no later branch needs it.
    pub(crate) fn scan<S: Clone>(
        &self,
        initial: S,
        mut advance: impl FnMut(&TokenBranch, S) -> S,
    ) -> S {
        const TRUNK: usize = 0;

        let last_children = self.last_children();
        let mut final_states: Vec<Option<S>> = vec![None; self.branches.len()];
        for (index, branch) in self.branches.iter().enumerate() {
            let start_state = match branch.parent {
                None => Some(initial.clone()),
                Some(parent) if parent != TRUNK && last_children[parent] == Some(index) => {
                    final_states[parent].take()
                }
                Some(parent) => final_states[parent].clone(),
            };
            let start_state = start_state.expect("a parent's state is kept for its children");
            let final_state = advance(branch, start_state);
            if last_children[index].is_some() || index == TRUNK {
                final_states[index] = Some(final_state);
            }
        }
        let trunk_state = final_states.into_iter().next().flatten();
        trunk_state.unwrap_or(initial)
    }
}
