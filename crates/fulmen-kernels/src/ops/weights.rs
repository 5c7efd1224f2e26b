//! Frozen weights and LoRA branches on a device, in the form that its backend multiplies by.

use std::sync::Arc;

use burn::tensor::Tensor;
use fulmen_formats::Matrix;
#[cfg(feature = "cuda")]
use fulmen_formats::{Encoding, Scaling};
use ndarray::Array2;

use super::Ops;
use super::linear::LoraMatrices;
use crate::backend::Backend;
#[cfg(feature = "gpu")]
use crate::gpu::PackedWeight;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaLora, Element, load_joined};

/// cuBLASLt needs each row of a weight to be a multiple of this many bytes.
#[cfg(feature = "cuda")]
const ROW_ALIGNMENT_BYTES: usize = 16;

/// The frozen `[out_features, in_features]` weight of a linear layer. Clones share the memory.
#[derive(Clone, Debug)]
pub struct LinearWeight {
    pub(super) storage: WeightStorage,
    /// If the layer's input is rounded to FP8, how many of a token's values share a scale.
    pub(super) fp8_group_size: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum WeightStorage {
    /// In the checkpoint's own encoding. The CPU backend decodes a small part at a time.
    Host(Matrix),
    #[cfg(feature = "gpu")]
    OnGpu(Arc<PackedWeight>),
    /// Decoded to `f32`.
    Dense(Arc<Tensor<2>>),
}

impl LinearWeight {
    /// `input` as the weight multiplies it.
    pub(super) fn round_input(&self, ops: &Ops, input: Tensor<2>) -> Tensor<2> {
        match self.fp8_group_size {
            Some(group_size) => ops.round_to_fp8(input, group_size),
            None => input,
        }
    }
}

/// The matrices of a LoRA branch, with the copies in `bf16` that the fused kernels need. Without
/// those copies, as for a branch that is being trained, the layer runs its plain ops.
#[derive(Clone, Debug)]
pub struct LoraWeights {
    matrices: Arc<LoraMatrices>,
    #[cfg(feature = "cuda")]
    pub(super) on_queue: Option<Arc<CudaLora>>,
}

impl From<LoraMatrices> for LoraWeights {
    fn from(matrices: LoraMatrices) -> Self {
        Self {
            matrices: Arc::new(matrices),
            #[cfg(feature = "cuda")]
            on_queue: None,
        }
    }
}

impl LoraWeights {
    /// The branch in `f32`.
    pub fn matrices(&self) -> &LoraMatrices {
        &self.matrices
    }
}

impl Ops {
    /// Puts a matrix on this device, as it is stored if the backend can decode that.
    pub fn load_weight(&self, matrix: Matrix) -> LinearWeight {
        let fp8_group_size = self.fp8_group_size(&matrix);
        let storage = match self.backend {
            Backend::Cpu(_) => WeightStorage::Host(matrix),
            #[cfg(feature = "gpu")]
            Backend::Gpu(settings) if PackedWeight::is_addressable(&matrix) => {
                let packed = PackedWeight::new(&matrix, settings.matmul_dtype.into(), &self.device);
                WeightStorage::OnGpu(Arc::new(packed))
            }
            _ => WeightStorage::Dense(Arc::new(self.tensor(matrix.to_f32(), matrix.dims()))),
        };
        LinearWeight {
            storage,
            fp8_group_size,
        }
    }

    /// Puts the weights of one or more layers that take the same input on this device.
    ///
    /// For tensor cores, neighbours of one type become a single matrix, which
    /// [`linears`](Self::linears) multiplies by at once. These are also the weights that
    /// [`unpacking_at_load`](Self::unpacking_at_load) applies to.
    pub fn load_weights(&self, matrices: &[Matrix]) -> Vec<LinearWeight> {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.queue {
            let mut weights = Vec::new();
            for run in matrices.chunk_by(|a, b| self.joined_element(a) == self.joined_element(b)) {
                let Some(element) = self.joined_element(&run[0]) else {
                    weights.extend(run.iter().map(|matrix| self.load_weight(matrix.clone())));
                    continue;
                };
                for (matrix, part) in run.iter().zip(load_joined(queue, run, element)) {
                    weights.push(LinearWeight {
                        storage: WeightStorage::OnGpu(Arc::new(part)),
                        fp8_group_size: self.fp8_group_size(matrix),
                    });
                }
            }
            return weights;
        }
        let load = |matrix: &Matrix| self.load_weight(matrix.clone());
        matrices.iter().map(load).collect()
    }

    /// The type in which a matrix is kept for cuBLASLt, or `None` if it stays packed.
    #[cfg(feature = "cuda")]
    fn joined_element(&self, matrix: &Matrix) -> Option<Element> {
        let Backend::Gpu(settings) = self.backend else {
            return None;
        };
        let [rows, columns] = matrix.dims();
        let fits = |element: Element| {
            let row_bytes = columns * element.bytes();
            // The plain ops still unpack a part with 32-bit offsets.
            row_bytes.is_multiple_of(ROW_ALIGNMENT_BYTES) && u32::try_from(rows * row_bytes).is_ok()
        };
        let is_fp8 = super::fp8_scaling(matrix) == Some(Scaling::Channel)
            && self.multiplies_in_fp8(Scaling::Channel)
            && matrix.sources().iter().all(|sources| sources.is_sorted());
        let is_bf16 = settings.unpacks_at_load || matrix.stored().encoding() == Encoding::BF16;
        if is_fp8 && fits(Element::Fp8) {
            Some(Element::Fp8)
        } else {
            (is_bf16 && fits(Element::Bf16)).then_some(Element::Bf16)
        }
    }

    /// Some rows of a weight, `[rows, in_features]`, if it is on a GPU that can decode them there.
    /// That is quicker than uploading them in `f32`.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn look_up_rows(&self, weight: &LinearWeight, rows: &[usize]) -> Option<Tensor<2>> {
        match &weight.storage {
            #[cfg(feature = "gpu")]
            WeightStorage::OnGpu(packed) => packed.look_up(rows, &self.device),
            _ => None,
        }
    }

    /// Puts a frozen LoRA branch on this device. [`LoraMatrices`] describes the arguments.
    pub fn load_lora(&self, down: &Array2<f32>, up: &Array2<f32>, scale: f32) -> LoraWeights {
        let upload = |values: &Array2<f32>| {
            self.tensor(values.iter().copied().collect(), values.dim().into())
        };
        LoraWeights {
            matrices: Arc::new(LoraMatrices {
                down: upload(down),
                up: upload(up),
                scale,
            }),
            #[cfg(feature = "cuda")]
            on_queue: self
                .fused_queue()
                .map(|queue| Arc::new(CudaLora::new(queue, down, up, scale))),
        }
    }
}
