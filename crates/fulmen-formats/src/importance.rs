//! llama.cpp's importance matrix (imatrix): for each weight matrix, the squared activations that
//! each of its input columns received. Quantization uses them to weight its rounding errors.

use std::path::Path;

use indexmap::IndexMap;

use crate::gguf::{self, Gguf, Metadata};
use crate::{Encoding, FormatError, ImportanceFileError, Matrix, SharedBytes, TensorHeader};

const SUMS_SUFFIX: &str = ".in_sum2";
const COUNTS_SUFFIX: &str = ".counts";
const DATA_HASH_KEY: &str = "fulmen.data_sha256";

/// The input statistics of one weight matrix, with its columns in GGUF's order.
#[derive(Clone, Debug, PartialEq)]
pub struct InputSquares {
    /// For each column, the sum of its squared inputs.
    pub sums: Vec<f32>,
    /// How many tokens were summed. A `.dat` file gives the number of forward passes instead.
    pub count: f32,
}

/// The content of an `imatrix` file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImportanceMatrix {
    /// The names of the data that it was collected on.
    pub datasets: Vec<String>,
    /// The hash of the rows that it was collected on, if Fulmen collected it.
    pub data_sha256: Option<String>,
    /// How many sequences were read.
    pub chunk_count: usize,
    /// The sequences' usual length in tokens.
    pub chunk_size: usize,
    /// The statistics of each weight matrix, by its GGUF name.
    pub matrices: IndexMap<String, InputSquares>,
}

impl ImportanceMatrix {
    /// Reads a file in the GGUF format, or in the older one that is often named `.dat`.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        SharedBytes::map_and_parse(path, |bytes| Self::parse(path, bytes))
    }

    fn parse(path: &Path, bytes: SharedBytes) -> Result<Self, FormatError> {
        let parsed = if bytes.starts_with(b"GGUF") {
            Self::from_gguf(&Gguf::parse(path, bytes)?)
        } else {
            Self::from_legacy(&bytes).ok_or(ImportanceFileError::UnknownFormat)
        };
        parsed
            .and_then(Self::validated)
            .map_err(|cause| FormatError::Importance {
                path: path.into(),
                cause: Box::new(cause),
            })
    }

    fn from_gguf(gguf: &Gguf) -> Result<Self, ImportanceFileError> {
        let mut matrices = IndexMap::new();
        for (tensor_name, sums) in &gguf.tensors {
            let Some(name) = tensor_name.strip_suffix(SUMS_SUFFIX) else {
                continue;
            };
            let count = gguf
                .tensors
                .get(&format!("{name}{COUNTS_SUFFIX}"))
                .filter(|counts| counts.shape().iter().all(|&size| size == 1))
                .ok_or_else(|| ImportanceFileError::MissingCount {
                    matrix: name.into(),
                })?;
            let squares = InputSquares {
                sums: Matrix::from(sums.clone()).to_f32(),
                count: Matrix::from(count.clone()).to_f32()[0],
            };
            matrices.insert(name.into(), squares);
        }
        let metadata = &gguf.metadata;
        Ok(Self {
            datasets: metadata.optional("imatrix.datasets")?.unwrap_or_default(),
            data_sha256: metadata.optional(DATA_HASH_KEY)?,
            chunk_count: metadata.optional("imatrix.chunk_count")?.unwrap_or(0),
            chunk_size: metadata.optional("imatrix.chunk_size")?.unwrap_or(0),
            matrices,
        })
    }

    /// Parses the `.dat` format: the number of entries, and then for each entry its name, its
    /// number of forward passes, and its sums. Anything after the entries is ignored.
    fn from_legacy(mut bytes: &[u8]) -> Option<Self> {
        /// Takes a little-endian `i32`, which must not be negative, off the front of `bytes`.
        fn take_count(bytes: &mut &[u8]) -> Option<usize> {
            let word: [u8; 4] = bytes.split_off(..4)?.try_into().ok()?;
            i32::from_le_bytes(word).try_into().ok()
        }

        let mut matrices = IndexMap::new();
        let entry_count = take_count(&mut bytes)?;
        for _ in 0..entry_count {
            let name_len = take_count(&mut bytes)?;
            let name = str::from_utf8(bytes.split_off(..name_len)?).ok()?;
            let pass_count = take_count(&mut bytes)?;
            let column_count = take_count(&mut bytes)?;
            let sum_bytes = bytes.split_off(..column_count.checked_mul(size_of::<f32>())?)?;
            let (words, _) = sum_bytes.as_chunks::<4>();
            let squares = InputSquares {
                sums: words.iter().copied().map(f32::from_le_bytes).collect(),
                count: pass_count.max(1) as f32,
            };
            matrices.insert(name.into(), squares);
        }
        Some(Self {
            matrices,
            ..Default::default()
        })
    }

    fn validated(self) -> Result<Self, ImportanceFileError> {
        if self.matrices.is_empty() {
            return Err(ImportanceFileError::Empty);
        }
        for (name, squares) in &self.matrices {
            for &value in squares.sums.iter().chain([&squares.count]) {
                if !(0.0..=f32::MAX).contains(&value) {
                    return Err(ImportanceFileError::InvalidValue {
                        matrix: name.clone(),
                        value,
                    });
                }
            }
        }
        Ok(self)
    }

    /// Writes the GGUF format, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        let mut metadata = Metadata::default();
        metadata.set("general.type", "imatrix");
        metadata.set("imatrix.datasets", self.datasets.clone());
        metadata.set("imatrix.chunk_count", self.chunk_count);
        metadata.set("imatrix.chunk_size", self.chunk_size);
        if let Some(hash) = &self.data_sha256 {
            metadata.set(DATA_HASH_KEY, hash.as_str());
        }
        let mut headers = Vec::new();
        let mut tensor_values = Vec::new();
        for (name, squares) in &self.matrices {
            for (suffix, values) in [
                (SUMS_SUFFIX, squares.sums.as_slice()),
                (COUNTS_SUFFIX, std::slice::from_ref(&squares.count)),
            ] {
                headers.push(TensorHeader {
                    name: format!("{name}{suffix}"),
                    encoding: Encoding::F32,
                    shape: vec![values.len()],
                });
                tensor_values.push(values);
            }
        }
        gguf::write(path, &metadata, &headers, |index, out| {
            out.write_all(&Encoding::F32.encode(tensor_values[index]))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn open(bytes: &[u8]) -> Result<ImportanceMatrix, FormatError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        ImportanceMatrix::open(file.path())
    }

    /// A `.dat` file with one matrix, `w`, whose sums are 8 and `second_sum`.
    fn legacy(second_sum: f32) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.extend(1i32.to_le_bytes()); // entries
        bytes.extend(1i32.to_le_bytes()); // length of the name
        bytes.push(b'w');
        bytes.extend(4i32.to_le_bytes()); // forward passes
        bytes.extend(2i32.to_le_bytes()); // columns
        bytes.extend(8f32.to_le_bytes());
        bytes.extend(second_sum.to_le_bytes());
        bytes
    }

    fn converted() -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        open(&legacy(0.0)).unwrap().save(file.path()).unwrap();
        std::fs::read(&file).unwrap()
    }

    #[test]
    fn both_formats_give_the_same_sums() {
        for bytes in [legacy(0.0), converted()] {
            assert_eq!(
                open(&bytes).unwrap().matrices["w"],
                InputSquares {
                    sums: vec![8.0, 0.0],
                    count: 4.0
                }
            );
        }
    }

    #[test]
    fn a_negative_or_non_finite_sum_is_named() {
        for bad in [-1.0, f32::NAN, f32::INFINITY] {
            assert!(
                open(&legacy(bad))
                    .unwrap_err()
                    .to_string()
                    .contains(&format!("w holds {bad}"))
            );
        }
    }

    #[test]
    fn a_truncated_legacy_file_is_refused() {
        let whole = legacy(0.0);
        for length in 0..whole.len() {
            assert!(open(&whole[..length]).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 256,
            ..Default::default()
        })]

        #[test]
        fn damage_gives_an_error_or_usable_sums(
            is_legacy: bool,
            position: prop::sample::Index,
            byte: u8,
        ) {
            let mut bytes = if is_legacy { legacy(1.0) } else { converted() };
            *position.get_mut(&mut bytes) = byte;
            for entry in open(&bytes).iter().flat_map(|importance| importance.matrices.values()) {
                prop_assert!(entry.sums.iter().all(|sum| sum.is_finite() && *sum >= 0.0));
            }
        }
    }
}
