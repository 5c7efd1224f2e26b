//! The flags of every command that takes labelled rows, and the loading of those rows.
//!
//! A row is a record, questions about the record, and the correct answers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use fulmen_data::{
    DataNotice, Dataset, FileOptions, QuestionServer, RowOptions, RowStream, TextEncoding,
    TrainedOn, TrainedQuestions,
};
use fulmen_decision::{RecordedQuestions, Request, RequestError};
use fulmen_loader::ModelFiles;
use fulmen_train::TrainingData;

use crate::cli::commands::split::SplitListing;
use crate::cli::hints::data::describe_notice;
use crate::cli::output::notices;
use crate::cli::recipe::DataFiles;
use crate::cli::recipe_switch::RecipeSwitch;

/// The help text of every `--data` flag.
pub const DATA_HELP: &str =
    "Labelled rows: JSON Lines, JSON, CSV, TSV, a workbook, Parquet, Arrow or a saved dataset";

/// The flags that say how files of labelled rows are parsed.
#[derive(Clone, Default, clap::Args)]
pub struct RowArgs {
    /// A JSON or YAML file with the questions for a table, or for rows that contain no questions
    #[arg(long, value_name = "FILE")]
    questions: Option<PathBuf>,
    /// The sheet to read from a workbook [default: its only sheet with the expected header]
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// The encoding of text files without a byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<TextEncoding>,
    /// List bad lines and skip them, instead of stopping
    #[arg(long, recipe_switch())]
    skip_bad: Option<bool>,
    /// Whether box questions are loaded too. The command sets this field, which has no flag.
    #[arg(skip)]
    pub includes_boxes: bool,
    /// The questions for a table that comes without any. The command sets this field too.
    #[arg(skip)]
    trained: TrainedQuestions,
}

impl RowArgs {
    /// Takes the recipe's value for each flag that was not given.
    pub fn with_recipe_defaults(self, recipe: &DataFiles) -> Self {
        Self {
            questions: self.questions.or(recipe.questions.clone()),
            sheet: self.sheet.or(recipe.sheet.clone()),
            encoding: self.encoding.or(recipe.encoding),
            skip_bad: self.skip_bad.or(Some(recipe.skip_bad)),
            ..self
        }
    }

    /// These flags for the rows that a model is scored or tuned on. A table without questions is
    /// asked one of the `questions` that the model was trained on, and may have no other labels.
    fn asking(&self, questions: &RecordedQuestions) -> Self {
        let mut row_args = self.clone();
        row_args.trained.questions.extend(questions.clone());
        row_args.trained.allows_new_labels = false;
        row_args
    }

    /// These flags for the rows that a model answers. Rows without questions are asked what the
    /// model was trained on, about the same columns.
    pub fn asking_model(&self, model_files: &ModelFiles) -> Self {
        let mut row_args = self.asking(&model_files.decision.questions);
        if !model_files.decision.columns.is_empty() {
            row_args.trained.columns = model_files.decision.columns.clone();
        }
        row_args
    }

    /// Like [`asking_model`](Self::asking_model), for the model that `training` will make of it.
    pub fn asking_trained(&self, training: &TrainingData, model_files: &ModelFiles) -> Self {
        let mut row_args = self.asking(&training.recurring_questions(model_files));
        row_args.trained.columns = training.columns(model_files).clone();
        row_args
    }

    /// These flags for rows that judge a training, which cannot be another task.
    pub fn refusing_other_tasks(&self) -> Self {
        let mut row_args = self.clone();
        row_args.trained.refuses_other_tasks = true;
        row_args
    }

    /// Like [`asking`](Self::asking), for a model that `server` has.
    pub fn asking_server(&self, server: impl QuestionServer + 'static) -> Self {
        let mut row_args = self.clone();
        row_args.trained.server = Some(Arc::new(server));
        row_args
    }

    /// These flags for rows to train on, which may bring new labels.
    fn continuing(&self) -> Self {
        let mut row_args = self.clone();
        row_args.trained.allows_new_labels = true;
        row_args
    }

    /// Loads the rows of a training of `model_files`. The training rows fix the questions of the
    /// others.
    pub fn open_for_training(
        &self,
        train: &Path,
        replay: Option<&Path>,
        validation: Option<&Path>,
        model_files: &ModelFiles,
    ) -> Result<TrainingData> {
        let mut datasets = TrainingData {
            train: self.asking_model(model_files).continuing().open(train)?,
            replay: None,
            validation: None,
        };
        if datasets.train.columns.is_none() {
            datasets.train.columns = SplitListing::columns_of_part(train)?;
        }
        datasets.replay = self
            .asking_trained(&datasets, model_files)
            .continuing()
            .open_optional(replay)?;
        datasets.validation = self
            .asking_trained(&datasets, model_files)
            .refusing_other_tasks()
            .open_optional(validation)?;
        Ok(datasets)
    }

    /// Loads the files of `--trained-on`, and returns their questions' fingerprints. Later tables
    /// are asked the questions of those files too, unless the model records its own by their ids.
    pub fn open_trained_on(&mut self, paths: &[PathBuf]) -> Result<TrainedOn> {
        let mut trained_on = TrainedOn::default();
        for path in paths {
            let dataset = self.continuing().open(path)?;
            trained_on.add(&dataset);
            for (id, question) in dataset.recurring_questions() {
                self.trained.questions.entry(id).or_insert(question);
            }
        }
        Ok(trained_on)
    }

    pub fn skips_bad(&self) -> bool {
        self.skip_bad.unwrap_or(false)
    }

    pub fn options(&self) -> RowOptions {
        RowOptions {
            questions: self.questions.clone(),
            skip_bad: self.skips_bad(),
            keeps_boxes: self.includes_boxes,
            trained: self.trained.clone(),
            file: FileOptions {
                sheet: self.sheet.clone(),
                encoding: self.encoding.unwrap_or_default(),
                ..FileOptions::default()
            },
        }
    }

    /// Loads a file of labelled rows, and prints a summary of the rows and of what was skipped.
    pub fn open(&self, path: &Path) -> Result<Dataset> {
        let mut dataset = Dataset::open(path, &self.options())?;
        tracing::info!("{}", dataset.summary());
        print_notices(&mut dataset.notices);
        Ok(dataset)
    }

    /// Like [`open`](Self::open), but leaves the rows in their file.
    pub fn open_stream(&self, path: &Path) -> Result<RowStream<'static>> {
        let mut rows = RowStream::open(path, &self.options())?;
        tracing::info!("{}", rows.summary());
        print_notices(&mut rows.notices);
        Ok(rows)
    }

    /// Fails if the model cannot take some rows whole, or with `--skip-bad` drops those.
    pub fn check_for_model(&self, rows: &mut RowStream, model_files: &ModelFiles) -> Result<()> {
        let prompter = &model_files.prompter;
        rows.check(|request| prompter.prompts(request), self.skips_bad())?;
        print_notices(&mut rows.notices);
        Ok(())
    }

    /// Like [`open`](Self::open), for a file that may not have been named.
    pub fn open_optional(&self, path: Option<&Path>) -> Result<Option<Dataset>> {
        path.map(|path| self.open(path)).transpose()
    }

    /// With `--skip-bad`, drops the rows that the model cannot take whole, such as those that
    /// exceed its context. Without that flag, returns the dataset unchanged.
    pub fn filter_for_model(&self, dataset: Dataset, model_files: &ModelFiles) -> Result<Dataset> {
        self.drop_unrenderable(dataset, |request| model_files.prompter.prompts(request))
    }

    /// Like [`filter_for_model`](Self::filter_for_model), for a dataset that may be absent.
    pub fn filter_optional_for_model(
        &self,
        dataset: Option<Dataset>,
        model_files: &ModelFiles,
    ) -> Result<Option<Dataset>> {
        dataset
            .map(|dataset| self.filter_for_model(dataset, model_files))
            .transpose()
    }

    /// Like [`filter_for_model`](Self::filter_for_model), but keeps a long training or replay row
    /// if the profile can shorten its record, as the server would.
    pub fn filter_for_training(
        &self,
        datasets: TrainingData,
        model_files: &ModelFiles,
    ) -> Result<TrainingData> {
        let filter_allowing_cuts = |dataset| {
            self.drop_unrenderable(dataset, |request| {
                model_files
                    .prompter
                    .served_prompts(request, &model_files.serving.profile.values)
            })
        };
        Ok(TrainingData {
            train: filter_allowing_cuts(datasets.train)?,
            replay: datasets.replay.map(filter_allowing_cuts).transpose()?,
            validation: self.filter_optional_for_model(datasets.validation, model_files)?,
        })
    }

    /// With `--skip-bad`, drops the rows for which `render_prompts` fails.
    fn drop_unrenderable<T>(
        &self,
        mut dataset: Dataset,
        render_prompts: impl Fn(&Request) -> Result<T, RequestError> + Sync,
    ) -> Result<Dataset> {
        if self.skips_bad() {
            dataset = dataset.skip_unrenderable(render_prompts)?;
            print_notices(&mut dataset.notices);
        }
        Ok(dataset)
    }
}

/// Prints a file's notices and removes them, so that none is printed twice.
pub fn print_notices(pending: &mut Vec<DataNotice>) {
    notices(pending.iter().map(describe_notice));
    pending.clear();
}
