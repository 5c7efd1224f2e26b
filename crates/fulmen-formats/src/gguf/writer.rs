use std::io::{self, Write};
use std::path::Path;

use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, TYPE_IDS, VERSION, Value};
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

/// The size of a file's keys and tensor list.
pub fn header_len(metadata: &Metadata, tensors: &[TensorHeader]) -> usize {
    header(metadata, tensors)
        .len()
        .next_multiple_of(DEFAULT_ALIGNMENT)
}

/// What a tensor adds to a file after the header.
pub fn data_len(tensor: &TensorHeader) -> usize {
    tensor.byte_len().next_multiple_of(DEFAULT_ALIGNMENT)
}

fn header(metadata: &Metadata, tensors: &[TensorHeader]) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend(VERSION.to_le_bytes());
    put_len(&mut header, tensors.len());
    put_len(&mut header, metadata.0.len());
    metadata
        .0
        .iter()
        .for_each(|(key, value)| put_key(&mut header, key, value));
    let mut offset = 0;
    for tensor in tensors {
        put_string(&mut header, &tensor.name);
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor
            .shape
            .iter()
            .rev()
            .for_each(|&dimension| put_len(&mut header, dimension));
        let (_, id) = TYPE_IDS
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
    out.extend(value_type(value).to_le_bytes());
    put_value(out, value);
}

fn value_type(value: &Value) -> u32 {
    match value {
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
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
            out.extend(
                value_type(values.first().unwrap_or(&Value::String(String::new()))).to_le_bytes(),
            );
            put_len(out, values.len());
            values.iter().for_each(|value| put_value(out, value));
        }
    }
}
