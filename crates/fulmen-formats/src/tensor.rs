//! Tensors as they lie in a file, and a view that reads one in another order.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use crate::encoding::vectorize;
use crate::{Encoding, Scales, SharedBytes};

/// An empty tensor has no bytes to bound its other sides, so their product has this limit.
const MAX_EMPTY_EXTENT: usize = 1 << 24;

/// The number of values in a shape that a file claims, unless the shape is too large to work with.
pub(crate) fn value_count(shape: &[usize]) -> Option<usize> {
    let extent = shape
        .iter()
        .try_fold(1usize, |extent, &side| extent.checked_mul(side.max(1)))?;
    if shape.contains(&0) {
        (extent <= MAX_EMPTY_EXTENT).then_some(0)
    } else {
        Some(extent)
    }
}

/// What a writer must know of a tensor before its values exist.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct TensorHeader {
    pub name: String,
    pub encoding: Encoding,
    /// Outermost dimension first, as in PyTorch.
    pub shape: Vec<usize>,
}

impl TensorHeader {
    /// The size of the tensor's data.
    pub fn byte_len(&self) -> usize {
        self.encoding
            .byte_len(self.shape.iter().product())
            .expect("rows fill whole blocks")
    }
}

/// Packed values whose length matches their shape.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    encoding: Encoding,
    shape: Vec<usize>,
    bytes: SharedBytes,
}

impl StoredTensor {
    /// `bytes` must have the length that the shape implies.
    pub fn new(encoding: Encoding, shape: Vec<usize>, bytes: SharedBytes) -> Self {
        assert_eq!(encoding.byte_len(shape.iter().product()), Some(bytes.len()));
        Self {
            encoding,
            shape,
            bytes,
        }
    }

    /// Packs `values`, which are in row-major order.
    pub fn encode(encoding: Encoding, shape: Vec<usize>, values: &[f32]) -> Self {
        Self::new(encoding, shape, encoding.encode(values).into())
    }

    /// How the values are packed.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The packed values.
    pub fn bytes(&self) -> &SharedBytes {
        &self.bytes
    }

    /// `count` indices of the outermost dimension, from `start`.
    pub fn narrow(&self, start: usize, count: usize) -> Self {
        let row_bytes = self.bytes.len() / self.shape[0];
        let shape = [&[count], &self.shape[1..]].concat();
        Self::new(
            self.encoding,
            shape,
            self.bytes
                .slice(start * row_bytes..(start + count) * row_bytes),
        )
    }
}

/// A permutation that moves runs of equal length: run `i` of the result is run `sources[i]` of the input.
#[derive(Clone, Debug, PartialEq)]
pub struct Reorder {
    run: usize,
    sources: Arc<[usize]>,
}

impl Reorder {
    /// Moves runs of `run` elements.
    pub fn new(run: usize, sources: impl IntoIterator<Item = usize>) -> Self {
        Self {
            run,
            sources: sources.into_iter().collect(),
        }
    }

    /// The permutation that undoes this one.
    pub fn inverse(&self) -> Self {
        let mut sources = vec![0; self.sources.len()];
        for (index, &source) in self.sources.iter().enumerate() {
            sources[source] = index;
        }
        Self::new(self.run, sources)
    }

    /// Where the result's element at `index` comes from.
    #[inline(always)]
    pub fn source(&self, index: usize) -> usize {
        self.sources[index / self.run] * self.run + index % self.run
    }
}

/// A stored tensor seen as rows (its outermost dimension), optionally permuted.
///
/// GGUF stores some tensors in another order than checkpoints do. The view undoes that while
/// decoding, so the weights stay packed and mapped.
#[derive(Clone, Debug)]
pub struct Matrix {
    tensor: StoredTensor,
    columns: usize,
    row_order: Option<Reorder>,
    column_order: Option<Reorder>,
    scales: Option<Scales>,
}

impl From<StoredTensor> for Matrix {
    fn from(tensor: StoredTensor) -> Self {
        Self {
            columns: tensor.shape.iter().skip(1).product(),
            tensor,
            row_order: None,
            column_order: None,
            scales: None,
        }
    }
}

impl Matrix {
    /// Views `tensor` with its rows and columns permuted.
    pub fn reordered(
        tensor: StoredTensor,
        row_order: Option<Reorder>,
        column_order: Option<Reorder>,
    ) -> Self {
        Self {
            row_order,
            column_order,
            ..tensor.into()
        }
    }

    /// The same, which must be in its stored order, with its rows permuted.
    pub fn with_row_order(self, order: Reorder) -> Self {
        assert!(self.row_order.is_none());
        Self {
            row_order: Some(order),
            ..self
        }
    }

    /// Views FP8 codes as the weights that they stand for.
    pub fn scaled(codes: StoredTensor, scales: Scales) -> Self {
        Self {
            scales: Some(scales),
            ..codes.into()
        }
    }

    /// Whether the stored bytes are this view with its rows and columns in the given orders.
    pub fn is_stored_in(
        &self,
        row_order: Option<&Reorder>,
        column_order: Option<&Reorder>,
    ) -> bool {
        self.scales.is_none()
            && self.row_order == row_order.map(Reorder::inverse)
            && self.column_order == column_order.map(Reorder::inverse)
    }

    /// The size of the values and any scales.
    pub fn byte_len(&self) -> usize {
        self.tensor.bytes.len() + self.scales.as_ref().map_or(0, Scales::byte_len)
    }

    /// `[rows, columns]`.
    pub fn dims(&self) -> [usize; 2] {
        [
            self.tensor.shape.first().copied().unwrap_or(1),
            self.columns,
        ]
    }

    /// Where each of its rows is stored, and each of its columns.
    pub fn sources(&self) -> [Vec<usize>; 2] {
        let orders = [&self.row_order, &self.column_order];
        std::array::from_fn(|axis| {
            (0..self.dims()[axis])
                .map(|at| orders[axis].as_ref().map_or(at, |order| order.source(at)))
                .collect()
        })
    }

    /// Its scales in row-major order, and the stored rows and columns that share one.
    pub fn scales(&self) -> Option<(&[f32], [usize; 2])> {
        self.scales
            .as_ref()
            .map(|scales| (&*scales.values, scales.tile))
    }

    /// The tensor behind the view, in its stored order.
    pub fn stored(&self) -> &StoredTensor {
        &self.tensor
    }

    /// Decodes part of one row, from `column` on.
    #[inline(always)]
    pub fn read(&self, row: usize, mut column: usize, mut values: &mut [f32]) {
        assert!(column + values.len() <= self.columns);
        let row = self
            .row_order
            .as_ref()
            .map_or(row, |order| order.source(row));
        while !values.is_empty() {
            let (source, length) = match &self.column_order {
                Some(order) => (
                    order.source(column),
                    values.len().min(order.run - column % order.run),
                ),
                None => (column, values.len()),
            };
            let (part, rest) = values.split_at_mut(length);
            self.tensor
                .encoding
                .decode(&self.tensor.bytes, row * self.columns + source, part);
            if let Some(scales) = &self.scales {
                scales.apply(row, source, part);
            }
            column += length;
            values = rest;
        }
    }

    /// About the bytes that [`read`](Self::read) takes for these columns, to fetch ahead of it. None past the last row.
    pub fn bytes_near(&self, row: usize, columns: &Range<usize>) -> &[u8] {
        let [rows, width] = self.dims();
        if row >= rows {
            return &[];
        }
        let (row, length) = (
            self.row_order
                .as_ref()
                .map_or(row, |order| order.source(row)),
            self.tensor.bytes.len() / rows,
        );
        let bytes = self.tensor.bytes.get(row * length..).unwrap_or_default();
        bytes
            .get(columns.start * length / width..columns.end * length / width)
            .unwrap_or_default()
    }

    /// Decodes the given rows, one after another.
    pub fn gather(&self, rows: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let rows: Vec<usize> = rows.into_iter().collect();
        let mut values = vec![0.0; rows.len() * self.columns];
        let width = self.columns.max(1);
        let pairs = values
            .par_chunks_mut(width)
            .zip(rows)
            .with_min_len(1 + 65_536 / width);
        pairs.for_each(|(values, row)| {
            vectorize(
                #[inline(always)]
                || self.read(row, 0, values),
            )
        });
        values
    }

    /// Decodes everything.
    pub fn to_f32(&self) -> Vec<f32> {
        self.gather(0..self.dims()[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{gguf, safetensors};

    #[test]
    fn an_empty_tensor_is_read_unless_its_other_sides_are_huge() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] =
            ["model.gguf", "model.safetensors"].map(|name| folder.path().join(name));
        let huge = 1 << 40;
        for (shape, is_read) in [
            (vec![0, 64], true),
            (vec![0, huge, huge], false),
            (vec![huge, 0], false),
        ] {
            let headers = [TensorHeader {
                name: "w".into(),
                encoding: Encoding::F32,
                shape,
            }];
            gguf::write(&first, &gguf::Metadata::default(), &headers, |_, _| Ok(())).unwrap();
            safetensors::write(&second, &headers, |_, _| Ok(())).unwrap();
            for opened in [
                gguf::Gguf::open(&first).map(|file| file.tensors),
                safetensors::open(&second),
            ] {
                match opened {
                    Ok(tensors) => {
                        assert!(is_read && Matrix::from(tensors["w"].clone()).to_f32().is_empty())
                    }
                    Err(error) => {
                        let message = error.to_string();
                        assert!(
                            !is_read && message.contains("impossible shape"),
                            "{message}"
                        );
                        assert!(message.ends_with("convert the model again"), "{message}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_view_permutes_rows_and_runs_of_columns() {
        let values: Vec<f32> = (0..12).map(|value| value as f32).collect();
        let tensor = StoredTensor::encode(Encoding::BF16, vec![2, 6], &values);
        let columns = Reorder::new(2, [2, 0, 1]);
        assert_eq!(columns.inverse(), Reorder::new(2, [1, 2, 0]));
        let view = Matrix::reordered(tensor, Some(Reorder::new(1, [1, 0])), Some(columns));
        assert_eq!(
            view.to_f32(),
            [10., 11., 6., 7., 8., 9., 4., 5., 0., 1., 2., 3.]
        );
        let mut part = [0.0; 3];
        view.read(1, 1, &mut part);
        assert_eq!(part, [5., 0., 1.]);
    }
}
