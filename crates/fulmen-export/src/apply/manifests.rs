//! Updates the manifests that list the files into which a calibration is written.
//!
//! A *store* is a file that holds a calibration. A *staged* file is a new version, which has not
//! replaced its file yet.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_decision::Calibration;
use fulmen_formats::manifest::{FileDigest, FileListing};
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, JsonText, Manifest, StagedFile, sha256, sha256_files};
use serde_json::json;

use super::edit::FileEdit;
use super::refusal::ApplyRefusal;
use crate::card::{CARD_FILES, CardTemplate};
use crate::llama_server;
use crate::provenance::{CALIBRATION_KEY, calibration_hash};

const STALE_GATE_NOTE: &str = "the temperatures were changed after the gate was measured, so its \
                               ECE and its changes in probability are at the earlier ones";

/// A file whose calibration changes, and the calibration that it has afterwards.
pub(super) struct ChangedStore<'a> {
    pub path: &'a Path,
    pub is_gguf: bool,
    pub calibration: Calibration,
}

/// The name under which a manifest in `folder` would list `file`.
fn listed_name(folder: &Path, file: &Path) -> Option<String> {
    let relative = file.strip_prefix(folder).ok()?.to_str()?;
    Some(relative.replace(std::path::MAIN_SEPARATOR, "/"))
}

/// The size and hash of a staged file. Fails if the old file does not have `listed_hash`. The old
/// file is then damaged, and listing a new hash would hide that.
fn updated_size_and_hash(file: &StagedFile, listed_hash: &str) -> Result<FileDigest, FormatError> {
    if !sha256_files(&[file.target()])?.eq_ignore_ascii_case(listed_hash) {
        return Err(FormatError::invalid(
            file.target(),
            ApplyRefusal::DiffersFromManifest,
        ));
    }
    FileDigest::measure(file.path())
}

/// The edits to the manifest and model card of the Fulmen release in the folder `release`.
///
/// `release_calibration` is given if the calibration is applied to the whole release, and not to
/// one artifact.
pub(super) fn update_release(
    release: &Path,
    staged: &[StagedFile],
    changed_stores: &[ChangedStore],
    release_calibration: Option<&Calibration>,
    notices: &mut Vec<String>,
) -> Result<Vec<FileEdit<'static>>, FormatError> {
    let mut manifest = Manifest::open(release)?;
    let template = CardTemplate::open(None)?;
    // The card is rendered before the manifest changes, to compare it with the listed one below.
    let built_in_card_hash = sha256(template.render(&manifest)?);
    // By this hash, `fulmen run` still knows the release as its own, and leaves it alone.
    let exported_hash = sha256_files(&[release.join(Manifest::FILE)])?;
    manifest
        .made_from
        .entry(Manifest::BEFORE_APPLY_KEY.into())
        .or_insert(exported_hash);

    update_artifacts(
        &mut manifest,
        release,
        staged,
        changed_stores,
        release_calibration,
    )?;
    if let Some(calibration) = release_calibration {
        manifest.calibration = json!(calibration);
        manifest
            .made_from
            .insert(CALIBRATION_KEY.into(), calibration_hash(calibration));
    }

    let mut edits = Vec::new();
    if let Some(card) = CARD_FILES
        .into_iter()
        .find(|name| manifest.files.contains_key(*name))
    {
        // Only a card that is from the built-in template, and unedited, can be rendered again.
        if manifest.files[card].sha256 == built_in_card_hash && manifest.owns(release, card) {
            let text = template.render(&manifest)?;
            let size_and_hash = FileDigest {
                bytes: text.len() as u64,
                sha256: sha256(&text),
            };
            manifest.files.insert(card.into(), size_and_hash);
            edits.push(FileEdit::Text {
                path: release.join(card),
                text,
            });
        } else {
            notices.push(format!(
                "{card} is not from the built-in template, so it still shows the earlier \
                 temperatures"
            ));
        }
    }
    edits.push(FileEdit::Text {
        path: release.join(Manifest::FILE),
        text: format!("{:#}\n", manifest.to_stored()),
    });
    Ok(edits)
}

/// Updates the hashes and the calibration in each artifact's entry.
fn update_artifacts(
    manifest: &mut Manifest,
    release: &Path,
    staged: &[StagedFile],
    changed_stores: &[ChangedStore],
    release_calibration: Option<&Calibration>,
) -> Result<(), FormatError> {
    for artifact in &mut manifest.artifacts {
        for file in staged {
            if let Some(name) = listed_name(release, file.target())
                && let Some(size_and_hash) = artifact.files.get_mut(&name)
            {
                *size_and_hash = updated_size_and_hash(file, &size_and_hash.sha256)?;
            }
        }
        let artifact_path = release.join(&artifact.path);
        let Some(changed) = changed_stores
            .iter()
            .find(|store| store.path.starts_with(&artifact_path))
        else {
            continue;
        };
        if artifact.gate.is_some() && !manifest.notes.iter().any(|note| note == STALE_GATE_NOTE) {
            manifest.notes.push(STALE_GATE_NOTE.into());
        }
        if changed.is_gguf {
            llama_server::update_for_calibration(
                &mut artifact.llama_server_differences,
                &changed.calibration,
            );
        }
        // An entry without a calibration stands for the release's, which the caller updates.
        let follows_release = artifact.calibration.is_none()
            && release_calibration.is_some_and(|of_release| {
                of_release.automates() == changed.calibration.automates()
            });
        if !follows_release {
            artifact.calibration = Some(json!(changed.calibration));
        }
    }
    Ok(())
}

/// The edits to any manifest in H2O's format that is beside a staged file, or one folder above it.
pub(super) fn update_h2o(staged: &[StagedFile]) -> Result<Vec<FileEdit<'static>>, FormatError> {
    let folders: BTreeSet<&Path> = staged
        .iter()
        // The first ancestor is the file itself, and the next two are those folders.
        .flat_map(|file| file.target().ancestors().skip(1).take(2))
        .collect();
    let mut edits = Vec::new();
    for folder in folders {
        let Some(path) = FileListing::find_h2o(folder) else {
            continue;
        };
        let mut manifest = JsonText::open(&path)?;
        let text_before = manifest.text.clone();
        for file in staged {
            if let Some(name) = listed_name(folder, file.target()) {
                update_h2o_entries(&mut manifest, &name, file)?;
            }
        }
        if manifest.text != text_before {
            edits.push(FileEdit::Text {
                path,
                text: manifest.text,
            });
        }
    }
    Ok(edits)
}

/// Updates the hash and size of the file `name`, which may be listed as a model or a source file.
fn update_h2o_entries(
    manifest: &mut JsonText,
    name: &str,
    file: &StagedFile,
) -> Result<(), FormatError> {
    let hash_paths: [&[&str]; 2] = [&["models", name, "sha256"], &["source_files", name]];
    let size_path = ["models", name, "bytes"];
    for hash_path in hash_paths {
        let listed = manifest.get(hash_path);
        let Some(listed_hash) = listed.as_str() else {
            continue;
        };
        let size_and_hash = updated_size_and_hash(file, listed_hash)?;
        manifest.set(hash_path, json!(size_and_hash.sha256));
        if manifest.get(&size_path).is_number() {
            manifest.set(&size_path, json!(size_and_hash.bytes));
        }
    }
    Ok(())
}
