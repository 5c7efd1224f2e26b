//! Where the history of a model's refits is kept. `fulmen-export` reads and writes it.

use std::path::{Path, PathBuf};

use crate::has_format;

/// The value of the file's `format` key.
pub const FORMAT: &str = "fulmen-calibration-history";

const FILE: &str = "calibration-history.json";

/// The history's path: inside a model's or a release's folder, or beside a GGUF file.
pub fn path_for(model: &Path) -> PathBuf {
    if model.is_dir() {
        model.join(FILE)
    } else {
        model.with_added_extension(FILE)
    }
}

/// The history's name in `folder`, if there is one. It belongs to the model there, so a command
/// that replaces the model takes the history away with it.
pub fn file_in(folder: &Path) -> Option<PathBuf> {
    has_format(&folder.join(FILE), FORMAT).then(|| FILE.into())
}
