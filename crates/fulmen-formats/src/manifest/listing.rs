//! The files that a manifest promises, in Fulmen's shape or H2O's, and the check that a folder holds them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Manifest;
use crate::{FormatError, IoContext, sha256_files, text};

/// A file with one of these endings could be loaded in place of a listed one.
const LOADABLE: [&str; 8] = [
    ".gguf",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    "/config.json",
    "/adapter_config.json",
];
const MAX_FOLDER_DEPTH: usize = 4;

/// A file's size and hash.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct FileRecord {
    pub bytes: u64,
    pub sha256: String,
}

impl FileRecord {
    /// Reads the whole file.
    pub fn measure(path: &Path) -> Result<Self, FormatError> {
        Ok(Self {
            bytes: fs::metadata(path).reading(path)?.len(),
            sha256: sha256_files(&[path])?,
        })
    }
}

/// What verification found for one file.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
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
    pub status: Verdict,
}

#[derive(Deserialize)]
struct Promise {
    sha256: String,
    bytes: Option<u64>,
}

/// Files with their hashes.
pub struct Listing {
    files: IndexMap<String, Promise>,
    /// The folders in which every file must be listed.
    artifacts: Vec<String>,
}

impl Listing {
    pub(super) fn of(manifest: &Manifest) -> Self {
        let promise = |record: &FileRecord| Promise {
            sha256: record.sha256.clone(),
            bytes: Some(record.bytes),
        };
        Self {
            files: manifest
                .all_files()
                .map(|(file, record)| (file.clone(), promise(record)))
                .collect(),
            artifacts: manifest
                .artifacts
                .iter()
                .map(|artifact| artifact.path.clone())
                .collect(),
        }
    }

    /// The newest `artifact_manifest*.json` in `folder`, as H2O names them.
    pub fn find_h2o(folder: &Path) -> Option<PathBuf> {
        let names = fs::read_dir(folder)
            .ok()?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let manifests =
            names.filter(|name| name.starts_with("artifact_manifest") && name.ends_with(".json"));
        manifests
            .max_by_key(|name| (name.len(), name.clone()))
            .map(|name| folder.join(name))
    }

    /// Whether the file at `path` has H2O's shape, whatever its name.
    pub fn is_h2o(path: &Path) -> bool {
        text::read_json::<serde_json::Value>(path)
            .is_ok_and(|content| content["models"].is_object())
    }

    /// Reads a manifest in H2O's shape.
    pub fn open_h2o(path: &Path) -> Result<Self, FormatError> {
        #[derive(Deserialize)]
        struct Shape {
            models: IndexMap<String, Promise>,
            #[serde(default)]
            source_files: BTreeMap<String, String>,
        }

        let Shape {
            models: mut files,
            source_files,
        } = text::read_json(path)?;
        files.extend(source_files.into_iter().map(|(file, sha256)| {
            (
                file,
                Promise {
                    sha256,
                    bytes: None,
                },
            )
        }));
        if files.is_empty() {
            return Err(FormatError::invalid(
                path,
                "it lists no files; download it again",
            ));
        }
        check_inside(path, files.keys())?;
        Ok(Self {
            files,
            artifacts: Vec::new(),
        })
    }

    /// Compares each file of `release` with its record, and looks for files that should not be there.
    pub fn verify(&self, release: &Path) -> Result<Vec<FileCheck>, FormatError> {
        let mut checks = Vec::new();
        for (file, promise) in &self.files {
            checks.push(FileCheck {
                file: file.clone(),
                status: promise.check(release, &release.join(file))?,
            });
        }
        let mut present = loadable_files(release, "", MAX_FOLDER_DEPTH)?;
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
            status: Verdict::Unlisted,
        }));
        Ok(checks)
    }
}

impl Promise {
    fn check(&self, release: &Path, path: &Path) -> Result<Verdict, FormatError> {
        let Some(size) = fs::metadata(path)
            .ok()
            .filter(fs::Metadata::is_file)
            .map(|file| file.len())
        else {
            return Ok(Verdict::Missing);
        };
        // In the hub's cache, every file of a snapshot is a link into the repository's blobs.
        if !resolves_inside(release, path) && !resolves_inside(&release.join("../../blobs"), path) {
            return Ok(Verdict::Outside);
        }
        let is_same = self.bytes.is_none_or(|bytes| bytes == size)
            && sha256_files(&[path])?.eq_ignore_ascii_case(&self.sha256);
        Ok(if is_same {
            Verdict::Ok
        } else {
            Verdict::Changed
        })
    }
}

pub(super) fn resolves_inside(folder: &Path, path: &Path) -> bool {
    matches!((folder.canonicalize(), path.canonicalize()), (Ok(folder), Ok(path)) if path.starts_with(&folder))
}

/// Fails on a name, in the manifest at `path`, that is absolute or climbs.
pub(super) fn check_inside<'a>(
    path: &Path,
    mut names: impl Iterator<Item = &'a String>,
) -> Result<(), FormatError> {
    let is_inside = |name: &str| {
        !name.is_empty()
            && Path::new(name)
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
    };
    match names.find(|name| !is_inside(name)) {
        Some(name) => Err(FormatError::invalid(
            path,
            format!("{name:?} is not a path inside the release"),
        )),
        None => Ok(()),
    }
}

/// The file at `path`, or the files of the folder there, relative to `release`.
pub(super) fn files_at(release: &Path, path: &str) -> Result<Vec<String>, FormatError> {
    let folder = release.join(path);
    if !folder.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(&folder).reading(&folder)?;
    entries
        .map(|entry| {
            Ok(format!(
                "{path}/{}",
                entry.reading(&folder)?.file_name().display()
            ))
        })
        .collect()
}

/// Hidden folders belong to tools, and one with a manifest is a release of its own.
fn loadable_files(release: &Path, prefix: &str, depth: usize) -> Result<Vec<String>, FormatError> {
    let (folder, mut found) = (release.join(prefix), Vec::new());
    for entry in fs::read_dir(&folder).reading(&folder)? {
        let entry = entry.reading(&folder)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.file_type().reading(&folder)?.is_dir() {
            let is_loadable = LOADABLE
                .iter()
                .any(|end| format!("/{name}").to_lowercase().ends_with(end));
            found.extend(is_loadable.then(|| format!("{prefix}{name}")));
        } else if depth > 0 && !name.starts_with('.') && !Manifest::is_in(&entry.path()) {
            // One that cannot be listed, such as lost+found, cannot be loaded from either.
            found.extend(
                loadable_files(release, &format!("{prefix}{name}/"), depth - 1).unwrap_or_default(),
            );
        }
    }
    Ok(found)
}
