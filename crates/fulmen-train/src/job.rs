//! A run that has been checked, and the folder that it leaves.

use std::error::Error;
use std::path::Path;

use fulmen_calibrate::report;
use fulmen_data::{Dataset, ReadsHeader, TrainedOn};
use fulmen_decision::{AttentionMode, DecisionFile};
use fulmen_engine::{Devices, Package, log};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, StagedFolder, sha256, write_atomically};
use fulmen_models::{AdapterConfig, Checkpoint, FolderConfig, TextModel};
use serde::Serialize;

use crate::corpus::Corpus;
use crate::history::History;
use crate::method::Target;
use crate::resume::{METRICS, SETTINGS, Workspace, write_events};
use crate::trainer::Trainer;
use crate::validation::Validator;
use crate::{Method, Settings, TrainError};

const REPORT: &str = "training.html";

/// The labelled rows of a run.
#[allow(missing_docs)]
pub struct Rows {
    pub train: Dataset,
    pub replay: Option<Dataset>,
    pub validation: Option<Dataset>,
}

type WriteCheckpoint<'a> =
    dyn Fn(&Checkpoint, &Path) -> Result<(), Box<dyn Error + Send + Sync>> + Sync + 'a;

/// Where a run's result goes.
pub struct Output<'a> {
    /// The folder to write.
    pub folder: &'a Path,
    /// Whether to replace what is there, and any unfinished run with other inputs.
    pub overwrite: bool,
    /// Writes a fully trained model into a folder.
    pub write_checkpoint: &'a WriteCheckpoint<'a>,
    /// Asked after each step. If it holds, the run saves a checkpoint and stops.
    pub is_stopped: &'a (dyn Fn() -> bool + Sync),
}

/// What a finished run reports. docs/training.md explains each field.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Summary {
    pub method: Method,
    pub questions: usize,
    pub steps: usize,
    pub learning_rate: f64,
    pub loss: f32,
    pub seconds: f64,
    pub questions_per_second: f64,
    pub best_step: Option<usize>,
    pub stopped_early: bool,
    pub resumed_at: Option<usize>,
    pub warnings: Vec<String>,
}

impl Summary {
    /// In a sentence or two.
    pub fn text(&self) -> String {
        let Self {
            questions,
            steps,
            loss,
            seconds,
            ..
        } = self;
        let early = if self.stopped_early {
            ", and stopped early"
        } else {
            ""
        };
        let best = self.best_step.map_or(String::new(), |step| {
            format!("; kept step {step}, the best on the validation rows")
        });
        format!(
            "trained on {questions} questions in {steps} steps and {seconds:.0} s{early}; the loss ended at {loss:.3}{best}"
        )
    }
}

/// Everything about a run that can be checked without loading the model.
pub struct Job<'a> {
    pub(crate) package: &'a Package,
    pub(crate) settings: &'a Settings,
    pub(crate) corpus: Corpus<'a>,
    pub(crate) validator: Option<Validator>,
    pub(crate) target: Target,
    pub(crate) questions: usize,
    pub(crate) steps: usize,
    hashes: MadeFrom,
    trained_on: TrainedOn,
}

impl<'a> Job<'a> {
    /// Renders the rows, and checks the settings against them and the model.
    pub fn new(
        package: &'a Package,
        settings: &'a Settings,
        Rows {
            mut train,
            replay,
            validation,
        }: Rows,
    ) -> Result<Self, TrainError> {
        settings.validate().map_err(TrainError::Settings)?;
        train.truncate(settings.max_questions.unwrap_or(usize::MAX));
        let mut corpus = Corpus::new(package, settings, &train, replay.as_ref())?;
        let is_absent = |name: &&String| {
            corpus
                .rows
                .iter()
                .all(|row| row.family.as_ref() != Some(name))
        };
        let faults = [
            (settings.two_way > 0.0 && !package.policy().reads_two_way)
                .then(|| "this architecture reads one-way only; leave out two_way".into()),
            (settings.replay_share.is_some() && replay.is_none())
                .then(|| "replay_share needs rows to replay; pass --replay".into()),
            (settings.patience.or(settings.validate_every).is_some() && validation.is_none()).then(
                || "patience and validate_every need validation rows; pass --validation".into(),
            ),
            settings
                .family_weights
                .keys()
                .find(is_absent)
                .map(|name| format!("{name:?} has a weight, and is no row's family")),
        ];
        faults
            .into_iter()
            .flatten()
            .next()
            .map_or(Ok(()), |fault| Err(TrainError::Settings(fault)))?;

        let (mut hashes, mut trained_on) =
            (MadeFrom::new(), package.trained_on()?.unwrap_or_default());
        [&train]
            .into_iter()
            .chain(
                replay
                    .as_ref()
                    .filter(|_| settings.replay_share != Some(0.0)),
            )
            .for_each(|data| trained_on.add(data));
        for (name, data) in [
            ("train", Some(&train)),
            ("replay", replay.as_ref()),
            ("validation", validation.as_ref()),
        ] {
            hashes.extend(data.map(|data| (format!("{name}_data_sha256"), data.sha256.clone())));
        }
        hashes.insert(SETTINGS.into(), serde_json::json!(settings).to_string());
        // The context, the selector and the images' budget are not among the settings, and matter only then.
        if corpus.is_cut
            || corpus
                .all()
                .any(|example| !example.prompt.images.is_empty())
        {
            let tokens = corpus
                .all()
                .flat_map(|example| &example.prompt.token_ids)
                .flat_map(|id| id.to_le_bytes());
            hashes.insert(
                "train_prompts_sha256".into(),
                sha256(Vec::from_iter(tokens)),
            );
        }
        if settings.two_way == 0.0 && package.attention_mode() == AttentionMode::Bidirectional {
            corpus.notices.push(
                "the model reads two-way, and is trained and left one-way; set two_way to keep that".into(),
            );
        }
        let validator = validation
            .map(|data| Validator::new(&data, package, settings))
            .transpose()?;
        if let Some(count @ 1..) = validator
            .as_ref()
            .map(|validator| validator.count_among(&trained_on))
        {
            corpus.notices.push(format!(
                "{count} of the validation questions are trained on, so their scores are too good"
            ));
        }
        let target = Target::new(package, settings, &corpus).map_err(TrainError::Settings)?;
        let steps = (0..settings.epoch_count())
            .map(|epoch| corpus.steps(epoch).len())
            .sum();
        Ok(Self {
            package,
            settings,
            corpus,
            validator,
            target,
            questions: train.question_count(),
            steps,
            hashes,
            trained_on,
        })
    }

    /// What the user should know about the rows.
    pub fn notices(&self) -> &[String] {
        &self.corpus.notices
    }

    /// Trains, from a checkpoint if there is one, and writes the result.
    pub fn run(mut self, devices: &Devices, output: &Output) -> Result<Summary, TrainError> {
        self.check(output)?;
        let replicas = devices.place_for(self.package, self.work())?;
        let mut made_from = self.package.made_from()?;
        made_from.append(&mut self.hashes);
        let workspace = Workspace::open(output.folder)?
            .inspect_err(|error| log(format_args!("notice: no checkpoints are kept: {error}")))
            .ok();
        let train =
            || Trainer::start(&mut self, &replicas, &made_from, workspace, output)?.finish();
        // On a thread of the pool, the kernels hand out work without putting this thread to sleep. But it must not wait
        // there for other replicas, which need the pool too.
        let (model, history, summary, workspace) = if replicas.len() == 1 {
            rayon::scope(|_| train())
        } else {
            train()
        }?;
        self.write(model, &history, &summary, made_from, output)?;
        workspace.iter().try_for_each(Workspace::discard)?;
        Ok(summary)
    }

    /// Fails now if the result could not be written.
    fn check(
        &self,
        &Output {
            folder, overwrite, ..
        }: &Output,
    ) -> Result<(), FormatError> {
        self.package.check_outside(folder)?;
        drop(StagedFolder::new(folder, overwrite)?);
        let other = if self.settings.method == Method::Full {
            AdapterConfig::FILE
        } else {
            FolderConfig::FILE
        };
        // An adapter's config decides how a folder is opened, so it would hide new weights.
        if folder.join(other).exists()
            && (self.settings.method == Method::Full || Checkpoint::has_weights(folder))
        {
            return Err(FormatError::invalid(
                folder,
                format!(
                    "it holds another kind of model ({other}); delete it, or choose another --out"
                ),
            ));
        }
        Ok(())
    }

    fn write(
        &self,
        model: TextModel,
        history: &History,
        summary: &Summary,
        made_from: MadeFrom,
        output: &Output,
    ) -> Result<(), TrainError> {
        let (folder, base) = (
            StagedFolder::new(output.folder, output.overwrite)?,
            &self.package.decision,
        );
        self.target
            .save(self.package, model, folder.path(), output)?;
        let header = ReadsHeader {
            model: base.name.clone(),
            count: self.questions,
            made_from: made_from.clone(),
            ..Default::default()
        };
        let page = report::of_training(
            &header,
            &summary.text(),
            &summary.warnings,
            &history.charts(),
        );
        write_atomically(&folder.path().join(REPORT), |out| {
            out.write_all(page.as_bytes())
        })?;
        write_atomically(&folder.path().join(METRICS), |out| {
            write_events(out, &history.events)
        })?;
        let attention_mode = match self.settings.two_way {
            0.0 => AttentionMode::Causal,
            1.0 => AttentionMode::Bidirectional,
            _ => base.attention_mode,
        };
        // The loss was taken at temperature 1, so the base's calibration no longer holds.
        DecisionFile {
            made_from,
            attention_mode,
            profile: base.profile.clone(),
            ..DecisionFile::new(base.name.clone(), base.contract.clone())
        }
        .save(&folder.path().join(DecisionFile::FILE))?;
        self.trained_on.save(&folder.path().join(TrainedOn::FILE))?;
        Ok(folder.commit(self.target.index_file())?)
    }
}
