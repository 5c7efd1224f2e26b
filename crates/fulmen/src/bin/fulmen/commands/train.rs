use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fulmen_calibrate::evaluate;
use fulmen_engine::Decider;
use fulmen_train::{Settings, Summary, train};
use serde_json::json;

use super::eval;
use crate::model_args::{DeviceArg, MODEL_HELP, OverrideArgs};
use crate::output::{Output, notice};
use crate::recipe::Recipe;
use crate::row_args::{DATA_HELP, RowArgs};

#[derive(clap::Args)]
#[command(mut_arg("calibration", |arg| arg.hide(true)))]
pub struct Args {
    /// A recipe for the model, data and settings; flags win over it
    recipe: Option<PathBuf>,
    #[arg(long, help = MODEL_HELP, required_unless_present = "recipe")]
    model: Option<String>,
    #[arg(long, value_name = "FILE", help = DATA_HELP, required_unless_present = "recipe")]
    data: Option<PathBuf>,
    /// The adapter folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Replace files of the same names in a folder that is not empty
    #[arg(long)]
    overwrite: bool,
    /// Labelled rows to score the finished adapter on
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// LoRA's rank [default: 16]
    #[arg(long)]
    rank: Option<usize>,
    /// LoRA's alpha [default: twice the rank]
    #[arg(long)]
    alpha: Option<f32>,
    /// The peak learning rate [default: by the model's width; 5e-4 for SmolLM2-135M, 1.1e-4 for the 4B]
    #[arg(long, value_name = "RATE")]
    learning_rate: Option<f64>,
    /// Questions in a step [default: 8]
    #[arg(long, value_name = "QUESTIONS")]
    batch: Option<usize>,
    /// Passes over the data [default: 1]
    #[arg(long)]
    epochs: Option<usize>,
    /// Train on only the file's first questions
    #[arg(long, value_name = "COUNT")]
    max_questions: Option<usize>,
    /// Decides the adapter's start and the order of the rows [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    rows: RowArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    device: DeviceArg,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        ensure!(
            self.overrides.calibration.is_none(),
            "training is at temperature 1; leave out --calibration"
        );
        let recipe = self.recipe.as_deref().map(Recipe::open).transpose()?.unwrap_or_default();
        let settings = self.settings(recipe.train);
        let model = self.model.or(recipe.model).context("the recipe names no model; pass --model")?;
        let rows = self.rows.or(&recipe.data);
        let data = rows
            .open(&self.data.or(recipe.data.train).context("the recipe has no data.train; pass --data")?)?;
        let validation = rows.open_any(self.validation.as_deref())?;
        let ops = self.device.open()?;
        let context = self.overrides.context;
        let package =
            OverrideArgs { contract: self.overrides.contract.or(recipe.contract), ..self.overrides }
                .open(&model)?;
        package.notices.iter().for_each(notice);
        let (data, validation) = (rows.suit(data, &package)?, rows.suit_any(validation, &package)?);
        validation.iter().try_for_each(|rows| rows.prompts(&package.prompter).map(drop))?;

        let summary = train(&package, &ops, data, &settings, &self.out, self.overwrite)?;
        let mut result = json!(summary);
        let mut text = format!("{}\nwrote the adapter to {}", report(&summary), self.out.display());
        if let Some(rows) = validation {
            let trained = OverrideArgs { context, ..Default::default() }.open(&self.out.to_string_lossy())?;
            let evaluation = evaluate(&Decider::new(trained, &ops).read(&rows)?);
            text = format!("{text}\n\n{}", eval::by_type(&[&evaluation]));
            result["validation"] = json!(evaluation);
        }
        output.show(&result, text)
    }

    fn settings(&self, recipe: Settings) -> Settings {
        Settings {
            rank: self.rank.or(recipe.rank),
            alpha: self.alpha.or(recipe.alpha),
            learning_rate: self.learning_rate.or(recipe.learning_rate),
            batch: self.batch.unwrap_or(recipe.batch),
            epochs: self.epochs.unwrap_or(recipe.epochs),
            max_questions: self.max_questions.or(recipe.max_questions),
            seed: self.seed.unwrap_or(recipe.seed),
        }
    }
}

pub fn report(Summary { questions, steps, loss, seconds, .. }: &Summary) -> String {
    format!(
        "trained on {questions} questions in {steps} steps and {seconds:.0} s; the loss ended at {loss:.3}"
    )
}
