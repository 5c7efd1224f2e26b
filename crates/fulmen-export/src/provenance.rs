//! A release's provenance (`made_from`): the names and hashes of everything that went into it.
//!
//! `calibration_sha256` is the hash of the temperatures. `calibration_data_sha256` is the hash of
//! the labelled rows that the export was tuned on. An *importance matrix* is llama.cpp's statistics
//! of each layer's inputs, which tell a quantizer where errors matter most.

use fulmen_data::TrainingRecord;
use fulmen_decision::Calibration;
use fulmen_formats::Manifest;
use fulmen_formats::identity::Lineage;
use fulmen_formats::privacy::without_location;
use fulmen_formats::sha256;
use fulmen_formats::stored::{MadeFrom, Stored};

use crate::error::ExportError;
use crate::plan::ExportPlan;

pub const CALIBRATION_KEY: &str = "calibration_sha256";
pub const IMPORTANCE_KEY: &str = "imatrix_sha256";
const GATE_DATA_KEY: &str = "gate_data_sha256";
const CALIBRATION_DATA_KEY: &str = "calibration_data_sha256";
const REFERENCE_KEY: &str = "reference_sha256";
const REFERENCE_IDENTITY_KEY: &str = "reference_identity";
const REFERENCE_NAME_KEY: &str = Manifest::REFERENCE_NAME_KEY;
const WEIGHTS_KEY: &str = "weights_sha256";

/// The keys that describe one export. They are not inherited from an exported source.
const PER_EXPORT_KEYS: [&str; 7] = [
    CALIBRATION_KEY,
    IMPORTANCE_KEY,
    GATE_DATA_KEY,
    CALIBRATION_DATA_KEY,
    REFERENCE_KEY,
    REFERENCE_IDENTITY_KEY,
    REFERENCE_NAME_KEY,
];
/// The keys that describe the original model, however often it has been exported since.
const ORIGINAL_MODEL_KEYS: [&str; 4] =
    ["base_model", "base_revision", WEIGHTS_KEY, "adapter_sha256"];

/// The hash of the file that `calibrate --out` would write.
pub fn calibration_hash(calibration: &Calibration) -> String {
    sha256(format!("{:#}\n", calibration.to_stored()))
}

/// The provenance of the planned release, except for the importance matrix. This hashes all the
/// source's weights, unless their hashes are cached.
pub fn of_plan(plan: &ExportPlan) -> Result<MadeFrom, ExportError> {
    let model_files = plan.model_files;
    let mut made_from = plan.decision.made_from.clone();
    made_from.retain(|key, _| !PER_EXPORT_KEYS.contains(&key.as_str()));
    Lineage::remove_digests_from(&mut made_from);
    made_from.extend(model_files.made_from()?);
    let sources = model_files.lineage()?.as_sources();
    made_from.insert(Lineage::SOURCES_KEY.into(), sources);
    if let Some(id) = model_files.training_id() {
        made_from.insert(TrainingRecord::KEY.into(), id);
    }

    // If the source is an artifact of an earlier release, keep naming the model that the earlier
    // release was made from.
    if model_files.adapter.is_none()
        && let Ok(Some(earlier)) = model_files.base.release()
    {
        let source_hash = made_from[WEIGHTS_KEY].clone();
        made_from.insert("source_sha256".into(), source_hash);
        for (key, value) in earlier.manifest.made_from {
            if ORIGINAL_MODEL_KEYS.contains(&key.as_str()) {
                made_from.insert(key, value);
            }
        }
    }

    if let Some(reference) = plan.data.reference {
        let reference_hash = reference.made_from()?[WEIGHTS_KEY].clone();
        made_from.insert(REFERENCE_KEY.into(), reference_hash);
        let identity = reference.lineage()?.model.digest();
        made_from.insert(REFERENCE_IDENTITY_KEY.into(), identity);
        let name = without_location(&reference.decision.name);
        made_from.insert(REFERENCE_NAME_KEY.into(), name.into());
    }
    if let Some(calibration) = &plan.decision.calibration {
        made_from.insert(CALIBRATION_KEY.into(), calibration_hash(calibration));
    }
    if let Some(dataset) = &plan.rows.gate {
        made_from.insert(GATE_DATA_KEY.into(), dataset.sha256.clone());
    }
    if let Some(dataset) = &plan.rows.tuning
        && (plan.settings.tunes_on_data() || plan.collects_importance())
    {
        made_from.insert(CALIBRATION_DATA_KEY.into(), dataset.sha256.clone());
    }
    Ok(made_from)
}
