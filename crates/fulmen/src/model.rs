//! A loaded model, which answers requests and rows.

use std::path::Path;

use fulmen_calibrate::{FitOptions, calibrate, findings};
use fulmen_data::{Dataset, PredictionFile, UnlabelledRows};
use fulmen_decision::{Request, Response};
use fulmen_engine::{Decider, Devices, check_activations};
use fulmen_loader::{ModelFiles, ModelOverrides};
use serde_json::{Value, json};

use crate::cli::in_process;
use crate::cli::model_args::InferenceArgs;
use crate::cli::row_args::{RowArgs, print_notices};
use crate::error::into_error;
use crate::{Calibration, Error, Fit, ModelOptions, Settings};

/// A decision model with its contract (its prompt format) and its calibration. A model can be
/// shared between threads.
pub struct Model(Decider);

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

    /// Like [`open`](Self::open), with the flags of `fulmen decide` as its settings. As that command
    /// does, it also takes the profile's environment variables.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llama");
    /// let settings = fulmen::Settings::new().with("device", "cpu").with("weights", "q8_0");
    /// let model = fulmen::Model::open_with_settings(folder, &settings)?;
    /// # Ok::<(), fulmen::Error>(())
    /// ```
    pub fn open_with_settings(model: &str, settings: &Settings) -> Result<Self, Error> {
        let inference: InferenceArgs = in_process::parse(&settings.clone().with("model", model))?;
        let decider = inference
            .load()
            .map_err(|error| Error::of_command(&error, None))?;
        decider.files.mapped_files.record_checksums();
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
        let response = self.respond(request)?;
        Ok(json!(response))
    }

    /// Like [`decide`](Self::decide), but returns the response as the server's JSON text.
    pub fn decide_as_text(&self, request: &str) -> Result<String, Error> {
        serde_json::to_string(&self.respond(request)?).map_err(into_error)
    }

    fn respond(&self, request: &str) -> Result<Response, Error> {
        let request = Request::parse(request).map_err(into_error)?;
        self.0.decide(request).map_err(into_error)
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
        self.predict_with_settings(rows, out, &Settings::new())
    }

    /// Like [`predict`](Self::predict), with the settings `questions`, `sheet`, `encoding` and
    /// `skip_bad`, which say how the rows are read.
    pub fn predict_with_settings(
        &self,
        rows: impl AsRef<Path>,
        out: impl AsRef<Path>,
        settings: &Settings,
    ) -> Result<usize, Error> {
        let row_args: RowArgs = in_process::parse(settings)?;
        let path = rows.as_ref();
        let mut out = PredictionFile::claim(out.as_ref(), &[path.into()]).map_err(into_error)?;
        let options = row_args.asking_model(&self.0.files).options();
        let mut rows = UnlabelledRows::open(path, &options, |request| out.add_columns(request))
            .map_err(into_error)?;
        self.0.check_rows(&mut rows).map_err(into_error)?;
        print_notices(&mut rows.notices);
        self.0.predict(&rows, &out).map_err(into_error)?;
        Ok(rows.count())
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
        let options = RowArgs::default().asking_model(&self.0.files).options();
        let dataset = Dataset::open(rows.as_ref(), &options).map_err(into_error)?;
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
