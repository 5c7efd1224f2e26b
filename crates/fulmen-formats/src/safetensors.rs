//! Safetensors files: mapped for reading, and written one tensor at a time.

use std::io::{self, Write};
use std::path::Path;

use indexmap::IndexMap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, json};

use crate::tensor::value_count;
use crate::{Encoding, FormatError, SharedBytes, StoredTensor, TensorHeader, write_atomically};

/// The format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(Dtype, Encoding); 4] = [
    (Dtype::F32, Encoding::F32),
    (Dtype::F16, Encoding::F16),
    (Dtype::BF16, Encoding::BF16),
    (Dtype::F8_E4M3, Encoding::F8_E4M3),
];

/// Maps the file and returns its tensors in stored order.
pub fn open(path: &Path) -> Result<IndexMap<String, StoredTensor>, FormatError> {
    let bytes = SharedBytes::map(path)?;
    let (header_len, metadata) = SafeTensors::read_metadata(&bytes).map_err(|error| {
        let found = bytes.len() as u64;
        match promised_len(&bytes) {
            _ if bytes.starts_with(b"version https://git-lfs") => FormatError::invalid(
                path,
                "this is a Git LFS pointer, not the weights; run `git lfs pull`",
            ),
            Some(needed) if needed > found => FormatError::CutOff {
                path: path.into(),
                found,
                needed,
            },
            _ => FormatError::damaged(path, format!("not a valid safetensors file: {error}")),
        }
    })?;
    let data = bytes.slice(8 + header_len..bytes.len());
    let mut tensors = IndexMap::new();
    for name in metadata.offset_keys() {
        let info = metadata.info(&name).expect("the key came from this header");
        let Some(&(_, encoding)) = DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype) else {
            let reason = format!(
                "tensor {name} is {}; use a checkpoint in F32, F16, BF16 or FP8 (E4M3)",
                info.dtype
            );
            return Err(FormatError::invalid(path, reason));
        };
        if value_count(&info.shape).is_none() {
            let reason = format!("tensor {name} has the impossible shape {:?}", info.shape);
            return Err(FormatError::damaged(path, reason));
        }
        let (start, end) = info.data_offsets;
        tensors.insert(
            name,
            StoredTensor::new(encoding, info.shape.clone(), data.slice(start..end)),
        );
    }
    Ok(tensors)
}

/// The least size that the surviving part of a file promises.
fn promised_len(bytes: &[u8]) -> Option<u64> {
    let Some((length, rest)) = bytes.split_first_chunk::<8>() else {
        return Some(8);
    };
    let header_len =
        Some(u64::from_le_bytes(*length)).filter(|&length| length <= MAX_HEADER_BYTES)?;
    let data_len = match rest.get(..header_len as usize) {
        Some(header) => serde_json::from_slice::<Metadata>(header).ok()?.data_len() as u64,
        None => 0,
    };
    data_len.checked_add(8 + header_len)
}

/// Writes a file of the given float tensors. `write_data` is called with each index in turn, so only
/// one tensor needs to be in memory.
pub fn write(
    path: &Path,
    tensors: &[TensorHeader],
    mut write_data: impl FnMut(usize, &mut dyn Write) -> io::Result<()>,
) -> Result<(), FormatError> {
    write_atomically(path, |out| {
        out.write_all(&header(tensors))?;
        (0..tensors.len()).try_for_each(|index| write_data(index, out))
    })
}

/// The size of a file of these tensors.
pub fn file_len(tensors: &[TensorHeader]) -> usize {
    header(tensors).len() + tensors.iter().map(TensorHeader::byte_len).sum::<usize>()
}

fn header(tensors: &[TensorHeader]) -> Vec<u8> {
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!({"format": "pt"}))]);
    let mut end = 0;
    for tensor in tensors {
        let (dtype, _) = DTYPES
            .iter()
            .find(|(_, encoding)| *encoding == tensor.encoding)
            .expect("a float tensor");
        let start = end;
        end += tensor.byte_len();
        header.insert(
            tensor.name.clone(),
            json!({"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}),
        );
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_back_and_every_cut_is_named_as_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let header = TensorHeader {
            name: "w".into(),
            encoding: Encoding::BF16,
            shape: vec![2, 2],
        };
        let data = Encoding::BF16.encode(&[1.0, 2.0, 3.0, 4.0]);
        write(&path, &[header], |_, out| out.write_all(&data)).unwrap();
        assert_eq!(**open(&path).unwrap()["w"].bytes(), *data);

        let whole = std::fs::read(&path).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert!(
                matches!(open(&path), Err(FormatError::CutOff { .. })),
                "cut at {length}"
            );
        }
    }
}
