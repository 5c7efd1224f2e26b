//! Checks a run's settings against its data and its model, before the weights are loaded.
//!
//! *Provenance* (`made_from`) is the names and hashes of the inputs that a result was made from. A
//! row's *family* is an optional name for its kind of task. Each family can have a loss weight.

use fulmen_data::{Dataset, TrainedOn};
use fulmen_decision::{AttentionMode, RecordedColumns, RecordedQuestions};
use fulmen_formats::FormatError;
use fulmen_formats::stored::MadeFrom;
use fulmen_loader::ModelFiles;

use crate::checkpoint::SETTINGS_KEY;
use crate::dataset::TrainingDataset;
use crate::error::TrainError;
use crate::head_start::HeadStart;
use crate::lessons::make_lessons;
use crate::method::TrainableWeights;
use crate::sample::TrainingSample;
use crate::settings::{TrainingSettings, TrainingSettingsError};
use crate::validation::ValidationSet;

/// The labelled rows of a run.
pub struct TrainingData {
    /// The rows to train on.
    pub train: Dataset,
    /// Earlier training rows that are mixed in, so that the model keeps what it knew.
    pub replay: Option<Dataset>,
    /// Held-out rows that choose the best step.
    pub validation: Option<Dataset>,
}

impl TrainingData {
    /// The recurring questions of these rows and of the model's earlier training. Of two with the
    /// same id, that of the training rows wins.
    pub fn recurring_questions(&self, model_files: &ModelFiles) -> RecordedQuestions {
        let mut questions = model_files.decision.questions.clone();
        for dataset in self.replay.iter().chain([&self.train]) {
            questions.extend(dataset.recurring_questions());
        }
        questions
    }

    /// How the training table was read. Rows that came from no table leave the model's record of
    /// that as it is.
    pub fn columns<'a>(&'a self, model_files: &'a ModelFiles) -> &'a RecordedColumns {
        let earlier = &model_files.decision.columns;
        self.train.columns.as_ref().unwrap_or(earlier)
    }

    /// The questions that the model will have been trained on, by this run or an earlier one.
    pub fn trained_on(
        &self,
        model_files: &ModelFiles,
        settings: &TrainingSettings,
    ) -> Result<TrainedOn, FormatError> {
        let mut trained_on = model_files.trained_on()?.unwrap_or_default();
        match settings.max_questions {
            Some(limit) => {
                let mut used = self.train.clone();
                used.truncate(limit);
                trained_on.add(&used);
            }
            None => trained_on.add(&self.train),
        }
        if let Some(replay) = &self.replay
            && settings.replay_share != Some(0.0)
        {
            trained_on.add(replay);
        }
        Ok(trained_on)
    }
}

/// The checked inputs of a run.
pub struct TrainingPlan<'a> {
    pub model_files: &'a ModelFiles,
    pub settings: &'a TrainingSettings,
    pub dataset: TrainingDataset<'a>,
    pub validation: Option<ValidationSet>,
    pub trainable: TrainableWeights,
    /// The number of training questions, without those of the replay rows.
    pub question_count: usize,
    /// The batches of lessons, which come before the first epoch.
    pub lesson_batches: Vec<Vec<TrainingSample>>,
    /// The number of optimizer steps, over the lessons and all epochs.
    pub total_steps: usize,
    /// The settings and the hashes of the data, which go into the result's provenance.
    pub provenance: MadeFrom,
    /// Fingerprints of the questions that this run and earlier ones train on.
    pub trained_on: TrainedOn,
    /// The recurring questions of this run and of earlier ones, which the result records.
    pub recurring_questions: RecordedQuestions,
    /// How the training table was read, which the result records too.
    pub columns: RecordedColumns,
}

impl<'a> TrainingPlan<'a> {
    pub fn new(
        model_files: &'a ModelFiles,
        settings: &'a TrainingSettings,
        mut data: TrainingData,
    ) -> Result<Self, TrainError> {
        settings.validate()?;
        let recurring_questions = data.recurring_questions(model_files);
        data.train
            .truncate(settings.max_questions.unwrap_or(usize::MAX));
        let mut dataset =
            TrainingDataset::new(model_files, settings, &data.train, data.replay.as_ref())?;
        check_settings_apply(settings, model_files, &data, &dataset)?;

        let trained_on = data.trained_on(model_files, settings)?;
        let provenance = describe_inputs(settings, &data, &dataset);

        if settings.two_way == 0.0
            && model_files.serving.attention_mode == AttentionMode::Bidirectional
        {
            let notice = "the model reads two-way, and is trained and left one-way; set two_way \
                          to keep that";
            dataset.notices.push(notice.into());
        }
        let validation = match &data.validation {
            Some(rows) => Some(ValidationSet::new(rows, model_files, settings)?),
            None => None,
        };
        if let Some(validation) = &validation {
            let leaked = validation.count_leaked_questions(&trained_on);
            if leaked > 0 {
                dataset.notices.push(format!(
                    "{leaked} of the validation questions are trained on, so their scores are \
                     too good"
                ));
            }
        }

        let trainable = TrainableWeights::new(model_files, settings, &dataset)?;
        let mut lesson_batches = Vec::new();
        for lessons in make_lessons(model_files, settings, &dataset).chunks(settings.batch_size()) {
            let mut batch = lessons.to_vec();
            // A micro-batch has one attention mode, so grouping by mode gives fewer of them.
            batch.sort_by_key(|lesson| lesson.mode);
            lesson_batches.push(batch);
        }
        let epoch_steps: usize = (0..settings.epoch_count())
            .map(|epoch| dataset.epoch_batches(epoch).len())
            .sum();
        Ok(Self {
            model_files,
            settings,
            dataset,
            validation,
            trainable,
            question_count: data.train.question_count(),
            total_steps: lesson_batches.len() + epoch_steps,
            lesson_batches,
            provenance,
            trained_on,
            recurring_questions,
            columns: data.columns(model_files).clone(),
        })
    }

    /// Makes this the plan of a run without a head start, as all of Fulmen 0.1.0's were.
    pub fn drop_head_start(&mut self) {
        self.total_steps -= self.lesson_batches.len();
        self.lesson_batches.clear();
        self.dataset.head_start = HeadStart::default();
    }

    pub fn peak_learning_rate(&self) -> f64 {
        let hidden_size = self.model_files.checkpoint.config().hidden_size;
        self.settings.peak_learning_rate(hidden_size)
    }
}

/// Refuses a setting that this model or this data cannot honour.
fn check_settings_apply(
    settings: &TrainingSettings,
    model_files: &ModelFiles,
    data: &TrainingData,
    dataset: &TrainingDataset,
) -> Result<(), TrainingSettingsError> {
    if settings.two_way > 0.0 && !model_files.serving.reads_two_way {
        return Err(TrainingSettingsError::TwoWayUnsupported);
    }
    if settings.replay_share.is_some() && data.replay.is_none() {
        return Err(TrainingSettingsError::NoReplayRows);
    }
    let needs_validation = settings.patience.is_some() || settings.validate_every.is_some();
    if needs_validation && data.validation.is_none() {
        return Err(TrainingSettingsError::NoValidationRows);
    }
    for family in settings.family_weights.keys() {
        let mut rows = dataset.rows.iter();
        if !rows.any(|row| row.family.as_ref() == Some(family)) {
            return Err(TrainingSettingsError::UnknownFamily {
                family: family.clone(),
            });
        }
    }
    Ok(())
}

/// The settings and the hashes of the data files, by their keys in the result's provenance.
fn describe_inputs(
    settings: &TrainingSettings,
    data: &TrainingData,
    dataset: &TrainingDataset,
) -> MadeFrom {
    let mut provenance = MadeFrom::new();
    provenance.insert("train_data_sha256".into(), data.train.sha256.clone());
    if let Some(replay) = &data.replay {
        provenance.insert("replay_data_sha256".into(), replay.sha256.clone());
    }
    if let Some(validation) = &data.validation {
        provenance.insert("validation_data_sha256".into(), validation.sha256.clone());
    }
    provenance.insert(SETTINGS_KEY.into(), serde_json::json!(settings).to_string());
    if let Some(description) = dataset.head_start.description() {
        provenance.insert(HeadStart::KEY.into(), description);
    }

    // The context length, the way of truncating and the image token budget are not training
    // settings. Those three change the prompts only if a row is truncated or has images. In that
    // case a hash of the prompts is saved in their place.
    let has_images = dataset
        .samples()
        .any(|sample| !sample.prompt.images.is_empty());
    if dataset.has_truncated_rows || has_images {
        provenance.insert("train_prompts_sha256".into(), dataset.prompts_sha256());
    }
    provenance
}
