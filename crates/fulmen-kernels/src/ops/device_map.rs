//! Models that are split over several devices, layer by layer.
//!
//! "The ops" of a layer are its [`Ops`], the handle that computes on that layer's device.

use std::sync::Arc;

use burn::tensor::{Device, Tensor};

use super::Ops;
use super::transfer::permanent_fault;
use crate::error::DeviceError;

/// The device, and its backend, for each layer of a model.
#[derive(Clone, Debug)]
pub(super) struct DeviceMap {
    /// Indexed by layer.
    layers: Arc<[Ops]>,
}

impl DeviceMap {
    /// The ops of the first layer that is on `device`, if any layer is.
    fn on_device(&self, device: &Device) -> Option<&Ops> {
        self.layers.iter().find(|layer| layer.device == *device)
    }

    /// A copy in which `change` has been applied to the ops of every layer.
    pub(super) fn map(&self, change: impl FnMut(&Ops) -> Ops) -> Self {
        Self {
            layers: self.layers.iter().map(change).collect(),
        }
    }
}

impl Ops {
    /// A copy that runs layer `n` of a model on the `n`th item of `layers`. The embedding and the
    /// head stay on the device of `self`.
    pub fn with_device_map(&self, layers: impl IntoIterator<Item = Self>) -> Self {
        // All layers share one deferred error, so that the read-back at the end of a pass reports
        // a failed transfer on any device.
        let share_deferred_error = |layer: Self| Self {
            deferred_error: self.deferred_error.clone(),
            ..layer
        };
        let layers = layers.into_iter().map(share_deferred_error).collect();
        Self {
            device_map: Some(DeviceMap { layers }),
            ..self.clone()
        }
    }

    /// Whether a model's layers are split over several devices.
    pub fn has_device_map(&self) -> bool {
        self.device_map.is_some()
    }

    /// The ops that run the layer at `index`.
    pub fn for_layer(&self, index: usize) -> &Self {
        match &self.device_map {
            Some(device_map) => &device_map.layers[index],
            None => self,
        }
    }

    /// The ops of the device that holds `tensor`, which must belong to this model.
    pub fn for_tensor<const D: usize>(&self, tensor: &Tensor<D>) -> &Self {
        let Some(device_map) = &self.device_map else {
            return self;
        };
        let device = tensor.device().without_autodiff();
        device_map.on_device(&device).unwrap_or(self)
    }

    /// Whether both ops are on one device, so that tensors pass between them without a transfer.
    pub fn shares_device(&self, other: &Self) -> bool {
        self.device == other.device
    }

    /// On each of the model's GPUs, returns the memory that no tensor uses to the driver, and
    /// discards the failures that have not been reported yet.
    pub fn release_memory(&self) {
        for device in self.gpu_devices() {
            _ = device.sync();
            device.memory_cleanup();
            #[cfg(feature = "cuda")]
            if let Some(index) = crate::gpu::cuda::index_of(device) {
                _ = crate::gpu::cuda::memory::release_freed_memory(index);
            }
        }
    }

    /// Takes `bytes` from the GPU's driver, and keeps them for the activations and caches of the
    /// fused kernels. Passes that need no more than that then allocate nothing. A second call only
    /// raises the amount. Any other device reserves nothing.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn reserve_memory(&self, bytes: u64) {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.fused_queue() {
            // Without the reserve, each pass allocates what it needs, and reports any failure.
            _ = queue.reserve_memory(bytes);
        }
    }

    /// The fault, if any, that has made one of the model's GPUs unusable until the process ends.
    pub fn permanent_fault(&self) -> Option<DeviceError> {
        self.gpu_devices().into_iter().find_map(permanent_fault)
    }

    /// The GPUs that hold the embedding, the head or a layer.
    fn gpu_devices(&self) -> Vec<&Device> {
        let mut all_ops = vec![self];
        if let Some(device_map) = &self.device_map {
            all_ops.extend(device_map.layers.iter());
        }
        let mut devices: Vec<&Device> = all_ops
            .into_iter()
            .filter(|ops| ops.is_gpu())
            .map(|ops| &ops.device)
            .collect();
        devices.dedup();
        devices
    }
}
