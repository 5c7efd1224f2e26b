//! The errors that stop the whole server. The errors of single requests are in `api_error`.

use std::error::Error;
use std::io;
use std::sync::Arc;

use fulmen_engine::EngineError;

/// What is reported after a panic. The panic's own message is in the server's log.
pub const CRASH_MESSAGE: &str = "the engine failed, which is a bug in Fulmen";

/// The error of the function that loads the models for [`serve`](crate::serve).
pub type ModelLoadError = Box<dyn Error + Send + Sync>;

/// Why the server could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// The socket, the async runtime or the signal handlers could not be set up.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The models could not be loaded.
    #[error(transparent)]
    Load(ModelLoadError),
    /// A model could not be warmed up, or its log of reads could not be opened.
    #[error("{0}")]
    Startup(#[source] Box<EngineError>),
    /// A GPU can no longer be used.
    #[error("{0}")]
    Device(DeviceFault),
    /// A thread that loads or runs the models panicked.
    #[error("{}", CRASH_MESSAGE)]
    Crashed,
}

/// A GPU error from which only a restart of the process can recover.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceFault(Arc<dyn Error + Send + Sync>);

impl DeviceFault {
    pub(crate) fn new(cause: impl Error + Send + Sync + 'static) -> Self {
        Self(Arc::new(cause))
    }
}
