//! Writes GGUF files, one tensor at a time.

use std::io::{self, Write};
use std::path::Path;

use super::format::{DEFAULT_ALIGNMENT, GGML_TYPE_IDS, MAGIC, VERSION, value_type};
use super::value::{Metadata, Value};
use crate::{FormatError, TensorHeader, write_atomically};

/// Writes a GGUF file. `write_data` is called with each tensor's index in turn, so only one tensor
/// needs to be in memory.
pub fn write(
    path: &Path,
    metadata: &Metadata,
    tensors: &[TensorHeader],
    mut write_data: impl FnMut(usize, &mut dyn Write) -> io::Result<()>,
) -> Result<(), FormatError> {
    let header = header(metadata, tensors);
    let padding = |length: usize| vec![0; length.next_multiple_of(DEFAULT_ALIGNMENT) - length];
    write_atomically(path, |out| {
        out.write_all(&header)?;
        out.write_all(&padding(header.len()))?;
        for (index, tensor) in tensors.iter().enumerate() {
            write_data(index, out)?;
            out.write_all(&padding(tensor.byte_len()))?;
        }
        Ok(())
    })
}

/// The size of a file's header, which holds the metadata and the tensor infos, with its padding.
pub fn header_len(metadata: &Metadata, tensors: &[TensorHeader]) -> usize {
    header(metadata, tensors)
        .len()
        .next_multiple_of(DEFAULT_ALIGNMENT)
}

/// The size of a tensor's data in the file, with its padding.
pub fn data_len(tensor: &TensorHeader) -> usize {
    tensor.byte_len().next_multiple_of(DEFAULT_ALIGNMENT)
}

fn header(metadata: &Metadata, tensors: &[TensorHeader]) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend(VERSION.to_le_bytes());
    put_len(&mut header, tensors.len());
    put_len(&mut header, metadata.0.len());
    for (key, value) in &metadata.0 {
        put_key(&mut header, key, value);
    }
    let mut offset = 0;
    for tensor in tensors {
        put_string(&mut header, &tensor.name);
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        // GGUF lists the innermost dimension first.
        for &dimension in tensor.shape.iter().rev() {
            put_len(&mut header, dimension);
        }
        let (_, id) = GGML_TYPE_IDS
            .iter()
            .find(|(known, _)| *known == tensor.encoding)
            .expect("a GGUF type");
        header.extend(id.to_le_bytes());
        put_len(&mut header, offset);
        offset += data_len(tensor);
    }
    header
}

pub(super) fn put_key(out: &mut Vec<u8>, key: &str, value: &Value) {
    put_string(out, key);
    out.extend(type_id(value).to_le_bytes());
    put_value(out, value);
}

fn type_id(value: &Value) -> u32 {
    match value {
        Value::U32(_) => value_type::UINT32,
        Value::I32(_) => value_type::INT32,
        Value::F32(_) => value_type::FLOAT32,
        Value::Bool(_) => value_type::BOOL,
        Value::String(_) => value_type::STRING,
        Value::Array(_) => value_type::ARRAY,
        Value::U64(_) => value_type::UINT64,
        Value::I64(_) => value_type::INT64,
        Value::F64(_) => value_type::FLOAT64,
    }
}

fn put_len(out: &mut Vec<u8>, length: usize) {
    out.extend((length as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_len(out, text.len());
    out.extend(text.as_bytes());
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U32(number) => out.extend(number.to_le_bytes()),
        Value::I32(number) => out.extend(number.to_le_bytes()),
        Value::U64(number) => out.extend(number.to_le_bytes()),
        Value::I64(number) => out.extend(number.to_le_bytes()),
        Value::F32(number) => out.extend(number.to_le_bytes()),
        Value::F64(number) => out.extend(number.to_le_bytes()),
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => put_string(out, text),
        Value::Array(values) => {
            // An empty array is written as an array of strings.
            let element_type = values.first().map_or(value_type::STRING, type_id);
            out.extend(element_type.to_le_bytes());
            put_len(out, values.len());
            for value in values {
                put_value(out, value);
            }
        }
    }
}
