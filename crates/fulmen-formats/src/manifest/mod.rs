//! `manifest.json`: what a release holds, and the evidence for each artifact.
//!
//! A *release* is the folder that `fulmen export` writes. Each model in it is an *artifact*.

mod evidence;
mod files;
mod listing;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use evidence::{
    AnswerComparison, Gate, GateLimits, GroupChoice, QuantizationCandidate, QuantizationSearch,
    SelfCheck,
};
pub use files::FileDigest;
pub use listing::{FileCheck, FileListing, FileStatus};

use crate::stored::{MadeFrom, Stored};
use crate::{FileSet, FormatError, ManifestError, calibration_history, check_writable};

/// Files by their path relative to the release.
pub type Files = BTreeMap<String, FileDigest>;

const MAX_SELF_CHECKS: usize = 64;

/// The description of a release folder.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Manifest {
    /// The model's name.
    pub name: String,
    /// The program and version that wrote the release.
    pub generator: String,
    /// The licence of the weights, if it is known.
    #[serde(default)]
    pub license: Option<String>,
    /// The inputs of the export.
    pub made_from: MadeFrom,
    /// The temperatures that the artifacts carry, unless they have their own.
    pub calibration: serde_json::Value,
    /// The models in the release, in the order they were asked for.
    pub artifacts: Vec<Artifact>,
    /// The files that belong to no artifact, such as the model card.
    #[serde(default)]
    pub files: Files,
    /// Caveats about the quality gate's figures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// How to ask the model, for its card. Older manifests do not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<serde_json::Value>,
}

impl Stored for Manifest {
    const FORMAT: &str = files::MANIFEST_FORMAT;
    const VERSION: u64 = 1;
}

/// One model of a release: a file or a folder.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Artifact {
    /// The name that `--to` gives this kind of artifact, with `stock-` before it for a stock copy.
    pub target: String,
    /// What to pass to `--model`, relative to the release.
    pub path: String,
    /// Every file of the artifact.
    pub files: Files,
    /// How many tensors have each type.
    #[serde(default)]
    pub tensor_types: BTreeMap<String, usize>,
    /// The share of a merged adapter's update that the rounded weights keep.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_update: Option<f64>,
    /// The artifact's own temperatures, if they were refitted, or were applied to it alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<serde_json::Value>,
    /// How the artifact's answers compare with those of the model it was exported from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    /// Each way in which llama-server's answers from a GGUF file differ from Fulmen's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub llama_server_differences: Vec<String>,
    /// How `fulmen export --to auto` chose the tensor types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search: Option<QuantizationSearch>,
    /// Requests with the answers that the artifact must give wherever it runs.
    #[serde(default)]
    pub self_checks: Vec<SelfCheck>,
}

impl Artifact {
    /// What the target of a stock copy starts with.
    pub const STOCK_PREFIX: &str = "stock-";

    /// Hashes the file, or the files of the folder, at `path` inside `release`.
    pub fn measure_files(release: &Path, path: &str) -> Result<Files, FormatError> {
        let mut digests = Files::new();
        for file in files::files_at(release, path)? {
            let digest = FileDigest::measure(&release.join(&file))?;
            digests.insert(file, digest);
        }
        Ok(digests)
    }

    /// The total size of the artifact's files.
    pub fn bytes(&self) -> u64 {
        self.files
            .values()
            .map(|file| file.bytes)
            .fold(0, u64::saturating_add)
    }

    /// Whether the artifact may be opened when only its release is named. It must have failed no
    /// gate, and a stock copy has neither the contract nor the temperatures.
    pub fn stands_for_release(&self) -> bool {
        self.failures().is_empty() && !self.target.starts_with(Self::STOCK_PREFIX)
    }

    /// The limits of the quality gate that the artifact failed.
    pub fn failures(&self) -> &[String] {
        self.gate.as_ref().map_or(&[], |gate| &gate.failures)
    }
}

impl Manifest {
    /// The manifest's name inside a release.
    pub const FILE: &str = files::MANIFEST_FILE;

    /// The key of `made_from` that `calibrate --apply` adds: the manifest's hash as exported.
    pub const BEFORE_APPLY_KEY: &str = "manifest_before_apply_sha256";

    /// The key of `made_from` that names the gate's reference, if that was not the source.
    pub const REFERENCE_NAME_KEY: &str = "reference_model";

    /// Whether `folder` has a manifest in Fulmen's format. Other programs use the same file name.
    pub fn is_in(folder: &Path) -> bool {
        files::has_fulmen_manifest(folder)
    }

    /// Reads the manifest of `release`, refusing one that lists nothing or points outside it.
    pub fn open(release: &Path) -> Result<Self, FormatError> {
        let path = release.join(Self::FILE);
        let manifest = Self::load(&path)?;
        manifest
            .validate()
            .map_err(|cause| FormatError::manifest(&path, cause))?;
        Ok(manifest)
    }

    fn validate(&self) -> Result<(), ManifestError> {
        let has_empty_artifact = self
            .artifacts
            .iter()
            .any(|artifact| artifact.files.is_empty());
        if self.artifacts.is_empty() || has_empty_artifact {
            return Err(ManifestError::NoFiles);
        }
        files::check_relative_paths(self.all_files().map(|(file, _)| file))?;
        files::check_relative_paths(self.artifacts.iter().map(|artifact| &artifact.path))?;
        for artifact in &self.artifacts {
            if !artifact
                .files
                .keys()
                .all(|file| Path::new(file).starts_with(&artifact.path))
            {
                return Err(ManifestError::FilesOutsideArtifact {
                    artifact: artifact.path.clone(),
                });
            }
            if artifact.self_checks.len() > MAX_SELF_CHECKS {
                return Err(ManifestError::TooManySelfChecks {
                    artifact: artifact.path.clone(),
                    limit: MAX_SELF_CHECKS,
                });
            }
        }
        Ok(())
    }

    fn all_files(&self) -> impl Iterator<Item = (&String, &FileDigest)> {
        self.artifacts
            .iter()
            .flat_map(|artifact| &artifact.files)
            .chain(&self.files)
    }

    /// Whether `file`, which belongs to no artifact, is still as it was exported.
    pub fn owns(&self, release: &Path, file: &str) -> bool {
        let is_intact = |digest: &FileDigest| {
            FileDigest::measure(&release.join(file)).is_ok_and(|found| found == *digest)
        };
        self.files.get(file).is_some_and(is_intact)
    }

    /// The files that a new release in `release` may replace or delete: the manifest there, what it
    /// lists, and the history of refits. A text that the user has edited, such as the model card,
    /// is theirs.
    pub fn own_files(release: &Path) -> FileSet {
        let mut own = FileSet::new();
        // A damaged manifest of Fulmen's may be replaced too, though it vouches for no other file.
        if check_writable(&release.join(Self::FILE), Self::FORMAT).is_ok() || Self::is_in(release) {
            own.insert(Self::FILE.into());
        }
        let Ok(manifest) = Self::open(release) else {
            return own;
        };
        own.extend(calibration_history::file_in(release));
        for artifact in &manifest.artifacts {
            own.extend(artifact.files.keys().map(PathBuf::from));
        }
        for file in manifest.files.keys() {
            if file.ends_with(".gguf") || manifest.owns(release, file) {
                own.insert(file.into());
            }
        }
        own
    }

    /// Fails if a new release in `release`, with artifacts at `paths`, would take the place of
    /// anything besides the `own` files of the release that is there.
    pub fn check_replaceable(
        release: &Path,
        paths: &[String],
        own: &FileSet,
    ) -> Result<(), FormatError> {
        for path in paths.iter().map(String::as_str).chain([Self::FILE]) {
            for file in files::files_at(release, path)? {
                let path = release.join(&file);
                if path.symlink_metadata().is_ok() && !own.contains(Path::new(&file)) {
                    return Err(FormatError::ForeignFile { path });
                }
            }
        }
        Ok(())
    }

    /// The limits of the quality gate that any artifact failed, each as `PATH: FAILURE`.
    pub fn failures(&self) -> Vec<String> {
        self.artifacts
            .iter()
            .flat_map(|artifact| {
                artifact
                    .failures()
                    .iter()
                    .map(|failure| format!("{}: {failure}", artifact.path))
            })
            .collect()
    }

    /// Compares every file of `release` with the size and hash that the manifest lists.
    pub fn verify(&self, release: &Path) -> Result<Vec<FileCheck>, FormatError> {
        let artifact_paths = self.artifacts.iter().map(|artifact| artifact.path.clone());
        FileListing::new(self.all_files(), artifact_paths.collect()).verify(release)
    }
}
