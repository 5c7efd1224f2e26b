//! An HTTP client that sends labelled rows to any server of `/v1/systemone`, and turns its answers
//! into *reads*: the label logits of each question, with the right answer.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod endpoint;
mod error;
mod health;
mod reading;

pub use endpoint::{Endpoint, EndpointOptions};
pub use error::ClientError;
pub use reading::EndpointReadJob;
