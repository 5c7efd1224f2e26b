//! The allow lists of config keys and GGUF keys.
//!
//! No list of the keys that Fulmen applies is kept by hand. The readers note each key that the code
//! asks for, and a key that nothing asked for is *unknown*. So a key is known in one of three ways:
//!
//! - It is read, and its value is applied.
//! - It is required to have the value that Fulmen implements.
//! - It is skipped as harmless, because it cannot change a logit.

mod harmless;
mod section;
#[cfg(test)]
mod tests;
mod unknown;

pub(crate) use harmless::HARMLESS_GGUF_PREFIXES;
pub(crate) use section::ConfigSection;
pub use unknown::{PROCESSOR_SECTION, UnknownKeys, remove_keys};
