//! Parses a GGUF file's header, checking every length before it is used to allocate.

use std::ops::Range;
use std::path::Path;

use super::format::{DEFAULT_ALIGNMENT, MAGIC, VERSION, value_type};
use super::value::{Metadata, Value};
use crate::error::{FormatError, GgufError};

/// Version 2 has the same layout as version 3.
const OLDEST_VERSION: u32 = 2;
/// The most keys, and the most tensors, in a file.
const MAX_ENTRIES: usize = 1 << 16;
/// The most values in all of a file's arrays together. A vocabulary of 262,144 tokens with its
/// merges needs about 1.3 million.
const MAX_ARRAY_VALUES: usize = 1 << 24;
const MAX_STRING_BYTES: usize = 64 << 20;
const MAX_DIMENSIONS: usize = 4;

/// The part of the header that comes before the tensor infos.
pub struct MetadataSection {
    pub metadata: Metadata,
    /// For each key, the bytes of the file that hold it and its value.
    pub key_spans: Vec<Range<usize>>,
    pub tensor_count: usize,
    pub alignment: usize,
}

/// A tensor as the header describes it. Its type, size and offset have not been checked.
pub struct RawTensorInfo {
    pub name: String,
    /// Outermost dimension first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub ggml_type: u32,
    /// The offset from the start of the data section.
    pub offset: usize,
}

/// Reads the fields of a header one after another.
pub struct HeaderReader<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    pub position: usize,
    array_values_left: usize,
}

impl<'a> HeaderReader<'a> {
    pub fn new(path: &'a Path, bytes: &'a [u8]) -> Self {
        Self {
            path,
            bytes,
            position: 0,
            array_values_left: MAX_ARRAY_VALUES,
        }
    }

    /// Reads from the start of the file up to the first tensor info.
    pub fn read_metadata_section(&mut self) -> Result<MetadataSection, FormatError> {
        if self.read_array()? != *MAGIC {
            return Err(self.error(GgufError::WrongMagic));
        }
        let version = self.read_u32()?;
        if !(OLDEST_VERSION..=VERSION).contains(&version) {
            return Err(self.error(GgufError::UnsupportedVersion { version }));
        }
        let tensor_count = self.read_count("tensors", MAX_ENTRIES)?;
        let key_count = self.read_count("keys", MAX_ENTRIES)?;

        let mut metadata = Metadata::default();
        let mut key_spans = Vec::new();
        for _ in 0..key_count {
            let start = self.position;
            let key = self.read_string()?;
            let type_id = self.read_u32()?;
            let value = self.read_value(type_id)?;
            if metadata.0.insert(key.clone(), value).is_some() {
                return Err(self.error(GgufError::DuplicateKey { key }));
            }
            key_spans.push(start..self.position);
        }

        let alignment = metadata
            .optional::<usize>("general.alignment")
            .map_err(|cause| self.error(GgufError::Metadata { cause }))?
            .unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(self.error(GgufError::InvalidAlignment { alignment }));
        }
        Ok(MetadataSection {
            metadata,
            key_spans,
            tensor_count,
            alignment,
        })
    }

    pub fn read_tensor_info(&mut self) -> Result<RawTensorInfo, FormatError> {
        let name = self.read_string()?;
        let rank = self.read_u32()? as usize;
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(self.error(GgufError::InvalidRank { name, rank }));
        }
        let mut shape = Vec::with_capacity(rank);
        for _ in 0..rank {
            shape.push(self.read_size()?);
        }
        shape.reverse();
        let ggml_type = self.read_u32()?;
        let offset = self.read_size()?;
        Ok(RawTensorInfo {
            name,
            shape,
            ggml_type,
            offset,
        })
    }

    /// Adds the file's path to `cause`.
    pub fn error(&self, cause: GgufError) -> FormatError {
        FormatError::Gguf {
            path: self.path.into(),
            cause: Box::new(cause),
        }
    }

    /// Fails if the file has fewer than `needed` bytes.
    pub fn require_file_len(&self, needed: usize) -> Result<(), FormatError> {
        if needed > self.bytes.len() {
            return Err(FormatError::CutOff {
                path: self.path.into(),
                found: self.bytes.len() as u64,
                needed: needed as u64,
            });
        }
        Ok(())
    }

    fn read_bytes(&mut self, length: usize) -> Result<&'a [u8], FormatError> {
        let start = self.position;
        self.require_file_len(start + length)?;
        self.position += length;
        Ok(&self.bytes[start..self.position])
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        Ok(self.read_bytes(N)?.try_into().expect("N bytes were read"))
    }

    fn read_u32(&mut self) -> Result<u32, FormatError> {
        Ok(u32::from_le_bytes(self.read_array()?))
    }

    /// Reads a `u64`. One that does not fit a `usize` saturates, and so fails every later check.
    fn read_size(&mut self) -> Result<usize, FormatError> {
        let size = u64::from_le_bytes(self.read_array()?);
        Ok(usize::try_from(size).unwrap_or(usize::MAX))
    }

    /// Reads a count of at most `limit`. `what` names the counted things in the error.
    fn read_count(&mut self, what: &'static str, limit: usize) -> Result<usize, FormatError> {
        let count = self.read_size()?;
        if count > limit {
            return Err(self.error(GgufError::OverLimit { what, count, limit }));
        }
        Ok(count)
    }

    fn read_string(&mut self) -> Result<String, FormatError> {
        let length = self.read_count("bytes in a string", MAX_STRING_BYTES)?;
        match str::from_utf8(self.read_bytes(length)?) {
            Ok(text) => Ok(text.to_owned()),
            Err(_) => Err(self.error(GgufError::InvalidUtf8 {
                end_offset: self.position,
            })),
        }
    }

    fn read_value(&mut self, type_id: u32) -> Result<Value, FormatError> {
        Ok(match type_id {
            value_type::UINT8 => Value::U32(u8::from_le_bytes(self.read_array()?).into()),
            value_type::INT8 => Value::I32(i8::from_le_bytes(self.read_array()?).into()),
            value_type::UINT16 => Value::U32(u16::from_le_bytes(self.read_array()?).into()),
            value_type::INT16 => Value::I32(i16::from_le_bytes(self.read_array()?).into()),
            value_type::UINT32 => Value::U32(self.read_u32()?),
            value_type::INT32 => Value::I32(i32::from_le_bytes(self.read_array()?)),
            value_type::UINT64 => Value::U64(u64::from_le_bytes(self.read_array()?)),
            value_type::INT64 => Value::I64(i64::from_le_bytes(self.read_array()?)),
            value_type::FLOAT32 => Value::F32(f32::from_le_bytes(self.read_array()?)),
            value_type::FLOAT64 => Value::F64(f64::from_le_bytes(self.read_array()?)),
            value_type::BOOL => Value::Bool(u8::from_le_bytes(self.read_array()?) != 0),
            value_type::STRING => Value::String(self.read_string()?),
            value_type::ARRAY => Value::Array(self.read_array_elements()?),
            _ => return Err(self.error(GgufError::UnknownValueType { type_id })),
        })
    }

    fn read_array_elements(&mut self) -> Result<Vec<Value>, FormatError> {
        let element_type = self.read_u32()?;
        if element_type == value_type::ARRAY {
            return Err(self.error(GgufError::NestedArray));
        }
        let length = self.read_count("array values", self.array_values_left)?;
        self.array_values_left -= length;
        (0..length).map(|_| self.read_value(element_type)).collect()
    }
}
