//! The size of a weight on a device: as it is stored, or unpacked to `bf16` when it is loaded.

use fulmen_formats::{Encoding, Matrix, Scaling};
use fulmen_kernels::{Ops, fp8_scaling};

use super::{BF16_BYTES, F32_BYTES};
use crate::precision::MatrixStorage;

/// How a device computes, as far as that decides how much memory a model takes on it.
#[derive(Clone, Debug)]
pub struct DeviceArithmetic {
    /// Whether the results of matmuls and the KV cache are `bf16`, and not `f32`.
    pub runs_fused_kernels: bool,
    /// Whether weights may be unpacked to `bf16` when they are loaded.
    pub can_unpack_at_load: bool,
    /// The scalings of the FP8 weights that the device multiplies by as they are stored.
    native_fp8_scalings: Vec<Scaling>,
}

impl DeviceArithmetic {
    /// The arithmetic of an open device.
    pub fn of(ops: &Ops) -> Self {
        let mut native_fp8_scalings = vec![Scaling::Channel, Scaling::Block];
        native_fp8_scalings.retain(|&scaling| ops.multiplies_in_fp8(scaling));
        Self {
            runs_fused_kernels: ops.runs_fused_kernels(),
            can_unpack_at_load: ops.uses_tensor_cores(),
            native_fp8_scalings,
        }
    }

    /// The default arithmetic of an NVIDIA GPU that has FP8 tensor cores.
    pub fn of_fp8_gpu() -> Self {
        Self {
            runs_fused_kernels: true,
            can_unpack_at_load: true,
            native_fp8_scalings: vec![Scaling::Channel],
        }
    }

    fn unpacks(&self, storage: MatrixStorage) -> bool {
        let is_multiplied_as_stored = match storage {
            MatrixStorage::Plain(encoding) => encoding == Encoding::BF16,
            MatrixStorage::Fp8(scaling) => self.native_fp8_scalings.contains(&scaling),
        };
        self.can_unpack_at_load && !is_multiplied_as_stored
    }
}

/// The size and the format of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct MatrixSize {
    storage: MatrixStorage,
    value_count: u64,
    /// The size of the stored values and any scales.
    pub(super) bytes: u64,
}

impl MatrixSize {
    /// The size that a matrix of `shape` would have in `storage`.
    pub fn new(storage: MatrixStorage, shape: [usize; 2]) -> Self {
        let scale_count: usize = match storage {
            MatrixStorage::Fp8(scaling) => scaling.shape(shape).iter().product(),
            MatrixStorage::Plain(_) => 0,
        };
        let value_count = shape.iter().product();
        let value_bytes = storage.encoding().byte_len(value_count).unwrap_or(0);
        Self {
            storage,
            value_count: value_count as u64,
            bytes: value_bytes as u64 + F32_BYTES * scale_count as u64,
        }
    }

    /// The size of a matrix that exists.
    pub fn of(matrix: &Matrix) -> Self {
        let storage = match fp8_scaling(matrix) {
            Some(scaling) => MatrixStorage::Fp8(scaling),
            None => MatrixStorage::Plain(matrix.stored().encoding()),
        };
        let [rows, columns] = matrix.dims();
        Self {
            storage,
            value_count: (rows * columns) as u64,
            bytes: matrix.byte_len() as u64,
        }
    }
}

/// The weights of one part of a model.
#[derive(Clone, Debug, Default)]
pub struct WeightSizes {
    /// The weights of linear layers, which a device may unpack.
    pub linears: Vec<MatrixSize>,
    /// The size of everything else, such as norms, which is the same on every device.
    pub other_bytes: u64,
}

impl WeightSizes {
    /// The size of all the weights as they are stored.
    pub(super) fn stored_bytes(&self) -> u64 {
        self.other_bytes + self.linears.iter().map(|matrix| matrix.bytes).sum::<u64>()
    }

    /// Whether a device with this arithmetic has any of the weights to unpack.
    pub(super) fn needs_unpacking(&self, arithmetic: &DeviceArithmetic) -> bool {
        self.linears
            .iter()
            .any(|matrix| arithmetic.unpacks(matrix.storage))
    }

    /// The size of all the weights, once a device with this arithmetic has unpacked what it can.
    pub(super) fn unpacked_bytes(&self, arithmetic: &DeviceArithmetic) -> u64 {
        let mut bytes = self.other_bytes;
        for matrix in &self.linears {
            bytes += if arithmetic.unpacks(matrix.storage) {
                BF16_BYTES * matrix.value_count
            } else {
                matrix.bytes
            };
        }
        bytes
    }
}
