//! One tensor from its source to its file: decoded, merged, reordered and encoded, a band of rows at a time.

use std::io::{self, Write};

use fulmen_engine::{Package, Progress};
use fulmen_formats::{Encoding, Matrix, Reorder, StoredTensor, TensorHeader};

const BAND_VALUES: usize = 1 << 22;

/// A tensor to be written.
pub struct Outgoing {
    pub header: TensorHeader,
    /// The name under which the adapter knows it.
    pub source_name: String,
    pub source: Matrix,
    pub row_order: Option<Reorder>,
    pub column_order: Option<Reorder>,
}

impl Outgoing {
    /// A tensor that keeps its name, order and encoding.
    pub fn unchanged(name: &str, tensor: &StoredTensor) -> Self {
        Self {
            header: TensorHeader {
                name: name.into(),
                encoding: tensor.encoding(),
                shape: tensor.shape().into(),
            },
            source_name: name.into(),
            source: tensor.clone().into(),
            row_order: None,
            column_order: None,
        }
    }

    pub fn write(&self, package: &Package, progress: &Progress, out: &mut dyn Write) -> io::Result<()> {
        let [rows, columns] = self.source.dims();
        if columns == 0 {
            return Ok(());
        }
        let sources: Vec<usize> =
            (0..rows).map(|row| self.row_order.as_ref().map_or(row, |order| order.source(row))).collect();
        for band in sources.chunks(BAND_VALUES.div_ceil(columns)) {
            let mut values = self.source.gather(band.iter().copied());
            if let Some((adapter, _)) = &package.adapter {
                adapter.merge_into(&self.source_name, band, &mut values);
            }
            self.check_range(&values)?;
            if let Some(order) = &self.column_order {
                values = values
                    .chunks(columns)
                    .flat_map(|row| (0..columns).map(|at| row[order.source(at)]))
                    .collect();
            }
            let bytes = self.header.encoding.encode(&values);
            out.write_all(&bytes)?;
            progress.advance(bytes.len());
        }
        Ok(())
    }

    /// A release must not turn a bad value into a plausible one, or a large one into infinity.
    fn check_range(&self, values: &[f32]) -> io::Result<()> {
        const F16_MAX: f32 = 65_504.0;
        let TensorHeader { name, encoding, .. } = &self.header;
        let limit = match encoding {
            Encoding::F32 | Encoding::BF16 => f32::MAX,
            Encoding::F16 => F16_MAX,
            Encoding::Q8_0 => 127.0 * F16_MAX,
        };
        match values.iter().find(|value| !(-limit..=limit).contains(value)) {
            None => Ok(()),
            Some(value) if value.is_finite() => Err(io::Error::other(format!(
                "tensor {name} holds {value}, too large for {encoding}; use BF16"
            ))),
            Some(value) => {
                Err(io::Error::other(format!("tensor {name} holds {value}; the model's weights are damaged")))
            }
        }
    }
}

/// The headers of `tensors`, and a progress bar over their bytes.
pub fn prepare(task: &str, tensors: &[Outgoing]) -> (Vec<TensorHeader>, Progress) {
    let headers: Vec<_> = tensors.iter().map(|tensor| tensor.header.clone()).collect();
    let total = headers.iter().map(|header| header.byte_len() as u64).sum();
    (headers, Progress::bytes(&format!("writing {task}"), total))
}
