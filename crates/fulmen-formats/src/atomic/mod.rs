//! The one writer of every command's output.
//!
//! Output is *staged* (written under a hidden name) and then *committed* (moved into place), so it
//! appears whole or not at all. A command first takes a *claim* on its target, which keeps a second
//! writer out. A commit deletes only the files that its caller names as an earlier output's.

mod claim;
mod cleanup;
mod destination;
mod file;
mod folder;
mod pending;
mod stand_in;
#[cfg(test)]
mod tests;
mod tree;

use std::ffi::OsStr;

pub use cleanup::{abandon_staging, remove_abandoned};
pub use destination::check_not_input;
pub use file::{FileClaim, StagedFile, check_writable, has_format, write_atomically};
pub use folder::{FileSet, StagedFolder, finish_interrupted_commit};

/// The prefix of the name of every file or folder that is still being written.
const STAGING_PREFIX: &str = ".fulmen-staging-";

/// Whether an entry of a folder is this module's own, and so neither output nor a user's file.
pub fn is_work_in_progress(name: &OsStr) -> bool {
    is_staging(name) || name == pending::PENDING_FOLDER
}

fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes()
        .starts_with(STAGING_PREFIX.as_bytes())
}
