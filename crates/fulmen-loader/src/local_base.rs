//! Names an adapter's base model in its config, and finds that base again on this machine.
//!
//! An adapter is shared, so its config never has the absolute path of a local base. That path is in
//! the *training record*, on the machine that trained the adapter.

use std::env;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use fulmen_data::TrainingRecord;
use fulmen_decision::DecisionFile;
use fulmen_formats::privacy::{is_location, without_location};
use fulmen_formats::{FormatError, IoContext};
use fulmen_models::AdapterConfig;

use crate::source::ModelSource;

impl ModelSource {
    /// What an adapter on this model calls it: the hub id, a path from the current folder, or else
    /// the bare name. PEFT's auto classes find a base only by the first two.
    pub fn name_for_adapter(&self) -> String {
        if is_location(&self.reference)
            && self.path.file_name() == Path::new(&self.reference).file_name()
            && let Ok(current) = env::current_dir()
            && let Some(path) = shareable_path(&self.path, &current, env::home_dir().as_deref())
        {
            return path;
        }
        without_location(&self.reference).to_owned()
    }
}

/// `path` as seen from the folder `current`, if it was given that way or lies inside that folder.
///
/// A path that passes through the root, or through a folder above `home`, gives `None`. It would
/// reveal as much as an absolute path, such as the user's name.
fn shareable_path(path: &Path, current: &Path, home: Option<&Path>) -> Option<String> {
    let mut outermost = current;
    let mut parents = Vec::new();
    let mut names = Vec::new();
    for component in path.strip_prefix(current).unwrap_or(path).components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if names.is_empty() => {
                outermost = outermost.parent()?;
                parents.push("..");
            }
            Component::Normal(name) => names.push(name.to_str()?),
            _ => return None,
        }
    }
    let is_above_home = home.is_some_and(|home| home != outermost && home.starts_with(outermost));
    if names.is_empty() || outermost.parent().is_none() || is_above_home {
        return None;
    }
    // Without a leading dot, a path such as `models/base` would pass for a hub id elsewhere.
    if parents.is_empty() {
        parents.push(".");
    }
    Some([parents, names].concat().join("/"))
}

/// The name of the base's file or folder, if `configured` is one that Fulmen gives a local base.
fn base_name(configured: &str) -> Option<&OsStr> {
    let name = Path::new(configured).file_name()?;
    let is_relative_path = configured.starts_with("./") || configured.starts_with("../");
    (is_relative_path || name == configured).then_some(name)
}

/// Looks for the base called `configured` where the adapter was trained, then from the adapter's
/// folder, and then beside that folder.
pub(crate) fn find(adapter: &Path, configured: &str) -> Result<Option<PathBuf>, FormatError> {
    let folder = adapter.canonicalize().reading(adapter)?;
    let name = base_name(configured);
    let recorded = recorded_paths(adapter)?
        .into_iter()
        .filter(|path| name.is_some() && path.file_name() == name && path.exists())
        // If the same training ran on several copies of the base, the nearest is this adapter's.
        .max_by_key(|path| shared_depth(path, &folder));
    if recorded.is_some() {
        return Ok(recorded);
    }

    let from_adapter = adapter.join(configured);
    if from_adapter.exists() {
        return Ok(Some(from_adapter));
    }
    let beside = name.map(|name| folder.with_file_name(name));
    Ok(beside.filter(|path| path.exists() && !path.join(AdapterConfig::FILE).exists()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_path_is_relative_and_never_holds_the_users_name() {
        for (current, path, shared) in [
            ("/home/ada/work", "models/base", Some("./models/base")),
            ("/home/ada/work", "/home/ada/work/base", Some("./base")),
            ("/home/ada/work", "../base", Some("../base")),
            ("/home/ada/work", "/home/ada/base", None),
            ("/home/ada/work", "../../ada/base", None),
            ("/home/ada/work", "runs/../../../ada/base", None),
            ("/home", "ada/base", None),
            ("/", "/srv/models/base", None),
            ("/srv", "../mnt/base", None),
        ] {
            let home = Path::new("/home/ada");
            let found = shareable_path(path.as_ref(), current.as_ref(), Some(home));
            assert_eq!(found.as_deref(), shared, "{path} from {current}");
        }
    }
}
