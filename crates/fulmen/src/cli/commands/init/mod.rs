//! `fulmen init`: writes a starter recipe and sample rows, which are embedded in the binary. With
//! `--data`, it starts from the user's own table instead.

mod from_table;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_formats::{FileClaim, remove_abandoned, write_atomically};
use serde_json::json;

use crate::cli::model_args::MODEL_HELP;
use crate::cli::output::OutputFormat;
use from_table::TableArgs;

const RECIPE_FILE: &str = "quickstart.toml";
const RECIPE_TEMPLATE: &str = include_str!("../../../../../../configs/quickstart.toml");

// The sample rows are customer-support messages, with three questions about each. A model wrote the
// labels.
const SAMPLE_TRAIN_ROWS: &str = include_str!("../../../../../../calibration/sample/train.jsonl");
pub const SAMPLE_CALIBRATION_ROWS: &str =
    include_str!("../../../../../../calibration/sample/calibration.jsonl");
const SAMPLE_TEST_ROWS: &str = include_str!("../../../../../../calibration/sample/test.jsonl");

#[derive(clap::Args)]
pub struct InitCommand {
    /// The folder to write into. An existing file with different content is never replaced
    #[arg(default_value = ".")]
    folder: PathBuf,
    #[arg(long, help = format!("{MODEL_HELP} [default: SmolLM2-135M-Instruct]"))]
    model: Option<String>,
    #[command(flatten)]
    table: TableArgs,
}

impl InitCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let model = self.model.map(absolute_if_path);
        if let Some(data) = &self.table.data {
            return self
                .table
                .write(data, &self.folder, model.as_deref(), output);
        }
        let recipe = recipe_text(model.as_deref());
        let recipe_path = self.folder.join(RECIPE_FILE);
        let data_folder = self.folder.join("data");
        let files = [
            (data_folder.join("train.jsonl"), SAMPLE_TRAIN_ROWS),
            (
                data_folder.join("calibration.jsonl"),
                SAMPLE_CALIBRATION_ROWS,
            ),
            (data_folder.join("test.jsonl"), SAMPLE_TEST_ROWS),
            (recipe_path.clone(), recipe.as_str()),
        ];

        let _claim = FileClaim::new(&recipe_path)?;
        remove_abandoned(&data_folder);
        // Check every file before writing any. The recipe comes last, so it never lacks its rows.
        for (path, text) in &files {
            check_absent_or_identical(path, text)?;
        }
        for (path, text) in &files {
            write_atomically(path, |out| out.write_all(text.as_bytes()))?;
        }

        let names: Vec<String> = files.iter().map(|(path, _)| short_name(path)).collect();
        let next = format!("fulmen run {} --serve", short_name(&recipe_path));
        output.show(
            &json!({"files": names, "next": next}),
            format!("wrote {}\nnext: {next}", names.join(", ")),
        )
    }
}

/// Makes a model's path absolute, because `--model` is relative to the current folder while a
/// recipe's paths are relative to the recipe. A hub id is returned unchanged.
fn absolute_if_path(model: String) -> String {
    match std::fs::canonicalize(&model) {
        Ok(path) => path.display().to_string(),
        Err(_) => model,
    }
}

/// Returns the starter recipe, pointed at the `data` folder and at `model` if one is given.
fn recipe_text(model: Option<&str>) -> String {
    let mut recipe = String::new();
    for line in RECIPE_TEMPLATE.lines() {
        let line = match model {
            Some(model) if line.starts_with("model =") => {
                format!("model = {}", toml::Value::from(model))
            }
            _ => line.replace("../calibration/sample/", "data/"),
        };
        recipe.push_str(&line);
        recipe.push('\n');
    }
    recipe
}

fn check_absent_or_identical(path: &Path, text: &str) -> Result<()> {
    // Unlike `exists`, `symlink_metadata` also sees a link whose target is missing.
    let is_absent = path.symlink_metadata().is_err();
    ensure!(
        is_absent || std::fs::read(path).is_ok_and(|bytes| bytes == text.as_bytes()),
        "{} exists and differs; move it, or name another folder",
        path.display()
    );
    Ok(())
}

/// Formats a path without a leading `./`.
fn short_name(path: &Path) -> String {
    path.strip_prefix(".").unwrap_or(path).display().to_string()
}
