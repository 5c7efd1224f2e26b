//! Burn's tensors as the flat buffers that kernels take.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{Bytes, DType, Device, Int, Shape, Tensor, TensorData};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::MAX_GPU_VALUES;

pub const ON_A_GPU: &str = "the GPU's ops take tensors on a GPU";
/// The units of a cube, for every kernel.
pub const UNITS: usize = 128;
/// WebGPU's limit along one axis.
const MAX_CUBES: usize = 65_535;
/// Every page of CubeCL's pool grows to the largest buffer so far, for good. So a larger one gets memory of its own,
/// which CUDA's driver hands out and takes back in the stream's order, without stopping the device.
const MAX_POOLED_BYTES: usize = 256 << 20;
/// A long prompt's keys are many buffers of one size, which could leave half of each page empty.
const MAX_POOLED_KEY_BYTES: usize = MAX_POOLED_BYTES / 4;
const IMPOSSIBLE_BYTES: usize = 1 << 50;

/// Contiguous values, or the transpose of a contiguous matrix.
#[derive(Clone, Debug)]
pub struct Buffer(pub CubeTensor);

impl Buffer {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        Self(into_contiguous(
            tensor
                .clone()
                .without_autodiff()
                .try_into_primitive::<CubeBackend>()
                .expect(ON_A_GPU),
        ))
    }

    /// A kernel reads these as `u32`. There is at least one, as a buffer cannot be empty.
    pub fn of_words(words: impl IntoIterator<Item = u32>, device: &Device) -> Self {
        let mut words = Vec::from_iter(words.into_iter().map(u32::cast_signed));
        words.resize(words.len().max(1), 0);
        let shape = [words.len()];
        let tensor =
            Tensor::<1, Int>::from_data(TensorData::new(words, shape), (device, DType::I32));
        Self(tensor.try_into_primitive::<CubeBackend>().expect(ON_A_GPU))
    }

    pub fn of_indices(indices: impl IntoIterator<Item = usize>, device: &Device) -> Self {
        Self::of_words(indices.into_iter().map(|index| index as u32), device)
    }

    /// Words on the same device, outside its pool, whose pages would waste memory on weights.
    pub fn lasting(&self, bytes: &[u8]) -> Self {
        let (client, words) = (self.client(), bytes.len().div_ceil(size_of::<u32>()));
        let mut padded = Vec::with_capacity(words * size_of::<u32>());
        padded.extend_from_slice(bytes);
        padded.resize(words * size_of::<u32>(), 0);
        let handle = client.memory_dedicated_allocation(padded, |padded| {
            client.create(Bytes::from_bytes_vec(padded))
        });
        // Or the host's copies of many weights would queue up. A failure shows when a result is read.
        _ = cubecl::future::block_on(client.sync());
        Self(CubeTensor {
            handle,
            ..self.0.clone()
        })
        .viewed([words], DType::I32)
    }

    /// The same memory, from its start.
    pub fn viewed(&self, shape: impl Into<Shape>, dtype: DType) -> Self {
        let (
            CubeTensor {
                client,
                device,
                handle,
                ..
            },
            shape,
        ) = (self.0.clone(), shape.into());
        let spare = handle.size_in_used() - (shape.num_elements() * dtype.size()) as u64;
        Self(CubeTensor::new_contiguous(
            client,
            device,
            shape,
            handle.offset_end(spare),
            dtype,
        ))
    }

    pub fn transposed(&self) -> Self {
        let mut tensor = self.0.clone();
        tensor.meta.swap(0, 1);
        Self(tensor)
    }

    #[cfg(feature = "cuda")]
    pub fn is_transposed(&self) -> bool {
        self.strides()[1] != 1
    }

    /// Floats on the same device, which a kernel is to fill.
    pub fn blank(&self, shape: impl Into<Shape>) -> Self {
        self.blank_of(shape, DType::F32)
    }

    pub fn blank_of(&self, shape: impl Into<Shape>, dtype: DType) -> Self {
        self.allocate(shape.into(), dtype, MAX_POOLED_BYTES)
    }

    /// As [`blank`](Self::blank), for keys or values that outlive the pass.
    pub fn blank_for_keys(&self, shape: [usize; 2]) -> Self {
        self.allocate(shape.into(), DType::F32, MAX_POOLED_KEY_BYTES)
    }

    fn allocate(&self, shape: Shape, dtype: DType, max_pooled_bytes: usize) -> Self {
        let CubeTensor { client, device, .. } = self.0.clone();
        if shape.num_elements() > MAX_GPU_VALUES {
            // The memory plan refuses such work by name. Should any get past it, a kernel's indices would wrap and
            // give a wrong result. So this asks for more than any GPU has, and the next read reports the failure.
            let handle = client.empty(IMPOSSIBLE_BYTES);
            return Self(CubeTensor::new_contiguous(
                client, device, shape, handle, dtype,
            ));
        }
        let is_pooled = shape.num_elements() * dtype.size() <= max_pooled_bytes;
        let make = |()| empty_device_contiguous_dtype(client, device, shape, dtype);
        Self(if is_pooled {
            make(())
        } else {
            self.client().memory_dedicated_allocation((), make)
        })
    }

    pub fn client(&self) -> &Client {
        &self.0.client
    }

    pub fn count(&self) -> usize {
        self.0.shape().num_elements()
    }

    pub fn dims(&self) -> [usize; 2] {
        self.0.shape().dims()
    }

    pub fn strides(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.0.meta.strides()[axis])
    }

    pub fn element(&self) -> ElemType {
        dtype_to_storage_type(self.0.dtype)
    }

    /// The buffer as a kernel's argument, without the padding that CUDA's allocations have and WebGPU's lack.
    pub fn argument(&self) -> BufferArg {
        self.viewed([self.count()], self.0.dtype)
            .0
            .into_buffer_arg()
    }

    pub fn tensor<const D: usize>(&self) -> Tensor<D> {
        Tensor::from_primitive::<CubeBackend>(self.0.clone())
    }
}

/// At least this many cubes. A kernel must leave the spare ones idle.
pub fn cubes(count: usize) -> CubeCount {
    let rows = count.div_ceil(MAX_CUBES);
    CubeCount::Static(count.div_ceil(rows) as u32, rows as u32, 1)
}

/// Enough cubes for one unit to a value.
pub fn cubes_over(values: usize) -> CubeCount {
    cubes(values.div_ceil(UNITS))
}

pub fn units() -> CubeDim {
    CubeDim::new_1d(UNITS as u32)
}
