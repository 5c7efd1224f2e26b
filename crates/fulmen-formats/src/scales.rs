//! The scales of an FP8 matrix: `weight ≈ code × scale`, with one scale for each tile.

use std::sync::Arc;

use rayon::prelude::*;

use crate::Encoding;
use crate::encoding::{largest_magnitude, vectorize};

/// How an FP8 matrix is divided among its scales.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Scaling {
    /// One scale for each row.
    Channel,
    /// One scale for each square block of [`BLOCK`](Self::BLOCK) rows and columns.
    Block,
}

impl Scaling {
    /// The side of a block.
    pub const BLOCK: usize = 128;

    /// The rows and columns that share a scale, in a matrix of `columns` columns.
    pub fn tile(self, columns: usize) -> [usize; 2] {
        match self {
            Self::Channel => [1, columns],
            Self::Block => [Self::BLOCK; 2],
        }
    }

    /// The shape of the scales of a matrix.
    pub fn shape(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        let [height, width] = self.tile(columns);
        [rows.div_ceil(height), columns.div_ceil(width)]
    }

    /// Quantizes whole rows, the first of which must be the first row of a tile. Returns the FP8
    /// codes and the scales. `values` is used as scratch space.
    pub fn quantize(self, values: &mut [f32], columns: usize) -> (Vec<u8>, Vec<f32>) {
        let [height, width] = self.tile(columns);
        // A strip is one row of tiles.
        let strips = values.par_chunks_mut(height * columns);
        let scales = strips.flat_map_iter(|strip| {
            vectorize(
                #[inline(always)]
                || normalize(strip, columns, width),
            )
        });
        let scales = scales.collect();
        (Encoding::F8_E4M3.encode(values), scales)
    }
}

/// Divides each tile of `strip`, which is one row of tiles, by its scale. Returns the scales.
#[inline(always)]
fn normalize(strip: &mut [f32], columns: usize, width: usize) -> Vec<f32> {
    let mut scales = vec![0f32; columns.div_ceil(width)];
    for row in strip.chunks(columns) {
        for (scale, part) in scales.iter_mut().zip(row.chunks(width)) {
            *scale = scale.max(largest_magnitude(part) / Encoding::F8_E4M3.limit());
        }
    }
    // A tile of zeros still needs a scale that can be divided by.
    for scale in &mut scales {
        if !scale.is_normal() {
            *scale = f32::EPSILON;
        }
    }
    for row in strip.chunks_mut(columns) {
        for (scale, part) in scales.iter().zip(row.chunks_mut(width)) {
            for value in part {
                *value /= scale;
            }
        }
    }
    scales
}

/// The scales of one matrix.
#[derive(Clone, Debug)]
pub struct Scales {
    pub(crate) values: Arc<[f32]>,
    pub(crate) tile: [usize; 2],
    tiles_per_row: usize,
}

impl Scales {
    /// Returns `None` unless `values` has one scale for each tile of a `[rows, columns]` matrix,
    /// counting the partial tiles at its edges.
    pub fn new(values: Vec<f32>, tile: [usize; 2], [rows, columns]: [usize; 2]) -> Option<Self> {
        let [height, width] = tile;
        if height == 0 || width == 0 {
            return None;
        }
        let tiles_per_row = columns.div_ceil(width);
        (values.len() == rows.div_ceil(height) * tiles_per_row).then(|| Self {
            values: values.into(),
            tile,
            tiles_per_row,
        })
    }

    /// The size of the scales in memory.
    pub fn byte_len(&self) -> usize {
        size_of_val(&*self.values)
    }

    /// Multiplies `values`, the decoded codes of `row` from `column` on, by their scales.
    #[inline(always)]
    pub(crate) fn apply(&self, row: usize, mut column: usize, mut values: &mut [f32]) {
        let [height, width] = self.tile;
        while !values.is_empty() {
            let scale = self.values[row / height * self.tiles_per_row + column / width];
            let (part, rest) = values.split_at_mut(values.len().min(width - column % width));
            for value in &mut *part {
                *value *= scale;
            }
            column += part.len();
            values = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Matrix, StoredTensor};

    #[test]
    fn each_tile_keeps_its_own_precision_even_at_a_ragged_edge() {
        // Neither side is a multiple of a block's 128. The values grow with each row and with each
        // block of columns, and the last two rows make tiles of zeros.
        let dims = [130, 300];
        let [rows, columns] = dims;
        let value = |index: usize| match (index / columns, index % columns) {
            (128.., _) => 0.0,
            (row, column) => {
                (1.5 + (index as f32).sin()) * (1 + row) as f32 * 10f32.powi(column as i32 / 128)
            }
        };
        let values: Vec<f32> = (0..rows * columns).map(value).collect();
        for scaling in [Scaling::Channel, Scaling::Block] {
            let (codes, scales) = scaling.quantize(&mut values.clone(), columns);
            assert_eq!(scales.len(), scaling.shape(dims).iter().product::<usize>());
            assert!(scales.iter().all(|scale| scale.is_normal()));
            let codes = StoredTensor::new(Encoding::F8_E4M3, dims.into(), codes.into());
            let matrix = Matrix::scaled(
                codes,
                Scales::new(scales, scaling.tile(columns), dims).unwrap(),
            );
            // With three mantissa bits, rounding changes a value by at most a 16th of it.
            let whole = matrix.to_f32();
            assert!(
                whole
                    .iter()
                    .zip(&values)
                    .all(|(got, want)| (got - want).abs() <= want / 15.9)
            );
            // Columns 120 to 269 lie in three blocks.
            let mut part = [0.0; 150];
            matrix.read(3, 120, &mut part);
            assert_eq!(part, whole[3 * columns + 120..][..150]);
        }
    }
}
