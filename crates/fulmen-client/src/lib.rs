//! Reads labelled rows through any server of `/v1/systemone`.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod endpoint;
mod health;
mod reading;

pub use endpoint::{Endpoint, Options};
pub use reading::Job;

/// Why rows could not be read through a server.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ClientError {
    #[error(transparent)]
    Data(#[from] fulmen_data::DataError),
    #[error(transparent)]
    File(#[from] fulmen_formats::FormatError),
    #[error("{0}")]
    Endpoint(String),
}
