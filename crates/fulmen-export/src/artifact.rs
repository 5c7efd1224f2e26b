//! Writes the artifacts of a release. Each is written, opened again from disk, and measured.
//!
//! A *stock copy* is a GGUF artifact without the *decision keys* (the prompt template, label tokens
//! and temperatures in its metadata), so it loads as an ordinary language model. A *self-check* is
//! a request with the answers that the model gave at export, which a server asks again when it
//! starts. A *refit* fits new temperatures to an artifact's own logits.
//!
//! A *mix*, such as `Q4_K_M`, is llama.cpp's rule for which quantization type each matrix gets. The
//! format `auto:SIZE` chooses each matrix's type by measurement, to fit a file size. An *importance
//! matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer where errors
//! matter most.
//!
//! A *tag* is the format's name as it appears in an artifact's path, such as `Q8_0`. The
//! *reference* model is the one that the gate compares with, normally the source. *Provenance*
//! (`made_from`) is the names and hashes of the inputs that a result was made from.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::ScopedJoinHandle;

use fulmen_calibrate::{
    CalibratedReads, FitOptions, TargetAccuracy, calibrate, calibrate_questions, compare,
    compare_served,
};
use fulmen_data::{Dataset, Read, Reads, ReadsHeader};
use fulmen_decision::{AttentionMode, Calibration, DecisionFile};
use fulmen_engine::{Engine, PASS_TOKENS, Placement, arithmetic_of, load_engine, self_check};
use fulmen_formats::identity::Lineage;
use fulmen_formats::manifest::{AnswerComparison, Artifact, Files, Gate, SelfCheck};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{Arithmetic, ImportanceMatrix, IoContext, TensorHeader};
use fulmen_kernels::{ActivationFormat, Isa, Ops};
use fulmen_loader::{ModelFiles, Progress, folder_identity};
use fulmen_models::{GgufMix, Precision};
use serde_json::json;

use crate::error::ExportError;
use crate::folder::FolderWriter;
use crate::plan::ExportPlan;
use crate::target::ExportTarget;
use crate::{auto, gate, gguf, llama_server, write_stats};

/// Marks the name of an artifact, or of a whole release, that failed its gate.
pub const FAILED: &str = "FAILED";

/// The tag of an artifact that failed its gate.
pub fn failed_tag(tag: &str) -> String {
    format!("{tag}.{FAILED}")
}

/// An artifact's name until the whole release is ready, so that an export that is killed leaves no
/// artifact that looks finished.
pub fn partial_name(artifact_path: &str) -> String {
    format!("{artifact_path}.partial")
}

/// An artifact whose tensors are on disk.
struct WrittenWeights {
    path: PathBuf,
    headers: Vec<TensorHeader>,
    /// The mix that a GGUF file declares as its type. `None` for a folder.
    gguf_mix: Option<GgufMix>,
}

/// Writes the artifacts of one release into its staging folder.
pub struct ArtifactWriter<'a> {
    plan: &'a ExportPlan<'a>,
    staging: &'a Path,
    placement: &'a Placement,
    importance: Option<&'a ImportanceMatrix>,
    /// The thread that hashes the source's weights, until its result is first needed.
    provenance_thread: Option<ScopedJoinHandle<'a, Result<MadeFrom, ExportError>>>,
    /// The result of `provenance_thread`, once that has been joined.
    provenance: MadeFrom,
    /// The reference model's label logits on the gate's data, for each attention mode so far.
    reference_reads: BTreeMap<AttentionMode, Vec<Read>>,
}

impl<'a> ArtifactWriter<'a> {
    pub fn new(
        plan: &'a ExportPlan<'a>,
        staging: &'a Path,
        placement: &'a Placement,
        importance: Option<&'a ImportanceMatrix>,
        provenance_thread: ScopedJoinHandle<'a, Result<MadeFrom, ExportError>>,
    ) -> Self {
        Self {
            plan,
            staging,
            placement,
            importance,
            provenance_thread: Some(provenance_thread),
            provenance: MadeFrom::new(),
            reference_reads: BTreeMap::new(),
        }
    }

    /// The release's provenance. The first call waits for the thread that computes it.
    pub fn provenance(&mut self) -> Result<MadeFrom, ExportError> {
        if let Some(thread) = self.provenance_thread.take() {
            self.provenance = thread.join().expect("hashing does not panic")?;
        }
        Ok(self.provenance.clone())
    }

    /// Writes a target's artifact, and its stock copy if it has one, under their partial names.
    /// Returns their entries for the manifest.
    pub fn write(&mut self, target: &ExportTarget) -> Result<Vec<Artifact>, ExportError> {
        let mut artifact = Artifact {
            target: target.to_string(),
            ..Default::default()
        };
        let weights = self.write_weights(target, &mut artifact)?;
        artifact.tensor_types = write_stats::count_tensor_types(&weights.headers);

        let mut decision = self.plan.decision.clone();
        decision.made_from = self.provenance()?;
        // A GGUF file already has its decision keys, which include no provenance.
        if weights.gguf_mix.is_none() {
            let identity = folder_identity(&weights.path)?;
            let key = Lineage::ARTIFACT_KEY.into();
            decision.made_from.insert(key, identity);
            self.store_decision(&decision, &weights)?;
        }
        let own_calibration = match self.refit(target, &weights.path, &decision)? {
            Some(refitted) => Some(refitted),
            None => without_untested_thresholds(target, &weights.path, &decision)?,
        };
        if let Some(calibration) = own_calibration {
            artifact.calibration = Some(json!(calibration));
            decision.calibration = Some(calibration);
            self.store_decision(&decision, &weights)?;
        }
        if weights.gguf_mix.is_some() {
            artifact.llama_server_differences = llama_server::differences(self.plan.model_files);
            if let Some(calibration) = &decision.calibration {
                llama_server::update_for_calibration(
                    &mut artifact.llama_server_differences,
                    calibration,
                );
            }
        }
        self.measure(target, &weights.path, &mut artifact)?;

        artifact.path = self.final_path(target, &artifact.target, &artifact);
        let stock_copy = self.write_stock_copy(target, &weights, &artifact)?;
        let partial_path = self.staging.join(partial_name(&artifact.path));
        fs::rename(&weights.path, partial_path).writing(&weights.path)?;

        let mut artifacts = vec![artifact];
        if let Some(stock_copy) = stock_copy {
            artifacts.push(stock_copy);
        }
        for artifact in &mut artifacts {
            artifact.files = self.hash_files(&artifact.path)?;
        }
        Ok(artifacts)
    }

    /// Converts and writes the tensors. For `auto`, this first searches for their types, and
    /// reports the search in `artifact`. Fails if the tensors lose the adapter's update.
    fn write_weights(
        &self,
        target: &ExportTarget,
        artifact: &mut Artifact,
    ) -> Result<WrittenWeights, ExportError> {
        let plan = self.plan;
        let name = target.artifact_path(&plan.decision.name, &artifact.target);
        let path = self.staging.join(partial_name(&name));
        let (assignment, gguf_mix) = match target {
            ExportTarget::Auto(budget) => {
                let found = auto::search(plan, budget, self.importance, self.placement)?;
                artifact.search = Some(found.report);
                (found.assignment, Some(found.nearest_mix))
            }
            ExportTarget::Fixed(Precision::Gguf(mix)) => (plan.assignment(target)?, Some(*mix)),
            ExportTarget::Fixed(Precision::Fp8(_)) | ExportTarget::Safetensors => {
                (plan.assignment(target)?, None)
            }
        };
        let tensors = match gguf_mix {
            Some(mix) => {
                let metadata = plan.shared_metadata().for_file(mix, Some(&plan.decision))?;
                gguf::write(
                    plan.model_files,
                    &metadata,
                    &assignment,
                    self.importance,
                    &path,
                )?
            }
            None => FolderWriter::new(plan.model_files)?.write(&assignment, &path)?,
        };
        plan.model_files
            .check_kept_update(tensors.kept_update, target)?;
        artifact.kept_update = tensors.kept_update.share();
        Ok(WrittenWeights {
            path,
            headers: tensors.headers,
            gguf_mix,
        })
    }

    /// Stores the contract and calibration in a GGUF file's keys, or a folder's `decision.json`.
    fn store_decision(
        &self,
        decision: &DecisionFile,
        weights: &WrittenWeights,
    ) -> Result<(), ExportError> {
        let Some(mix) = weights.gguf_mix else {
            return Ok(decision.save(&weights.path.join(DecisionFile::FILE))?);
        };
        let metadata = self.plan.shared_metadata().for_file(mix, Some(decision))?;
        gguf::copy_with_metadata(&weights.path, &metadata, &weights.headers, &weights.path)
    }

    /// The path in the release for `tag`, which is marked if `gated` failed its gate.
    fn final_path(&self, target: &ExportTarget, tag: &str, gated: &Artifact) -> String {
        let model_name = &self.plan.decision.name;
        if gated.failures().is_empty() {
            target.artifact_path(model_name, tag)
        } else {
            target.artifact_path(model_name, &failed_tag(tag))
        }
    }

    /// Writes a copy of a GGUF artifact without decision keys, if the settings ask for one.
    fn write_stock_copy(
        &self,
        target: &ExportTarget,
        weights: &WrittenWeights,
        original: &Artifact,
    ) -> Result<Option<Artifact>, ExportError> {
        let Some(mix) = weights.gguf_mix else {
            return Ok(None);
        };
        if !self.plan.settings.stock.contains(target) {
            return Ok(None);
        }
        let tag = target.stock_tag();
        let mut copy = Artifact {
            path: self.final_path(target, &tag, original),
            target: tag,
            tensor_types: original.tensor_types.clone(),
            ..Default::default()
        };
        // The copy has the same tensors, so the copy fails the gate if the original does.
        if !original.failures().is_empty() {
            copy.gate = original.gate.clone();
        }
        let metadata = self.plan.shared_metadata().for_file(mix, None)?;
        let copy_path = self.staging.join(partial_name(&copy.path));
        gguf::copy_with_metadata(&weights.path, &metadata, &weights.headers, &copy_path)?;
        Ok(Some(copy))
    }

    /// Hashes the files of an artifact that still has its partial name, and lists them under the
    /// names that they will have.
    fn hash_files(&self, artifact_path: &str) -> Result<Files, ExportError> {
        let partial = partial_name(artifact_path);
        let mut files = Files::new();
        for (name, size_and_hash) in Artifact::measure_files(self.staging, &partial)? {
            files.insert(name.replacen(&partial, artifact_path, 1), size_and_hash);
        }
        Ok(files)
    }

    /// The ops that a written artifact is measured on. Their activation format matters only to an
    /// artifact with FP8 matrices.
    fn artifact_ops(&self) -> Ops {
        let activations = match self.plan.data.activations {
            ActivationFormat::Auto | ActivationFormat::Fp8 => ActivationFormat::Fp8,
            ActivationFormat::Bf16 => ActivationFormat::Bf16,
        };
        self.placement.first_replica().with_activations(activations)
    }

    /// The arithmetic in which the `written` artifact is measured.
    fn artifact_arithmetic(&self, written: &ModelFiles) -> Arithmetic {
        arithmetic_of(written, None, &self.artifact_ops())
    }

    /// Loads the `written` artifact, and returns its label logits for each question of `dataset`.
    fn read_artifact(
        &self,
        written: &ModelFiles,
        dataset: &Dataset,
        task: &str,
    ) -> Result<Vec<Read>, ExportError> {
        self.read_artifact_in(written.serving.attention_mode, written, dataset, task)
    }

    /// Like [`read_artifact`](Self::read_artifact), but in `mode` and not in the artifact's own.
    fn read_artifact_in(
        &self,
        mode: AttentionMode,
        written: &ModelFiles,
        dataset: &Dataset,
        task: &str,
    ) -> Result<Vec<Read>, ExportError> {
        let engine =
            load_engine(written, &self.artifact_ops()).with_pass_tokens(self.placement.pass_tokens);
        read_dataset(written, &engine, dataset, mode, task)
    }

    /// Fits temperatures to the artifact at `path`, and tests the source's promises on it. Returns
    /// `None` if no refit was asked for, or if the fit fails.
    fn refit(
        &self,
        target: &ExportTarget,
        path: &Path,
        decision: &DecisionFile,
    ) -> Result<Option<Calibration>, ExportError> {
        let Some(dataset) = &self.plan.rows.refit else {
            return Ok(None);
        };
        let written = ModelFiles::open_path(path)?;
        let task = format!("refitting {target}");
        let mut reads = self.read_artifact(&written, dataset, &task)?;
        // llama-server reads one-way, so a two-way model's GGUF file needs both modes refitted.
        if target.is_gguf() && written.serving.attention_mode == AttentionMode::Bidirectional {
            reads.extend(self.read_artifact_in(AttentionMode::Causal, &written, dataset, &task)?);
        }
        let mut made_from = decision.made_from.clone();
        self.artifact_arithmetic(&written).record_in(&mut made_from);
        let mut of_source = decision.calibration.clone();
        let automate = of_source.as_ref().and_then(TargetAccuracy::promised_by);
        if let Some(calibration) = &mut of_source {
            calibration.withdraw_thresholds();
        }
        let header = ReadsHeader {
            model: decision.name.clone(),
            made_from,
            calibration: of_source,
            ..Default::default()
        };
        let options = FitOptions {
            always_refit: true,
            automate,
            ..Default::default()
        };
        let reads = Reads::new(header, reads);
        match calibrate(&reads, options) {
            Ok((mut calibration, _)) => {
                if automate.is_some() {
                    let evidence = calibrate_questions(&reads, &mut calibration, options);
                    for fit in evidence.questions.iter().filter(|fit| fit.is_adopted()) {
                        tracing::info!(
                            "{target} has its own fit of question {:?}, on {} reads",
                            fit.question,
                            fit.count
                        );
                    }
                    for test in evidence.thresholds {
                        if let Some(reason) = test.reason {
                            tracing::warn!(
                                "{target} has no threshold for {}: {reason}",
                                test.scope
                            );
                        }
                    }
                }
                Ok(Some(calibration))
            }
            Err(error) => {
                tracing::warn!("{target} keeps its source's temperatures: {error}");
                Ok(None)
            }
        }
    }

    /// Runs the gate and creates the self-check of the artifact at `path`, as far as the settings
    /// ask for them.
    fn measure(
        &mut self,
        target: &ExportTarget,
        path: &Path,
        artifact: &mut Artifact,
    ) -> Result<(), ExportError> {
        let plan = self.plan;
        if plan.data.gate.is_none() && !plan.settings.self_check {
            return Ok(());
        }
        let written = ModelFiles::open_path(path)?;
        if let Some(dataset) = plan.gate_rows() {
            artifact.gate = Some(self.run_gate(target, &written, dataset)?);
        }
        if plan.settings.self_check
            && let Some(check) = create_self_check(target, &written)?
        {
            artifact.self_checks.push(check);
        }
        Ok(())
    }

    /// Compares the answers of the `written` artifact with those of the reference model.
    fn run_gate(
        &mut self,
        target: &ExportTarget,
        written: &ModelFiles,
        dataset: &Dataset,
    ) -> Result<Gate, ExportError> {
        let reference = self.plan.reference();
        let mode = written.serving.attention_mode;
        if !self.reference_reads.contains_key(&mode) {
            // The placement was planned for the source model, and not for another reference.
            let pass_tokens = match self.plan.data.reference {
                Some(_) => PASS_TOKENS,
                None => self.placement.pass_tokens,
            };
            let engine = load_engine(reference, self.placement.first_replica())
                .with_pass_tokens(pass_tokens);
            let reads = read_dataset(reference, &engine, dataset, mode, "reading the source")?;
            self.reference_reads.insert(mode, reads);
        }
        let task = format!("gating {target}");
        let reads = self.read_artifact(written, dataset, &task)?;
        let reference_reads = CalibratedReads {
            reads: &self.reference_reads[&mode],
            calibration: &reference.calibration(),
        };
        let comparison = compare(
            reference_reads,
            CalibratedReads {
                reads: &reads,
                calibration: &written.calibration(),
            },
        );
        let mut gate = gate::evaluate(
            comparison,
            self.artifact_arithmetic(written),
            self.plan.settings.limits(target),
        );
        if target.is_gguf() && llama_server::changes_probabilities(written) {
            let comparison =
                self.compare_as_llama_server(written, reads, reference_reads, dataset)?;
            gate.llama_server = Some(comparison);
        }
        Ok(gate)
    }

    /// Compares llama-server's reading of the `written` GGUF file with the reference model.
    /// `own_reads` are those of Fulmen's reading of that file.
    fn compare_as_llama_server(
        &self,
        written: &ModelFiles,
        own_reads: Vec<Read>,
        reference: CalibratedReads,
        dataset: &Dataset,
    ) -> Result<AnswerComparison, ExportError> {
        let as_llama_server = ModelFiles::open_as_llama_server(&written.base.path)?;
        let reads = if llama_server::reads_differently(written) {
            self.read_artifact(&as_llama_server, dataset, "reading as llama-server")?
        } else {
            own_reads
        };
        let model = CalibratedReads {
            reads: &reads,
            calibration: &as_llama_server.calibration(),
        };
        Ok(compare_served(reference, model))
    }
}

/// The calibration for an artifact that was not refitted, if its source has thresholds that were
/// tested on other weights: the artifact is quantized, or the test converted the source.
fn without_untested_thresholds(
    target: &ExportTarget,
    path: &Path,
    decision: &DecisionFile,
) -> Result<Option<Calibration>, ExportError> {
    let Some(mut calibration) = decision.calibration.clone().filter(Calibration::automates) else {
        return Ok(None);
    };
    let was_converted = calibration
        .made_from
        .contains_key(Calibration::WEIGHTS_FORMAT_KEY);
    if !was_converted && ModelFiles::open_path(path)?.quantized_type().is_none() {
        return Ok(None);
    }
    tracing::warn!(
        "{target} automates no answer, as the thresholds were tested on other weights; an export \
         with a refit tests them on it"
    );
    calibration.withdraw_thresholds();
    Ok(Some(calibration))
}

/// Returns the label logits of `engine`, which runs `model_files`, for each question of `dataset`.
fn read_dataset(
    model_files: &ModelFiles,
    engine: &Engine,
    dataset: &Dataset,
    mode: AttentionMode,
    task: &str,
) -> Result<Vec<Read>, ExportError> {
    let prompts = dataset.prompts(&model_files.prompter)?;
    let progress = Progress::steps(task, dataset.question_count());
    Ok(engine.read_rows(&dataset.rows, &prompts, mode, &progress)?)
}

/// Creates a self-check. This always runs on the CPU, so that a faulty GPU cannot save wrong
/// answers and later pass its own check.
fn create_self_check(
    target: &ExportTarget,
    written: &ModelFiles,
) -> Result<Option<SelfCheck>, ExportError> {
    let engine = load_engine(written, &Ops::cpu(Isa::best()));
    let check = self_check::create(written, &engine)?;
    if check.is_none() {
        tracing::warn!(
            "{target} has no self-check, as its contract or context cannot take the request"
        );
    }
    Ok(check)
}
