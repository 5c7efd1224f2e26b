//! A GGUF file that llama-server answers decisions from.

use std::path::Path;

use fulmen_decision::{AttentionMode, DecisionFile};
use fulmen_engine::{Package, gguf_keys};
use fulmen_formats::gguf::{self, Gguf, Metadata};
use fulmen_formats::{Encoding, Importance, StoredTensor, TensorHeader};
use fulmen_models::{Architecture, Assignment, Mix, ModelConfig, Recode, Storage};

use crate::ExportError;
use crate::tally::{self, Tallied};

/// How a GGUF file will answer differently from the model itself, if it will.
pub fn notice(package: &Package) -> Option<String> {
    let mut changes = package.decision.contract.lost_in_systemone();
    changes.extend(
        (package.calibration().causal.noul_floor > 0.0).then_some("there is no yes/no floor"),
    );
    changes.extend(
        (package.attention_mode() == AttentionMode::Bidirectional).then_some("reading is one-way"),
    );
    (!changes.is_empty()).then(|| {
        format!(
            "a GGUF file follows llama-server's decision route, where {}",
            changes.join("; ")
        )
    })
}

/// The keys that all of a release's GGUF files share.
pub struct Keys {
    shared: Metadata,
    architecture: Architecture,
}

impl Keys {
    /// All but the tokenizer's.
    pub fn of_config(
        config: &ModelConfig,
        name: &str,
        license: Option<&str>,
    ) -> Result<Self, ExportError> {
        let mut shared = Metadata::default();
        config
            .write_gguf_keys(&mut shared)
            .map_err(ExportError::NotGguf)?;
        shared.set("general.type", "model");
        shared.set("general.name", name);
        license
            .into_iter()
            .for_each(|license| shared.set("general.license", license));
        shared.set("general.quantization_version", 2u32);
        Ok(Self {
            shared,
            architecture: config.architecture,
        })
    }

    pub fn of_package(
        package: &Package,
        name: &str,
        license: Option<&str>,
    ) -> Result<Self, ExportError> {
        let config = package.checkpoint.config();
        let mut keys = Self::of_config(config, name, license)?;
        let vocabulary = package
            .prompter
            .tokenizer()
            .to_vocabulary(config.vocab_size)?;
        gguf_keys::write_tokenizer(&mut keys.shared, vocabulary, &package.chat);
        Ok(keys)
    }

    /// One file's keys. Without `decision`, it is a stock copy.
    pub fn for_file(
        &self,
        mix: Mix,
        decision: Option<&DecisionFile>,
    ) -> Result<Metadata, ExportError> {
        let mut metadata = self.shared.clone();
        metadata.set("general.file_type", mix.file_type());
        if let Some(decision) = decision {
            gguf_keys::write_decision(&mut metadata, self.architecture, decision)
                .map_err(ExportError::NotGguf)?;
        }
        Ok(metadata)
    }
}

/// The file's tensors. What is not assigned is `f32`.
pub fn headers(config: &ModelConfig, assignment: &Assignment) -> Vec<TensorHeader> {
    let divisors = config
        .gguf_rope_divisors()
        .map(|(name, divisors)| TensorHeader {
            name: name.into(),
            encoding: Encoding::F32,
            shape: vec![divisors.len()],
        });
    let planned = config.plan().into_iter().map(|spec| TensorHeader {
        encoding: assignment
            .get(&spec.name)
            .map_or(Encoding::F32, |storage| storage.encoding()),
        shape: spec.gguf_shape(),
        name: spec.gguf_name,
    });
    divisors.into_iter().chain(planned).collect()
}

pub fn file_len(metadata: &Metadata, headers: &[TensorHeader]) -> u64 {
    (gguf::header_len(metadata, headers) + headers.iter().map(gguf::data_len).sum::<usize>()) as u64
}

pub fn write(
    package: &Package,
    metadata: &Metadata,
    assignment: &Assignment,
    importance: Option<&Importance>,
    path: &Path,
) -> Result<Vec<TensorHeader>, ExportError> {
    let checkpoint = &package.checkpoint;
    let headers = headers(checkpoint.config(), assignment);
    let progress = tally::progress(
        &path.file_stem().unwrap_or_default().to_string_lossy(),
        &headers,
    );
    let mut divisors = checkpoint.config().gguf_rope_divisors();
    let mut specs = checkpoint.tensors().map(|(spec, _)| spec);
    gguf::write(path, metadata, &headers, |at, out| {
        let out = &mut Tallied(out, &progress);
        if let Some((_, divisors)) = divisors.take() {
            return std::io::Write::write_all(out, &Encoding::F32.encode(divisors));
        }
        let spec = specs.next().expect("the headers follow the same plan");
        let mut recode: Recode =
            package.recode(&spec.name, Storage::Plain(headers[at].encoding), importance);
        if !spec.is_matrix() {
            recode.source = StoredTensor::encode(
                Encoding::F32,
                spec.gguf_shape(),
                &checkpoint.values(&spec.name),
            )
            .into();
        }
        recode.write(out).map(drop)
    })?;
    Ok(headers)
}

/// Writes the tensors of the file at `from` under other keys. `to` may be the same file.
pub fn rekey(
    from: &Path,
    metadata: &Metadata,
    headers: &[TensorHeader],
    to: &Path,
) -> Result<(), ExportError> {
    let Gguf { tensors, .. } = Gguf::open(from)?;
    Ok(gguf::write(to, metadata, headers, |at, out| {
        out.write_all(tensors[&headers[at].name].bytes())
    })?)
}
