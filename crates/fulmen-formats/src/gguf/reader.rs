//! Opens a GGUF file, and validates its tensors before any of them can be used.

use std::ops::Range;
use std::path::Path;

use indexmap::IndexMap;

use super::format::GGML_TYPE_IDS;
use super::header::{HeaderReader, RawTensorInfo};
use super::value::Metadata;
use crate::encoding::Encoding;
use crate::error::{FormatError, GgufError};
use crate::mapping::SharedBytes;
use crate::tensor::{StoredTensor, checked_element_count};

/// The ids and names of the ggml types that Fulmen does not read, for the error message.
const UNSUPPORTED_GGML_TYPES: [(u32, &str); 21] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (19, "IQ1_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

/// An opened file, with every tensor checked to lie inside it and to overlap no other.
#[derive(Clone, Debug)]
pub struct Gguf {
    /// The key-value pairs of the header.
    pub metadata: Metadata,
    /// The tensors by name, in the order of their data.
    pub tensors: IndexMap<String, StoredTensor>,
}

/// A tensor whose type, shape and alignment have been checked.
struct CheckedTensorInfo {
    name: String,
    encoding: Encoding,
    shape: Vec<usize>,
    /// The tensor's bytes, relative to the start of the data section.
    range: Range<usize>,
}

impl Gguf {
    /// Maps and validates a file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        SharedBytes::map_and_parse(path, |bytes| Self::parse(path, bytes))
    }

    pub(crate) fn parse(path: &Path, bytes: SharedBytes) -> Result<Self, FormatError> {
        let mut reader = HeaderReader::new(path, &bytes);
        let section = reader.read_metadata_section()?;
        let mut infos = Vec::new();
        for _ in 0..section.tensor_count {
            let raw = reader.read_tensor_info()?;
            let info = check_tensor(raw, section.alignment).map_err(|cause| reader.error(cause))?;
            infos.push(info);
        }

        infos.sort_by_key(|info| (info.range.start, info.range.end));
        for [first, second] in infos.array_windows::<2>() {
            if first.range.end > second.range.start {
                return Err(reader.error(GgufError::OverlappingTensors {
                    first: first.name.clone(),
                    second: second.name.clone(),
                }));
            }
        }
        let data_start = reader.position.next_multiple_of(section.alignment);
        if let Some(last) = infos.last() {
            reader.require_file_len(data_start.saturating_add(last.range.end))?;
        }

        let mut tensors = IndexMap::new();
        for info in infos {
            if tensors.contains_key(&info.name) {
                return Err(reader.error(GgufError::DuplicateTensor { name: info.name }));
            }
            let data = bytes.slice(data_start + info.range.start..data_start + info.range.end);
            tensors.insert(
                info.name,
                StoredTensor::new(info.encoding, info.shape, data),
            );
        }
        Ok(Self {
            metadata: section.metadata,
            tensors,
        })
    }
}

fn check_tensor(raw: RawTensorInfo, alignment: usize) -> Result<CheckedTensorInfo, GgufError> {
    let RawTensorInfo {
        name,
        shape,
        ggml_type,
        offset,
    } = raw;
    let Some(&(encoding, _)) = GGML_TYPE_IDS.iter().find(|(_, id)| *id == ggml_type) else {
        return Err(GgufError::UnsupportedTensorType {
            name,
            ggml_type: unsupported_type_name(ggml_type),
            supported: GGML_TYPE_IDS.map(|(encoding, _)| encoding).to_vec(),
        });
    };
    let Some(end) = data_end(&shape, encoding, offset) else {
        return Err(GgufError::InvalidShape {
            name,
            shape,
            encoding,
        });
    };
    if !offset.is_multiple_of(alignment) {
        return Err(GgufError::MisalignedTensor { name, alignment });
    }
    Ok(CheckedTensorInfo {
        name,
        encoding,
        shape,
        range: offset..end,
    })
}

/// The offset just past a tensor's data, or `None` if a row is not whole blocks or on overflow.
fn data_end(shape: &[usize], encoding: Encoding, offset: usize) -> Option<usize> {
    let row_len = *shape.last()?;
    if !row_len.is_multiple_of(encoding.block_values()) {
        return None;
    }
    let byte_len = encoding.byte_len(checked_element_count(shape)?)?;
    offset.checked_add(byte_len)
}

fn unsupported_type_name(ggml_type: u32) -> String {
    match UNSUPPORTED_GGML_TYPES
        .iter()
        .find(|(id, _)| *id == ggml_type)
    {
        Some(&(_, name)) => name.to_owned(),
        None => format!("number {ggml_type}"),
    }
}
