//! Writes a release into a staging folder, and moves it into place once it is complete.
//!
//! *Provenance* (`made_from`) is the names and hashes of the inputs that a result was made from. An
//! *importance matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer
//! where errors matter most. An `mmproj` file is the separate GGUF file in which llama.cpp keeps a
//! model's vision tower (its image encoder). A `FileDigest` is a file's size and hash.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::thread;

use fulmen_engine::{EngineError, Placement};
use fulmen_formats::manifest::{Artifact, FileDigest, Files};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{
    FileSet, FormatError, ImportanceMatrix, IoContext, Manifest, StagedFolder, check_not_input,
    write_atomically,
};
use fulmen_loader::LoadError;
use serde_json::json;

use crate::artifact::{ArtifactWriter, FAILED, failed_tag, partial_name};
use crate::card::CARD_FILES;
use crate::error::ExportError;
use crate::importance::{self, IMPORTANCE_FILE};
use crate::plan::ExportPlan;
use crate::{folder, mmproj, provenance, usage};

/// The folder that a release goes to.
struct OutputFolder<'a> {
    path: &'a Path,
    /// The manifest of the release that is there now, if there is one.
    previous: Option<Manifest>,
}

impl OutputFolder<'_> {
    /// Whether `file` can be written without replacing a file that the user made or edited.
    fn may_write(&self, file: &str) -> bool {
        !self.path.join(file).exists()
            || self
                .previous
                .as_ref()
                .is_some_and(|previous| previous.owns(self.path, file))
    }
}

impl ExportPlan<'_> {
    /// Writes the release at `out`, whole or not at all. Measurements run on the first replica of
    /// `placement`. On a CPU, the same inputs give the same bytes.
    ///
    /// A failed gate is noted in the manifest. It is an error only if the failure keeps the release
    /// from replacing an earlier one.
    pub fn write(
        &self,
        out: &Path,
        overwrite: bool,
        placement: &Placement,
    ) -> Result<Manifest, ExportError> {
        self.model_files.mapped_files.record_checksums();
        self.reference().mapped_files.record_checksums();
        self.write_release(out, overwrite, placement)
            .map_err(|error| self.blame_bad_weights(error))
    }

    /// Replaces an error that is only a symptom of bad weights by one that names their file or
    /// tensor.
    fn blame_bad_weights(&self, error: ExportError) -> ExportError {
        if let Err(changed) = self.model_files.mapped_files.check() {
            return changed.into();
        }
        match error {
            // A logit that is not finite usually comes from a weight that is not.
            ExportError::Engine(EngineError::NotFinite) => match self.model_files.check_finite() {
                Err(bad_tensor) => bad_tensor.into(),
                Ok(()) => error,
            },
            // Tensors are converted while their file is written. The conversion reports a value
            // that is NaN, or too large for its new type, as an I/O error of kind `InvalidData`,
            // which then looks like a failure to write that file.
            ExportError::File(FormatError::Io {
                action: "write",
                cause,
                ..
            }) if cause.kind() == ErrorKind::InvalidData => LoadError::Conversion(cause).into(),
            other => other,
        }
    }

    fn write_release(
        &self,
        out: &Path,
        overwrite: bool,
        placement: &Placement,
    ) -> Result<Manifest, ExportError> {
        self.check_rows()?;
        self.model_files.check_outside(out)?;
        let staged = StagedFolder::new(out, overwrite)?;
        let replaceable = self.replaceable_files(out)?;
        Manifest::check_replaceable(out, &self.possible_artifact_paths(), &replaceable)?;
        let output = OutputFolder {
            path: out,
            previous: Manifest::open(out).ok(),
        };
        let staging = staged.path();
        self.model_files.record_listed_questions()?;

        // The provenance shows whether an adapter's base has changed, which should be known before
        // any long work. Without an adapter, the provenance is computed while the first artifact is
        // written.
        let early_provenance = match self.model_files.adapter {
            Some(_) => Some(provenance::of_plan(self)?),
            None => None,
        };
        let collected_importance = match &self.rows.tuning {
            Some(dataset) if self.collects_importance() => {
                let whole = self.data.calibration.or(self.data.gate).unwrap_or(dataset);
                Some(importance::collect(
                    self.model_files,
                    dataset,
                    whole,
                    placement,
                )?)
            }
            _ => None,
        };
        let importance = if self.wants_importance {
            self.given_importance
                .as_ref()
                .or(collected_importance.as_ref())
        } else {
            None
        };

        // The supporting files come before the artifacts, because a GGUF file needs its `mmproj`
        // file to answer the gate's rows with images.
        let files = self.write_supporting_files(staging, &output, importance)?;
        staged.check_conflicts(&replaceable)?;
        let (artifacts, made_from) =
            self.write_artifacts(staging, placement, importance, &files, early_provenance)?;
        let mut manifest = Manifest {
            name: self.decision.name.clone(),
            generator: format!("fulmen {}", env!("CARGO_PKG_VERSION")),
            license: self.license.clone(),
            calibration: json!(self.decision.calibration.clone().unwrap_or_default()),
            artifacts,
            made_from,
            files,
            notes: self.manifest_notes(),
            usage: Some(json!(usage::of_plan(self))),
        };
        self.write_card(staging, &output, &mut manifest)?;
        for Artifact { path, .. } in &manifest.artifacts {
            fs::rename(staging.join(partial_name(path)), staging.join(path)).writing(out)?;
        }
        manifest.save(&staging.join(Manifest::FILE))?;
        self.model_files.mapped_files.check()?;
        self.publish(staged, output, &manifest)?;
        Ok(manifest)
    }

    /// The files of the release in `out`, which the new one replaces. Fails if any is an input.
    fn replaceable_files(&self, out: &Path) -> Result<FileSet, ExportError> {
        if let Some(reference) = self.data.reference {
            reference.check_outside(out)?;
        }
        let mut files = Manifest::own_files(out);
        // The previous release's importance matrix stays if it is an input of this export.
        let imatrix = self.settings.imatrix.as_slice();
        files.retain(|file| check_not_input(&out.join(file), imatrix).is_ok());

        let mut inputs = self.model_files.override_files();
        inputs.extend(self.settings.card.clone());
        for file in &files {
            check_not_input(&out.join(file), &inputs)?;
        }
        Ok(files)
    }

    /// The path of each target's artifact, both if it passes its gate and if it fails.
    fn possible_artifact_paths(&self) -> Vec<String> {
        let mut paths = Vec::new();
        for target in self.settings.targets() {
            let tag = target.to_string();
            paths.push(target.artifact_path(&self.decision.name, &tag));
            paths.push(target.artifact_path(&self.decision.name, &failed_tag(&tag)));
        }
        paths
    }

    /// Writes the importance matrix, the licence files and the `mmproj` file, as far as the release
    /// has them. Returns their entries for the manifest.
    fn write_supporting_files(
        &self,
        staging: &Path,
        output: &OutputFolder,
        importance: Option<&ImportanceMatrix>,
    ) -> Result<Files, ExportError> {
        let mut names = Vec::new();
        if let Some(importance) = importance {
            importance.save(&staging.join(IMPORTANCE_FILE))?;
            names.push(IMPORTANCE_FILE.to_owned());
        }
        for (name, source) in self.model_files.legal_texts() {
            if output.may_write(&name) {
                folder::copy_content(&source, &staging.join(&name))?;
                names.push(name);
            }
        }
        if let Some(name) = mmproj::write(self, staging)? {
            names.push(name);
        }

        let mut files = Files::new();
        for name in names {
            let size_and_hash = FileDigest::measure(&staging.join(&name))?;
            files.insert(name, size_and_hash);
        }
        Ok(files)
    }

    /// Writes and measures the artifacts of every target. Returns them with the full provenance.
    fn write_artifacts(
        &self,
        staging: &Path,
        placement: &Placement,
        importance: Option<&ImportanceMatrix>,
        supporting_files: &Files,
        early_provenance: Option<MadeFrom>,
    ) -> Result<(Vec<Artifact>, MadeFrom), ExportError> {
        let complete_provenance = move || -> Result<MadeFrom, ExportError> {
            let mut made_from = match early_provenance {
                Some(made_from) => made_from,
                None => provenance::of_plan(self)?,
            };
            if let Some(size_and_hash) = supporting_files.get(IMPORTANCE_FILE) {
                made_from.insert(
                    provenance::IMPORTANCE_KEY.into(),
                    size_and_hash.sha256.clone(),
                );
            }
            Ok(made_from)
        };
        thread::scope(|scope| {
            let provenance_thread = scope.spawn(complete_provenance);
            let mut writer =
                ArtifactWriter::new(self, staging, placement, importance, provenance_thread);
            let mut artifacts = Vec::new();
            for target in self.settings.targets() {
                artifacts.extend(writer.write(target)?);
            }
            Ok((artifacts, writer.provenance()?))
        })
    }

    /// Writes the model card and lists it in `manifest`, unless the user has edited every file that
    /// it could go to.
    fn write_card(
        &self,
        staging: &Path,
        output: &OutputFolder,
        manifest: &mut Manifest,
    ) -> Result<(), ExportError> {
        let card = self.card.render(manifest)?;
        let Some(name) = CARD_FILES.into_iter().find(|name| output.may_write(name)) else {
            let names = CARD_FILES.join(" and ");
            tracing::warn!("no model card is written, as {names} were edited");
            return Ok(());
        };
        let path = staging.join(name);
        write_atomically(&path, |out| out.write_all(card.as_bytes()))?;
        manifest
            .files
            .insert(name.into(), FileDigest::measure(&path)?);
        Ok(())
    }

    /// Swaps the staged release in for the previous one.
    ///
    /// A release that failed a gate never replaces one that passed. The failed release goes to a
    /// subfolder instead.
    fn publish(
        &self,
        staged: StagedFolder,
        output: OutputFolder,
        manifest: &Manifest,
    ) -> Result<(), ExportError> {
        let failures = manifest.failures();
        let previous_passed = output
            .previous
            .as_ref()
            .is_some_and(|previous| previous.failures().is_empty());
        if previous_passed && !failures.is_empty() {
            let folder = output.path.join(FAILED);
            let staged = staged.redirect(&folder)?;
            staged.commit(Manifest::FILE, &self.replaceable_files(&folder)?)?;
            return Err(ExportError::SetAside { folder, failures });
        }
        if let Some(folder) = &self.keep_replaced_in {
            StagedFolder::save_copy(output.path, folder, Manifest::FILE, Manifest::own_files)?;
        }
        Ok(staged.commit(Manifest::FILE, &self.replaceable_files(output.path)?)?)
    }
}
