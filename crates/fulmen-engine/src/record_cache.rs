//! The states after recent records, so that a further question about one skips reading it.

use std::sync::{Arc, Mutex, MutexGuard};

use fulmen_models::State;

/// Looking through more entries would cost more than tiny records save.
const MAX_ENTRIES: usize = 1024;

/// The model's state after some tokens.
pub struct Entry {
    pub tokens: Vec<u32>,
    pub state: State,
    /// Until then, the state is a view of a pass's larger tensors.
    is_compact: bool,
}

/// It belongs to one model with one adapter, and holds one-way states only.
#[derive(Default)]
pub struct RecordCache {
    budget: usize,
    /// With their sizes, the least recently used first.
    entries: Mutex<Vec<(Arc<Entry>, usize)>>,
}

impl RecordCache {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            ..Default::default()
        }
    }

    fn entries(&self) -> MutexGuard<'_, Vec<(Arc<Entry>, usize)>> {
        self.entries.lock().expect("nothing panics under this lock")
    }

    pub fn is_on(&self) -> bool {
        self.budget > 0
    }

    /// The longest entry that `sequence` goes on from.
    pub fn find(&self, sequence: &[u32]) -> Option<Arc<Entry>> {
        let mut entries = self.entries();
        let fitting = (0..entries.len())
            .filter(|&at| sequence[..sequence.len() - 1].starts_with(&entries[at].0.tokens));
        let longest = fitting.max_by_key(|&at| entries[at].0.tokens.len())?;
        entries[longest..].rotate_left(1);
        entries.last().map(|(entry, _)| entry.clone())
    }

    /// Keeps a state if it fits the budget, dropping the oldest to make room.
    pub fn keep(&self, tokens: &[u32], state: &State) {
        let bytes = state.byte_len() + size_of_val(tokens);
        let Some(room) = self.budget.checked_sub(bytes) else {
            return;
        };
        let mut entries = self.entries();
        while entries.len() >= MAX_ENTRIES
            || entries.iter().map(|(_, bytes)| bytes).sum::<usize>() > room
        {
            entries.remove(0);
        }
        entries.push((
            Arc::new(Entry {
                tokens: tokens.into(),
                state: state.clone(),
                is_compact: false,
            }),
            bytes,
        ));
    }

    pub fn clear(&self) {
        self.entries().clear();
    }

    /// Replaces each new state by its `copy`, without holding the lock meanwhile.
    pub fn compact(&self, copy: impl Fn(&State) -> State) {
        let new = Vec::from_iter(
            self.entries()
                .iter()
                .map(|(entry, _)| entry)
                .filter(|entry| !entry.is_compact)
                .cloned(),
        );
        for entry in new {
            let compact = Entry {
                tokens: entry.tokens.clone(),
                state: copy(&entry.state),
                is_compact: true,
            };
            if let Some((slot, _)) = self
                .entries()
                .iter_mut()
                .find(|(other, _)| Arc::ptr_eq(other, &entry))
            {
                *slot = Arc::new(compact);
            }
        }
    }

    /// How many records it holds, and their size in bytes.
    pub fn usage(&self) -> [usize; 2] {
        let entries = self.entries();
        [entries.len(), entries.iter().map(|(_, bytes)| bytes).sum()]
    }
}
