//! Finds out which models an artifact of a release was exported from.
//!
//! The artifact itself lists its sources, so they stay known wherever it is copied. The provenance
//! (`made_from`) of its release adds the hashes of the source's files.

use fulmen_decision::DecisionFile;
use fulmen_formats::FormatError;
use fulmen_formats::identity::{Lineage, ModelIdentity};
use fulmen_formats::stored::MadeFrom;
use fulmen_models::{Checkpoint, CheckpointOrigin};

use crate::source::ModelSource;

/// The key of a GGUF file that holds its sources, as JSON.
pub const GGUF_SOURCES_KEY: &str = "fulmen.sources";

/// The models that the checkpoint at `base`, whose digest is `base_identity`, is an export of.
pub(super) fn of_base(
    base: &ModelSource,
    checkpoint: &Checkpoint,
    base_identity: &str,
) -> Result<Vec<ModelIdentity>, FormatError> {
    let release = base.release().ok().flatten();
    let mut made_from = release.map(|release| release.manifest.made_from);
    let mut sources = Vec::new();
    let decision_path = base.path.join(DecisionFile::FILE);
    if let CheckpointOrigin::Gguf { metadata, .. } = checkpoint.origin() {
        if let Ok(text) = metadata.get::<String>(GGUF_SOURCES_KEY) {
            sources = Lineage::parse_sources(&text);
        }
    } else if decision_path.exists() {
        let own = DecisionFile::open(&decision_path)?.made_from;
        if is_export(&own, base_identity) {
            sources = Lineage::recorded_in(&own).sources;
            made_from = made_from.or(Some(own));
        }
    }

    let named = ModelIdentity::recorded_in(&made_from.unwrap_or_default());
    if named.has_digests() {
        // A manifest that names none of the artifact's own sources describes another file.
        if let Some(source) = sources.iter_mut().find(|own| **own == named.digests()) {
            *source = named;
        }
    } else if named.names_a_model() && sources.is_empty() {
        sources.push(named);
    }
    Ok(sources)
}

/// Whether a folder with this provenance is as `export` wrote it. A trained checkpoint names its
/// base in the same way, but is another model.
fn is_export(made_from: &MadeFrom, base_identity: &str) -> bool {
    let named = ModelIdentity::recorded_in(made_from);
    if named.has_digests() {
        let exported_as = made_from.get(Lineage::ARTIFACT_KEY);
        return exported_as.is_some_and(|identity| identity == base_identity);
    }
    named.adapter_sha256.is_some() || !made_from.contains_key("train_settings")
}
