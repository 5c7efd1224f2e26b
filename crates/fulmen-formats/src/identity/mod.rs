//! A model's *identity*: digests of everything that decides its logits, and of nothing else.
//!
//! Reads, calibrations, adapters and releases record the identity of their model in their
//! provenance (`made_from`), and every check of "is this the same model?" compares two identities.

mod cache;
pub mod digest;
mod former_hashes;
mod lineage;
mod model;

pub use cache::FileStamp;
pub use former_hashes::remember_former_hash;
pub use lineage::{CalibrationMismatch, Lineage};
pub use model::{ModelIdentity, ModelPart, without_model, without_names};
