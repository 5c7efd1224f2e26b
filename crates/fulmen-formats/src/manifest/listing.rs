//! Verifies a folder against the files that a manifest lists. The manifest is Fulmen's own, or one
//! that H2O publishes with its models.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::files::{
    FileDigest, check_relative_paths, files_at, find_loadable_files, is_cached_blob,
    resolves_inside,
};
use crate::error::{FormatError, ManifestError};
use crate::hash::sha256_files;
use crate::text;

/// How many levels of subfolders are searched for files that the manifest does not list.
const MAX_FOLDER_DEPTH: usize = 4;

/// What verification found for one file.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileStatus {
    /// Size and hash match.
    Ok,
    /// The file is gone.
    Missing,
    /// The size or the hash differs.
    Changed,
    /// The file is not in the manifest, and could change what loads.
    Unlisted,
    /// A link leads out of the release.
    Outside,
}

/// One line of a verification.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct FileCheck {
    pub file: String,
    pub status: FileStatus,
}

/// What a manifest says about one file. H2O's manifests give no size for source files.
#[derive(Deserialize)]
struct ExpectedFile {
    sha256: String,
    bytes: Option<u64>,
}

/// The files that a manifest lists, with their hashes.
pub struct FileListing {
    files: IndexMap<String, ExpectedFile>,
    /// The folders in which every file must be listed.
    artifacts: Vec<String>,
}

impl FileListing {
    pub(super) fn new<'a>(
        digests: impl Iterator<Item = (&'a String, &'a FileDigest)>,
        artifacts: Vec<String>,
    ) -> Self {
        let mut files = IndexMap::new();
        for (file, digest) in digests {
            let expected = ExpectedFile {
                sha256: digest.sha256.clone(),
                bytes: Some(digest.bytes),
            };
            files.insert(file.clone(), expected);
        }
        Self { files, artifacts }
    }

    /// The newest `artifact_manifest*.json` in `folder`, as H2O names them.
    pub fn find_h2o(folder: &Path) -> Option<PathBuf> {
        let names = fs::read_dir(folder)
            .ok()?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let manifests =
            names.filter(|name| name.starts_with("artifact_manifest") && name.ends_with(".json"));
        // Comparing the lengths first puts version 10 after version 9.
        manifests
            .max_by_key(|name| (name.len(), name.clone()))
            .map(|name| folder.join(name))
    }

    /// Whether the file at `path` has H2O's format, whatever its name.
    pub fn is_h2o(path: &Path) -> bool {
        text::read_json::<serde_json::Value>(path)
            .is_ok_and(|content| content["models"].is_object())
    }

    /// Reads a manifest in H2O's format.
    pub fn open_h2o(path: &Path) -> Result<Self, FormatError> {
        #[derive(Deserialize)]
        struct H2oManifest {
            models: IndexMap<String, ExpectedFile>,
            #[serde(default)]
            source_files: BTreeMap<String, String>,
        }

        let manifest: H2oManifest = text::read_json(path)?;
        let mut files = manifest.models;
        for (file, sha256) in manifest.source_files {
            files.insert(
                file,
                ExpectedFile {
                    sha256,
                    bytes: None,
                },
            );
        }
        if files.is_empty() {
            return Err(FormatError::manifest(
                path,
                ManifestError::NoFilesInH2oManifest,
            ));
        }
        check_relative_paths(files.keys()).map_err(|cause| FormatError::manifest(path, cause))?;
        Ok(Self {
            files,
            artifacts: Vec::new(),
        })
    }

    /// Compares each listed file of `release` with its listed size and hash, and looks for unlisted
    /// files.
    pub fn verify(&self, release: &Path) -> Result<Vec<FileCheck>, FormatError> {
        let mut checks = Vec::new();
        for (file, expected) in &self.files {
            checks.push(FileCheck {
                file: file.clone(),
                status: expected.check(release, &release.join(file))?,
            });
        }
        let mut present = find_loadable_files(release, "", MAX_FOLDER_DEPTH)?;
        for artifact in self
            .artifacts
            .iter()
            .filter(|artifact| release.join(artifact).is_dir())
        {
            present.extend(files_at(release, artifact)?);
        }
        present.sort();
        present.dedup();
        let unlisted = present
            .into_iter()
            .filter(|file| !self.files.contains_key(file));
        checks.extend(unlisted.map(|file| FileCheck {
            file,
            status: FileStatus::Unlisted,
        }));
        Ok(checks)
    }
}

impl ExpectedFile {
    fn check(&self, release: &Path, path: &Path) -> Result<FileStatus, FormatError> {
        let size = match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() => metadata.len(),
            _ => return Ok(FileStatus::Missing),
        };
        if !resolves_inside(release, path) && !is_cached_blob(release, path) {
            return Ok(FileStatus::Outside);
        }
        let is_same = self.bytes.is_none_or(|bytes| bytes == size)
            && sha256_files(&[path])?.eq_ignore_ascii_case(&self.sha256);
        Ok(if is_same {
            FileStatus::Ok
        } else {
            FileStatus::Changed
        })
    }
}
