//! llama.cpp's importance matrix: for each weight matrix, how strongly each of its inputs is used.

use std::io::Read;
use std::path::Path;

use indexmap::IndexMap;

use crate::gguf::{self, Gguf, Metadata};
use crate::{Encoding, FormatError, Matrix, SharedBytes, TensorHeader};

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";

/// What one matrix was given, in the order of its GGUF columns.
#[derive(Clone, Debug, PartialEq)]
pub struct InputSquares {
    /// For each column, the sum of its squared inputs.
    pub sums: Vec<f32>,
    /// How many tokens were summed.
    pub count: f32,
}

/// The content of an `imatrix` file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Importance {
    /// The names of the data that it was collected on.
    pub datasets: Vec<String>,
    /// How many sequences were read.
    pub chunk_count: usize,
    /// Their usual length in tokens.
    pub chunk_size: usize,
    /// By the matrix's GGUF name.
    pub matrices: IndexMap<String, InputSquares>,
}

impl Importance {
    /// Reads a file in the GGUF format, or in the older one that is often named `.dat`.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let bytes = SharedBytes::map(path)?;
        let parsed = match bytes.starts_with(b"GGUF") {
            true => Self::from_gguf(&Gguf::open(path)?),
            false => Self::from_legacy(&bytes)
                .ok_or_else(|| "it is in neither of llama.cpp's formats, or cut off".into()),
        };
        parsed.and_then(Self::validated).map_err(|reason| {
            FormatError::invalid(
                path,
                format!(
                    "not an importance matrix: {reason}; make one with --data or llama-imatrix"
                ),
            )
        })
    }

    fn from_gguf(Gguf { metadata, tensors }: &Gguf) -> Result<Self, String> {
        let mut matrices = IndexMap::new();
        for (name, sums) in tensors
            .iter()
            .filter_map(|(name, sums)| Some((name.strip_suffix(SUMS)?, sums)))
        {
            let counts = tensors
                .get(&format!("{name}{COUNTS}"))
                .filter(|counts| counts.shape().iter().all(|&n| n == 1));
            let counts = counts.ok_or_else(|| format!("{name} needs one count"))?;
            let count = Matrix::from(counts.clone()).to_f32()[0];
            matrices.insert(
                name.into(),
                InputSquares {
                    sums: Matrix::from(sums.clone()).to_f32(),
                    count,
                },
            );
        }
        Ok(Self {
            datasets: metadata.optional("imatrix.datasets")?.unwrap_or_default(),
            chunk_count: metadata.optional("imatrix.chunk_count")?.unwrap_or(0),
            chunk_size: metadata.optional("imatrix.chunk_size")?.unwrap_or(0),
            matrices,
        })
    }

    /// A count of entries, each with its name, a count of passes, and sums. What follows them is skipped.
    fn from_legacy(mut bytes: &[u8]) -> Option<Self> {
        fn number(bytes: &mut &[u8]) -> Option<usize> {
            let mut word = [0; 4];
            bytes.read_exact(&mut word).ok()?;
            i32::from_le_bytes(word).try_into().ok()
        }

        let mut matrices = IndexMap::new();
        for _ in 0..number(&mut bytes)? {
            let length = number(&mut bytes)?;
            let name = str::from_utf8(bytes.split_off(..length)?).ok()?;
            let (count, length) = (number(&mut bytes)?, number(&mut bytes)?);
            let sums = bytes
                .split_off(..length.checked_mul(4)?)?
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(f32::from_le_bytes);
            matrices.insert(
                name.into(),
                InputSquares {
                    sums: sums.collect(),
                    count: count.max(1) as f32,
                },
            );
        }
        Some(Self {
            matrices,
            ..Default::default()
        })
    }

    fn validated(self) -> Result<Self, String> {
        for (name, InputSquares { sums, count }) in &self.matrices {
            if let Some(value) = sums
                .iter()
                .chain([count])
                .find(|value| !(0.0..=f32::MAX).contains(*value))
            {
                return Err(format!("{name} holds {value}"));
            }
        }
        if self.matrices.is_empty() {
            Err("it has no entries".into())
        } else {
            Ok(self)
        }
    }

    /// Writes the GGUF format, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        let mut metadata = Metadata::default();
        metadata.set("general.type", "imatrix");
        metadata.set("imatrix.datasets", self.datasets.clone());
        metadata.set("imatrix.chunk_count", self.chunk_count);
        metadata.set("imatrix.chunk_size", self.chunk_size);
        let tensors = self
            .matrices
            .iter()
            .flat_map(|(name, InputSquares { sums, count })| {
                [
                    (SUMS, sums.as_slice()),
                    (COUNTS, std::slice::from_ref(count)),
                ]
                .map(|(suffix, values)| {
                    let name = format!("{name}{suffix}");
                    (
                        TensorHeader {
                            name,
                            encoding: Encoding::F32,
                            shape: vec![values.len()],
                        },
                        values,
                    )
                })
            });
        let (headers, values): (Vec<_>, Vec<_>) = tensors.unzip();
        gguf::write(path, &metadata, &headers, |at, out| {
            out.write_all(&Encoding::F32.encode(values[at]))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn open(bytes: &[u8]) -> Result<Importance, FormatError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Importance::open(file.path())
    }

    fn legacy(second_sum: f32) -> Vec<u8> {
        let [one, four, two] = [1, 4, 2].map(i32::to_le_bytes);
        [
            &one[..],
            &one,
            b"w",
            &four,
            &two,
            &8f32.to_le_bytes(),
            &second_sum.to_le_bytes(),
        ]
        .concat()
    }

    fn converted() -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        open(&legacy(0.0)).unwrap().save(file.path()).unwrap();
        std::fs::read(&file).unwrap()
    }

    #[test]
    fn both_formats_give_the_same_sums_and_bad_ones_are_named() {
        for bytes in [legacy(0.0), converted()] {
            assert_eq!(
                open(&bytes).unwrap().matrices["w"],
                InputSquares {
                    sums: vec![8.0, 0.0],
                    count: 4.0
                }
            );
        }
        for bad in [-1.0, f32::NAN, f32::INFINITY] {
            assert!(
                open(&legacy(bad))
                    .unwrap_err()
                    .to_string()
                    .contains(&format!("w holds {bad}"))
            );
        }
        (0..legacy(0.0).len()).for_each(|length| assert!(open(&legacy(0.0)[..length]).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 256, ..Default::default() })]

        #[test]
        fn damage_gives_an_error_or_usable_sums(is_legacy: bool, at: prop::sample::Index, byte: u8) {
            let mut bytes = if is_legacy { legacy(1.0) } else { converted() };
            *at.get_mut(&mut bytes) = byte;
            for entry in open(&bytes).iter().flat_map(|importance| importance.matrices.values()) {
                prop_assert!(entry.sums.iter().all(|sum| sum.is_finite() && *sum >= 0.0));
            }
        }
    }
}
