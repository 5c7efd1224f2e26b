//! Tensors in their stored, possibly quantized, format, and [`Matrix`], a view that dequantizes
//! and permutes a tensor as it is read.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use crate::encoding::vectorize;
use crate::{Encoding, Scales, SharedBytes};

/// The file's size does not limit the other dimensions of a tensor that has a dimension of 0, so
/// their product is limited to this.
const MAX_EMPTY_EXTENT: usize = 1 << 24;
/// The fewest values that are worth dequantizing as a parallel task of their own.
const MIN_VALUES_PER_TASK: usize = 65_536;

/// The number of elements in a shape from an untrusted file, or `None` if it is too large.
pub(crate) fn checked_element_count(shape: &[usize]) -> Option<usize> {
    let extent = shape
        .iter()
        .try_fold(1usize, |extent, &side| extent.checked_mul(side.max(1)))?;
    if shape.contains(&0) {
        (extent <= MAX_EMPTY_EXTENT).then_some(0)
    } else {
        Some(extent)
    }
}

/// A tensor's name, type and shape, which a file's header needs before the data is written.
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

    /// The slice `start..start + count` of the outermost dimension, without copying.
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

/// A permutation that moves chunks of equal length: chunk `i` of the result is chunk `sources[i]`
/// of the input.
#[derive(Clone, Debug, PartialEq)]
pub struct Reorder {
    chunk_len: usize,
    sources: Arc<[usize]>,
}

impl Reorder {
    /// A permutation of chunks of `chunk_len` elements.
    pub fn new(chunk_len: usize, sources: impl IntoIterator<Item = usize>) -> Self {
        Self {
            chunk_len,
            sources: sources.into_iter().collect(),
        }
    }

    /// The permutation that undoes this one.
    pub fn inverse(&self) -> Self {
        let mut sources = vec![0; self.sources.len()];
        for (index, &source) in self.sources.iter().enumerate() {
            sources[source] = index;
        }
        Self::new(self.chunk_len, sources)
    }

    /// Where the result's element at `index` comes from.
    #[inline(always)]
    pub fn source(&self, index: usize) -> usize {
        self.sources[index / self.chunk_len] * self.chunk_len + index % self.chunk_len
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

    /// Permutes the rows of a view whose rows are still in their stored order.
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

    /// The stored index of each row of the view, and the stored index of each column.
    pub fn sources(&self) -> [Vec<usize>; 2] {
        let stored_indices = |order: &Option<Reorder>, count: usize| -> Vec<usize> {
            match order {
                Some(order) => (0..count).map(|index| order.source(index)).collect(),
                None => (0..count).collect(),
            }
        };
        let [rows, columns] = self.dims();
        [
            stored_indices(&self.row_order, rows),
            stored_indices(&self.column_order, columns),
        ]
    }

    /// The index at which `row` of the view is stored.
    #[inline(always)]
    fn stored_row(&self, row: usize) -> usize {
        match &self.row_order {
            Some(order) => order.source(row),
            None => row,
        }
    }

    /// An FP8 matrix's scales in row-major order, and the `[rows, columns]` that share a scale.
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
        let row = self.stored_row(row);
        // Each round decodes one stretch of columns that is contiguous in storage.
        while !values.is_empty() {
            let (source, length) = match &self.column_order {
                Some(order) => (
                    order.source(column),
                    values.len().min(order.chunk_len - column % order.chunk_len),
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

    /// Roughly the bytes that [`read`](Self::read) will use for these columns of `row`, for
    /// prefetching. The slice is empty for a row past the end.
    pub fn bytes_near(&self, row: usize, columns: &Range<usize>) -> &[u8] {
        let [rows, width] = self.dims();
        if row >= rows {
            return &[];
        }
        let row_bytes = self.tensor.bytes.len() / rows;
        let row_start = self.stored_row(row) * row_bytes;
        let bytes = self.tensor.bytes.get(row_start..).unwrap_or_default();
        bytes
            .get(columns.start * row_bytes / width..columns.end * row_bytes / width)
            .unwrap_or_default()
    }

    /// Decodes the given rows into a row-major `[rows.len(), columns]` buffer.
    pub fn gather(&self, rows: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let rows: Vec<usize> = rows.into_iter().collect();
        let mut values = vec![0.0; rows.len() * self.columns];
        let width = self.columns.max(1);
        let pairs = values
            .par_chunks_mut(width)
            .zip(rows)
            .with_min_len(1 + MIN_VALUES_PER_TASK / width);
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
        let gguf_path = folder.path().join("model.gguf");
        let safetensors_path = folder.path().join("model.safetensors");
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
            gguf::write(&gguf_path, &gguf::Metadata::default(), &headers, |_, _| {
                Ok(())
            })
            .unwrap();
            safetensors::write(&safetensors_path, &headers, |_, _| Ok(())).unwrap();
            for opened in [
                gguf::Gguf::open(&gguf_path).map(|file| file.tensors),
                safetensors::open(&safetensors_path),
            ] {
                match opened {
                    Ok(tensors) => {
                        assert!(is_read);
                        assert!(Matrix::from(tensors["w"].clone()).to_f32().is_empty())
                    }
                    Err(error) => {
                        let message = error.to_string();
                        assert!(!is_read, "{message}");
                        assert!(message.contains("impossible shape"), "{message}");
                        assert!(message.ends_with("convert the model again"), "{message}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_view_permutes_rows_and_chunks_of_columns() {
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
