//! Where reads come from: files, a model, or a server.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fulmen_client::{Endpoint, Job};
use fulmen_data::{Dataset, Reads, ReadsOptions, Shard, TrainedOn};
use fulmen_decision::{AttentionMode, Calibration, ProfileChoice, QuestionType};
use fulmen_engine::Progress;
use fulmen_export::Destination;
use fulmen_formats::has_format;
use fulmen_formats::stored::Stored;

use crate::model_args::{DeviceArgs, MODEL_HELP, OverrideArgs, WeightsArg};
use crate::output::notice;
use crate::profile_args::{attention_mode, give_flag};
use crate::row_args::{DATA_HELP, RowArgs};

const MODEL_FLAGS: [&str; 7] = [
    "model",
    "base",
    "contract",
    "context",
    "weights",
    "mmproj",
    "text_only",
];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["reads", "model", "endpoint"]).required(true))]
pub struct ReadsArgs {
    /// Files of `fulmen read`, a server's log, JevBench or Decision Index results, or logit or probability records
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = MODEL_FLAGS, conflicts_with = "both_orders")]
    reads: Vec<PathBuf>,
    #[arg(long, help = MODEL_HELP, requires = "data", conflicts_with = "applied")]
    model: Option<String>,
    /// A server of /v1/systemone, such as http://127.0.0.1:8741
    #[arg(long, value_name = "URL", requires = "data", conflicts_with_all = MODEL_FLAGS)]
    endpoint: Option<String>,
    #[arg(long, value_name = "FILE", num_args = 1.., visible_alias = "labels", help = format!("{DATA_HELP}; with --reads, the items or labels to join"))]
    data: Vec<PathBuf>,
    #[command(flatten)]
    rows: RowArgs,
    /// The temperatures that the server applied: a number, choice=0.75,noul=0.8,score=0.65, a calibration file, or its model
    #[arg(long, value_name = "TEMPERATURES")]
    applied: Option<String>,
    /// Rows that the model was trained on, to recognize among the reads
    #[arg(long, value_name = "FILE", num_args = 1..)]
    trained_on: Vec<PathBuf>,
    /// one-way or two-way; for files, the mode of reads that name none [default: the model's own]
    #[arg(long, value_name = "MODE", value_parser = attention_mode)]
    attention_mode: Option<AttentionMode>,
    /// Also read each choice with its options reversed, to measure how much their order matters
    #[arg(long)]
    both_orders: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    calling: EndpointArgs,
}

#[derive(clap::Args)]
struct EndpointArgs {
    /// The endpoint's bearer token
    #[arg(
        long,
        value_name = "KEY",
        env = "FULMEN_ENDPOINT_KEY",
        hide_env_values = true
    )]
    endpoint_key: Option<String>,
    /// The `model` of requests to the endpoint
    #[arg(long, value_name = "NAME", default_value = "jev-latest")]
    endpoint_model: String,
    /// Requests to the endpoint at once
    #[arg(long, value_name = "REQUESTS", default_value = "4")]
    concurrency: NonZeroU8,
    /// How often a request is sent again while the endpoint is busy or down
    #[arg(long, value_name = "COUNT", default_value_t = 6)]
    retries: u32,
    /// How long one request to the endpoint may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

impl ReadsArgs {
    /// Whether no reads are named, which only `calibrate --apply` allows.
    pub fn is_empty(&self) -> bool {
        self.reads.is_empty() && self.reads_afresh().is_none()
    }

    /// From now on, box questions are read too.
    pub fn keep_boxes(&mut self) {
        self.rows.keeps_boxes = true;
    }

    /// The model or the endpoint.
    pub fn reads_afresh(&self) -> Option<&String> {
        self.model.as_ref().or(self.endpoint.as_ref())
    }

    /// What `--calibration` names.
    pub fn calibration(&self) -> Result<Option<Calibration>> {
        Ok(self
            .overrides
            .calibration
            .as_deref()
            .map(Calibration::open)
            .transpose()?)
    }

    /// The reads, with the calibration that `--calibration` names or else the model's own.
    pub fn open(&self) -> Result<Reads> {
        self.gather(None, None)
    }

    /// As [`open`](Self::open), for one shard. Reading is journalled beside `out`.
    pub fn gather(&self, out: Option<&Path>, shard: Option<Shard>) -> Result<Reads> {
        let (calibration, mut trained_on) = (self.calibration()?, TrainedOn::default());
        self.trained_on
            .iter()
            .try_for_each(|path| self.rows.open(path).map(|data| trained_on.add(&data)))?;
        let mut reads = match &self.data[..] {
            _ if !self.reads.is_empty() => Reads::open_all(
                &self.reads,
                &ReadsOptions {
                    items: self.data.clone(),
                    applied: self.applied()?,
                    ..self.options()
                },
            )?,
            [path] => self.read(self.rows.open(path)?, out, shard)?,
            _ => bail!("read one file of rows at a time; --reads then takes all of their reads"),
        };
        if !self.trained_on.is_empty() && reads.reads.iter().any(|read| read.fingerprint.is_none())
        {
            notice(
                "some reads have no fingerprint of their question, so --trained-on cannot recognize them",
            );
        }
        trained_on.mark(&mut reads.reads);
        ensure!(
            !(reads.header.tempered && calibration.is_some()),
            "--calibration would come on top of the server's own temperatures; name those with --applied"
        );
        reads.header.calibration = calibration.or(reads.header.calibration);
        Ok(reads)
    }

    /// Other reads to compare with. They get the same items if they need any.
    pub fn open_others(&self, paths: &[PathBuf]) -> Result<Reads> {
        Ok(Reads::open_all(
            paths,
            &ReadsOptions {
                items: self.data.clone(),
                items_are_optional: true,
                ..self.options()
            },
        )?)
    }

    fn options(&self) -> ReadsOptions {
        ReadsOptions {
            rows: self.rows.options(),
            mode: self.attention_mode,
            ..Default::default()
        }
    }

    fn read(&self, mut data: Dataset, out: Option<&Path>, shard: Option<Shard>) -> Result<Reads> {
        data = shard.into_iter().try_fold(data, Dataset::shard)?;
        if self.both_orders {
            data.add_reversals();
        }
        if let Some(url) = &self.endpoint {
            let job = Job {
                data: &data,
                out,
                mode: self.attention_mode,
                applied: self.applied()?,
                skip_bad: self.rows.skip_bad,
            };
            let progress = Progress::steps(
                &format!("reading {}", data.path.display()),
                data.question_count() + data.box_count(),
            );
            return Ok(Endpoint::new(url, self.calling.options())?
                .read(job, |count| progress.advance(count))?);
        }
        let (devices, mut profile) = (self.device.open()?, ProfileChoice::default());
        self.attention_mode
            .iter()
            .try_for_each(|mode| give_flag(&mut profile, "attention_mode", mode))?;
        let package = self.weights.apply(
            self.overrides.open_under(
                profile,
                self.model
                    .as_ref()
                    .context("pass --reads, --model or --endpoint")?,
            )?,
        )?;
        package.reading_notices().iter().for_each(notice);
        let data = self.rows.suit(data, &package)?;
        Ok(devices.load(package)?.read_resuming(&data, out)?)
    }

    fn applied(&self) -> Result<Option<Calibration>> {
        let Some(given) = &self.applied else {
            return Ok(None);
        };
        let (path, mut calibration) = (Path::new(given), Calibration::default());
        if path.exists() && given.parse::<f64>().is_err() {
            return Ok(Some(if has_format(path, Calibration::FORMAT) {
                Calibration::open(path)?
            } else {
                Destination::calibration_of(path)?.unwrap_or_default()
            }));
        }
        for part in given.split(',') {
            let (name, value) = part.split_once('=').unwrap_or(("", part));
            let kinds = Vec::from_iter(
                QuestionType::ALL
                    .into_iter()
                    .filter(|kind| [kind.name(), ""].contains(&name.trim())),
            );
            let is_known = name.trim() == "image"
                || (!kinds.is_empty() && (!name.is_empty() || part == given));
            let temperature = value.trim().parse().ok().filter(|_| is_known);
            let temperature = temperature.context("--applied must be a number such as 0.8, a list such as choice=0.75,noul=0.8,score=0.65, or a file that exists")?;
            calibration.causal.image = calibration
                .causal
                .image
                .or(kinds.is_empty().then_some(temperature));
            kinds
                .into_iter()
                .for_each(|kind| calibration.causal.set(kind, temperature));
        }
        calibration.validate(Path::new("--applied"))?;
        Ok(Some(calibration))
    }
}

impl EndpointArgs {
    fn options(&self) -> fulmen_client::Options {
        fulmen_client::Options {
            key: self.endpoint_key.clone().filter(|key| !key.is_empty()),
            model: self.endpoint_model.clone(),
            concurrency: self.concurrency.get().into(),
            retries: self.retries,
            timeout: Duration::from_secs(self.timeout.into()),
        }
    }
}
