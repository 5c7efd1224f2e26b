//! Finds out whether stored work was made with a certain contract.
//!
//! Adapters and releases hold their whole contract. Calibrations, logs and interrupted runs hold
//! only its hash, in their provenance (`made_from`), and so does the manifest of a stock copy.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use fulmen_decision::Contract;
use fulmen_formats::FormatError;
use fulmen_formats::identity::{ModelIdentity, digest};
use fulmen_formats::stored::MadeFrom;
use fulmen_models::{Adapter, Checkpoint};
use serde::Deserialize;

use crate::source::ModelSource;

/// The provenance of each of these JSON files, or of the first line of each file of JSON lines. A
/// file that is missing or damaged gives none, and is left to the command that opens it.
pub fn provenances_in(files: &[PathBuf]) -> Vec<MadeFrom> {
    files
        .iter()
        .filter_map(|file| provenance_in(file))
        .collect()
}

fn provenance_in(path: &Path) -> Option<MadeFrom> {
    #[derive(Deserialize)]
    struct Header {
        made_from: MadeFrom,
    }

    // Opening a pipe would block.
    if !path.is_file() {
        return None;
    }
    let reader = BufReader::new(File::open(path).ok()?);
    let header = Header::deserialize(&mut serde_json::Deserializer::from_reader(reader)).ok()?;
    Some(header.made_from)
}

/// Whether the model at `source` was exported with `contract`, or any of `earlier_work` was made by
/// that model under `contract`.
pub(super) fn was_made_with(
    contract: &Contract,
    source: &ModelSource,
    checkpoint: &Checkpoint,
    earlier_work: &[MadeFrom],
) -> Result<bool, FormatError> {
    let contract_hash = Some(contract.sha256());
    if let Ok(Some(release)) = source.release()
        && ModelIdentity::recorded_in(&release.manifest.made_from).contract_sha256 == contract_hash
    {
        return Ok(true);
    }
    for made_from in earlier_work {
        let named = ModelIdentity::recorded_in(made_from);
        if named.contract_sha256 != contract_hash {
            continue;
        }
        let adapter_hash = source
            .is_adapter()
            .then(|| digest::of_whole_files(&[source.path.join(Adapter::WEIGHTS)]))
            .transpose()?;
        if named.adapter_sha256 == adapter_hash
            && named.weights_sha256 == Some(digest::of_whole_files(&checkpoint.files())?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
