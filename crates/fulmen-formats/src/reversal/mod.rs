//! What it takes to reverse an edit of a file, byte for byte.
//!
//! A file's *head* is the part that an edit may change: all of a text, or the header of a GGUF
//! file. Only the head is hashed and kept, so gigabytes of tensors cost nothing.

mod json;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::hash::sha256;

/// Tells one version of a file from the others.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FileVersion {
    bytes: usize,
    head_bytes: usize,
    head_sha256: String,
}

impl FileVersion {
    /// The version that has `tail_bytes` more bytes after its `head`.
    pub(crate) fn new(head: &[u8], tail_bytes: usize) -> Self {
        Self {
            bytes: head.len() + tail_bytes,
            head_bytes: head.len(),
            head_sha256: sha256(head),
        }
    }

    /// Whether a file with this `content` is this version.
    pub fn matches(&self, content: &[u8]) -> bool {
        let head = content.get(..self.head_bytes);
        content.len() == self.bytes && head.is_some_and(|head| sha256(head) == self.head_sha256)
    }
}

/// One place at which an edit changed a file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Splice {
    /// The offset of the new bytes in the edited file.
    at: usize,
    /// The number of new bytes.
    length: usize,
    #[serde(flatten)]
    replaced: ReplacedBytes,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum ReplacedBytes {
    Text(String),
    Hex(String),
}

impl Splice {
    /// Says that the `length` bytes at offset `at` of the edited file stand for `replaced`.
    pub(crate) fn new(at: usize, length: usize, replaced: &[u8]) -> Self {
        let replaced = match str::from_utf8(replaced) {
            Ok(text) if !text.contains('\0') => ReplacedBytes::Text(text.into()),
            _ => ReplacedBytes::Hex(hex::encode(replaced)),
        };
        Self {
            at,
            length,
            replaced,
        }
    }

    fn replaced(&self) -> Option<Vec<u8>> {
        match &self.replaced {
            ReplacedBytes::Text(text) => Some(text.clone().into_bytes()),
            ReplacedBytes::Hex(digits) => hex::decode(digits).ok(),
        }
    }
}

/// The two versions of an edited file, and the way back from the second to the first.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Reversal {
    /// `None` if the edit created the file.
    pub before: Option<FileVersion>,
    /// The version that the edit wrote.
    pub after: FileVersion,
    /// The changed places, in order.
    pub splices: Vec<Splice>,
}

/// The content of a file's earlier version.
pub struct Restored<'a> {
    /// Its start.
    pub head: Vec<u8>,
    /// The rest, which is borrowed from the edited version.
    pub tail: &'a [u8],
}

impl Reversal {
    /// The reversal of replacing the text `old`, or no file, by `new`. Of a JSON object, it keeps
    /// only the values that changed.
    pub fn of_text(old: Option<&str>, new: &str) -> Self {
        Self {
            before: old.map(|old| FileVersion::new(old.as_bytes(), 0)),
            after: FileVersion::new(new.as_bytes(), 0),
            splices: old.map(|old| json::splices(old, new)).unwrap_or_default(),
        }
    }

    /// Restores the earlier version from the `edited` one. Returns `None` if there was none, or if
    /// the result does not have its hash. A reversal may come from anyone's file.
    pub fn restore<'a>(&self, edited: &'a [u8]) -> Option<Restored<'a>> {
        let (edited_head, tail) = edited.split_at_checked(self.after.head_bytes)?;
        let mut head = Vec::new();
        let mut position = 0;
        for splice in &self.splices {
            head.extend(edited_head.get(position..splice.at)?);
            head.extend(splice.replaced()?);
            position = splice.at.checked_add(splice.length)?;
        }
        head.extend(edited_head.get(position..)?);
        let is_exact = FileVersion::new(&head, tail.len()) == *self.before.as_ref()?;
        is_exact.then_some(Restored { head, tail })
    }
}
