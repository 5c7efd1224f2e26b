//! One tensor into another storage: decoded, merged, reordered and encoded, a band of rows at a time.

use std::io::{self, Write};

use fulmen_formats::{
    Importance, Matrix, Reorder, Scales, Scaling, StoredTensor, largest_magnitude,
};
use rayon::prelude::*;

use crate::{Adapter, Storage, TensorSpec};

const BAND_VALUES: usize = 1 << 22;

/// A tensor, and the form that it is wanted in.
#[derive(Clone)]
pub struct Recode<'a> {
    /// The name that errors give, and that the adapter knows it by.
    pub name: &'a str,
    /// Its present form.
    pub source: Matrix,
    /// Merged on the way.
    pub adapter: Option<&'a Adapter>,
    /// The wanted form.
    pub storage: Storage,
    /// The tensor's entry in the plan, if it is wanted in GGUF's order.
    pub gguf: Option<&'a TensorSpec>,
    /// Weighs the errors of a tensor in GGUF's order.
    pub importance: Option<&'a Importance>,
}

impl Recode<'_> {
    fn orders(&self) -> [Option<&Reorder>; 2] {
        self.gguf.map_or([None; 2], |spec| {
            [spec.gguf_rows.as_ref(), spec.gguf_columns.as_ref()]
        })
    }

    fn column_weights(&self) -> Option<&[f32]> {
        self.gguf?.importance(self.importance?)
    }

    /// Whether the source's bytes are the result. Encoding them again would only add error.
    pub fn is_copy(&self) -> bool {
        let [rows, columns] = self.orders();
        let is_adapted = self
            .adapter
            .is_some_and(|adapter| adapter.changes(self.name));
        self.storage == Storage::Plain(self.source.stored().encoding())
            && self.source.is_stored_in(rows, columns)
            && !is_adapted
    }

    /// Writes the packed values, and returns their scales if those are stored apart.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<Vec<f32>> {
        let [rows, columns] = self.source.dims();
        let mut all_scales = Vec::new();
        let band = BAND_VALUES
            .div_ceil(columns.max(1))
            .next_multiple_of(Scaling::BLOCK);
        for start in (0..rows).step_by(band).filter(|_| columns > 0) {
            let end = rows.min(start + band);
            let mut values = self.values(start..end)?;
            match self.storage {
                _ if self.is_copy() => {
                    let bytes = self.source.stored().bytes();
                    out.write_all(&bytes[bytes.len() / rows * start..bytes.len() / rows * end])?;
                }
                Storage::Plain(encoding) => {
                    out.write_all(&encoding.encode_weighted(&values, self.column_weights()))?
                }
                Storage::Fp8(scaling) => {
                    let (codes, scales) = scaling.quantize(&mut values, columns);
                    all_scales.extend(scales);
                    out.write_all(&codes)?;
                }
            }
        }
        Ok(all_scales)
    }

    /// The result in memory, viewed in the source's order.
    pub fn to_matrix(&self) -> io::Result<Matrix> {
        if self.is_copy() {
            return Ok(self.source.clone());
        }
        let (dims, encoding) = (self.source.dims(), self.storage.encoding());
        let mut bytes = Vec::with_capacity(encoding.byte_len(dims[0] * dims[1]).unwrap_or(0));
        let scales = self.write(&mut bytes)?;
        let tensor = StoredTensor::new(encoding, dims.into(), bytes.into());
        Ok(match self.storage {
            Storage::Fp8(scaling) => Matrix::scaled(
                tensor,
                Scales::new(scales, scaling.tile(dims[1]), dims).expect("one for each tile"),
            ),
            Storage::Plain(_) => {
                let [rows, columns] = self.orders().map(|order| order.map(Reorder::inverse));
                Matrix::reordered(tensor, rows, columns)
            }
        })
    }

    /// The summed squared error that this storage would leave, estimated on about `sample` rows. It leaves
    /// importance out: a few huge inputs would dominate the sum, and any type can fit a few columns.
    pub fn squared_error(&self, sample: usize) -> io::Result<f64> {
        let (rows, encoding) = (self.source.dims()[0], self.storage.encoding());
        let sampled = (0..rows).step_by(rows.div_ceil(sample));
        let share = sampled.len() as f64 / rows as f64;
        let values = self.values(sampled)?;
        let mut rounded = vec![0.0; values.len()];
        encoding.decode(&encoding.encode(&values), 0, &mut rounded);
        Ok(values
            .iter()
            .zip(rounded)
            .map(|(value, rounded)| f64::from(value - rounded).powi(2))
            .sum::<f64>()
            / share)
    }

    /// Some of the result's rows, before encoding.
    fn values(&self, rows: impl Iterator<Item = usize>) -> io::Result<Vec<f32>> {
        let [row_order, column_order] = self.orders();
        let rows = Vec::from_iter(rows.map(|row| row_order.map_or(row, |order| order.source(row))));
        let mut values = self.source.gather(rows.iter().copied());
        self.adapter
            .inspect(|adapter| adapter.merge_into(self.name, &rows, &mut values));
        self.check_range(&values)?;
        if let Some(order) = column_order {
            values
                .par_chunks_mut(self.source.dims()[1])
                .for_each(|row| {
                    let before = row.to_vec();
                    row.iter_mut()
                        .enumerate()
                        .for_each(|(at, value)| *value = before[order.source(at)]);
                });
        }
        Ok(values)
    }

    /// A bad value must not become a plausible one, nor a large one infinity.
    fn check_range(&self, values: &[f32]) -> io::Result<()> {
        let (name, encoding) = (self.name, self.storage.encoding());
        let limit = if self.storage == Storage::Plain(encoding) {
            encoding.limit()
        } else {
            f32::MAX
        };
        let extremes = values.par_chunks(1 << 16).map(largest_magnitude);
        match extremes.find_first(|extreme| extreme.is_nan() || *extreme > limit) {
            None => Ok(()),
            Some(value) if value.is_finite() => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("tensor {name} holds {value}, too large for {encoding}; use BF16"),
            )),
            Some(value) => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("tensor {name} holds {value}; the model's weights are damaged"),
            )),
        }
    }
}
