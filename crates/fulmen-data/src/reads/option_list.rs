//! The keys of a question's options, which all reads of that question can share.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::limits::{heap_bytes, text_bytes};

/// The keys of a question's options. It is cheap to clone.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq)]
#[serde(from = "Vec<String>")]
pub struct OptionList(Arc<[String]>);

impl From<Vec<String>> for OptionList {
    fn from(keys: Vec<String>) -> Self {
        Self(keys.into())
    }
}

impl FromIterator<String> for OptionList {
    fn from_iter<I: IntoIterator<Item = String>>(keys: I) -> Self {
        Self(keys.into_iter().collect())
    }
}

impl Deref for OptionList {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

impl Serialize for OptionList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0[..].serialize(serializer)
    }
}

/// Keeps one copy of each list of options.
#[derive(Default)]
pub struct OptionPool(HashSet<OptionList>);

impl OptionPool {
    /// Replaces `options` with the pool's copy. Returns the bytes by which the pool has grown.
    pub fn share(&mut self, options: &mut OptionList) -> usize {
        /// The list's slot in the pool, which may be half empty, and its reference counts.
        const OVERHEAD_BYTES: usize = 3 * size_of::<OptionList>();

        if let Some(shared) = self.0.get(options) {
            *options = shared.clone();
            return 0;
        }
        self.0.insert(options.clone());
        let key_bytes: usize = options.iter().map(text_bytes).sum();
        OVERHEAD_BYTES + heap_bytes(options) + key_bytes
    }
}
