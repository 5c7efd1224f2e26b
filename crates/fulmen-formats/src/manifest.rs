//! `manifest.json`: what a release holds, and the check that it still does.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::stored::{MadeFrom, Stored};
use crate::{FormatError, IoContext, sha256_files};

/// The description of a release folder.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Manifest {
    /// The model's name.
    pub name: String,
    /// The program and version that wrote the release.
    pub generator: String,
    /// The inputs of the export.
    pub made_from: MadeFrom,
    /// The temperatures that the artifacts carry.
    pub calibration: serde_json::Value,
    /// The models in the release, in the order they were asked for.
    pub artifacts: Vec<Artifact>,
}

impl Stored for Manifest {
    const FORMAT: &str = "fulmen-manifest";
    const VERSION: u64 = 1;
}

/// One model of a release: a file or a folder.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Artifact {
    /// The name that `--to` gives this kind of artifact.
    pub target: String,
    /// What to pass to `--model`, relative to the release.
    pub path: String,
    /// Every file of the artifact, by its path relative to the release.
    pub files: BTreeMap<String, FileRecord>,
}

/// A file's size and hash.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct FileRecord {
    pub bytes: u64,
    pub sha256: String,
}

impl FileRecord {
    fn measure(path: &Path) -> Result<Self, FormatError> {
        Ok(Self { bytes: fs::metadata(path).reading(path)?.len(), sha256: sha256_files(&[path])? })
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
    /// The file is inside a folder artifact but not in the manifest, so it could change what loads.
    Unlisted,
}

/// One line of a verification.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct FileCheck {
    pub file: String,
    pub status: Verdict,
}

/// The file at `path`, or the files of the folder there, relative to `release`.
fn files_at(release: &Path, path: &str) -> Result<Vec<String>, FormatError> {
    let folder = release.join(path);
    if !folder.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(&folder).reading(&folder)?;
    entries.map(|entry| Ok(format!("{path}/{}", entry.reading(&folder)?.file_name().display()))).collect()
}

impl Artifact {
    /// Measures what was written at `path` inside `release`.
    pub fn measure(release: &Path, target: String, path: String) -> Result<Self, FormatError> {
        let files = files_at(release, &path)?
            .into_iter()
            .map(|file| FileRecord::measure(&release.join(&file)).map(|record| (file, record)))
            .collect::<Result<_, _>>()?;
        Ok(Self { target, path, files })
    }
}

impl Manifest {
    /// The manifest's name inside a release.
    pub const FILE: &str = "manifest.json";

    /// Reads the manifest of `release`, refusing one that lists nothing or points outside the folder.
    pub fn open(release: &Path) -> Result<Self, FormatError> {
        let path = release.join(Self::FILE);
        let manifest = Self::load(&path)?;
        if manifest.artifacts.is_empty()
            || manifest.artifacts.iter().any(|artifact| artifact.files.is_empty())
        {
            return Err(FormatError::invalid(&path, "it lists no files; export the release again"));
        }
        for name in
            manifest.artifacts.iter().flat_map(|artifact| artifact.files.keys().chain([&artifact.path]))
        {
            if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(FormatError::invalid(
                    &path,
                    format!("{name:?} is not a path inside the release"),
                ));
            }
        }
        let holds_its_files = |artifact: &&Artifact| {
            artifact.files.keys().all(|file| Path::new(file).starts_with(&artifact.path))
        };
        match manifest.artifacts.iter().find(|artifact| !holds_its_files(artifact)) {
            Some(artifact) => Err(FormatError::invalid(
                &path,
                format!("the files of {} are listed elsewhere; export the release again", artifact.path),
            )),
            None => Ok(manifest),
        }
    }

    /// Deletes the files that this manifest lists and its `successor` does not, so that no old model lingers.
    pub fn remove_stale(&self, release: &Path, successor: &Self) -> Result<(), FormatError> {
        let is_stale = |old: &&Artifact| successor.artifacts.iter().all(|new| new.path != old.path);
        for artifact in self.artifacts.iter().filter(is_stale) {
            for path in artifact.files.keys().map(|file| release.join(file)).filter(|path| path.is_file()) {
                fs::remove_file(&path).writing(&path)?;
            }
            // This succeeds only for a folder artifact that holds nothing of the user's.
            let _ = fs::remove_dir(release.join(&artifact.path));
        }
        Ok(())
    }

    /// Compares every file of `release` with its record.
    pub fn verify(&self, release: &Path) -> Result<Vec<FileCheck>, FormatError> {
        let mut checks = Vec::new();
        for artifact in &self.artifacts {
            for (file, record) in &artifact.files {
                let path = release.join(file);
                let status = match path.is_file() {
                    false => Verdict::Missing,
                    true if FileRecord::measure(&path)? == *record => Verdict::Ok,
                    true => Verdict::Changed,
                };
                checks.push(FileCheck { file: file.clone(), status });
            }
            for file in files_at(release, &artifact.path)? {
                if !artifact.files.contains_key(&file) && release.join(&file).exists() {
                    checks.push(FileCheck { file, status: Verdict::Unlisted });
                }
            }
        }
        Ok(checks)
    }
}
