//! Converts one matrix to another storage.
//!
//! The rows are decoded, merged with an adapter, reordered and encoded one chunk at a time, so that
//! the whole matrix is never in memory as `f32`.
//!
//! A *storage* is a tensor type, with any separate scales. An *importance matrix* is llama.cpp's
//! statistics of each layer's inputs, which tell a quantizer where errors matter most.

use std::io::{self, Write};

use fulmen_formats::{
    Encoding, ImportanceMatrix, Matrix, Reorder, Scales, Scaling, StoredTensor, largest_magnitude,
};
use rayon::prelude::*;

use crate::adapter::Adapter;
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

impl Recode<'_> {
    /// Whether the source's bytes already are the result. Encoding the values again would only add
    /// error.
    pub fn is_copy(&self) -> bool {
        let is_adapted = self
            .adapter
            .is_some_and(|adapter| adapter.changes(self.name));
        self.storage == MatrixStorage::Plain(self.source.stored().encoding())
            && self
                .source
                .is_stored_in(self.row_order(), self.column_order())
            && !is_adapted
    }

    /// Writes the encoded values. Returns the scales of an FP8 result, and otherwise an empty list.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<Vec<f32>> {
        let [rows, columns] = self.source.dims();
        let mut all_scales = Vec::new();
        if columns == 0 {
            return Ok(all_scales);
        }
        let is_copy = self.is_copy();
        // A chunk must not end inside an FP8 block.
        let chunk_rows = CHUNK_VALUES
            .div_ceil(columns)
            .next_multiple_of(Scaling::BLOCK);
        for start in (0..rows).step_by(chunk_rows) {
            let end = rows.min(start + chunk_rows);
            // A copy is decoded too, so that its values are checked.
            let mut values = self.decode_rows(start..end)?;
            if is_copy {
                let bytes = self.source.stored().bytes();
                let row_bytes = bytes.len() / rows;
                out.write_all(&bytes[row_bytes * start..row_bytes * end])?;
                continue;
            }
            match self.storage {
                MatrixStorage::Plain(encoding) => {
                    out.write_all(&encoding.encode_weighted(&values, self.column_weights()))?;
                }
                MatrixStorage::Fp8(scaling) => {
                    let (codes, scales) = scaling.quantize(&mut values, columns);
                    all_scales.extend(scales);
                    out.write_all(&codes)?;
                }
            }
        }
        Ok(all_scales)
    }

    /// The result in memory. Its rows and columns are read in the source's order, even if they are
    /// stored in GGUF's.
    pub fn to_matrix(&self) -> io::Result<Matrix> {
        if self.is_copy() {
            return Ok(self.source.clone());
        }
        let [rows, columns] = self.source.dims();
        let encoding = self.storage.encoding();
        let mut bytes: Vec<u8> = Vec::with_capacity(encoding.byte_len(rows * columns).unwrap_or(0));
        let scales = self.write(&mut bytes)?;
        let tensor = StoredTensor::new(encoding, vec![rows, columns], bytes.into());
        match self.storage {
            MatrixStorage::Fp8(scaling) => {
                let scales = Scales::new(scales, scaling.tile(columns), [rows, columns])
                    .expect("there is one scale for each tile");
                Ok(Matrix::scaled(tensor, scales))
            }
            MatrixStorage::Plain(_) => {
                let row_order = self.row_order().map(Reorder::inverse);
                let column_order = self.column_order().map(Reorder::inverse);
                Ok(Matrix::reordered(tensor, row_order, column_order))
            }
        }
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
