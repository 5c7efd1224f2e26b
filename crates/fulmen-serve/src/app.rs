//! The state that handlers and workers share: the models, the queue, the metrics and the log.

use std::sync::{Arc, OnceLock};

use fulmen_engine::Decider;
use fulmen_formats::FormatError;
use tokio::sync::SetOnce;

use crate::access_log::AccessLog;
use crate::api_error::ApiError;
use crate::error::{DeviceFault, ServerError};
use crate::memory_budget::MemoryBudget;
use crate::metrics::{ServerLoad, ServerMetrics};
use crate::models::{ServedModels, StartupOutcome};
use crate::open_connections::OpenConnections;
use crate::options::ServerOptions;
use crate::preparation::PreparationLanes;
use crate::queue::RequestQueue;

/// The state of a running server.
pub struct AppState {
    /// Set when a GPU can no longer be used. The server then refuses new requests, and exits.
    pub device_fault: SetOnce<DeviceFault>,
    pub options: ServerOptions,
    pub queue: RequestQueue,
    pub metrics: ServerMetrics,
    pub access_log: AccessLog,
    pub connections: OpenConnections,
    pub memory_budget: Arc<MemoryBudget>,
    pub preparation_lanes: PreparationLanes,
    /// Empty while the models load and warm up.
    startup: OnceLock<StartupOutcome>,
    /// Set when a file of weights is found to have changed. The server stays up to report that,
    /// because a restart could come while the file is still being written.
    file_change: OnceLock<Arc<FormatError>>,
}

impl AppState {
    pub fn new(options: ServerOptions, access_log: AccessLog) -> Self {
        Self {
            queue: RequestQueue::new(options.queue_capacity),
            metrics: ServerMetrics::new(),
            access_log,
            startup: OnceLock::new(),
            file_change: OnceLock::new(),
            device_fault: SetOnce::new(),
            connections: OpenConnections::new(options.queue_capacity),
            memory_budget: MemoryBudget::new(options.request_memory_bytes),
            preparation_lanes: PreparationLanes::new(),
            options,
        }
    }

    pub fn load(&self) -> ServerLoad {
        ServerLoad {
            queue_depth: self.queue.depth(),
            request_bytes: self.memory_budget.used_bytes(),
            connections: self.connections.count(),
        }
    }

    /// Warms up and checks the models, and makes the outcome visible to the handlers.
    pub fn start(&self, deciders: Vec<Decider>) -> Result<&StartupOutcome, ServerError> {
        let outcome = ServedModels::warm_up(deciders, &self.options)?;
        Ok(self.startup.get_or_init(|| outcome))
    }

    /// Fails if a file of any model's weights has changed, after which no request is served. This
    /// may have to read the files, so it must not run on a handler's thread.
    pub fn check_files(&self) -> Result<(), ApiError> {
        for model in self.models()?.all() {
            if let Err(error) = model.mapped_files().check() {
                let change = self.file_change.get_or_init(|| {
                    self.access_log.error(&error);
                    Arc::new(error)
                });
                return Err(ApiError::FileChanged(change.clone()));
            }
        }
        Ok(())
    }

    /// Returns the models, or the reason why the server cannot answer requests now.
    pub fn models(&self) -> Result<&ServedModels, ApiError> {
        if let Some(fault) = self.device_fault.get() {
            return Err(ApiError::DeviceUnavailable(fault.clone()));
        }
        if let Some(change) = self.file_change.get() {
            return Err(ApiError::FileChanged(change.clone()));
        }
        match self.startup.get() {
            None => Err(ApiError::WarmingUp),
            Some(StartupOutcome::SelfCheckFailed(error)) => {
                let error = ApiError::SelfCheckFailed(error.clone());
                Err(error.described_by(self.options.describe_error))
            }
            Some(StartupOutcome::Ready(models)) => Ok(models),
        }
    }
}
