//! Changing some keys of a file, and copying every other byte. It needs no knowledge of the tensors' types.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use super::reader::Cursor;
use super::{Metadata, writer};
use crate::{FormatError, SharedBytes};

/// After the magic, the version and the number of tensors.
const KEY_COUNT_AT: usize = 16;

/// A file whose keys can be changed.
pub struct KeyEditor {
    /// The keys as they are in the file.
    pub metadata: Metadata,
    bytes: SharedBytes,
    /// Where each key stands with its value.
    spans: Vec<Range<usize>>,
    tensor_list: Range<usize>,
    alignment: usize,
}

impl KeyEditor {
    /// Maps a file and reads its header.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let bytes = SharedBytes::map(path)?;
        let mut cursor = Cursor::new(path, &bytes);
        let head = cursor.head()?;
        let start = cursor.at;
        (0..head.tensor_count).try_for_each(|_| cursor.listed_tensor().map(drop))?;
        cursor.require(
            cursor
                .at
                .checked_next_multiple_of(head.alignment)
                .unwrap_or(usize::MAX),
        )?;
        Ok(Self {
            metadata: head.metadata,
            spans: head.spans,
            tensor_list: start..cursor.at,
            alignment: head.alignment,
            bytes,
        })
    }

    /// Writes the file with the `wanted` keys. One whose value is unchanged keeps its bytes, and new ones come last.
    pub fn write(&self, wanted: &Metadata, out: &mut dyn Write) -> io::Result<()> {
        let mut header = self.bytes[..KEY_COUNT_AT].to_vec();
        header.extend((wanted.0.len() as u64).to_le_bytes());
        for ((key, old), span) in self.metadata.0.iter().zip(&self.spans) {
            // By spelling, as a NaN equals nothing.
            match wanted.0.get(key) {
                Some(new) if new == old || format!("{new:?}") == format!("{old:?}") => {
                    header.extend(&self.bytes[span.clone()])
                }
                Some(new) => writer::put_key(&mut header, key, new),
                None => {}
            }
        }
        let added = wanted
            .0
            .iter()
            .filter(|(key, _)| !self.metadata.0.contains_key(*key));
        added.for_each(|(key, value)| writer::put_key(&mut header, key, value));
        header.extend(&self.bytes[self.tensor_list.clone()]);
        header.resize(header.len().next_multiple_of(self.alignment), 0);
        out.write_all(&header)?;
        out.write_all(&self.bytes[self.tensor_list.end.next_multiple_of(self.alignment)..])
    }
}
