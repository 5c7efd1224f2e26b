//! Safetensors files: mapped for reading, and written one tensor at a time.

use std::io::{self, Write};
use std::path::Path;

use indexmap::IndexMap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::{Map, json};

use crate::tensor::checked_element_count;
use crate::{
    Encoding, FormatError, SafetensorsFileError, SharedBytes, StoredTensor, TensorHeader,
    write_atomically,
};

/// The format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file starts with the length of its header, as a little-endian `u64`.
const LENGTH_PREFIX_BYTES: usize = 8;

const DTYPES: [(Dtype, Encoding); 4] = [
    (Dtype::F32, Encoding::F32),
    (Dtype::F16, Encoding::F16),
    (Dtype::BF16, Encoding::BF16),
    (Dtype::F8_E4M3, Encoding::F8_E4M3),
];

/// Maps the file and returns its tensors in stored order.
pub fn open(path: &Path) -> Result<IndexMap<String, StoredTensor>, FormatError> {
    SharedBytes::map_and_parse(path, |bytes| parse(path, bytes))
}

fn parse(path: &Path, bytes: SharedBytes) -> Result<IndexMap<String, StoredTensor>, FormatError> {
    let (header_len, metadata) = SafeTensors::read_metadata(&bytes)
        .map_err(|cause| explain_header_error(path, &bytes, cause))?;
    let data = bytes.slice(LENGTH_PREFIX_BYTES + header_len..bytes.len());
    let mut tensors = IndexMap::new();
    for name in metadata.offset_keys() {
        let info = metadata.info(&name).expect("the key came from this header");
        let Some(&(_, encoding)) = DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype) else {
            let cause = SafetensorsFileError::UnsupportedDtype {
                name,
                dtype: info.dtype,
            };
            return Err(FormatError::safetensors(path, cause));
        };
        if checked_element_count(&info.shape).is_none() {
            let cause = SafetensorsFileError::InvalidShape {
                name,
                shape: info.shape.clone(),
            };
            return Err(FormatError::safetensors(path, cause));
        }
        let (start, end) = info.data_offsets;
        tensors.insert(
            name,
            StoredTensor::new(encoding, info.shape.clone(), data.slice(start..end)),
        );
    }
    Ok(tensors)
}

/// Recognizes the two common reasons for an unreadable header: a Git LFS pointer in place of the
/// file, and an incomplete download.
fn explain_header_error(path: &Path, bytes: &[u8], cause: SafeTensorError) -> FormatError {
    if bytes.starts_with(b"version https://git-lfs") {
        return FormatError::safetensors(path, SafetensorsFileError::GitLfsPointer);
    }
    let found = bytes.len() as u64;
    match declared_file_len(bytes) {
        Some(needed) if needed > found => FormatError::CutOff {
            path: path.into(),
            found,
            needed,
        },
        _ => FormatError::safetensors(path, SafetensorsFileError::InvalidHeader { cause }),
    }
}

/// The least size that a file must have, judging by `bytes`, which may be only its start.
/// Returns `None` if they are not the start of a safetensors file.
fn declared_file_len(bytes: &[u8]) -> Option<u64> {
    let Some((prefix, rest)) = bytes.split_first_chunk::<LENGTH_PREFIX_BYTES>() else {
        return Some(LENGTH_PREFIX_BYTES as u64);
    };
    let header_len = u64::from_le_bytes(*prefix);
    if header_len > MAX_HEADER_BYTES {
        return None;
    }
    let data_len = match rest.get(..header_len as usize) {
        Some(header) => serde_json::from_slice::<Metadata>(header).ok()?.data_len() as u64,
        None => 0,
    };
    data_len.checked_add(LENGTH_PREFIX_BYTES as u64 + header_len)
}

/// Writes a file of the given float tensors. `write_data` is called with each index in turn, so
/// only one tensor needs to be in memory.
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

/// The length prefix and the JSON header, padded with spaces so that the data is 8-byte aligned.
fn header(tensors: &[TensorHeader]) -> Vec<u8> {
    let mut header = Map::new();
    header.insert("__metadata__".to_owned(), json!({"format": "pt"}));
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
    fn a_file_reads_back_only_at_its_full_length() {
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
