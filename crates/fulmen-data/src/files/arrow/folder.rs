//! Finds the Arrow files in a folder that `save_to_disk` of Hugging Face `datasets` wrote.

use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, text};
use serde::Deserialize;

use crate::files::error::FileSyntaxError;
use crate::files::file_bytes::FileBytes;

/// The `state.json` of a `Dataset`.
#[derive(Deserialize)]
struct DatasetState {
    #[serde(rename = "_data_files")]
    shards: Vec<Shard>,
}

#[derive(Deserialize)]
struct Shard {
    filename: PathBuf,
}

/// The `dataset_dict.json` of a `DatasetDict`, which has a folder for each split.
#[derive(Deserialize)]
struct DatasetDict {
    splits: Vec<String>,
}

/// Opens the folder's shards, in the order of their rows.
pub(in crate::files) fn open_shards(folder: &Path) -> Result<Vec<FileBytes>, FormatError> {
    let invalid = |error: FileSyntaxError| FormatError::invalid(folder, error);
    let dict_path = folder.join("dataset_dict.json");
    let mut dataset = folder.to_owned();
    if dict_path.is_file() {
        let DatasetDict { splits } = text::read_json(&dict_path)?;
        // Reading all splits would mix the test rows into the others.
        let [only_split] = splits.as_slice() else {
            return Err(invalid(FileSyntaxError::SeveralSplits { splits }));
        };
        dataset = entry_of(folder, Path::new(only_split));
    }
    let state_path = dataset.join("state.json");
    if !state_path.is_file() {
        return Err(invalid(FileSyntaxError::NotADatasetFolder));
    }
    let state: DatasetState = text::read_json(&state_path)?;
    let shards = state.shards.iter();
    shards
        .map(|shard| FileBytes::open(&entry_of(&dataset, &shard.filename)))
        .collect()
}

/// Only the last part of `name` counts, so that a dataset cannot name files outside its folder.
fn entry_of(folder: &Path, name: &Path) -> PathBuf {
    folder.join(name.file_name().unwrap_or_default())
}
