//! `fulmen verify`: checks a release against its manifest.
//!
//! A release is a folder of artifacts, which are one model in several formats. Each file's size and
//! hash are checked first. Each intact artifact is then run on its self-checks, the requests whose
//! answers were recorded when it was exported.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_engine::Devices;
use fulmen_formats::manifest::{Artifact, FileCheck, FileListing, FileStatus};
use fulmen_formats::{Encoding, Manifest, finish_interrupted_commit};
use serde::Serialize;
use serde_json::json;

use crate::cli::hints;
use crate::cli::model_args::{ActivationsArg, DeviceArgs, IgnoreKeyArg, OverrideArgs};
use crate::cli::output::{OutputFormat, table};

#[derive(clap::Args)]
pub struct VerifyCommand {
    /// A folder with Fulmen's manifest.json or H2O's artifact_manifest*.json, or the manifest
    /// itself
    #[arg(value_name = "DIR")]
    release: PathBuf,
    /// Accept a release of which only some artifacts were downloaded
    #[arg(long)]
    partial: bool,
    /// Check only the files, without running any model
    #[arg(long, conflicts_with = "activations")]
    no_self_check: bool,
    #[command(flatten)]
    ignored: IgnoreKeyArg,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    device: DeviceArgs,
}

/// The result of checking an artifact whose files are intact.
#[derive(Serialize)]
struct ArtifactCheck {
    path: String,
    self_checks_passed: usize,
    /// The gates that the artifact failed at export, and the error of any self-check that fails
    /// now.
    failures: Vec<String>,
}

impl VerifyCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        finish_interrupted_commit(&self.release)?;
        let (folder, manifest_path) = locate_manifest(&self.release);
        let (mut files, artifacts) = check_files(folder, &manifest_path)?;
        if self.partial {
            ignore_absent_artifacts(&mut files, &artifacts, folder);
        }

        ensure!(
            !self.activations.is_fp8() || artifacts.iter().any(is_checked_fp8_artifact),
            "--activations fp8 applies only to the self-checks of an FP8 artifact, and this \
             release has none; leave it out"
        );
        let devices = self.device.open(self.activations.format)?;
        let self_check_devices = (!self.no_self_check).then_some(&devices);
        let artifact_checks: Vec<ArtifactCheck> = artifacts
            .iter()
            .filter(|artifact| is_intact(artifact, &files))
            .map(|artifact| check_artifact(folder, artifact, &self.ignored, self_check_devices))
            .collect();

        let bad_files: Vec<String> = files
            .iter()
            .filter(|check| check.status != FileStatus::Ok)
            .map(|check| format!("{} ({})", check.file, status_name(check)))
            .collect();
        let failures: Vec<String> = artifact_checks
            .iter()
            .flat_map(|check| check.failures.clone())
            .collect();
        let is_ok = bad_files.is_empty() && failures.is_empty();
        output.show(
            &json!({"ok": is_ok, "files": files, "artifacts": artifact_checks}),
            results_table(&files, &artifact_checks),
        )?;
        ensure!(
            bad_files.is_empty(),
            "the release differs from its manifest: {}; copy or export it again",
            bad_files.join(", ")
        );
        ensure!(failures.is_empty(), "{}", failures.join("\n  "));
        Ok(())
    }
}

/// Returns the release's folder and its manifest's path, given either of the two. A folder that has
/// both kinds of manifest is checked against Fulmen's.
fn locate_manifest(given: &Path) -> (&Path, PathBuf) {
    if given.is_file() {
        let folder = match given.parent() {
            Some(parent) if !parent.as_os_str().is_empty() => parent,
            _ => Path::new("."),
        };
        return (folder, given.into());
    }
    match FileListing::find_h2o(given) {
        Some(h2o_manifest) if !Manifest::is_in(given) => (given, h2o_manifest),
        _ => (given, given.join(Manifest::FILE)),
    }
}

/// Checks the size and the hash of each file. Also returns the manifest's artifacts, but a manifest
/// in H2O's format lists only files, and so gives none.
fn check_files(folder: &Path, manifest_path: &Path) -> Result<(Vec<FileCheck>, Vec<Artifact>)> {
    let has_h2o_format = FileListing::is_h2o(manifest_path);
    if manifest_path.ends_with(Manifest::FILE) && !has_h2o_format {
        let manifest = Manifest::open(folder)?;
        let files = manifest.verify(folder)?;
        return Ok((files, manifest.artifacts));
    }
    let name = manifest_path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    ensure!(
        has_h2o_format || name.starts_with("artifact_manifest"),
        "{name} is neither manifest.json nor a manifest of H2O's; pass the release's folder"
    );
    let files = FileListing::open_h2o(manifest_path)?.verify(folder)?;
    Ok((files, Vec::new()))
}

/// Removes the checks of missing files, provided that at least one file of weights is intact.
///
/// A file still counts as missing if its artifact's folder exists, because that folder is damaged.
fn ignore_absent_artifacts(files: &mut Vec<FileCheck>, artifacts: &[Artifact], folder: &Path) {
    let is_weights = |file: &str| file.ends_with(".gguf") || file.ends_with(".safetensors");
    let has_intact_weights = files
        .iter()
        .any(|check| check.status == FileStatus::Ok && is_weights(&check.file));
    if !has_intact_weights {
        return;
    }
    let is_in_present_artifact = |file: &str| {
        artifacts.iter().any(|artifact| {
            artifact.files.contains_key(file) && folder.join(&artifact.path).exists()
        })
    };
    files
        .retain(|check| check.status != FileStatus::Missing || is_in_present_artifact(&check.file));
}

/// Returns whether the artifact has both FP8 weights and self-checks.
fn is_checked_fp8_artifact(artifact: &Artifact) -> bool {
    let fp8 = Encoding::F8_E4M3.to_string();
    artifact.tensor_types.contains_key(&fp8) && !artifact.self_checks.is_empty()
}

/// Returns whether the artifact's files were checked, and all of them match the manifest.
fn is_intact(artifact: &Artifact, files: &[FileCheck]) -> bool {
    let own_files: Vec<&FileCheck> = files
        .iter()
        .filter(|check| Path::new(&check.file).starts_with(&artifact.path))
        .collect();
    !own_files.is_empty() && own_files.iter().all(|check| check.status == FileStatus::Ok)
}

/// Collects the artifact's failed gates, and runs its self-checks if there are `devices`.
fn check_artifact(
    folder: &Path,
    artifact: &Artifact,
    ignored: &IgnoreKeyArg,
    devices: Option<&Devices>,
) -> ArtifactCheck {
    let mut failures: Vec<String> = artifact
        .failures()
        .iter()
        .map(|failure| format!("{} failed its gate: {failure}", artifact.path))
        .collect();
    let mut self_checks_passed = 0;
    if let Some(devices) = devices
        && !artifact.self_checks.is_empty()
    {
        match run_self_checks(&folder.join(&artifact.path), ignored, devices) {
            Ok(count) => self_checks_passed = count,
            Err(error) => failures.push(hints::describe(&*error)),
        }
    }
    ArtifactCheck {
        path: artifact.path.clone(),
        self_checks_passed,
        failures,
    }
}

/// Loads the model at `path`, and returns how many self-checks it passed.
fn run_self_checks(path: &Path, ignored: &IgnoreKeyArg, devices: &Devices) -> Result<usize> {
    let model_files = OverrideArgs::ignoring(ignored).open(&path.to_string_lossy())?;
    Ok(devices.load(model_files, None)?.run_self_checks()?)
}

fn status_name(check: &FileCheck) -> String {
    format!("{:?}", check.status).to_lowercase()
}

fn results_table(files: &[FileCheck], artifact_checks: &[ArtifactCheck]) -> String {
    let mut rows = Vec::new();
    for check in files {
        rows.push([status_name(check), check.file.clone()]);
    }
    for check in artifact_checks {
        let subject = format!("the answers of {}", check.path);
        if !check.failures.is_empty() {
            rows.push(["failed".to_owned(), subject]);
        } else if check.self_checks_passed > 0 {
            rows.push(["ok".to_owned(), subject]);
        }
    }
    table(&[], rows)
}
