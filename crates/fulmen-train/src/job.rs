//! A training run from start to end: checking its inputs, training, and writing the output folder.
//!
//! *Provenance* (`made_from`) is the names and hashes of the inputs that a result was made from. A
//! *replica* is one whole copy of the model.

use std::path::Path;

use fulmen_calibrate::report;
use fulmen_data::{ReadsHeader, TrainingRecord};
use fulmen_decision::{AttentionMode, DecisionFile};
use fulmen_engine::{Devices, EngineError, TrainingPlacement};
use fulmen_formats::identity::without_names;
use fulmen_formats::privacy::without_location;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{StagedFolder, write_atomically};
use fulmen_loader::ModelFiles;
use fulmen_models::{AdapterConfig, Checkpoint, FolderConfig, TextModel};
use fulmen_ranks::Ranks;

use crate::checkpoint::{CheckpointFolder, SETTINGS_KEY, run_identity};
use crate::earlier_output::{self, REPORT_FILE};
use crate::error::TrainError;
use crate::estimate::{TrainingCost, TrainingEstimate};
use crate::head_start::HeadStart;
use crate::history::{METRICS_FILE, TrainingHistory, write_events};
use crate::output::{TrainingOutput, TrainingSummary};
use crate::plan::{TrainingData, TrainingPlan};
use crate::settings::{TrainingMethod, TrainingSettings};
use crate::tensorboard::write_event_file;
use crate::trainer::Trainer;

/// A training run whose inputs have been checked, as far as they can be without loading the model.
pub struct TrainingJob<'a> {
    plan: TrainingPlan<'a>,
}

impl<'a> TrainingJob<'a> {
    /// Renders the rows as prompts, and checks the settings against the rows and the model.
    pub fn new(
        model_files: &'a ModelFiles,
        settings: &'a TrainingSettings,
        data: TrainingData,
    ) -> Result<Self, TrainError> {
        let plan = TrainingPlan::new(model_files, settings, data)?;
        Ok(Self { plan })
    }

    /// What the user should know about the rows.
    pub fn notices(&self) -> &[String] {
        &self.plan.dataset.notices
    }

    /// Estimates the run's time and memory without loading the model.
    pub fn estimate(&self, devices: &Devices) -> TrainingEstimate {
        // A run that does not fit still gets its estimate, which shows by how much.
        let spare_bytes = self.place(devices).map_or(0, |place| place.spare_bytes);
        TrainingCost::new(&self.plan, spare_bytes as usize).estimate_on(&devices.all[0])
    }

    fn place(&self, devices: &Devices) -> Result<TrainingPlacement, EngineError> {
        let workload = TrainingCost::new(&self.plan, 0).device_workload();
        devices.place_for(self.plan.model_files, workload)
    }

    /// Trains, resuming from a checkpoint if there is one, and writes the result.
    pub fn run(
        mut self,
        devices: &Devices,
        output: &TrainingOutput,
    ) -> Result<TrainingSummary, TrainError> {
        self.plan.model_files.mapped_files.record_checksums();
        let ranks = output.ranks;
        let staged = ranks.is_root().then(|| self.claim_output_folder(output));
        let staged = staged.transpose()?;
        let placement = self.place(devices)?;
        let mut made_from = self.plan.model_files.made_from()?;
        made_from.append(&mut self.plan.provenance);
        self.check_ranks_agree(&made_from, ranks)?;
        let checkpoints = if ranks.is_root() {
            CheckpointFolder::open(output.folder)?
        } else {
            None
        };
        // A run that began without a head start goes on without one.
        let mut without_head_start = made_from.clone();
        let began_without_head_start = without_head_start.remove(HeadStart::KEY).is_some()
            && checkpoints
                .as_ref()
                .is_some_and(|folder| folder.has_checkpoint_of(&without_head_start));
        if ranks.broadcast(began_without_head_start)? {
            made_from = without_head_start;
            self.plan.drop_head_start();
        }
        // The record comes first, so that no training is spent on a result that cannot have one.
        let training_id = TrainingRecord::id_of(&made_from);
        if ranks.is_root() {
            self.plan
                .model_files
                .record_training(&training_id, &self.plan.trained_on)?;
        }

        let train =
            || Trainer::new(&mut self.plan, &placement, &made_from, checkpoints, output)?.train();
        // On a thread of rayon's pool, the kernels can hand out work without putting the calling
        // thread to sleep. With several replicas, the caller must stay outside the pool: it waits
        // for the other replicas, which need the pool's threads too.
        let run = if placement.replicas.len() == 1 {
            rayon::scope(|_| train())?
        } else {
            train()?
        };
        let Some(staged) = staged else {
            return Ok(run.summary);
        };

        // Only later reports need these, so a failure must not cost the trained model.
        if let Some(record) = TrainingRecord::find(&training_id)
            && let Err(error) = record.set_warnings(&self.all_warnings(&run.summary))
        {
            tracing::warn!("later reports will not repeat this training's warnings: {error}");
        }
        made_from.insert(TrainingRecord::KEY.into(), training_id);
        let folder = staged.path();
        self.write_output(
            run.model,
            &run.history,
            &run.summary,
            made_from,
            folder,
            output,
        )?;
        self.commit_output(staged, output)?;
        if let Some(checkpoints) = &run.checkpoints {
            checkpoints.delete_checkpoint()?;
        }
        Ok(run.summary)
    }

    /// Fails unless all ranks have the same model, rows and settings.
    fn check_ranks_agree(&self, made_from: &MadeFrom, ranks: &Ranks) -> Result<(), TrainError> {
        if ranks.is_single() {
            return Ok(());
        }
        let mut facts = without_names(made_from);
        facts.remove(SETTINGS_KEY);
        facts.extend(run_identity(made_from));
        // A resumed run may change this, but the ranks must form the same micro-batches.
        let pass_tokens = self.plan.settings.pass_tokens;
        facts.insert("pass_tokens".into(), pass_tokens.to_string());
        ranks.check_same(facts)?;

        // Equal files can still be read in different ways. This comes second, as it says less.
        let dataset = &self.plan.dataset;
        let facts = [
            ("prompts".into(), dataset.prompts_sha256()),
            ("labels".into(), dataset.targets_sha256()),
        ];
        Ok(ranks.check_same(facts.into())?)
    }

    /// The notices about the rows, and then the warnings that remained at the end of the training.
    fn all_warnings(&self, summary: &TrainingSummary) -> Vec<String> {
        [self.notices(), &summary.warnings].concat()
    }

    /// Keeps other commands from writing to the output. Fails before training if the result could
    /// not be written afterwards.
    fn claim_output_folder(&self, output: &TrainingOutput) -> Result<StagedFolder, TrainError> {
        let folder = output.folder;
        self.plan.model_files.check_outside(folder)?;
        let staged = StagedFolder::new(folder, output.overwrite)?;

        // A folder must not hold both an adapter and full weights: the adapter's config decides how
        // the folder is opened, so that config would hide the weights.
        let is_full = self.plan.settings.method == TrainingMethod::Full;
        let config_file = if is_full {
            AdapterConfig::FILE
        } else {
            FolderConfig::FILE
        };
        if folder.join(config_file).exists() && (is_full || Checkpoint::has_weights(folder)) {
            return Err(TrainError::OutputHoldsOtherKind {
                folder: folder.into(),
                config_file,
            });
        }
        earlier_output::check_replaceable(folder)?;
        Ok(staged)
    }

    /// Swaps the staged files in for those of an earlier training.
    fn commit_output(
        &self,
        staged: StagedFolder,
        output: &TrainingOutput,
    ) -> Result<(), TrainError> {
        let index = self.plan.trainable.config_file();
        let new_files = staged.files()?;
        let own_files = |folder: &Path| earlier_output::own_files(folder, &new_files);
        if let Some(folder) = output.keep_replaced_in {
            StagedFolder::save_copy(output.folder, folder, index, own_files)?;
        }
        Ok(staged.commit(index, &own_files(output.folder))?)
    }

    /// Writes the weights, the report, the metrics and the metadata into `folder`.
    fn write_output(
        &self,
        model: TextModel,
        history: &TrainingHistory,
        summary: &TrainingSummary,
        made_from: MadeFrom,
        folder: &Path,
        output: &TrainingOutput,
    ) -> Result<(), TrainError> {
        let plan = &self.plan;
        let saved = plan.trainable.save(plan.model_files, model, folder, output);
        // Saving reads the frozen weights, and fails in other ways too if their file has changed.
        plan.model_files.mapped_files.check()?;
        saved?;

        let header = ReadsHeader {
            model: without_location(&plan.model_files.decision.name).into(),
            count: plan.question_count,
            made_from: made_from.clone(),
            training_warnings: self.all_warnings(summary),
            ..Default::default()
        };
        let page = report::training_page(&header, &summary.text(), &history.charts());
        write_atomically(&folder.join(REPORT_FILE), |out| {
            out.write_all(page.as_bytes())
        })?;
        write_atomically(&folder.join(METRICS_FILE), |out| {
            write_events(out, &history.events)
        })?;
        write_event_file(folder, &history.events)?;
        self.decision_file(made_from)
            .save(&folder.join(DecisionFile::FILE))?;
        Ok(())
    }

    /// The trained model's serving metadata. The metadata has no calibration: the loss was computed
    /// at temperature 1, so the base model's temperatures no longer apply.
    fn decision_file(&self, made_from: MadeFrom) -> DecisionFile {
        let base = &self.plan.model_files.decision;
        // `two_way` is the share of the rows that were trained with bidirectional attention.
        let attention_mode = match self.plan.settings.two_way {
            0.0 => AttentionMode::Causal,
            1.0 => AttentionMode::Bidirectional,
            _ => base.attention_mode,
        };
        DecisionFile {
            made_from,
            attention_mode,
            profile: base.profile.clone(),
            questions: self.plan.recurring_questions.clone(),
            columns: self.plan.columns.clone(),
            ..DecisionFile::new(without_location(&base.name).into(), base.contract.clone())
        }
    }
}
