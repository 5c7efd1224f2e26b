//! The files of a release folder: measuring them, listing them, and keeping paths inside it.

use std::fs;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::error::{FormatError, IoContext, ManifestError};
use crate::hash::sha256_files;
use crate::{is_work_in_progress, text};

pub const MANIFEST_FILE: &str = "manifest.json";
pub const MANIFEST_FORMAT: &str = "fulmen-manifest";

/// A file whose path has one of these endings could be loaded in place of a listed file.
const LOADABLE_ENDINGS: [&str; 8] = [
    ".gguf",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    "/config.json",
    "/adapter_config.json",
];

/// A file's size and hash.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct FileDigest {
    pub bytes: u64,
    pub sha256: String,
}

impl FileDigest {
    /// Reads the whole file at `path` to hash it.
    pub fn measure(path: &Path) -> Result<Self, FormatError> {
        Ok(Self {
            bytes: fs::metadata(path).reading(path)?.len(),
            sha256: sha256_files(&[path])?,
        })
    }
}

/// Whether `folder` has a manifest in Fulmen's format. Other programs use the same file name.
pub fn has_fulmen_manifest(folder: &Path) -> bool {
    let content = text::read_json::<serde_json::Value>(&folder.join(MANIFEST_FILE));
    content.is_ok_and(|content| content["format"] == MANIFEST_FORMAT)
}

/// Whether `path` exists and lies inside `folder` once all symbolic links are followed.
pub fn resolves_inside(folder: &Path, path: &Path) -> bool {
    match (folder.canonicalize(), path.canonicalize()) {
        (Ok(folder), Ok(path)) => path.starts_with(folder),
        _ => false,
    }
}

/// Whether `release` is in a snapshot of the hub's cache, and `path` leads to a blob of that cache.
/// Blobs are in the repository's folder, or in a store that all repositories share.
pub fn is_cached_blob(release: &Path, path: &Path) -> bool {
    let Ok(release) = release.canonicalize() else {
        return false;
    };
    let mut folders = release.ancestors();
    let is_in_snapshot = folders.any(|folder| folder.ends_with("snapshots"));
    let mut repository_and_cache = folders.take(2);
    is_in_snapshot
        && repository_and_cache.any(|folder| resolves_inside(&folder.join("blobs"), path))
}

/// Fails if any of the `names` that a manifest lists is empty, absolute, or contains `..`.
pub fn check_relative_paths<'a>(
    names: impl Iterator<Item = &'a String>,
) -> Result<(), ManifestError> {
    for name in names {
        let mut components = Path::new(name).components();
        if name.is_empty() || !components.all(|part| matches!(part, Component::Normal(_))) {
            return Err(ManifestError::PathOutsideRelease { name: name.clone() });
        }
    }
    Ok(())
}

/// The file at `path`, or every file under the folder at `path`. All paths are relative to
/// `release`.
pub fn files_at(release: &Path, path: &str) -> Result<Vec<String>, FormatError> {
    let folder = release.join(path);
    if !folder.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(&folder).reading(&folder)? {
        let entry = entry.reading(&folder)?;
        if is_work_in_progress(&entry.file_name()) {
            continue;
        }
        let nested = format!("{path}/{}", entry.file_name().display());
        // A link counts as a file, so that a loop of links cannot make the search endless.
        if entry.file_type().reading(&folder)?.is_dir() {
            files.extend(files_at(release, &nested)?);
        } else {
            files.push(nested);
        }
    }
    Ok(files)
}

/// Finds the weight and config files under `release/prefix`, down to `max_depth` more folders.
///
/// It skips hidden folders, which belong to tools, and folders that are releases of their own.
pub fn find_loadable_files(
    release: &Path,
    prefix: &str,
    max_depth: usize,
) -> Result<Vec<String>, FormatError> {
    let folder = release.join(prefix);
    let mut found = Vec::new();
    for entry in fs::read_dir(&folder).reading(&folder)? {
        let entry = entry.reading(&folder)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.file_type().reading(&folder)?.is_dir() {
            let path_end = format!("/{name}").to_lowercase();
            if LOADABLE_ENDINGS
                .iter()
                .any(|ending| path_end.ends_with(ending))
            {
                found.push(format!("{prefix}{name}"));
            }
        } else if max_depth > 0 && !name.starts_with('.') && !has_fulmen_manifest(&entry.path()) {
            // A folder that cannot be listed, such as lost+found, cannot be loaded from either.
            let nested = find_loadable_files(release, &format!("{prefix}{name}/"), max_depth - 1);
            found.extend(nested.unwrap_or_default());
        }
    }
    Ok(found)
}
