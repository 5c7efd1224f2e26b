//! Keeping manifests true when some of their files change.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_decision::Calibration;
use fulmen_formats::manifest::{FileRecord, Listing};
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, JsonText, Manifest, StagedFile, sha256, sha256_files};
use serde_json::json;

use super::Edit;
use crate::card::Card;
use crate::release::{CARD_FILES, calibration_hash};

const STALE_GATE: &str = "the temperatures were changed after the gate was measured, so its ECE and its changes in probability are at the earlier ones";

/// The file's name in a manifest in `folder`.
fn listed_name(folder: &Path, file: &Path) -> Option<String> {
    Some(
        file.strip_prefix(folder)
            .ok()?
            .to_str()?
            .replace(std::path::MAIN_SEPARATOR, "/"),
    )
}

/// The new record of a file. A new hash for one that was already damaged would vouch for the damage.
fn successor(file: &StagedFile, promised: &str) -> Result<FileRecord, FormatError> {
    if !sha256_files(&[file.target()])?.eq_ignore_ascii_case(promised) {
        return Err(FormatError::invalid(
            file.target(),
            "it differs from its manifest, so nothing was changed; copy or export it again",
        ));
    }
    FileRecord::measure(file.path())
}

/// `stored` has each changed holder's calibration, and `shared` is the one that the whole release gets.
pub fn of_fulmen(
    release: &Path,
    staged: &[StagedFile],
    stored: &[(&Path, Calibration)],
    shared: Option<&Calibration>,
    notices: &mut Vec<String>,
) -> Result<Vec<Edit<'static>>, FormatError> {
    let (mut manifest, card) = (Manifest::open(release)?, Card::open(None)?);
    let (old_card, mut edits) = (sha256(card.render(&manifest)?), Vec::new());
    for artifact in &mut manifest.artifacts {
        for file in staged {
            if let Some(record) =
                listed_name(release, file.target()).and_then(|name| artifact.files.get_mut(&name))
            {
                *record = successor(file, &record.sha256)?;
            }
        }
        let own = stored
            .iter()
            .find(|(path, _)| path.starts_with(release.join(&artifact.path)))
            .map(|(_, own)| json!(own));
        if own.is_some()
            && artifact.gate.is_some()
            && !manifest.notes.iter().any(|note| note == STALE_GATE)
        {
            manifest.notes.push(STALE_GATE.into());
        }
        let is_shared = shared.is_some() && artifact.calibration.is_none();
        artifact.calibration = own.or(artifact.calibration.take()).filter(|_| !is_shared);
    }
    if let Some(calibration) = shared {
        manifest.calibration = json!(calibration);
        manifest
            .made_from
            .insert("calibration_sha256".into(), calibration_hash(calibration));
    }
    match CARD_FILES
        .into_iter()
        .find(|file| manifest.files.contains_key(*file))
    {
        Some(file) if manifest.files[file].sha256 == old_card && manifest.owns(release, file) => {
            let text = card.render(&manifest)?;
            manifest.files.insert(
                file.into(),
                FileRecord {
                    bytes: text.len() as u64,
                    sha256: sha256(&text),
                },
            );
            edits.push(Edit::Text(release.join(file), text));
        }
        Some(file) => notices.push(format!(
            "{file} is not from the built-in template, so it still shows the earlier temperatures"
        )),
        None => {}
    }
    edits.push(Edit::Text(
        release.join(Manifest::FILE),
        format!("{:#}\n", manifest.to_stored()),
    ));
    Ok(edits)
}

/// The manifests in H2O's shape that stand beside a changed file, or one folder above it.
pub fn of_h2o(staged: &[StagedFile]) -> Result<Vec<Edit<'static>>, FormatError> {
    let folders = BTreeSet::from_iter(
        staged
            .iter()
            .flat_map(|file| file.target().ancestors().skip(1).take(2)),
    );
    let mut edits = Vec::new();
    for (folder, path) in folders
        .into_iter()
        .filter_map(|folder| Some((folder, Listing::find_h2o(folder)?)))
    {
        let mut manifest = JsonText::open(&path)?;
        let before = manifest.text.clone();
        for (name, file) in staged
            .iter()
            .filter_map(|file| Some((listed_name(folder, file.target())?, file)))
        {
            for place in [&["models", &name, "sha256"][..], &["source_files", &name]] {
                let Some(record) = manifest
                    .get(place)
                    .as_str()
                    .map(|promised| successor(file, promised))
                    .transpose()?
                else {
                    continue;
                };
                manifest.set(place, json!(record.sha256));
                if manifest.get(&["models", &name, "bytes"]).is_number() {
                    manifest.set(&["models", &name, "bytes"], json!(record.bytes));
                }
            }
        }
        edits.extend((manifest.text != before).then_some(Edit::Text(path, manifest.text)));
    }
    Ok(edits)
}
