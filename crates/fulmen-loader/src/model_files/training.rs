//! Connects a model to its *training record*: the fingerprints of its training questions and the
//! path of its base, which stay on the machine that trained it.

use std::path::Path;

use fulmen_data::{TrainedOn, TrainingRecord};
use fulmen_formats::FormatError;

use super::ModelFiles;

impl ModelFiles {
    /// The questions that the model was trained on, as far as this machine knows them.
    pub fn trained_on(&self) -> Result<Option<TrainedOn>, FormatError> {
        let mut trained_on = match self.listing_folder() {
            Some(folder) => TrainedOn::in_folder(folder)?,
            None => None,
        };
        if let Some(id) = self.decision.made_from.get(TrainingRecord::KEY)
            && let Some(record) = TrainingRecord::find(id)
            && let Some(recorded) = record.trained_on()?
        {
            trained_on.get_or_insert_default().extend(&recorded);
        }
        Ok(trained_on)
    }

    /// What the model's latest training warned of, as far as this machine knows it.
    pub fn training_warnings(&self) -> Result<Vec<String>, FormatError> {
        let id = self.decision.made_from.get(TrainingRecord::KEY);
        match id.and_then(|id| TrainingRecord::find(id)) {
            Some(record) => record.warnings(),
            None => Ok(Vec::new()),
        }
    }

    /// The id of the training record, for an export of this model to carry.
    pub fn training_id(&self) -> Option<String> {
        let made_from = &self.decision.made_from;
        match self.listing_folder() {
            Some(_) => Some(TrainingRecord::id_of(made_from)),
            None => made_from.get(TrainingRecord::KEY).cloned(),
        }
    }

    /// If the model lists its training questions in its own folder, copies them into the record of
    /// [`training_id`](Self::training_id), where the model's exports find them.
    pub fn record_listed_questions(&self) -> Result<(), FormatError> {
        if self.listing_folder().is_some()
            && let Some(id) = self.training_id()
            && let Some(questions) = self.trained_on()?
        {
            TrainingRecord::add(&id, &questions, None)?;
        }
        Ok(())
    }

    /// Records that the training `id` starts from this model's base, and has these questions.
    pub fn record_training(&self, id: &str, questions: &TrainedOn) -> Result<(), FormatError> {
        // The reference of a model from the hub is its id, which the adapter itself keeps.
        let base = Path::new(&self.base.reference);
        TrainingRecord::add(id, questions, base.is_absolute().then_some(base))
    }

    /// The adapter's or else the base model's folder, if it holds a list of training questions, as
    /// those that Fulmen 0.1.0 trained do.
    fn listing_folder(&self) -> Option<&Path> {
        [self.source.path.as_path(), self.base.path.as_path()]
            .into_iter()
            .find(|folder| folder.join(TrainedOn::FILE).exists())
    }
}
