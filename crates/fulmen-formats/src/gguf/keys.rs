//! Edits a GGUF file's metadata, and copies every other byte. It works for any tensor type,
//! including those that Fulmen cannot read.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use super::header::HeaderReader;
use super::value::{Metadata, Value};
use super::writer::put_key;
use crate::error::FormatError;
use crate::mapping::SharedBytes;

/// The number of keys is stored after the magic, the version and the number of tensors.
const KEY_COUNT_OFFSET: usize = 16;

/// A GGUF file that can be written again with other metadata.
pub struct KeyEditor {
    /// The metadata as it is in the file.
    pub metadata: Metadata,
    bytes: SharedBytes,
    /// For each key, the bytes of the file that hold it and its value.
    key_spans: Vec<Range<usize>>,
    /// The bytes of the file that describe the tensors.
    tensor_infos: Range<usize>,
    alignment: usize,
}

impl KeyEditor {
    /// Maps a file and reads its header.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        SharedBytes::map_and_parse(path, |bytes| Self::parse(path, bytes))
    }

    fn parse(path: &Path, bytes: SharedBytes) -> Result<Self, FormatError> {
        let mut reader = HeaderReader::new(path, &bytes);
        let section = reader.read_metadata_section()?;
        let infos_start = reader.position;
        for _ in 0..section.tensor_count {
            reader.read_tensor_info()?;
        }
        let infos_end = reader.position;
        let data_start = infos_end.checked_next_multiple_of(section.alignment);
        reader.require_file_len(data_start.unwrap_or(usize::MAX))?;
        Ok(Self {
            metadata: section.metadata,
            bytes,
            key_spans: section.key_spans,
            tensor_infos: infos_start..infos_end,
            alignment: section.alignment,
        })
    }

    /// Writes the file with `new_metadata`. A key whose value is unchanged keeps its exact bytes,
    /// and new keys come last.
    pub fn write(&self, new_metadata: &Metadata, out: &mut dyn Write) -> io::Result<()> {
        let mut header = self.bytes[..KEY_COUNT_OFFSET].to_vec();
        header.extend((new_metadata.0.len() as u64).to_le_bytes());
        for ((key, old), span) in self.metadata.0.iter().zip(&self.key_spans) {
            match new_metadata.0.get(key) {
                Some(new) if is_unchanged(old, new) => header.extend(&self.bytes[span.clone()]),
                Some(new) => put_key(&mut header, key, new),
                None => {}
            }
        }
        for (key, value) in &new_metadata.0 {
            if !self.metadata.0.contains_key(key) {
                put_key(&mut header, key, value);
            }
        }
        header.extend(&self.bytes[self.tensor_infos.clone()]);
        header.resize(header.len().next_multiple_of(self.alignment), 0);
        out.write_all(&header)?;
        let data_start = self.tensor_infos.end.next_multiple_of(self.alignment);
        let outcome = out.write_all(&self.bytes[data_start..]);
        self.bytes.check().map_err(io::Error::other)?;
        outcome
    }
}

/// Like `==`, except that a NaN equals a NaN, which comparing the printed values achieves.
fn is_unchanged(old: &Value, new: &Value) -> bool {
    new == old || format!("{new:?}") == format!("{old:?}")
}
