//! Writing a release: each artifact is written, opened again from disk and measured. The manifest comes last.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::thread::{self, ScopedJoinHandle};

use fulmen_calibrate::{FitOptions, Reading, calibrate, compare};
use fulmen_data::{Dataset, Read, Reads, ReadsHeader};
use fulmen_decision::{AttentionMode, Calibration, DecisionFile};
use fulmen_engine::{EngineError, Package, Progress, log, self_check};
use fulmen_formats::manifest::{Artifact, FileRecord, Files};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{
    FormatError, Importance, IoContext, Manifest, StagedFolder, TensorHeader, sha256,
    write_atomically,
};
use fulmen_kernels::{Isa, Ops};
use fulmen_models::{Mix, Precision};
use serde_json::json;

use crate::folder::{self, Folder};
use crate::{ExportError, Plan, Target, auto, gate, gguf, importance, tally};

pub const IMPORTANCE_FILE: &str = "imatrix.gguf";
/// The second is for a folder in which the first is the user's own.
pub const CARD_FILES: [&str; 2] = ["README.md", "MODEL_CARD.md"];
/// Ends the name of an artifact that failed its gate.
const FAILED: &str = "FAILED";
/// Ends the name of an artifact until the whole release is ready, so that a kill leaves none that looks finished.
const PARTIAL: &str = ".partial";
const WEIGHTS: &str = "weights_sha256";

/// The hash of the file that `calibrate --out` would write.
pub fn calibration_hash(calibration: &Calibration) -> String {
    sha256(format!("{:#}\n", calibration.to_stored()))
}

impl Plan<'_> {
    /// Writes the release at `out`, whole or not at all. On a CPU, the same inputs give the same bytes.
    /// Rows are read with `ops`. A failed gate is in the manifest, and is an error only if it kept the
    /// release from replacing an earlier one.
    pub fn write(&self, out: &Path, overwrite: bool, ops: &Ops) -> Result<Manifest, ExportError> {
        self.attempt(out, overwrite, ops)
            .map_err(|error| match error {
                ExportError::Engine(EngineError::NotFinite) => {
                    self.package.check_finite().err().map_or(error, Into::into)
                }
                ExportError::File(FormatError::Io {
                    action: "write",
                    cause,
                    ..
                }) if cause.kind() == ErrorKind::InvalidData => {
                    EngineError::Weights(cause.to_string()).into()
                }
                other => other,
            })
    }

    fn attempt(&self, out: &Path, overwrite: bool, ops: &Ops) -> Result<Manifest, ExportError> {
        self.check_rows()?;
        self.package.check_outside(out)?;
        let mut staged = StagedFolder::new(out, overwrite)?;
        let tags = self.settings.targets().flat_map(|target| {
            [target.to_string(), format!("{target}.{FAILED}")]
                .map(|tag| target.path(&self.decision.name, &tag))
        });
        Manifest::check_replaceable(out, &Vec::from_iter(tags))?;
        let (folder, mut replaced) = (staged.path(), Manifest::open(out).ok());
        let is_free = |file: &str| {
            !out.join(file).exists() || replaced.as_ref().is_some_and(|old| old.owns(out, file))
        };
        let mut files = Files::new();
        let mut list = |file: &str| {
            FileRecord::measure(&folder.join(file))
                .map(|record| files.entry(file.into()).or_insert(record).sha256.clone())
        };

        // An adapter's base is checked before any long work. Otherwise the hashing runs beside the first write.
        let checked = self
            .package
            .adapter
            .as_ref()
            .map(|_| self.made_from())
            .transpose()?;
        let mut made_from = MadeFrom::new();
        let collected = match self
            .rows
            .calibration
            .filter(|_| self.wants_importance && self.importance.is_none())
        {
            Some(rows) => Some(importance::collect(self.package, rows, ops)?),
            None => None,
        };
        let importance = self
            .importance
            .as_ref()
            .or(collected.as_ref())
            .filter(|_| self.wants_importance);
        if let Some(importance) = importance {
            importance.save(&folder.join(IMPORTANCE_FILE))?;
            made_from.insert("imatrix_sha256".into(), list(IMPORTANCE_FILE)?);
        }
        for (name, source) in self
            .package
            .legal_texts()
            .into_iter()
            .filter(|(name, _)| is_free(name))
        {
            folder::copy(&source, &folder.join(&name))?;
            list(&name)?;
        }

        // Before the models, which are gated with it.
        self.write_mmproj(folder)?
            .iter()
            .try_for_each(|file| list(file).map(drop))?;

        let (artifacts, made_from) = thread::scope(|scope| {
            let hashing = Some(scope.spawn(|| checked.map_or_else(|| self.made_from(), Ok)));
            let mut writer = Writer {
                plan: self,
                folder,
                ops,
                importance,
                made_from,
                hashing,
                references: BTreeMap::new(),
            };
            let artifacts = self
                .settings
                .targets()
                .map(|target| writer.artifacts(target))
                .collect::<Result<Vec<_>, _>>();
            artifacts.map(|artifacts| (artifacts, writer.made_from))
        })?;
        let mut manifest = Manifest {
            name: self.decision.name.clone(),
            generator: format!("fulmen {}", env!("CARGO_PKG_VERSION")),
            license: self.license.clone(),
            calibration: json!(self.package.calibration()),
            artifacts: artifacts.concat(),
            made_from,
            files,
            notes: self.notes(),
        };
        let card = self.card.render(&manifest)?;
        match CARD_FILES.into_iter().find(|file| is_free(file)) {
            Some(file) => {
                write_atomically(&folder.join(file), |out| out.write_all(card.as_bytes()))?;
                manifest
                    .files
                    .insert(file.into(), FileRecord::measure(&folder.join(file))?);
            }
            None => log(format_args!(
                "notice: no model card is written, as {} were edited",
                CARD_FILES.join(" and ")
            )),
        }
        for Artifact { path, .. } in &manifest.artifacts {
            fs::rename(folder.join(path.clone() + PARTIAL), folder.join(path)).writing(out)?;
        }
        manifest.save(&folder.join(Manifest::FILE))?;
        let failures = manifest.failures();
        if !failures.is_empty()
            && replaced
                .as_ref()
                .is_some_and(|old| old.failures().is_empty())
        {
            let folder = out.join(FAILED);
            staged.redirect(folder.clone());
            staged.commit(Manifest::FILE)?;
            return Err(ExportError::SetAside { folder, failures });
        }
        staged.commit(Manifest::FILE)?;
        if let Some(old) = &mut replaced {
            let input = self
                .settings
                .imatrix
                .as_ref()
                .and_then(|path| path.canonicalize().ok());
            old.files
                .retain(|file, _| out.join(file).canonicalize().ok() != input);
        }
        replaced
            .iter()
            .try_for_each(|replaced| replaced.remove_stale(out, &manifest))?;
        Ok(manifest)
    }

    fn made_from(&self) -> Result<MadeFrom, ExportError> {
        let mut made_from = self.decision.made_from.clone();
        // A source that was itself released has these from its own export.
        let own = [
            "calibration_sha256",
            "gate_data_sha256",
            "calibration_data_sha256",
            "imatrix_sha256",
        ];
        made_from.retain(|key, _| !own.contains(&key.as_str()) && key != "reference_sha256");
        made_from.extend(self.package.made_from()?);
        if let Some(release) = self
            .package
            .base
            .release()
            .ok()
            .flatten()
            .filter(|_| self.package.adapter.is_none())
        {
            made_from.insert("source_sha256".into(), made_from[WEIGHTS].clone());
            let origin = ["base_model", "base_revision", WEIGHTS, "adapter_sha256"];
            made_from.extend(
                release
                    .manifest
                    .made_from
                    .into_iter()
                    .filter(|(key, _)| origin.contains(&key.as_str())),
            );
        }
        if let Some(reference) = self.rows.reference {
            made_from.insert(
                "reference_sha256".into(),
                reference.made_from()?[WEIGHTS].clone(),
            );
        }
        let searches = self
            .settings
            .to
            .iter()
            .any(|target| matches!(target, Target::Auto(_)));
        let is_used =
            self.settings.refit || searches || (self.wants_importance && self.importance.is_none());
        let hashes = [
            self.decision.calibration.as_ref().map(calibration_hash),
            self.rows.gate.map(|rows| rows.sha256.clone()),
            self.rows
                .calibration
                .filter(|_| is_used)
                .map(|rows| rows.sha256.clone()),
        ];
        made_from.extend(
            own.into_iter()
                .zip(hashes)
                .filter_map(|(key, hash)| Some((key.into(), hash?))),
        );
        Ok(made_from)
    }
}

/// Writes the artifacts of one release into its staging folder.
struct Writer<'a> {
    plan: &'a Plan<'a>,
    folder: &'a Path,
    ops: &'a Ops,
    importance: Option<&'a Importance>,
    /// Complete once `hashing` has been taken.
    made_from: MadeFrom,
    hashing: Option<ScopedJoinHandle<'a, Result<MadeFrom, ExportError>>>,
    /// The source's reads of the gate's rows, in each mode that an artifact has needed.
    references: BTreeMap<AttentionMode, Vec<Read>>,
}

impl Writer<'_> {
    /// A target's artifact, and its stock copy if it has one.
    fn artifacts(&mut self, target: &Target) -> Result<Vec<Artifact>, ExportError> {
        let Plan {
            package, settings, ..
        } = *self.plan;
        let mut decision = self.plan.decision.clone();
        let mut artifact = Artifact {
            target: target.to_string(),
            ..Default::default()
        };
        let path = self
            .folder
            .join(target.path(&decision.name, &artifact.target) + PARTIAL);

        let (assignment, mix) = match target {
            Target::Auto(budget) => {
                let choice = auto::search(self.plan, budget, self.importance, self.ops)?;
                artifact.search = Some(choice.report);
                (choice.assignment, Some(choice.nearest))
            }
            Target::Fixed(Precision::Gguf(mix)) => (self.plan.assignment(target)?, Some(*mix)),
            _ => (self.plan.assignment(target)?, None),
        };
        let headers = match mix {
            Some(mix) => {
                let keys = self.plan.keys().for_file(mix, Some(&decision))?;
                gguf::write(package, &keys, &assignment, self.importance, &path)?
            }
            None => Folder::of(package)?.write(&assignment, &path)?,
        };
        if let Some(hashing) = self.hashing.take() {
            self.made_from
                .extend(hashing.join().expect("hashing does not panic")?);
        }
        decision.made_from = self.made_from.clone();
        if mix.is_none() {
            self.store_decision(&decision, mix, &headers, &path)?;
        }
        artifact.tensor_types = tally::tensor_types(&headers);

        if let Some(calibration) = self.refit(&path, &artifact.target, &decision)? {
            artifact.calibration = Some(json!(calibration));
            decision.calibration = Some(calibration);
            self.store_decision(&decision, mix, &headers, &path)?;
        }
        self.measure(target, &path, &mut artifact)?;

        let is_failed = !artifact.failures().is_empty();
        let name = |tag: &str| {
            target.path(
                &decision.name,
                &if is_failed {
                    format!("{tag}.{FAILED}")
                } else {
                    tag.into()
                },
            )
        };
        artifact.path = name(&artifact.target);
        let mut artifacts = vec![artifact.clone()];
        if let Some(mix) = mix.filter(|_| settings.stock.contains(target)) {
            let (target, tensor_types) = (target.stock(), artifact.tensor_types);
            // The tensors are the same, so the copy shares a failure.
            let gate = artifact.gate.filter(|_| is_failed);
            let copy = Artifact {
                path: name(&target),
                target,
                tensor_types,
                gate,
                ..Default::default()
            };
            gguf::rekey(
                &path,
                &self.plan.keys().for_file(mix, None)?,
                &headers,
                &self.folder.join(copy.path.clone() + PARTIAL),
            )?;
            artifacts.push(copy);
        }
        fs::rename(&path, self.folder.join(artifact.path + PARTIAL)).writing(&path)?;
        for artifact in &mut artifacts {
            let files = Artifact::measure_files(self.folder, &(artifact.path.clone() + PARTIAL))?;
            let finished =
                |file: &str| artifact.path.clone() + &file[artifact.path.len() + PARTIAL.len()..];
            artifact.files = files
                .into_iter()
                .map(|(file, record)| (finished(&file), record))
                .collect();
        }
        Ok(artifacts)
    }

    fn store_decision(
        &self,
        decision: &DecisionFile,
        mix: Option<Mix>,
        headers: &[TensorHeader],
        path: &Path,
    ) -> Result<(), ExportError> {
        match mix {
            Some(mix) => gguf::rekey(
                path,
                &self.plan.keys().for_file(mix, Some(decision))?,
                headers,
                path,
            ),
            None => Ok(decision.save(&path.join(DecisionFile::FILE))?),
        }
    }

    fn read(
        &self,
        package: &Package,
        rows: &Dataset,
        mode: AttentionMode,
        task: &str,
    ) -> Result<Vec<Read>, ExportError> {
        let (prompts, progress) = (
            rows.prompts(&package.prompter)?,
            Progress::steps(task, rows.question_count()),
        );
        Ok(package
            .engine(self.ops)
            .read_rows(&rows.rows, &prompts, mode, &progress)?)
    }

    /// The temperatures that suit the artifact at `path`, if they are asked for and can be fitted.
    fn refit(
        &self,
        path: &Path,
        target: &str,
        decision: &DecisionFile,
    ) -> Result<Option<Calibration>, ExportError> {
        let Some(rows) = self
            .plan
            .rows
            .calibration
            .filter(|_| self.plan.settings.refit)
        else {
            return Ok(None);
        };
        let written = Package::open_path(path)?;
        let reads = self.read(
            &written,
            rows,
            written.attention_mode(),
            &format!("refitting {target}"),
        )?;
        let DecisionFile {
            name: model,
            calibration,
            made_from,
            ..
        } = decision.clone();
        let reads = Reads::new(
            ReadsHeader {
                model,
                made_from,
                calibration,
                ..Default::default()
            },
            reads,
        );
        let fitted = calibrate(
            &reads,
            FitOptions {
                always_refit: true,
                ..Default::default()
            },
        );
        let fitted = fitted.inspect_err(|error| {
            log(format_args!(
                "notice: {target} keeps its source's temperatures: {error}"
            ))
        });
        Ok(fitted.ok().map(|(calibration, _)| calibration))
    }

    /// Fills in the gate and the self-check.
    fn measure(
        &mut self,
        target: &Target,
        path: &Path,
        artifact: &mut Artifact,
    ) -> Result<(), ExportError> {
        let (Plan { settings, rows, .. }, source) = (self.plan, self.plan.reference());
        if rows.gate.is_none() && !settings.self_check {
            return Ok(());
        }
        let written = Package::open_path(path)?;
        if let Some(rows) = rows.gate {
            let mode = written.attention_mode();
            if !self.references.contains_key(&mode) {
                self.references
                    .insert(mode, self.read(source, rows, mode, "reading the source")?);
            }
            let reads = self.read(&written, rows, mode, &format!("gating {target}"))?;
            let comparison = compare(
                Reading {
                    reads: &self.references[&mode],
                    calibration: &source.calibration(),
                },
                Reading {
                    reads: &reads,
                    calibration: &written.calibration(),
                },
            );
            artifact.gate = Some(gate::judge(comparison, settings.limits(target)));
        }
        if settings.self_check {
            // Always on the CPU, so that a faulty GPU cannot vouch for itself.
            let check = self_check::record(&written, &written.engine(&Ops::tuned(Isa::best())))?;
            if check.is_none() {
                log(format_args!(
                    "notice: {target} has no self-check, as its contract or context cannot take the request"
                ));
            }
            artifact.self_checks.extend(check);
        }
        Ok(())
    }
}
