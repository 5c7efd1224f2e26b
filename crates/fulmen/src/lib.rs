//! Use decision models from Rust: open a model, ask it typed questions about a record (any text or
//! JSON), and fit its temperatures.
//!
//! ```
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llama");
//! let model = fulmen::Model::open(folder)?;
//! let response = model.decide(
//!     r#"{
//!         "state": "Parcel is late.",
//!         "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}
//!     }"#,
//! )?;
//! let yes = response["answers"]["late"]["noul"].as_f64().unwrap();
//! assert!((0.0..=1.0).contains(&yes));
//! # Ok::<(), fulmen::Error>(())
//! ```
//!
//! `state` is the record, and `noul` is the type of a yes/no question. Requests, labelled rows and
//! calibration files have the same formats as in the `fulmen` command, whose manual describes them.
//! Long operations report their progress on standard error. Other messages, such as a GPU's memory
//! plan, are events of the `tracing` crate.

#[doc(hidden)]
pub mod cli;

use std::path::Path;

use fulmen_calibrate::{FitOptions, calibrate, findings};
use fulmen_data::{Dataset, PredictionFile, RowOptions, UnlabelledRows};
use fulmen_decision::Request;
use fulmen_engine::{Decider, Devices, check_activations};
use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use fulmen_kernels::ActivationFormat;
use fulmen_loader::{ModelFiles, ModelOverrides};
use serde_json::{Value, json};

/// The error of every operation in this crate. Its message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<dyn std::error::Error + Send + Sync>);

fn into_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error(cause.into())
}

/// A decision model with its contract (its prompt format) and its calibration. A model can be
/// shared between threads.
pub struct Model(Decider);

/// How the inputs of linear layers with FP8 weights are rounded. Other layers are not affected.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Activations {
    /// To FP8 on a GPU that multiplies in FP8, and otherwise as for any other weight.
    #[default]
    Auto,
    /// As for any other weight: to `bf16` on a GPU's tensor cores, and elsewhere not at all.
    Bf16,
    /// To FP8, on any device. A model without FP8 weights is then refused.
    Fp8,
}

/// The settings of [`Model::open_with`].
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    activations: ActivationFormat,
    allows_other_model: bool,
    contract: Option<String>,
    ignored_keys: Vec<String>,
}

impl ModelOptions {
    /// Sets how the inputs of FP8 weights are rounded. The default is [`Activations::Auto`].
    #[must_use]
    pub fn activations(mut self, activations: Activations) -> Self {
        self.activations = match activations {
            Activations::Auto => ActivationFormat::Auto,
            Activations::Bf16 => ActivationFormat::Bf16,
            Activations::Fp8 => ActivationFormat::Fp8,
        };
        self
    }

    /// Sets whether an adapter may run on another base than it was trained on, and a model with
    /// another model's calibration. By default, both are refused.
    #[must_use]
    pub fn allow_other_model(mut self, is_allowed: bool) -> Self {
        self.allows_other_model = is_allowed;
        self
    }

    /// Sets how the model is prompted, in place of its own way: the path of a contract file, or the
    /// name of a built-in contract. Another tool's decision model is refused without one.
    #[must_use]
    pub fn contract(mut self, contract: impl Into<String>) -> Self {
        self.contract = Some(contract.into());
        self
    }

    /// Lets the model open although it has this config key or GGUF key, which Fulmen does not know.
    /// `key` is the name that the error gives, such as `text_config.trained_by`.
    #[must_use]
    pub fn ignore_key(mut self, key: impl Into<String>) -> Self {
        self.ignored_keys.push(key.into());
        self
    }
}

/// A model's temperatures, and its yes/no floor: the least probability that the likelier side of a
/// yes/no answer is given.
#[derive(Clone, Debug)]
pub struct Calibration(fulmen_decision::Calibration);

/// The result of [`Model::fit`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// The model's calibration, with a new temperature wherever the rows justify one.
    pub calibration: Calibration,
    /// An object with `fits` and `findings`, as `fulmen calibrate --json` prints them. Each fit has
    /// a temperature, its confidence interval, and the verdict to keep or replace the current one.
    pub evidence: Value,
}

impl Model {
    /// Loads a model on the best device present. `model` is the path of a checkpoint, adapter or
    /// release folder or of a GGUF file, or a Hugging Face Hub id.
    pub fn open(model: &str) -> Result<Self, Error> {
        Self::open_with(model, &ModelOptions::default())
    }

    /// Like [`open`](Self::open), with other settings than the default ones.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llama");
    /// use fulmen::{Activations, Model, ModelOptions};
    ///
    /// let options = ModelOptions::default().activations(Activations::Bf16);
    /// let model = Model::open_with(folder, &options)?;
    /// # Ok::<(), fulmen::Error>(())
    /// ```
    pub fn open_with(model: &str, options: &ModelOptions) -> Result<Self, Error> {
        let overrides = ModelOverrides {
            allows_other_model: options.allows_other_model,
            contract: options.contract.clone(),
            ignored_keys: options.ignored_keys.clone(),
            ..Default::default()
        };
        let model_files = ModelFiles::open(model, &overrides).map_err(into_error)?;
        model_files.check_own_calibration().map_err(into_error)?;
        check_activations(options.activations, &model_files, None).map_err(into_error)?;
        model_files.mapped_files.record_checksums();
        // An empty list of devices selects the best one.
        let devices = Devices::open(&[], None, false)
            .map_err(into_error)?
            .with_activations(options.activations);
        let decider = devices.load(model_files, None).map_err(into_error)?;
        Ok(Self(decider))
    }

    /// Returns the notices that the command line would print about this model, for example that the
    /// model is not calibrated.
    pub fn notices(&self) -> Vec<String> {
        let calibration = self.0.calibration();
        let notices = self.0.notices(calibration.as_deref());
        notices.iter().map(ToString::to_string).collect()
    }

    /// Answers the body of a `POST /v1/systemone` request with that route's response.
    ///
    /// The request is passed as text, because the order of its keys and the exact digits of its
    /// long integers appear in the prompt.
    pub fn decide(&self, request: &str) -> Result<Value, Error> {
        let request = Request::parse(request).map_err(into_error)?;
        let response = self.0.decide(request).map_err(into_error)?;
        Ok(json!(response))
    }

    /// Answers every row of the file `rows`, as `fulmen predict` does, and returns their number.
    /// The extension of `out` picks JSON Lines, CSV or Parquet. Rows without questions are asked
    /// those that the model was trained on. The same call resumes an interrupted one.
    ///
    /// ```
    /// # let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    /// # let folder = format!("{root}/tests/fixtures/llama");
    /// # let rows = format!("{root}/calibration/sample/test.jsonl");
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let out = scratch.path().join("answers.csv");
    /// let model = fulmen::Model::open(&folder)?;
    /// assert_eq!(model.predict(rows, &out)?, 60);
    /// # assert_eq!(std::fs::read_to_string(out).unwrap().lines().count(), 61);
    /// # Ok::<(), fulmen::Error>(())
    /// ```
    pub fn predict(&self, rows: impl AsRef<Path>, out: impl AsRef<Path>) -> Result<usize, Error> {
        let path = rows.as_ref();
        let mut out = PredictionFile::claim(out.as_ref(), &[path.into()]).map_err(into_error)?;
        let options = self.row_options();
        let mut rows = UnlabelledRows::open(path, &options, |request| out.add_columns(request))
            .map_err(into_error)?;
        self.0.check_rows(&mut rows).map_err(into_error)?;
        self.0.predict(&rows, &out).map_err(into_error)?;
        Ok(rows.count())
    }

    /// The options by which rows without questions are asked what the model was trained on.
    fn row_options(&self) -> RowOptions {
        let decision = &self.0.files.decision;
        let mut options = RowOptions::default();
        options.trained.questions = decision.questions.clone();
        options.trained.columns = decision.columns.clone();
        options
    }

    /// Runs the model on a file of labelled rows, and fits a temperature for each question type.
    /// The model is not changed; pass the result to [`calibrate`](Self::calibrate).
    ///
    /// ```
    /// # let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    /// # let folder = format!("{root}/tests/fixtures/gemma4");
    /// # let rows = format!("{root}/calibration/sample/calibration.jsonl");
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let file = scratch.path().join("calibration.json");
    /// let model = fulmen::Model::open(&folder)?;
    /// let fit = model.fit(rows)?;
    /// assert_eq!(fit.evidence["fits"][0]["type"], "choice");
    ///
    /// fit.calibration.save(&file)?;
    /// model.calibrate(fulmen::Calibration::open(&file)?)?;
    /// assert!(model.notices().iter().all(|notice| !notice.contains("not calibrated")));
    /// # Ok::<(), fulmen::Error>(())
    /// ```
    pub fn fit(&self, rows: impl AsRef<Path>) -> Result<Fit, Error> {
        let dataset = Dataset::open(rows.as_ref(), &self.row_options()).map_err(into_error)?;
        let reads = self.0.read(&dataset).map_err(into_error)?;
        let (calibration, fits) = calibrate(&reads, FitOptions::default()).map_err(into_error)?;
        Ok(Fit {
            calibration: Calibration(calibration),
            evidence: json!({"fits": fits, "findings": findings(&reads)}),
        })
    }

    /// Replaces the calibration for all later answers. Fails if it was fitted on a model that is
    /// neither this one nor one that this one was exported from.
    pub fn calibrate(&self, calibration: Calibration) -> Result<(), Error> {
        let model_files = &self.0.files;
        model_files
            .check_calibration(&calibration.0)
            .map_err(into_error)?;
        let calibration = model_files
            .without_untested_thresholds(calibration.0)
            .map_err(into_error)?;
        self.0.set_calibration(Some(calibration));
        Ok(())
    }

    /// Like [`calibrate`](Self::calibrate), but takes any model's calibration. Thresholds that are
    /// not known to hold for this model automate nothing.
    pub fn set_calibration(&self, mut calibration: Calibration) {
        if !self
            .0
            .files
            .keeps_promises_of(&calibration.0)
            .unwrap_or(false)
        {
            calibration.0.withdraw_thresholds();
        }
        self.0.set_calibration(Some(calibration.0));
    }
}

impl Calibration {
    /// Reads a file that [`save`](Self::save) or `fulmen calibrate --out` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        fulmen_decision::Calibration::open(path.as_ref())
            .map(Self)
            .map_err(into_error)
    }

    /// Writes the file atomically. An existing file is replaced only if it is a calibration too.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        check_writable(path, fulmen_decision::Calibration::FORMAT).map_err(into_error)?;
        self.0.save(path).map_err(into_error)
    }
}
