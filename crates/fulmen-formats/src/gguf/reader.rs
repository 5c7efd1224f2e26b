use std::ops::Range;
use std::path::Path;

use indexmap::IndexMap;

use super::{DEFAULT_ALIGNMENT, Gguf, MAGIC, Metadata, TYPE_IDS, VERSION, Value};
use crate::tensor::value_count;
use crate::{Encoding, FormatError, SharedBytes, StoredTensor};

const MAX_ENTRIES: usize = 1 << 16;
/// Over all of a file's arrays; a vocabulary of 262,144 tokens with its merges needs about 1.3 million.
const MAX_ARRAY_VALUES: usize = 1 << 24;
const MAX_STRING_BYTES: usize = 64 << 20;
const MAX_DIMENSIONS: usize = 4;

/// ggml's names for the tensor types that users are likely to hold and Fulmen does not read.
const OTHER_TYPES: [(u32, &str); 9] = [
    (2, "Q4_0"),
    (3, "Q4_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (19, "IQ1_S"),
    (23, "IQ4_XS"),
    (29, "IQ1_M"),
];

struct Entry {
    name: String,
    encoding: Encoding,
    shape: Vec<usize>,
    /// Relative to the start of the data section.
    bytes: Range<usize>,
}

impl Gguf {
    /// Maps and validates a file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        Self::parse(path, SharedBytes::map(path)?)
    }

    pub(super) fn parse(path: &Path, bytes: SharedBytes) -> Result<Self, FormatError> {
        let mut cursor = Cursor::new(path, &bytes);
        let Head {
            metadata,
            tensor_count,
            alignment,
            ..
        } = cursor.head()?;
        let mut entries = (0..tensor_count)
            .map(|_| cursor.entry(alignment))
            .collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(|entry| (entry.bytes.start, entry.bytes.end));
        if let Some([first, second]) = entries
            .array_windows()
            .find(|[a, b]| a.bytes.end > b.bytes.start)
        {
            return Err(cursor.damaged(format!(
                "tensor {} overlaps tensor {}",
                first.name, second.name
            )));
        }
        let data_start = cursor.at.next_multiple_of(alignment);
        cursor.require(
            entries
                .last()
                .map_or(0, |last| data_start.saturating_add(last.bytes.end)),
        )?;

        let mut tensors = IndexMap::new();
        for Entry {
            name,
            encoding,
            shape,
            bytes: range,
        } in entries
        {
            let data = bytes.slice(data_start + range.start..data_start + range.end);
            if tensors
                .insert(name.clone(), StoredTensor::new(encoding, shape, data))
                .is_some()
            {
                return Err(cursor.damaged(format!("tensor {name} appears twice")));
            }
        }
        Ok(Self { metadata, tensors })
    }
}

/// What stands before the list of tensors.
pub(super) struct Head {
    pub metadata: Metadata,
    pub spans: Vec<Range<usize>>,
    pub tensor_count: usize,
    pub alignment: usize,
}

pub(super) struct Cursor<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    pub at: usize,
    array_values_left: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(path: &'a Path, bytes: &'a [u8]) -> Self {
        Self {
            path,
            bytes,
            at: 0,
            array_values_left: MAX_ARRAY_VALUES,
        }
    }

    pub fn head(&mut self) -> Result<Head, FormatError> {
        if self.array()? != *MAGIC {
            return Err(self.invalid("not a GGUF file; pass a .gguf file or a model's folder"));
        }
        // Version 2 has the same layout.
        let version = u32::from_le_bytes(self.array()?);
        if !(2..=VERSION).contains(&version) {
            return Err(self.invalid(format!(
                "GGUF version {version} is not supported; convert the model again"
            )));
        }
        let (tensor_count, key_count) = (
            self.len("tensors", MAX_ENTRIES)?,
            self.len("keys", MAX_ENTRIES)?,
        );

        let (mut metadata, mut spans) = (Metadata::default(), Vec::new());
        for _ in 0..key_count {
            let (start, key) = (self.at, self.string()?);
            let kind = u32::from_le_bytes(self.array()?);
            if metadata.0.insert(key.clone(), self.value(kind)?).is_some() {
                return Err(self.damaged(format!("key {key} appears twice")));
            }
            spans.push(start..self.at);
        }
        let alignment = metadata
            .optional("general.alignment")
            .map_err(|reason| self.damaged(reason))?;
        let alignment: usize = alignment.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(self.damaged(format!(
                "general.alignment is {alignment}, which is no power of two"
            )));
        }

        Ok(Head {
            metadata,
            spans,
            tensor_count,
            alignment,
        })
    }

    fn invalid(&self, reason: impl ToString) -> FormatError {
        FormatError::invalid(self.path, reason)
    }

    fn damaged(&self, reason: impl ToString) -> FormatError {
        FormatError::damaged(self.path, reason)
    }

    pub fn require(&self, needed: usize) -> Result<(), FormatError> {
        let found = self.bytes.len();
        if needed > found {
            return Err(FormatError::CutOff {
                path: self.path.into(),
                found: found as u64,
                needed: needed as u64,
            });
        }
        Ok(())
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], FormatError> {
        self.require(self.at + length)?;
        self.at += length;
        Ok(&self.bytes[self.at - length..self.at])
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn size(&mut self) -> Result<usize, FormatError> {
        Ok(usize::try_from(u64::from_le_bytes(self.array()?)).unwrap_or(usize::MAX))
    }

    fn len(&mut self, what: &str, limit: usize) -> Result<usize, FormatError> {
        match self.size()? {
            length if length <= limit => Ok(length),
            length => Err(self.damaged(format!(
                "the header claims {length} {what}, over the limit of {limit}"
            ))),
        }
    }

    fn string(&mut self) -> Result<String, FormatError> {
        let length = self.len("bytes in a string", MAX_STRING_BYTES)?;
        let text = str::from_utf8(self.take(length)?);
        text.map(str::to_owned)
            .map_err(|_| self.damaged(format!("the string before byte {} is not UTF-8", self.at)))
    }

    fn value(&mut self, kind: u32) -> Result<Value, FormatError> {
        Ok(match kind {
            0 => Value::U32(u8::from_le_bytes(self.array()?).into()),
            1 => Value::I32(i8::from_le_bytes(self.array()?).into()),
            2 => Value::U32(u16::from_le_bytes(self.array()?).into()),
            3 => Value::I32(i16::from_le_bytes(self.array()?).into()),
            4 => Value::U32(u32::from_le_bytes(self.array()?)),
            5 => Value::I32(i32::from_le_bytes(self.array()?)),
            6 => Value::F32(f32::from_le_bytes(self.array()?)),
            7 => Value::Bool(self.array()? != [0]),
            8 => Value::String(self.string()?),
            9 => {
                let inner = u32::from_le_bytes(self.array()?);
                if inner == kind {
                    return Err(
                        self.damaged("the metadata has nested arrays, which llama.cpp refuses too")
                    );
                }
                let length = self.len("array values", self.array_values_left)?;
                self.array_values_left -= length;
                Value::Array(
                    (0..length)
                        .map(|_| self.value(inner))
                        .collect::<Result<_, _>>()?,
                )
            }
            10 => Value::U64(u64::from_le_bytes(self.array()?)),
            11 => Value::I64(i64::from_le_bytes(self.array()?)),
            12 => Value::F64(f64::from_le_bytes(self.array()?)),
            _ => {
                return Err(self.damaged(format!("the metadata has the unknown value type {kind}")));
            }
        })
    }

    /// A tensor's name, shape, type and offset, unchecked.
    pub fn listed_tensor(&mut self) -> Result<(String, Vec<usize>, u32, usize), FormatError> {
        let name = self.string()?;
        let rank = u32::from_le_bytes(self.array()?) as usize;
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(self.damaged(format!("tensor {name} has {rank} dimensions")));
        }
        let mut shape = (0..rank)
            .map(|_| self.size())
            .collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let id = u32::from_le_bytes(self.array()?);
        let start = self.size()?;
        Ok((name, shape, id, start))
    }

    fn entry(&mut self, alignment: usize) -> Result<Entry, FormatError> {
        let (name, shape, id, start) = self.listed_tensor()?;
        let Some(&(encoding, _)) = TYPE_IDS.iter().find(|(_, known)| *known == id) else {
            let known = OTHER_TYPES.iter().find(|(other, _)| *other == id);
            let kind = known.map_or(format!("number {id}"), |(_, kind)| (*kind).to_owned());
            let readable = TYPE_IDS
                .map(|(encoding, _)| encoding.to_string())
                .join(", ");
            return Err(self.invalid(format!(
                "tensor {name} has type {kind}; use a file, such as Q4_K_M, whose types are among {readable}"
            )));
        };
        let end = value_count(&shape)
            .filter(|_| shape[shape.len() - 1].is_multiple_of(encoding.block_values()))
            .and_then(|count| encoding.byte_len(count)?.checked_add(start))
            .ok_or_else(|| {
                self.damaged(format!(
                    "tensor {name} has the impossible shape {shape:?} in {encoding}"
                ))
            })?;
        if !start.is_multiple_of(alignment) {
            return Err(self.damaged(format!("tensor {name} is not aligned to {alignment} bytes")));
        }
        Ok(Entry {
            name,
            encoding,
            shape,
            bytes: start..end,
        })
    }
}
