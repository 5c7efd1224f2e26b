//! Some whole rows of a matrix in a *storage*, which is a tensor type with any separate scales.

use fulmen_formats::{Matrix, Scales, StoredTensor};
use rayon::prelude::*;

use crate::precision::MatrixStorage;

/// Encoded rows. In FP8, the first of them is the first row of a tile.
pub(crate) struct EncodedRows {
    pub storage: MatrixStorage,
    /// `[rows, columns]`.
    pub dims: [usize; 2],
    pub bytes: Vec<u8>,
    /// The scales of FP8 rows, and otherwise empty.
    pub scales: Vec<f32>,
}

impl EncodedRows {
    /// Rounds `values` to nearest. `importance` has the cost of an error in each column.
    pub fn encode(
        storage: MatrixStorage,
        mut values: Vec<f32>,
        columns: usize,
        importance: Option<&[f32]>,
    ) -> Self {
        let (bytes, scales) = match storage {
            MatrixStorage::Plain(encoding) => {
                (encoding.encode_weighted(&values, importance), Vec::new())
            }
            MatrixStorage::Fp8(scaling) => scaling.quantize(&mut values, columns),
        };
        Self {
            storage,
            dims: [values.len() / columns, columns],
            bytes,
            scales,
        }
    }

    /// The values that the rows stand for.
    pub fn decode(&self) -> Vec<f32> {
        let bytes = self.bytes.clone().into();
        let tensor = StoredTensor::new(self.storage.encoding(), self.dims.into(), bytes);
        let MatrixStorage::Fp8(scaling) = self.storage else {
            return Matrix::from(tensor).to_f32();
        };
        let [_, columns] = self.dims;
        let scales = Scales::new(self.scales.clone(), scaling.tile(columns), self.dims)
            .expect("there is one scale for each tile");
        Matrix::scaled(tensor, scales).to_f32()
    }

    /// These rows plus `update`, rounded stochastically on the same scales. `draws` has a uniform
    /// random number in `0..1` for each value. Returns `None` if the type cannot be rounded so.
    pub fn add_stochastically(&self, update: &[f32], draws: &[f32]) -> Option<Self> {
        let encoding = self.storage.encoding();
        let bytes = match self.storage {
            MatrixStorage::Plain(_) => encoding.add_stochastically(&self.bytes, update, draws)?,
            MatrixStorage::Fp8(scaling) => {
                let [_, columns] = self.dims;
                let update = self.divide_by_scales(update, scaling.tile(columns));
                encoding.add_stochastically(&self.bytes, &update, draws)?
            }
        };
        Some(Self {
            storage: self.storage,
            dims: self.dims,
            bytes,
            scales: self.scales.clone(),
        })
    }

    /// Puts `values` into the units of the FP8 codes, whose tiles are `[height, width]` large.
    fn divide_by_scales(&self, values: &[f32], [height, width]: [usize; 2]) -> Vec<f32> {
        let [_, columns] = self.dims;
        let tiles_per_row = columns.div_ceil(width);
        let mut quotients = values.to_vec();
        let rows = quotients.par_chunks_mut(columns).enumerate();
        rows.for_each(|(index, row)| {
            let scales = &self.scales[index / height * tiles_per_row..];
            for (part, scale) in row.chunks_mut(width).zip(scales) {
                for value in part {
                    *value /= scale;
                }
            }
        });
        quotients
    }
}
