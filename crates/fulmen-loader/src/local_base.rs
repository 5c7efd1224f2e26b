//! Finds an adapter's base model on this machine.
//!
//! An adapter is shared, so its config has only the name of a local base's file or folder. The path
//! is in the *training record*, on the machine that trained the adapter.

use std::path::{Path, PathBuf};

use fulmen_data::TrainingRecord;
use fulmen_decision::DecisionFile;
use fulmen_formats::{FormatError, IoContext};
use fulmen_models::AdapterConfig;

/// Looks for the base called `configured` where the adapter was trained, then from the adapter's
/// folder, and then beside that folder.
pub(crate) fn find(adapter: &Path, configured: &str) -> Result<Option<PathBuf>, FormatError> {
    let folder = adapter.canonicalize().reading(adapter)?;
    let recorded = recorded_paths(adapter)?
        .into_iter()
        .filter(|path| path.file_name().is_some_and(|name| name == configured) && path.exists())
        // If the same training ran on several copies of the base, the nearest is this adapter's.
        .max_by_key(|path| shared_depth(path, &folder));
    if recorded.is_some() {
        return Ok(recorded);
    }

    let from_adapter = adapter.join(configured);
    if from_adapter.exists() {
        return Ok(Some(from_adapter));
    }
    let is_plain_name = Path::new(configured)
        .file_name()
        .is_some_and(|name| name == configured);
    let beside = folder.with_file_name(configured);
    let is_base = is_plain_name && beside.exists() && !beside.join(AdapterConfig::FILE).exists();
    Ok(is_base.then_some(beside))
}

fn recorded_paths(adapter: &Path) -> Result<Vec<PathBuf>, FormatError> {
    let decision_file = adapter.join(DecisionFile::FILE);
    if !decision_file.exists() {
        return Ok(Vec::new());
    }
    let made_from = DecisionFile::open(&decision_file)?.made_from;
    let id = made_from.get(TrainingRecord::KEY);
    match id.and_then(|id| TrainingRecord::find(id)) {
        Some(record) => record.base_paths(),
        None => Ok(Vec::new()),
    }
}

/// The number of leading components that two paths have in common.
fn shared_depth(left: &Path, right: &Path) -> usize {
    left.iter()
        .zip(right)
        .take_while(|(left, right)| left == right)
        .count()
}
