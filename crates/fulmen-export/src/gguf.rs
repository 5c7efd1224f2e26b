//! A GGUF file that llama-server answers decisions from.

use std::path::Path;

use fulmen_engine::{Package, gguf_keys};
use fulmen_formats::gguf::{self, Metadata};
use fulmen_formats::{Encoding, StoredTensor, TensorHeader};

use crate::stream::{Outgoing, prepare};
use crate::{ExportError, Target};

/// How the GGUF files among `targets` will answer differently from the model itself, if they will.
pub fn gguf_notice(package: &Package, targets: &[Target]) -> Option<String> {
    targets.iter().find(|target| matches!(target, Target::Gguf(_)))?;
    let mut changes = package.decision.contract.lost_in_systemone();
    changes.extend((package.calibration().causal.noul_floor > 0.0).then_some("there is no yes/no floor"));
    changes.extend(package.defaults_to_two_way().then_some("reading is one-way"));
    (!changes.is_empty())
        .then(|| format!("a GGUF file follows llama-server's decision route, where {}", changes.join("; ")))
}

/// Every key but the file type.
pub fn metadata(package: &Package) -> Result<Metadata, ExportError> {
    let config = package.checkpoint.config();
    let mut metadata = Metadata::default();
    config.write_gguf_keys(&mut metadata).map_err(ExportError::NotGguf)?;
    metadata.set("general.type", "model");
    metadata.set("general.name", package.decision.name.as_str());
    metadata.set("general.quantization_version", 2u32);
    gguf_keys::write_decision(&mut metadata, config.architecture, &package.decision)
        .map_err(ExportError::NotGguf)?;
    gguf_keys::write_tokenizer(
        &mut metadata,
        package.prompter.tokenizer().to_vocabulary(config.vocab_size)?,
        &package.chat,
    );
    Ok(metadata)
}

pub fn write(
    package: &Package,
    mut metadata: Metadata,
    encoding: Encoding,
    path: &Path,
) -> Result<(), ExportError> {
    let checkpoint = &package.checkpoint;
    metadata.set("general.file_type", gguf::file_type(encoding));

    let mut tensors = Vec::new();
    if let Some((name, divisors)) = checkpoint.config().gguf_rope_divisors() {
        tensors.push(Outgoing::unchanged(
            name,
            &StoredTensor::encode(Encoding::F32, vec![divisors.len()], divisors),
        ));
    }
    for (spec, matrix) in checkpoint.tensors() {
        let shape = spec.gguf_shape();
        let (encoding, source) = match spec.is_matrix() {
            true if shape[1] % encoding.block_values() == 0 => (encoding, matrix.clone()),
            // llama.cpp's fallback for rows that fill no whole block.
            true => (Encoding::F16, matrix.clone()),
            false => (
                Encoding::F32,
                StoredTensor::encode(Encoding::F32, shape.clone(), &checkpoint.values(&spec.name)).into(),
            ),
        };
        tensors.push(Outgoing {
            header: TensorHeader { name: spec.gguf_name.clone(), encoding, shape },
            source_name: spec.name.clone(),
            source,
            row_order: spec.gguf_rows.clone(),
            column_order: spec.gguf_columns.clone(),
        });
    }
    let (headers, progress) = prepare(&encoding.to_string(), &tensors);
    Ok(gguf::write(path, &metadata, &headers, |index, out| tensors[index].write(package, &progress, out))?)
}
