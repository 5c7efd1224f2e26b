//! Tells the files of an earlier training from the user's own, which are never replaced.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use fulmen_calibrate::report;
use fulmen_data::TrainedOn;
use fulmen_decision::{ChatSettings, DecisionFile, Tokenizer};
use fulmen_formats::stored::Stored;
use fulmen_formats::{FileSet, FormatError, calibration_history, has_format};
use fulmen_loader::TOKENIZER_FOLDER;
use fulmen_models::{Adapter, AdapterConfig, FolderConfig};

use crate::history::{METRICS_FILE, TrainingEvent};
use crate::tensorboard::event_files_in;

pub const REPORT_FILE: &str = "training.html";

/// Whether training wrote the model in `folder`, as its report shows.
fn is_training_output(folder: &Path) -> bool {
    has_format(&folder.join(REPORT_FILE), report::FORMAT)
}

/// The files that an earlier training wrote into `folder`. Beyond those that every training writes,
/// a whole model has the same files as its successor, which are `new_files`.
pub fn own_files(folder: &Path, new_files: &FileSet) -> FileSet {
    if !is_training_output(folder) {
        return FileSet::new();
    }
    let mut files = new_files.clone();
    files.extend(calibration_history::file_in(folder));
    files.extend(event_files_in(folder));
    // Fulmen 0.1.0 kept this list in the folder, where it would outlive the model it describes.
    if has_format(&folder.join(TrainedOn::FILE), TrainedOn::FORMAT) {
        files.insert(TrainedOn::FILE.into());
    }
    // The earlier model may have been in other shards, which would hide the new ones.
    if new_files.contains(Path::new(FolderConfig::FILE)) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if is_weights_file(&entry.file_name().to_string_lossy()) {
                files.insert(entry.file_name().into());
            }
        }
        // The earlier model may have had other tokens.
        for name in [
            Tokenizer::FILE,
            ChatSettings::CONFIG_FILE,
            ChatSettings::TEMPLATE_FILE,
        ] {
            files.insert(Path::new(TOKENIZER_FOLDER).join(name));
        }
    }
    files
}

fn is_weights_file(name: &str) -> bool {
    let is_shard =
        name.starts_with("model") && name.contains("-of-") && name.ends_with(".safetensors");
    is_shard || name == "model.safetensors" || name == "model.safetensors.index.json"
}

/// Fails if `folder` has a file that training writes, and is not an earlier training's output.
pub fn check_replaceable(folder: &Path) -> Result<(), FormatError> {
    if is_training_output(folder) {
        return Ok(());
    }
    let names = [
        REPORT_FILE,
        METRICS_FILE,
        DecisionFile::FILE,
        Adapter::WEIGHTS,
        AdapterConfig::FILE,
    ];
    for name in names {
        let path = folder.join(name);
        if path.symlink_metadata().is_ok() {
            return Err(FormatError::ForeignFile { path });
        }
    }
    Ok(())
}

/// Whether the file at `path` is a run's metrics, which a kill may have cut short anywhere.
pub fn is_metrics_file(path: &Path) -> bool {
    let Ok(file) = File::open(path) else {
        return false;
    };
    let mut line = String::new();
    if BufReader::new(file).read_line(&mut line).is_err() {
        return false;
    }
    let is_cut_short = !line.ends_with('\n') && line.starts_with(r#"{"event":""#);
    line.is_empty() || is_cut_short || serde_json::from_str::<TrainingEvent>(&line).is_ok()
}
