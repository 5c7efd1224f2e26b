//! Many sequences in one pass: a shared prefix is stored, and computed, once.

use std::ops::Range;

/// Consecutive tokens that continue their parent branch.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Branch {
    /// The branch's rows; never empty.
    pub rows: Range<usize>,
    /// An earlier branch, or `None` to continue the carried tokens.
    pub parent: Option<usize>,
    /// How many tokens precede the branch in its sequences, carried ones included.
    pub depth: usize,
}

/// How the rows of a pass form sequences.
#[derive(Clone, Debug)]
pub struct TokenTree {
    carried: usize,
    branches: Vec<Branch>,
}

impl TokenTree {
    /// An empty tree whose sequences all continue `carried` tokens of an earlier pass.
    pub fn new(carried: usize) -> Self {
        Self {
            carried,
            branches: Vec::new(),
        }
    }

    /// Appends a branch of `length` rows and returns its index.
    pub fn push(&mut self, parent: Option<usize>, length: usize) -> usize {
        assert!(length > 0, "a branch has tokens");
        let start = self.rows();
        let depth = parent.map_or(self.carried, |at| {
            self.branches[at].depth + self.branches[at].rows.len()
        });
        self.branches.push(Branch {
            rows: start..start + length,
            parent,
            depth,
        });
        self.branches.len() - 1
    }

    /// How many rows the pass has.
    pub fn rows(&self) -> usize {
        self.branches.last().map_or(0, |branch| branch.rows.end)
    }

    /// How many tokens an earlier pass computed.
    pub fn carried(&self) -> usize {
        self.carried
    }

    /// The branch whose final state a pass returns: the first.
    pub fn trunk(&self) -> &Branch {
        &self.branches[0]
    }

    /// In row order; a parent comes before its children.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }

    /// The tokens before the end of `branch`, latest first, as indices into `history` rows of earlier
    /// tokens followed by the rows of this pass.
    pub(crate) fn backwards<'a>(
        &'a self,
        branch: &'a Branch,
        history: usize,
    ) -> impl Iterator<Item = usize> + 'a {
        let lineage = std::iter::successors(Some(branch), |branch| {
            branch.parent.map(|at| &self.branches[at])
        });
        lineage
            .flat_map(|branch| branch.rows.clone().rev())
            .map(move |row| history + row)
            .chain((0..history).rev())
    }

    /// For each branch, the last branch that continues it.
    pub(crate) fn last_children(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.branches.len()];
        for (index, branch) in self.branches.iter().enumerate() {
            if let Some(parent) = branch.parent {
                last[parent] = Some(index);
            }
        }
        last
    }

    /// Runs a recurrence over the branches, each starting from its parent's final state, and returns the
    /// trunk's. A state is dropped as soon as no later branch needs it.
    pub(crate) fn scan<S: Clone>(&self, initial: S, mut advance: impl FnMut(&Branch, S) -> S) -> S {
        let last_children = self.last_children();
        let mut states: Vec<Option<S>> = vec![None; self.branches.len()];
        for (index, branch) in self.branches.iter().enumerate() {
            let start = match branch.parent {
                None => Some(initial.clone()),
                Some(parent @ 1..) if last_children[parent] == Some(index) => states[parent].take(),
                Some(parent) => states[parent].clone(),
            };
            let end = advance(
                branch,
                start.expect("a parent's state is kept for its children"),
            );
            if last_children[index].is_some() || index == 0 {
                states[index] = Some(end);
            }
        }
        states.into_iter().next().flatten().unwrap_or(initial)
    }
}
