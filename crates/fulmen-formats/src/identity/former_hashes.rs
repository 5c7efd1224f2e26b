//! The hashes that GGUF files had before their temperatures were changed.
//!
//! Logs, reads and adapters of Fulmen 0.1.0 know their model only by the hash of its whole file.
//! New temperatures change that hash, so it is kept on the machine with the model's identity.

use std::fs;
use std::path::PathBuf;

use super::model::ModelIdentity;
use crate::error::{FormatError, IoContext};
use crate::hash::sha256;
use crate::home;

const FOLDER: &str = "former-hashes";

/// Notes that the file with the model's `weights_sha256` has the model's `base_identity`.
pub fn remember_former_hash(model: &ModelIdentity) -> Result<(), FormatError> {
    if let Some(base_identity) = &model.base_identity
        && let Some(weights_hash) = &model.weights_sha256
        && let Some(path) = entry_path(weights_hash)
        && let Some(folder) = path.parent()
    {
        fs::create_dir_all(folder).writing(folder)?;
        crate::write_atomically(&path, |out| out.write_all(base_identity.as_bytes()))?;
    }
    Ok(())
}

/// The `base_identity` of the file that had this hash, if it was noted.
pub(super) fn base_identity_of(weights_hash: &str) -> Option<String> {
    fs::read_to_string(entry_path(weights_hash)?).ok()
}

fn entry_path(weights_hash: &str) -> Option<PathBuf> {
    // The hash may come from anyone's file, so it is hashed again to be safe as a file name.
    Some(home::data_folder()?.join(FOLDER).join(sha256(weights_hash)))
}
