//! Burn's tensors as the flat device buffers that kernels take, and the allocation of new buffers.

#[cfg(feature = "cuda")]
use std::sync::OnceLock;

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{Bytes, DType, Device, Int, Shape, Tensor, TensorData};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

#[cfg(feature = "cuda")]
use super::cuda::{CudaBuffer, CudaQueue};
use crate::MAX_GPU_VALUES;

/// The panic message for a tensor of another backend.
pub const EXPECTED_GPU_TENSOR: &str = "the GPU's ops take tensors on a GPU";
/// The largest buffer that is taken from CubeCL's memory pool.
///
/// Every page of the pool grows to the size of the largest buffer so far, and never shrinks. So a
/// larger buffer gets a dedicated allocation, which CUDA's driver makes and frees in stream order,
/// without stopping the device.
const MAX_POOLED_BYTES: usize = 256 << 20;
/// The same limit for the KV cache. A long prompt's cache is many buffers of one size, which could
/// leave half of each page empty.
const MAX_POOLED_KV_CACHE_BYTES: usize = MAX_POOLED_BYTES / 4;
/// More memory than any GPU has, so that asking for this much makes an allocation fail.
const IMPOSSIBLE_BYTES: usize = 1 << 50;

/// A tensor on a GPU whose values are contiguous, or a transposed view of a contiguous matrix.
/// Clones share the memory.
#[derive(Clone, Debug)]
pub struct GpuBuffer(pub CubeTensor);

impl GpuBuffer {
    /// The tensor's values, detached from autodiff. They are copied only if they are not
    /// contiguous.
    pub fn from_tensor<const D: usize>(tensor: &Tensor<D>) -> Self {
        let primitive = tensor
            .clone()
            .without_autodiff()
            .try_into_primitive::<CubeBackend>()
            .expect(EXPECTED_GPU_TENSOR);
        Self(into_contiguous(primitive))
    }

    /// Uploads 32-bit words. A buffer cannot be empty, so an empty list becomes a single zero.
    pub fn from_words(words: impl IntoIterator<Item = u32>, device: &Device) -> Self {
        let mut words: Vec<i32> = words.into_iter().map(u32::cast_signed).collect();
        if words.is_empty() {
            words.push(0);
        }
        let shape = [words.len()];
        let tensor =
            Tensor::<1, Int>::from_data(TensorData::new(words, shape), (device, DType::I32));
        Self(
            tensor
                .try_into_primitive::<CubeBackend>()
                .expect(EXPECTED_GPU_TENSOR),
        )
    }

    /// Uploads indices, which a kernel reads as `u32`.
    pub fn from_indices(indices: impl IntoIterator<Item = usize>, device: &Device) -> Self {
        Self::from_words(indices.into_iter().map(|index| index as u32), device)
    }

    /// Uploads `bytes`, padded to whole 32-bit words, to this buffer's device. The bytes get a
    /// dedicated allocation, because the pool's pages would waste memory on weights.
    pub fn upload_dedicated(&self, mut bytes: Vec<u8>) -> Self {
        let client = self.client();
        let words = bytes.len().div_ceil(size_of::<u32>());
        bytes.resize(words * size_of::<u32>(), 0);
        let handle = client.memory_dedicated_allocation(bytes, |bytes| {
            client.create(Bytes::from_bytes_vec(bytes))
        });
        // Without this wait, the host's copies of many weights would pile up in the queue. A failed
        // upload is reported later, when a result is read.
        _ = cubecl::future::block_on(client.sync());
        let uploaded = Self(CubeTensor {
            handle,
            ..self.0.clone()
        });
        uploaded.view([words], DType::I32)
    }

    /// The start of this buffer's memory, as a contiguous tensor of the given shape and dtype.
    pub fn view(&self, shape: impl Into<Shape>, dtype: DType) -> Self {
        let CubeTensor {
            client,
            device,
            handle,
            ..
        } = self.0.clone();
        let shape: Shape = shape.into();
        let unused_bytes = handle.size_in_used() - (shape.num_elements() * dtype.size()) as u64;
        Self(CubeTensor::new_contiguous(
            client,
            device,
            shape,
            handle.offset_end(unused_bytes),
            dtype,
        ))
    }

    /// The `bytes` bytes from `start` on, as 32-bit words. Both must be multiples of a word.
    #[cfg(feature = "cuda")]
    pub fn word_range(&self, start: usize, bytes: usize) -> Self {
        let rest = Self(CubeTensor {
            handle: self.0.handle.clone().offset_start(start as u64),
            ..self.0.clone()
        });
        rest.view([bytes / size_of::<u32>()], DType::I32)
    }

    /// A view of this matrix with its two axes swapped.
    pub fn transposed(&self) -> Self {
        let mut tensor = self.0.clone();
        tensor.meta.swap(0, 1);
        Self(tensor)
    }

    #[cfg(feature = "cuda")]
    pub fn is_transposed(&self) -> bool {
        self.strides()[1] != 1
    }

    /// An uninitialized `f32` buffer on the same device, for a kernel to fill.
    pub fn new_empty(&self, shape: impl Into<Shape>) -> Self {
        self.new_empty_with_dtype(shape, DType::F32)
    }

    pub fn new_empty_with_dtype(&self, shape: impl Into<Shape>, dtype: DType) -> Self {
        self.allocate(shape.into(), dtype, MAX_POOLED_BYTES)
    }

    /// Like [`new_empty`](Self::new_empty), for keys or values that outlive the forward pass.
    pub fn new_empty_for_kv_cache(&self, shape: [usize; 2]) -> Self {
        self.allocate(shape.into(), DType::F32, MAX_POOLED_KV_CACHE_BYTES)
    }

    /// A buffer of this one's shape that CubeCL knows to hold no values. All that is computed from
    /// it is invalid too, and reading any of that reports a failure.
    #[cfg(feature = "cuda")]
    pub fn new_invalid(&self) -> Self {
        self.fail_to_allocate(self.0.shape(), self.0.dtype)
    }

    /// An allocation that fails is the only way to have CubeCL mark a buffer as invalid.
    fn fail_to_allocate(&self, shape: Shape, dtype: DType) -> Self {
        let CubeTensor { client, device, .. } = self.0.clone();
        let handle = client.empty(IMPOSSIBLE_BYTES);
        Self(CubeTensor::new_contiguous(
            client, device, shape, handle, dtype,
        ))
    }

    fn allocate(&self, shape: Shape, dtype: DType, max_pooled_bytes: usize) -> Self {
        if shape.num_elements() > MAX_GPU_VALUES {
            // The memory plan normally refuses such work with a clear error. If any gets this far,
            // a kernel's indices would wrap around and give a wrong result.
            return self.fail_to_allocate(shape, dtype);
        }
        let CubeTensor { client, device, .. } = self.0.clone();
        let is_pooled = shape.num_elements() * dtype.size() <= max_pooled_bytes;
        let create = |()| empty_device_contiguous_dtype(client, device, shape, dtype);
        Self(if is_pooled {
            create(())
        } else {
            self.client().memory_dedicated_allocation((), create)
        })
    }

    /// CubeCL's handle to this buffer's device, through which kernels are launched.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    pub fn num_elements(&self) -> usize {
        self.0.shape().num_elements()
    }

    /// The rows and columns of a matrix.
    pub fn dims(&self) -> [usize; 2] {
        self.0.shape().dims()
    }

    /// The distances between a matrix's rows and between its columns, in elements.
    pub fn strides(&self) -> [usize; 2] {
        let strides = self.0.meta.strides();
        [strides[0], strides[1]]
    }

    /// The dtype, in the form that selects the element type of a generic kernel.
    pub fn elem_type(&self) -> ElemType {
        dtype_to_storage_type(self.0.dtype)
    }

    /// The buffer as a kernel's argument, without the padding that CUDA's allocations have and
    /// WebGPU's lack.
    pub fn as_arg(&self) -> BufferArg {
        let flat = self.view([self.num_elements()], self.0.dtype);
        flat.0.into_buffer_arg()
    }

    /// A tensor that shares this buffer's memory, and is not tracked by autodiff.
    pub fn to_tensor<const D: usize>(&self) -> Tensor<D> {
        Tensor::from_primitive::<CubeBackend>(self.0.clone())
    }
}

/// A buffer whose values never change, and that many launches read. A CUDA queue borrows it only
/// once.
#[derive(Debug)]
pub struct ResidentBuffer {
    pub buffer: GpuBuffer,
    #[cfg(feature = "cuda")]
    borrowed: OnceLock<CudaBuffer>,
}

impl From<GpuBuffer> for ResidentBuffer {
    fn from(buffer: GpuBuffer) -> Self {
        Self {
            buffer,
            #[cfg(feature = "cuda")]
            borrowed: OnceLock::new(),
        }
    }
}

#[cfg(feature = "cuda")]
impl ResidentBuffer {
    /// The buffer as the queue of its GPU sees it.
    pub fn on(&self, queue: &'static CudaQueue) -> &CudaBuffer {
        self.borrowed.get_or_init(|| queue.borrow(&self.buffer))
    }
}
