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
use crate::reversal::{FileVersion, Reversal, Splice};

/// The number of keys is stored after the magic, the version and the number of tensors.
const KEY_COUNT: Range<usize> = 16..24;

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
        out.write_all(&self.edit_header(new_metadata).bytes)?;
        let outcome = out.write_all(&self.bytes[self.data_start()..]);
        self.bytes.check().map_err(io::Error::other)?;
        outcome
    }

    /// The way back from the file that [`write`](Self::write) writes to this one.
    pub fn reversal(&self, new_metadata: &Metadata) -> Reversal {
        let header = self.edit_header(new_metadata);
        let (old_header, data) = self.bytes.split_at(self.data_start());
        Reversal {
            before: Some(FileVersion::new(old_header, data.len())),
            after: FileVersion::new(&header.bytes, data.len()),
            splices: header.splices,
        }
    }

    fn data_start(&self) -> usize {
        self.tensor_infos.end.next_multiple_of(self.alignment)
    }

    fn edit_header(&self, new_metadata: &Metadata) -> EditedHeader {
        let mut header = EditedHeader {
            bytes: self.bytes[..KEY_COUNT.start].to_vec(),
            splices: Vec::new(),
        };
        let key_count = new_metadata.0.len() as u64;
        header.put(&key_count.to_le_bytes(), &self.bytes[KEY_COUNT]);

        for ((key, old), span) in self.metadata.0.iter().zip(&self.key_spans) {
            let old_bytes = &self.bytes[span.clone()];
            match new_metadata.0.get(key) {
                Some(new) if is_unchanged(old, new) => header.bytes.extend(old_bytes),
                Some(new) => header.put(&key_bytes(key, new), old_bytes),
                None => header.put(&[], old_bytes),
            }
        }
        for (key, value) in &new_metadata.0 {
            if !self.metadata.0.contains_key(key) {
                header.put(&key_bytes(key, value), &[]);
            }
        }
        header.bytes.extend(&self.bytes[self.tensor_infos.clone()]);

        let length = header.bytes.len();
        let padding = vec![0; length.next_multiple_of(self.alignment) - length];
        let old_padding = &self.bytes[self.tensor_infos.end..self.data_start()];
        header.put(&padding, old_padding);
        header
    }
}

/// A new header with its padding, and the places at which it differs from the old one.
struct EditedHeader {
    bytes: Vec<u8>,
    splices: Vec<Splice>,
}

impl EditedHeader {
    /// Appends `new`, which takes the place of the `old` bytes.
    fn put(&mut self, new: &[u8], old: &[u8]) {
        if new != old {
            let splice = Splice::new(self.bytes.len(), new.len(), old);
            self.splices.push(splice);
        }
        self.bytes.extend(new);
    }
}

fn key_bytes(key: &str, value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    put_key(&mut bytes, key, value);
    bytes
}

/// Like `==`, except that a NaN equals a NaN, which comparing the printed values achieves.
fn is_unchanged(old: &Value, new: &Value) -> bool {
    new == old || format!("{new:?}") == format!("{old:?}")
}
