//! `run.json`: which stages of a run are finished, and on what inputs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_decision::DecisionFile;
use fulmen_engine::log;
use fulmen_formats::manifest::Verdict;
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, Manifest, StagedFolder, sha256, sha256_files};
use fulmen_models::{Adapter, AdapterConfig, Checkpoint};
use serde::{Deserialize, Serialize};

const FILE: &str = "run.json";

#[derive(Default, Deserialize, Serialize)]
struct Stages {
    /// By the name of the stage's output.
    stages: BTreeMap<String, Stage>,
}

#[derive(Deserialize, Serialize)]
struct Stage {
    inputs_sha256: String,
    output_sha256: String,
}

impl Stored for Stages {
    const FORMAT: &str = "fulmen-run";
    const VERSION: u64 = 1;
}

/// The folder of a run.
pub struct Ledger {
    folder: PathBuf,
    finished: Stages,
}

impl Ledger {
    /// Stages replace their outputs, so the folder must be empty or an earlier run's.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let path = folder.join(FILE);
        if path.exists() {
            return Ok(Self {
                folder: folder.into(),
                finished: Stages::load(&path)?,
            });
        }
        // A run that was stopped in its first stage has left nothing but its checkpoint.
        let is_checkpoint = |entry: std::fs::DirEntry| {
            entry
                .path()
                .extension()
                .is_some_and(|end| end == "training")
        };
        StagedFolder::new(
            folder,
            folder
                .read_dir()
                .is_ok_and(|entries| entries.flatten().all(is_checkpoint)),
        )
        .map_err(|error| match error {
            FormatError::Occupied { .. } => FormatError::invalid(
                folder,
                "it holds files that are not from a run; choose another --out",
            ),
            other => other,
        })?;
        Ok(Self {
            folder: folder.into(),
            finished: Stages::default(),
        })
    }

    /// Runs `make` on the path of `output`, unless that is intact and was made from the same `inputs`.
    /// Returns the path and a hash of the content.
    pub fn stage(
        &mut self,
        output: &str,
        inputs: impl Serialize,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<(PathBuf, String)> {
        let path = self.folder.join(output);
        let inputs_sha256 = sha256(serde_json::to_vec(&inputs)?);
        let recorded = self
            .finished
            .stages
            .get(output)
            .filter(|stage| stage.inputs_sha256 == inputs_sha256);
        if let Some(stage) = recorded
            .filter(|stage| content_hash(&path).is_ok_and(|hash| hash == stage.output_sha256))
        {
            log(format_args!("{} is up to date", path.display()));
            return Ok((path, stage.output_sha256.clone()));
        }
        make(&path)?;
        let output_sha256 = content_hash(&path)?;
        self.finished.stages.insert(
            output.into(),
            Stage {
                inputs_sha256,
                output_sha256: output_sha256.clone(),
            },
        );
        self.finished.save(&self.folder.join(FILE))?;
        Ok((path, output_sha256))
    }
}

/// The hash of a file, of a trained model's files, or of a release's manifest if the release still matches it.
fn content_hash(path: &Path) -> Result<String, FormatError> {
    if path.join(Manifest::FILE).exists() {
        if Manifest::open(path)?
            .verify(path)?
            .iter()
            .any(|check| check.status != Verdict::Ok)
        {
            return Err(FormatError::invalid(
                path,
                "the release differs from its manifest",
            ));
        }
        return sha256_files(&[path.join(Manifest::FILE)]);
    }
    if Checkpoint::has_weights(path) {
        let weights = Checkpoint::open_folder(path)
            .map_err(|error| FormatError::invalid(path, error))?
            .files();
        return sha256_files(&[weights, vec![path.join(DecisionFile::FILE)]].concat());
    }
    if path.is_dir() {
        let files = [Adapter::WEIGHTS, AdapterConfig::FILE, DecisionFile::FILE];
        return sha256_files(&files.map(|file| path.join(file)));
    }
    sha256_files(&[path])
}
