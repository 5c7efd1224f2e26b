//! Finds the split GGUF model that a folder stands for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use fulmen_formats::IoContext;
use fulmen_formats::gguf::PartName;

use crate::error::LoadError;
use crate::file_names::{is_gguf_model, is_model_folder};

/// If `path` is a folder of the parts of a split model, and no other kind of model's folder, the
/// path of the first part.
pub fn first_part_in(path: &Path) -> Result<Option<PathBuf>, LoadError> {
    if !path.is_dir() || is_model_folder(path) {
        return Ok(None);
    }
    let mut has_parts = false;
    let mut models = BTreeSet::new();
    for entry in fs::read_dir(path).reading(path)? {
        let file_name = entry.reading(path)?.file_name();
        let file_name = file_name.to_string_lossy();
        // macOS puts a hidden file of attributes beside each file on some file systems.
        if !is_gguf_model(&file_name) || file_name.starts_with('.') {
            continue;
        }
        if let Some(part) = PartName::parse(&file_name) {
            has_parts = true;
            models.insert(part.with_number(1));
        } else {
            models.insert(file_name.into_owned());
        }
    }
    if !has_parts {
        return Ok(None);
    }
    if models.len() > 1 {
        return Err(LoadError::SeveralGgufModels {
            folder: path.into(),
            files: models.into_iter().collect(),
        });
    }
    Ok(models.first().map(|first| path.join(first)))
}
