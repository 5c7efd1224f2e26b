//! The HTTP server. `docs/api.md` describes its routes.
//!
//! A request passes through the middleware in `recorder` and `access`, a handler in `routes`, and
//! `pipeline`, which tokenizes the request and puts it in the `queue`. A `worker` thread takes
//! batches from the queue and runs the model on them.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.
//!
//! Here "native" means the format of `/v1/systemone`, as opposed to OpenAI's. A `Decider` is a
//! loaded model that is ready to answer. An `Inquiry` is a request with its prompts, and the logits
//! that have been computed for those prompts so far.

mod access;
mod access_log;
mod api_error;
mod app;
mod body;
mod connections;
mod error;
mod memory_budget;
mod metrics;
mod models;
mod open_connections;
mod options;
mod paths;
mod pipeline;
mod playground;
mod preparation;
mod queue;
mod recorder;
mod request_id;
mod routes;
mod server;
mod signals;
mod sites;
mod time_share;
mod unread_body;
mod worker;

pub use error::{DeviceFault, ModelLoadError, ServerError};
pub use options::ServerOptions;
pub use server::serve;
pub use sites::{AllowedHost, AllowedOrigin, SiteError};
