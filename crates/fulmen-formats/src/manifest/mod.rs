//! `manifest.json`: what a release holds, and the evidence for each artifact.

mod evidence;
mod listing;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use evidence::{Candidate, Comparison, Gate, GroupChoice, Limits, Search, SelfCheck};
pub use listing::{FileCheck, FileRecord, Listing, Verdict};

use crate::stored::{MadeFrom, Stored};
use crate::{FormatError, IoContext, text};

/// Files by their path relative to the release.
pub type Files = BTreeMap<String, FileRecord>;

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
    /// What a reader of the gate's figures must know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Stored for Manifest {
    const FORMAT: &str = "fulmen-manifest";
    const VERSION: u64 = 1;
}

/// One model of a release: a file or a folder.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Artifact {
    /// The name that `--to` gives this kind of artifact.
    pub target: String,
    /// What to pass to `--model`, relative to the release.
    pub path: String,
    /// Every file of the artifact.
    pub files: Files,
    /// How many tensors have each type.
    #[serde(default)]
    pub tensor_types: BTreeMap<String, usize>,
    /// Its own temperatures, if they were refitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<serde_json::Value>,
    /// How its answers compare with the source's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    /// How `auto` chose its types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search: Option<Search>,
    /// What it must answer wherever it runs.
    #[serde(default)]
    pub self_checks: Vec<SelfCheck>,
}

impl Artifact {
    /// Measures what was written at `path` inside `release`.
    pub fn measure_files(release: &Path, path: &str) -> Result<Files, FormatError> {
        let files = listing::files_at(release, path)?.into_iter();
        files
            .map(|file| FileRecord::measure(&release.join(&file)).map(|record| (file, record)))
            .collect()
    }

    /// The size of all its files.
    pub fn bytes(&self) -> u64 {
        self.files
            .values()
            .map(|file| file.bytes)
            .fold(0, u64::saturating_add)
    }

    /// The limits that it broke at its gate.
    pub fn failures(&self) -> &[String] {
        self.gate.as_ref().map_or(&[], |gate| &gate.failures)
    }
}

impl Manifest {
    /// The manifest's name inside a release.
    pub const FILE: &str = "manifest.json";

    /// Whether `folder` has a manifest that says it is Fulmen's. Other programs use the same file name.
    pub fn is_in(folder: &Path) -> bool {
        let content = text::read_json::<serde_json::Value>(&folder.join(Self::FILE));
        content.is_ok_and(|content| content["format"] == Self::FORMAT)
    }

    /// Reads the manifest of `release`, refusing one that lists nothing or points outside the folder.
    pub fn open(release: &Path) -> Result<Self, FormatError> {
        let path = release.join(Self::FILE);
        let manifest = Self::load(&path)?;
        let invalid =
            |reason: String| FormatError::invalid(&path, reason + "; export the release again");
        if manifest.artifacts.is_empty()
            || manifest
                .artifacts
                .iter()
                .any(|artifact| artifact.files.is_empty())
        {
            return Err(invalid("it lists no files".into()));
        }
        let names = manifest.all_files().map(|(file, _)| file);
        listing::check_inside(
            &path,
            names.chain(manifest.artifacts.iter().map(|artifact| &artifact.path)),
        )?;
        for Artifact {
            path,
            files,
            self_checks,
            ..
        } in &manifest.artifacts
        {
            if !files.keys().all(|file| Path::new(file).starts_with(path)) {
                return Err(invalid(format!("the files of {path} are listed elsewhere")));
            }
            if self_checks.len() > MAX_SELF_CHECKS {
                return Err(invalid(format!(
                    "{path} has over {MAX_SELF_CHECKS} self-checks"
                )));
            }
        }
        Ok(manifest)
    }

    fn all_files(&self) -> impl Iterator<Item = (&String, &FileRecord)> {
        self.artifacts
            .iter()
            .flat_map(|artifact| &artifact.files)
            .chain(&self.files)
    }

    /// Whether `file`, which belongs to no artifact, is still as it was exported.
    pub fn owns(&self, release: &Path, file: &str) -> bool {
        let is_intact = |record: &FileRecord| {
            FileRecord::measure(&release.join(file)).is_ok_and(|found| found == *record)
        };
        self.files.get(file).is_some_and(is_intact)
    }

    /// Fails if a new release at `release`, with artifacts at `paths`, would destroy what no release there owns.
    pub fn check_replaceable(release: &Path, paths: &[String]) -> Result<(), FormatError> {
        let refuse = |file: &str| {
            Err(FormatError::invalid(
                &release.join(file),
                "it is not part of a release, and would be lost; move it, or choose another --out",
            ))
        };
        let path = release.join(Self::FILE);
        let owned = match Self::open(release) {
            Ok(old) => Vec::from_iter(old.all_files().map(|(file, _)| file.clone())),
            Err(_) if !path.exists() => Vec::new(),
            // A damaged manifest of ours is mended by exporting again.
            Err(_)
                if crate::check_writable(&path, Self::FORMAT).is_ok() || Self::is_in(release) =>
            {
                return Ok(());
            }
            Err(_) => return refuse(Self::FILE),
        };
        for folder in paths.iter().filter(|path| release.join(path).is_dir()) {
            if let Some(other) = listing::files_at(release, folder)?
                .iter()
                .find(|file| !owned.contains(file))
            {
                return refuse(other);
            }
        }
        Ok(())
    }

    /// The limits that its artifacts broke, each after the artifact's path.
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

    /// Deletes the files that this manifest lists and its `successor` does not, so that no old model lingers.
    /// A model card that was edited stays.
    pub fn remove_stale(&self, release: &Path, successor: &Self) -> Result<(), FormatError> {
        let is_stale = |old: &&Artifact| successor.artifacts.iter().all(|new| new.path != old.path);
        let stale = Vec::from_iter(self.artifacts.iter().filter(is_stale));
        let others = self
            .files
            .keys()
            .filter(|file| !successor.files.contains_key(*file) && self.owns(release, file));
        for file in stale
            .iter()
            .flat_map(|artifact| artifact.files.keys())
            .chain(others)
        {
            let path = release.join(file);
            if path.is_file()
                && path
                    .parent()
                    .is_some_and(|folder| listing::resolves_inside(release, folder))
            {
                fs::remove_file(&path).writing(&path)?;
            }
        }
        // This succeeds only for a folder artifact that holds nothing of the user's.
        stale
            .iter()
            .for_each(|artifact| drop(fs::remove_dir(release.join(&artifact.path))));
        Ok(())
    }

    /// Compares every file of `release` with its record.
    pub fn verify(&self, release: &Path) -> Result<Vec<FileCheck>, FormatError> {
        Listing::of(self).verify(release)
    }
}
