use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_engine::{Devices, EngineError, Package};
use fulmen_formats::Manifest;
use fulmen_formats::manifest::{Artifact, FileCheck, Listing, Verdict};
use serde::Serialize;
use serde_json::json;

use crate::model_args::DeviceArgs;
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// A folder with Fulmen's manifest.json or H2O's artifact_manifest*.json, or that manifest
    #[arg(value_name = "DIR")]
    release: PathBuf,
    /// Accept a release of which only some artifacts were downloaded
    #[arg(long)]
    partial: bool,
    /// Check the files alone, without running any model
    #[arg(long)]
    no_self_check: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// What was found for an artifact whose files are intact.
#[derive(Serialize)]
struct ArtifactCheck {
    path: String,
    self_checks_passed: usize,
    failures: Vec<String>,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let (folder, manifest_path) = self.locate();
        let is_ours = manifest_path.ends_with(Manifest::FILE) && !Listing::is_h2o(&manifest_path);
        let name = manifest_path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        ensure!(
            is_ours || name.starts_with("artifact_manifest") || Listing::is_h2o(&manifest_path),
            "{name} is neither manifest.json nor a manifest of H2O's; pass the release's folder"
        );
        let manifest = is_ours.then(|| Manifest::open(folder)).transpose()?;
        let (mut files, artifacts) = match manifest {
            Some(manifest) => (manifest.verify(folder)?, manifest.artifacts),
            None => (
                Listing::open_h2o(&manifest_path)?.verify(folder)?,
                Vec::new(),
            ),
        };
        let is_weights = |file: &str| file.ends_with(".gguf") || file.ends_with(".safetensors");
        if self.partial
            && files
                .iter()
                .any(|check| check.status == Verdict::Ok && is_weights(&check.file))
        {
            // A folder that is partly there is damaged.
            let is_begun = |file: &str| {
                artifacts
                    .iter()
                    .any(|a| a.files.contains_key(file) && folder.join(&a.path).exists())
            };
            files.retain(|check| check.status != Verdict::Missing || is_begun(&check.file));
        }

        let is_intact = |artifact: &&Artifact| {
            let mut own = files
                .iter()
                .filter(|check| Path::new(&check.file).starts_with(&artifact.path))
                .peekable();
            own.peek().is_some() && own.all(|check| check.status == Verdict::Ok)
        };
        let devices = Some(self.device.open()?).filter(|_| !self.no_self_check);
        let artifacts = Vec::from_iter(
            artifacts
                .iter()
                .filter(is_intact)
                .map(|artifact| check(folder, artifact, devices.as_ref())),
        );

        let status = |check: &FileCheck| format!("{:?}", check.status).to_lowercase();
        let differing = files.iter().filter(|check| check.status != Verdict::Ok);
        let differing =
            Vec::from_iter(differing.map(|check| format!("{} ({})", check.file, status(check))));
        let failures = Vec::from_iter(
            artifacts
                .iter()
                .flat_map(|artifact| artifact.failures.clone()),
        );
        let answers = artifacts
            .iter()
            .filter(|artifact| artifact.self_checks_passed > 0 || !artifact.failures.is_empty());
        let rows = files
            .iter()
            .map(|check| [status(check), check.file.clone()])
            .chain(answers.map(|artifact| {
                [
                    if artifact.failures.is_empty() {
                        "ok"
                    } else {
                        "failed"
                    }
                    .into(),
                    format!("the answers of {}", artifact.path),
                ]
            }));
        let ok = differing.is_empty() && failures.is_empty();
        output.show(
            &json!({"ok": ok, "files": files, "artifacts": artifacts}),
            table(&[], rows),
        )?;
        ensure!(
            differing.is_empty(),
            "the release differs from its manifest: {}; copy or export it again",
            differing.join(", ")
        );
        ensure!(failures.is_empty(), "{}", failures.join("\n  "));
        Ok(())
    }

    /// The release's folder, and its manifest.
    fn locate(&self) -> (&Path, PathBuf) {
        let given = self.release.as_path();
        if given.is_file() {
            let folder = given
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty());
            return (folder.unwrap_or(Path::new(".")), given.into());
        }
        let ours = given.join(Manifest::FILE);
        (
            given,
            Listing::find_h2o(given)
                .filter(|_| !Manifest::is_in(given))
                .unwrap_or(ours),
        )
    }
}

fn check(folder: &Path, artifact: &Artifact, devices: Option<&Devices>) -> ArtifactCheck {
    let run = |devices: &Devices| {
        devices
            .load(Package::open_path(&folder.join(&artifact.path))?)?
            .check_self()
    };
    let outcome: Result<usize, EngineError> = devices
        .filter(|_| !artifact.self_checks.is_empty())
        .map_or(Ok(0), run);
    let gate = artifact
        .failures()
        .iter()
        .map(|failure| format!("{} failed its gate: {failure}", artifact.path));
    ArtifactCheck {
        path: artifact.path.clone(),
        self_checks_passed: *outcome.as_ref().unwrap_or(&0),
        failures: gate
            .chain(outcome.err().map(|error| error.to_string()))
            .collect(),
    }
}
