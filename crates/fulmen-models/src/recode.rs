//! Converts one matrix to another storage.
//!
//! The rows are decoded, merged with an adapter, reordered and encoded one chunk at a time, so that
//! the whole matrix is never in memory as `f32`.
//!
//! A *storage* is a tensor type, with any separate scales. An *importance matrix* is llama.cpp's
//! statistics of each layer's inputs, which tell a quantizer where errors matter most.

use std::io::{self, Write};
use std::ops::Range;

use fulmen_formats::{
    Encoding, ImportanceMatrix, Matrix, Reorder, Scales, Scaling, StoredTensor, largest_magnitude,
};
use rayon::prelude::*;

use crate::adapter::Adapter;
use crate::encoded_rows::EncodedRows;
use crate::merge::{KeptUpdate, MergedRows};
use crate::precision::MatrixStorage;
use crate::tensor_spec::TensorSpec;

/// About how many values a chunk of rows holds.
const CHUNK_VALUES: usize = 1 << 22;
/// How many values one parallel task of the range check scans.
const RANGE_CHECK_VALUES: usize = 1 << 16;

/// A weight that cannot be encoded. [`Recode`] returns it inside an [`io::Error`] of the kind
/// `InvalidData`.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum WeightValueError {
    #[error("tensor {name} holds {value}, too large for {encoding}; use BF16")]
    TooLarge {
        name: String,
        value: f32,
        encoding: Encoding,
    },
    #[error("tensor {name} holds {value}; the model's weights are damaged")]
    NotFinite { name: String, value: f32 },
}

/// A matrix, and the form to convert it to.
#[derive(Clone)]
pub struct Recode<'a> {
    /// The tensor's name, for error messages and for finding its LoRA branch.
    pub name: &'a str,
    /// The matrix in its present form.
    pub source: Matrix,
    /// An adapter to merge into the matrix.
    pub adapter: Option<&'a Adapter>,
    /// The storage to convert to.
    pub storage: MatrixStorage,
    /// The tensor's spec, if the result is to have GGUF's order of rows and columns.
    pub gguf: Option<&'a TensorSpec>,
    /// An importance matrix, which weights the quantization errors. It applies only with `gguf`.
    pub importance: Option<&'a ImportanceMatrix>,
}

/// What is known of a matrix once its values are written.
#[derive(Default)]
pub struct WrittenMatrix {
    /// The scales of an FP8 matrix, and otherwise empty.
    pub scales: Vec<f32>,
    /// How much of the adapter's update the values keep.
    pub kept_update: KeptUpdate,
}

impl Recode<'_> {
    /// Whether the source's bytes already are the result. Encoding the values again would only add
    /// error.
    pub fn is_copy(&self) -> bool {
        let is_adapted = self
            .adapter
            .is_some_and(|adapter| adapter.changes(self.name));
        self.source_has_target_form() && !is_adapted
    }

    /// Writes the encoded values.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<WrittenMatrix> {
        let [rows, columns] = self.source.dims();
        let mut written = WrittenMatrix::default();
        if columns == 0 {
            return Ok(written);
        }
        let seed = match self.adapter {
            // The merge is computed in `f32`, so that type takes it as it is.
            Some(adapter) if self.storage.encoding() != Encoding::F32 => {
                adapter.rounding_seed(self.name)
            }
            _ => None,
        };
        // A chunk must not end inside an FP8 block.
        let chunk_rows = CHUNK_VALUES
            .div_ceil(columns)
            .next_multiple_of(Scaling::BLOCK);
        for start in (0..rows).step_by(chunk_rows) {
            let chunk = start..rows.min(start + chunk_rows);
            let encoded = match seed {
                Some(seed) => {
                    let chunk_seed = seed.wrapping_add((start * columns) as u64);
                    let (encoded, kept) = self.encode_merged_rows(chunk, chunk_seed)?;
                    written.kept_update += kept;
                    encoded
                }
                // A copy is decoded too, so that its values are checked.
                None => self.encode_rows(chunk.clone(), self.decode_rows(chunk)?),
            };
            out.write_all(&encoded.bytes)?;
            written.scales.extend(encoded.scales);
        }
        Ok(written)
    }

    /// The result in memory, and how much of the adapter's update it keeps. Its rows and columns
    /// are read in the source's order, even if they are stored in GGUF's.
    pub fn to_matrix(&self) -> io::Result<(Matrix, KeptUpdate)> {
        if self.is_copy() {
            return Ok((self.source.clone(), KeptUpdate::default()));
        }
        let [rows, columns] = self.source.dims();
        let encoding = self.storage.encoding();
        let mut bytes: Vec<u8> = Vec::with_capacity(encoding.byte_len(rows * columns).unwrap_or(0));
        let written = self.write(&mut bytes)?;
        let tensor = StoredTensor::new(encoding, vec![rows, columns], bytes.into());
        let matrix = match self.storage {
            MatrixStorage::Fp8(scaling) => {
                let scales = Scales::new(written.scales, scaling.tile(columns), [rows, columns])
                    .expect("there is one scale for each tile");
                Matrix::scaled(tensor, scales)
            }
            MatrixStorage::Plain(_) => {
                let row_order = self.row_order().map(Reorder::inverse);
                let column_order = self.column_order().map(Reorder::inverse);
                Matrix::reordered(tensor, row_order, column_order)
            }
        };
        Ok((matrix, written.kept_update))
    }

    /// Estimates the sum of squared quantization errors from about `sample_rows` rows.
    ///
    /// The importance matrix is left out. A few huge inputs would dominate the sum, and any
    /// encoding can fit a few columns well.
    pub fn squared_error(&self, sample_rows: usize) -> io::Result<f64> {
        let [rows, _] = self.source.dims();
        let sampled_rows = (0..rows).step_by(rows.div_ceil(sample_rows));
        let sampled_fraction = sampled_rows.len() as f64 / rows as f64;
        let values = self.decode_rows(sampled_rows)?;

        let encoding = self.storage.encoding();
        let mut quantized = vec![0.0; values.len()];
        encoding.decode(&encoding.encode(&values), 0, &mut quantized);
        let sampled_error: f64 = values
            .iter()
            .zip(quantized)
            .map(|(value, quantized)| f64::from(value - quantized).powi(2))
            .sum();
        Ok(sampled_error / sampled_fraction)
    }

    /// Whether the source is stored in the result's type and order.
    fn source_has_target_form(&self) -> bool {
        self.storage == MatrixStorage::Plain(self.source.stored().encoding())
            && self
                .source
                .is_stored_in(self.row_order(), self.column_order())
    }

    /// Encodes these rows of the result, given their `values`, by rounding to nearest.
    fn encode_rows(&self, rows: Range<usize>, values: Vec<f32>) -> EncodedRows {
        let [row_count, columns] = self.source.dims();
        if !self.is_copy() {
            return EncodedRows::encode(self.storage, values, columns, self.column_weights());
        }
        let bytes = self.source.stored().bytes();
        let row_bytes = bytes.len() / row_count;
        EncodedRows {
            storage: self.storage,
            dims: [rows.len(), columns],
            bytes: bytes[row_bytes * rows.start..row_bytes * rows.end].to_vec(),
            scales: Vec::new(),
        }
    }

    /// Encodes these rows of an adapted matrix so that they keep the adapter's update.
    fn encode_merged_rows(
        &self,
        rows: Range<usize>,
        seed: u64,
    ) -> io::Result<(EncodedRows, KeptUpdate)> {
        let base = Recode {
            adapter: None,
            ..self.clone()
        };
        let merged = self.decode_rows(rows.clone())?;
        let base_values = base.decode_rows(rows.clone())?;
        let update: Vec<f32> = merged
            .par_iter()
            .zip(&base_values)
            .map(|(merged, base)| merged - base)
            .collect();
        let encoded_base = base.encode_rows(rows.clone(), base_values);
        // An adapter on the head may change only a few of its rows.
        if update.iter().all(|&change| change == 0.0) {
            return Ok((encoded_base, KeptUpdate::default()));
        }
        let nearest = self.encode_rows(rows, merged.clone());
        let merged_rows = MergedRows {
            encoded_base,
            merged: &merged,
            update: &update,
            seed,
        };
        Ok(merged_rows.round(nearest))
    }

    fn row_order(&self) -> Option<&Reorder> {
        self.gguf?.gguf_rows.as_ref()
    }

    fn column_order(&self) -> Option<&Reorder> {
        self.gguf?.gguf_columns.as_ref()
    }

    fn column_weights(&self) -> Option<&[f32]> {
        self.gguf?.importance(self.importance?)
    }

    /// These rows of the result as `f32`: merged, checked and reordered, but not yet encoded.
    fn decode_rows(&self, rows: impl Iterator<Item = usize>) -> io::Result<Vec<f32>> {
        let source_rows: Vec<usize> = match self.row_order() {
            Some(order) => rows.map(|row| order.source(row)).collect(),
            None => rows.collect(),
        };
        let mut values = self.source.gather(source_rows.iter().copied());
        if let Some(adapter) = self.adapter {
            adapter.merge_into(self.name, &source_rows, &mut values);
        }
        self.check_range(&values)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        if let Some(order) = self.column_order() {
            let [_, columns] = self.source.dims();
            values.par_chunks_mut(columns).for_each(|row| {
                let source_row = row.to_vec();
                for (column, value) in row.iter_mut().enumerate() {
                    *value = source_row[order.source(column)];
                }
            });
        }
        Ok(values)
    }

    /// Refuses the values that encoding would disguise: a NaN or an infinity could become a
    /// plausible number, and a large number could become infinity.
    fn check_range(&self, values: &[f32]) -> Result<(), WeightValueError> {
        let limit = match self.storage {
            MatrixStorage::Plain(encoding) => encoding.limit(),
            MatrixStorage::Fp8(_) => f32::MAX,
        };
        let out_of_range = values
            .par_chunks(RANGE_CHECK_VALUES)
            .map(largest_magnitude)
            .find_first(|largest| largest.is_nan() || *largest > limit);
        let Some(value) = out_of_range else {
            return Ok(());
        };
        let name = self.name.to_owned();
        if !value.is_finite() {
            return Err(WeightValueError::NotFinite { name, value });
        }
        Err(WeightValueError::TooLarge {
            name,
            value,
            encoding: self.storage.encoding(),
        })
    }
}
