//! An LRU cache of the KV caches of recent records (the texts that questions ask about), so that a
//! further question about a record skips its prefill.

use std::sync::{Arc, Mutex, MutexGuard};

use fulmen_models::ModelCache;

use crate::caller::CacheOwner;

/// The most records that are cached. A lookup scans every entry, so with more entries it would take
/// longer than prefilling a short record again.
const MAX_ENTRIES: usize = 1024;

/// The KV cache of a prompt up to the end of its record.
pub(crate) struct CachedRecord {
    owner: CacheOwner,
    pub tokens: Vec<u32>,
    pub kv_cache: ModelCache,
    /// The size that counts against the cache's budget.
    bytes: usize,
    /// Whether `kv_cache` has memory of its own. If not, `kv_cache` is a view, which keeps the
    /// larger tensors of its forward pass alive.
    is_compact: bool,
}

/// What one owner has in an engine's record cache.
#[derive(Clone, Copy, Debug)]
pub struct RecordCacheUsage {
    /// The number of cached records.
    pub records: usize,
    /// The total size of their KV caches and tokens.
    pub bytes: usize,
}

/// The cached records of one model with one adapter, under causal attention only.
#[derive(Default)]
pub(crate) struct RecordCache {
    budget_bytes: usize,
    /// The least recently used comes first.
    entries: Mutex<Vec<Arc<CachedRecord>>>,
}

fn total_bytes(entries: &[Arc<CachedRecord>]) -> usize {
    entries.iter().map(|entry| entry.bytes).sum()
}

/// The index of the longest of `owner`'s entries that `tokens` start with.
fn longest_match(
    entries: &[Arc<CachedRecord>],
    owner: CacheOwner,
    tokens: &[u32],
) -> Option<usize> {
    (0..entries.len())
        .filter(|&index| entries[index].owner == owner)
        .filter(|&index| tokens.starts_with(&entries[index].tokens))
        .max_by_key(|&index| entries[index].tokens.len())
}

impl RecordCache {
    pub fn new(budget_bytes: usize) -> Self {
        Self {
            budget_bytes,
            ..Default::default()
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<CachedRecord>>> {
        self.entries.lock().expect("nothing panics under this lock")
    }

    pub fn is_enabled(&self) -> bool {
        self.budget_bytes > 0
    }

    pub fn budget_bytes(&self) -> usize {
        self.budget_bytes
    }

    /// How many leading `tokens` are cached for `owner`.
    pub fn cached_len(&self, owner: CacheOwner, tokens: &[u32]) -> usize {
        let entries = self.lock();
        longest_match(&entries, owner, tokens).map_or(0, |index| entries[index].tokens.len())
    }

    /// Finds the longest of `owner`'s entries that is a proper prefix of `sequence`, and marks it
    /// as just used.
    pub fn longest_prefix(&self, owner: CacheOwner, sequence: &[u32]) -> Option<Arc<CachedRecord>> {
        let mut entries = self.lock();
        let index = longest_match(&entries, owner, &sequence[..sequence.len() - 1])?;
        let entry = entries.remove(index);
        entries.push(Arc::clone(&entry));
        Some(entry)
    }

    /// Stores the KV cache of `tokens`, evicting the least recently used entries to make room. An
    /// entry that is larger than the whole budget is not stored.
    pub fn insert(&self, owner: CacheOwner, tokens: &[u32], kv_cache: &ModelCache) {
        let bytes = kv_cache.byte_len() + size_of_val(tokens);
        let Some(room_for_others) = self.budget_bytes.checked_sub(bytes) else {
            return;
        };
        let mut entries = self.lock();
        // Another request may have cached the same record in the meantime.
        entries.retain(|entry| entry.owner != owner || entry.tokens != tokens);
        while entries.len() >= MAX_ENTRIES || total_bytes(&entries) > room_for_others {
            entries.remove(0);
        }
        entries.push(Arc::new(CachedRecord {
            owner,
            tokens: tokens.into(),
            kv_cache: kv_cache.clone(),
            bytes,
            is_compact: false,
        }));
    }

    pub fn clear(&self) {
        self.lock().clear();
    }

    /// Replaces each KV cache that is still a view by its `copy`. The lock is not held while
    /// copying.
    pub fn compact(&self, copy: impl Fn(&ModelCache) -> ModelCache) {
        let views: Vec<Arc<CachedRecord>> = self
            .lock()
            .iter()
            .filter(|entry| !entry.is_compact)
            .cloned()
            .collect();
        for view in views {
            let compact = CachedRecord {
                owner: view.owner,
                tokens: view.tokens.clone(),
                kv_cache: copy(&view.kv_cache),
                bytes: view.bytes,
                is_compact: true,
            };
            // The entry may have been evicted in the meantime.
            if let Some(slot) = self
                .lock()
                .iter_mut()
                .find(|entry| Arc::ptr_eq(entry, &view))
            {
                *slot = Arc::new(compact);
            }
        }
    }

    pub fn usage(&self, owner: CacheOwner) -> RecordCacheUsage {
        let entries = self.lock();
        let owned = entries.iter().filter(|entry| entry.owner == owner);
        RecordCacheUsage {
            records: owned.clone().count(),
            bytes: owned.map(|entry| entry.bytes).sum(),
        }
    }
}
