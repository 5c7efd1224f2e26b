//! The flags with which `read`, `calibrate` and `eval` get their reads.
//!
//! A read is the raw logits of one question's labels. Reads are loaded from files (`--reads`), or
//! computed for labelled rows by a local model (`--model`) or by a server (`--endpoint`).

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fulmen_client::{Endpoint, EndpointReadJob};
use fulmen_data::{
    DataNotice, DataShard, ReadJournal, ReadStream, Reads, ReadsHeader, ReadsOptions, RowStream,
};
use fulmen_decision::{AttentionMode, Calibration, ProfileChoice};
use fulmen_formats::identity::Lineage;
use fulmen_loader::{LoadError, ModelFiles, ModelOverrides, Progress};

use crate::cli::applied_temperatures;
use crate::cli::model_args::{ActivationsArg, DeviceArgs, MODEL_HELP, OverrideArgs, WeightsArg};
use crate::cli::output::{model_notices, notice};
use crate::cli::profile_args::{parse_attention_mode, set_from_flag};
use crate::cli::ranks;
use crate::cli::row_args::{DATA_HELP, RowArgs};
use crate::cli::span_args::SpanArgs;

/// The flags that only apply to a local model.
const MODEL_FLAGS: [&str; 8] = [
    "model",
    "base",
    "contract",
    "context",
    "weights",
    "activations",
    "mmproj",
    "text_only",
];

/// The flags that say where reads come from.
#[derive(Clone, clap::Args)]
#[command(group = clap::ArgGroup::new("source")
    .args(["reads", "model", "endpoint"])
    .required(true))]
pub struct ReadsArgs {
    /// Files of stored logits: the output of `fulmen read`, a server's log, JevBench or Decision
    /// Index results, or another tool's logit lines (JSON lines with logits or probabilities)
    #[arg(
        long,
        value_name = "FILE",
        num_args = 1..,
        conflicts_with_all = MODEL_FLAGS,
        conflicts_with = "both_orders"
    )]
    reads: Vec<PathBuf>,
    #[arg(long, help = MODEL_HELP, requires = "data", conflicts_with = "applied")]
    model: Option<String>,
    /// A server with a /v1/systemone route, such as http://127.0.0.1:8741
    #[arg(long, value_name = "URL", requires = "data", conflicts_with_all = MODEL_FLAGS)]
    endpoint: Option<String>,
    #[arg(
        long,
        value_name = "FILE",
        num_args = 1..,
        visible_alias = "labels",
        help = format!(
            "{DATA_HELP}. With --reads, the rows or benchmark items that hold the reads' right \
             answers"
        )
    )]
    data: Vec<PathBuf>,
    #[command(flatten)]
    row_args: RowArgs,
    #[command(flatten)]
    span: SpanArgs,
    /// Whether the reads are to be scored as they are served, and not stored or fitted on.
    #[arg(skip)]
    scores_as_served: bool,
    /// Whether other models run on `data`, so that the files of reads need not use it.
    #[arg(skip)]
    shares_data: bool,
    /// The temperatures that the server applied: a number, choice=0.75,noul=0.8,score=0.65, a
    /// calibration file, or the path of the server's model
    #[arg(long, value_name = "TEMPERATURES")]
    applied: Option<String>,
    /// The rows that the model was trained on, so that questions it has already seen are recognized
    #[arg(long, value_name = "FILE", num_args = 1..)]
    trained_on: Vec<PathBuf>,
    /// one-way (causal) or two-way (bidirectional). With --reads, the mode to assume for reads that
    /// state none [default: the model's own]
    #[arg(long, value_name = "MODE", value_parser = parse_attention_mode)]
    attention_mode: Option<AttentionMode>,
    /// Also read each choice with its options reversed, to measure how much the options' order
    /// matters
    #[arg(long)]
    both_orders: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    endpoint_args: EndpointArgs,
}

/// The flags that say how the server at `--endpoint` is called.
#[derive(Clone, clap::Args)]
struct EndpointArgs {
    /// The endpoint's bearer token
    #[arg(
        long,
        value_name = "KEY",
        env = "FULMEN_ENDPOINT_KEY",
        hide_env_values = true
    )]
    endpoint_key: Option<String>,
    /// The value of the `model` field in requests to the endpoint. The default is that of
    /// TypeSafe's SDK
    #[arg(long, value_name = "NAME", default_value = "jev-latest")]
    endpoint_model: String,
    /// How many requests are sent to the endpoint at once
    #[arg(long, value_name = "REQUESTS", default_value = "4")]
    concurrency: NonZeroU8,
    /// How many times a request is retried while the endpoint is busy or down
    #[arg(long, value_name = "COUNT", default_value_t = 6)]
    retries: u32,
    /// How long one request to the endpoint may take
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 600,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    timeout: u32,
}

impl ReadsArgs {
    /// Returns whether any source of reads was given. Only `calibrate --apply` works without one.
    pub fn has_source(&self) -> bool {
        !self.reads.is_empty() || self.runs_inference()
    }

    /// Returns whether the reads are computed by a model or a server, and not loaded from files.
    pub fn runs_inference(&self) -> bool {
        self.model.is_some() || self.endpoint.is_some()
    }

    /// Returns whether the reads are computed by a local model.
    pub fn runs_model(&self) -> bool {
        self.model.is_some()
    }

    /// The files that these flags name, which the command's output must not replace.
    pub fn input_files(&self) -> Vec<PathBuf> {
        let mut files = [&self.reads[..], &self.data, &self.trained_on].concat();
        files.extend(self.overrides.calibration.clone());
        files.extend(self.applied.as_ref().map(PathBuf::from));
        files
    }

    /// Makes `open` and `open_resumable` load and answer box questions too.
    pub fn include_boxes(&mut self) {
        self.row_args.includes_boxes = true;
    }

    /// Makes a server's log give the answers that were served, unless `--calibration` asks for the
    /// answers that it would have given. A model that would not be served with its stored
    /// calibration is then refused.
    pub fn score_as_served(&mut self) {
        self.scores_as_served = true;
    }

    /// The files, the model or the server that the reads come from, as the user named them.
    /// `header` has a server's URL without any password.
    pub fn source_name(&self, header: &ReadsHeader) -> String {
        if let Some(model) = &self.model {
            return model.clone();
        }
        match header.made_from.get("endpoint") {
            Some(url) if self.endpoint.is_some() => url.clone(),
            _ => name_files(&self.reads),
        }
    }

    /// The file that `--calibration` names.
    pub fn calibration_file(&self) -> Option<&Path> {
        self.overrides.calibration.as_deref()
    }

    /// Opens the file that `--calibration` names, if the flag was given.
    pub fn open_calibration(&self) -> Result<Option<Calibration>> {
        match &self.overrides.calibration {
            Some(path) => Ok(Some(Calibration::open(path)?)),
            None => Ok(None),
        }
    }

    /// Loads or computes the reads. Their header holds the calibration that `--calibration` names,
    /// or else the model's own.
    pub fn open(&self) -> Result<Reads> {
        Ok(self.open_resumable(None, None)?.into_reads()?)
    }

    /// Like [`open`](Self::open), but leaves the reads on the disk, and computes only the given
    /// shard (part) of the rows. Progress is saved in a journal file beside `out`, from which an
    /// interrupted command resumes.
    pub fn open_resumable(
        &self,
        out: Option<&Path>,
        shard: Option<DataShard>,
    ) -> Result<ReadStream> {
        let calibration = self.open_calibration()?;
        let model_files = self
            .model
            .as_deref()
            .map(|model| self.open_model(model, out));
        let model_files = model_files.transpose()?;
        let mut row_args = match (&model_files, &self.endpoint) {
            (Some(model_files), _) => self.row_args.asking_model(model_files),
            (None, Some(url)) => {
                let endpoint = Endpoint::new(url, self.endpoint_args.options())?;
                self.row_args.asking_server(endpoint)
            }
            (None, None) => self.row_args.clone(),
        };
        let trained_on = row_args.open_trained_on(&self.trained_on)?;

        let mut reads = if self.reads.is_empty() {
            self.compute_reads(&row_args, model_files, out, shard)?
        } else {
            let options = ReadsOptions {
                applied: self.applied_temperatures()?,
                as_served: self.scores_as_served && calibration.is_none(),
                ..self.file_options()
            };
            ReadStream::open(&self.reads, &options)?
        };

        // A fingerprint is a hash that identifies a read's record and question.
        if !self.trained_on.is_empty() && reads.tally.lacks_fingerprints {
            notice(
                "some reads have no fingerprint of their question, so --trained-on cannot \
                 recognize them",
            );
        }
        reads.mark(trained_on);

        if let Some(calibration) = &calibration {
            self.check_fits_reads(calibration, &reads.header)?;
        }
        if calibration.is_some() {
            ensure!(
                // `tempered` logits are still divided by a server's unknown temperatures.
                !reads.header.tempered,
                "--calibration would come on top of the server's own temperatures; name those \
                 with --applied"
            );
            reads.header.calibration = calibration;
        }
        Ok(reads)
    }

    /// Fails if `calibration` was fitted on another model than the one that `header` names.
    fn check_fits_reads(&self, calibration: &Calibration, header: &ReadsHeader) -> Result<()> {
        let lineage = Lineage::recorded_in(&header.made_from);
        // A local model has checked the calibration as it opened.
        if self.model.is_some() || !lineage.model.names_a_model() {
            return Ok(());
        }
        let Err(mismatch) = lineage.check_calibration(&calibration.made_from) else {
            return Ok(());
        };
        // Reads that have only the hashes of files do not say what their model was exported from.
        if lineage.model.has_digests() && !self.overrides.allow_other_model {
            return Err(mismatch.into());
        }
        let part = mismatch.part;
        notice(format!(
            "the calibration was fitted on a model that differs from the reads' in its {part}"
        ));
        Ok(())
    }

    /// The flags that say how a model is opened, in the form that the loader takes.
    pub fn model_overrides(&self) -> Result<ModelOverrides> {
        self.overrides.to_overrides(ProfileChoice::default())
    }

    /// Loads a second set of reads to compare with. If those files lack their questions or labels,
    /// they are joined with the same `--data`.
    pub fn open_for_comparison(&self, paths: &[PathBuf]) -> Result<Reads> {
        let options = ReadsOptions {
            items_are_optional: true,
            span_is_optional: true,
            as_served: true,
            ..self.file_options()
        };
        Ok(Reads::open_all(paths, &options)?)
    }

    /// Returns these flags for each of the other `models`, without those that name a part of the
    /// first one. Fails if a model cannot be opened, so that no other is read in vain.
    ///
    /// A model that records no questions, such as a base, is then asked those of the first that
    /// does. It would otherwise get a question of its own, with only the labels that `data` has.
    pub fn share_data_with(&mut self, models: &[String]) -> Result<Vec<Self>> {
        if models.is_empty() {
            return Ok(Vec::new());
        }
        self.shares_data = true;
        let mut others: Vec<Self> = models.iter().map(|it| self.for_other_model(it)).collect();
        let mut first_trained = None;
        let mut untrained = Vec::new();
        for reads_args in std::iter::once(self).chain(&mut others) {
            let Some(model) = &reads_args.model else {
                continue;
            };
            let model_files = reads_args.open_model(model, None)?;
            reads_args.check_stored_calibration(&model_files)?;
            if model_files.decision.questions.is_empty() {
                untrained.push(reads_args);
            } else {
                first_trained.get_or_insert(model_files);
            }
        }
        if let Some(model_files) = first_trained {
            for reads_args in untrained {
                reads_args.row_args = reads_args.row_args.asking_model(&model_files);
            }
        }
        Ok(others)
    }

    fn for_other_model(&self, model: &str) -> Self {
        Self {
            reads: Vec::new(),
            model: Some(model.to_owned()),
            endpoint: None,
            applied: None,
            overrides: OverrideArgs {
                base: None,
                contract: None,
                calibration: None,
                mmproj: None,
                ..self.overrides.clone()
            },
            ..self.clone()
        }
    }

    /// Returns the options with which files of reads are loaded.
    fn file_options(&self) -> ReadsOptions {
        ReadsOptions {
            items: self.data.clone(),
            items_are_optional: self.shares_data,
            rows: self.row_args.options(),
            mode: self.attention_mode,
            span: self.span.to_span(),
            ..Default::default()
        }
    }

    /// Checks the rows of `--data`, and has the endpoint or the local model read them.
    fn compute_reads(
        &self,
        row_args: &RowArgs,
        model_files: Option<ModelFiles>,
        out: Option<&Path>,
        shard: Option<DataShard>,
    ) -> Result<ReadStream> {
        let [path] = self.data.as_slice() else {
            bail!("read one file of rows at a time; --reads then takes all of their reads");
        };
        let mut dataset = row_args.open_stream(path)?;
        if let Some(shard) = shard {
            dataset.shard(shard)?;
        }
        if self.both_orders {
            dataset.add_reversals();
        }
        match (&self.endpoint, model_files) {
            (Some(url), _) => self.read_with_endpoint(url, &dataset, out),
            (None, Some(model_files)) => self.read_with_model(model_files, dataset, out),
            (None, None) => bail!("pass --reads, --model or --endpoint"),
        }
    }

    fn read_with_endpoint(
        &self,
        url: &str,
        dataset: &RowStream,
        out: Option<&Path>,
    ) -> Result<ReadStream> {
        let job = EndpointReadJob {
            data: dataset,
            out,
            mode: self.attention_mode,
            applied: self.applied_temperatures()?,
            skip_bad: self.row_args.skips_bad(),
        };
        let progress = Progress::steps(
            &format!("reading {}", dataset.path.display()),
            dataset.question_count(),
        );
        let endpoint = Endpoint::new(url, self.endpoint_args.options())?;
        Ok(endpoint.read(job, |count| progress.advance(count))?)
    }

    /// Opens the model for a command that may resume the journal of `out`.
    fn open_model(&self, model: &str, out: Option<&Path>) -> Result<ModelFiles> {
        let mut profile = ProfileChoice::default();
        if let Some(mode) = self.attention_mode {
            set_from_flag(&mut profile, "attention_mode", mode)?;
        }
        let mut overrides = self.overrides.clone();
        overrides
            .continued_files
            .extend(out.map(ReadJournal::path_for));
        overrides.open_with_profile(model, profile)
    }

    fn read_with_model(
        &self,
        model_files: ModelFiles,
        mut dataset: RowStream,
        out: Option<&Path>,
    ) -> Result<ReadStream> {
        let calibration_note = self.check_stored_calibration(&model_files)?;
        let training_warnings = model_files.training_warnings()?;
        let devices = self.device.open(self.activations.format)?;
        self.activations.check(&model_files, &self.weights)?;
        let converted = self.weights.quantize(&model_files)?;
        model_notices(&model_files.notices);
        if let Some(weights) = &converted {
            model_notices(&weights.notices);
        }
        model_notices(model_files.serving.attention_notice().as_slice());
        self.row_args.check_for_model(&mut dataset, &model_files)?;
        let decider = devices.load(model_files, converted)?;
        let mut reads = decider.read_resuming(&dataset, out, ranks::current())?;
        reads.header.notes.extend(calibration_note);
        reads.header.training_warnings = training_warnings;
        Ok(reads)
    }

    /// Refuses to score a model at stored temperatures that were fitted on another, as `serve` and
    /// `export` refuse it. Reading and fitting are the way to mend that, so they only get a note.
    fn check_stored_calibration(&self, model_files: &ModelFiles) -> Result<Option<DataNotice>> {
        match model_files.check_own_calibration() {
            Ok(()) => Ok(None),
            Err(LoadError::Calibration(mismatch)) if !self.scores_as_served => {
                Ok(Some(DataNotice::Text(format!(
                    "the model's stored temperatures were fitted on a model that differs from it \
                     in its {}, so it is not served with them",
                    mismatch.part
                ))))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn applied_temperatures(&self) -> Result<Option<Calibration>> {
        self.applied
            .as_deref()
            .map(applied_temperatures::parse)
            .transpose()
    }
}

/// Names several files by the first of them.
pub fn name_files(paths: &[PathBuf]) -> String {
    match paths {
        [] => String::new(),
        [only] => only.display().to_string(),
        [first, rest @ ..] => format!("{} and {} more", first.display(), rest.len()),
    }
}

impl EndpointArgs {
    fn options(&self) -> fulmen_client::EndpointOptions {
        fulmen_client::EndpointOptions {
            key: self.endpoint_key.clone().filter(|key| !key.is_empty()),
            model: self.endpoint_model.clone(),
            concurrency: self.concurrency.get().into(),
            retries: self.retries,
            timeout: Duration::from_secs(self.timeout.into()),
        }
    }
}
