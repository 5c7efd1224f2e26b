use std::path::PathBuf;

use anyhow::{Result, ensure};
use fulmen_formats::write_atomically;
use serde_json::json;

use crate::model_args::MODEL_HELP;
use crate::output::Output;

const RECIPE: &str = "quickstart.toml";
const QUICKSTART: &str = include_str!("../../../../../../configs/quickstart.toml");
/// Three questions about each of some support messages, model-labelled.
pub const SAMPLES: [(&str, &str); 3] = [
    (
        "train.jsonl",
        include_str!("../../../../../../calibration/sample/train.jsonl"),
    ),
    (
        "calibration.jsonl",
        include_str!("../../../../../../calibration/sample/calibration.jsonl"),
    ),
    (
        "test.jsonl",
        include_str!("../../../../../../calibration/sample/test.jsonl"),
    ),
];

#[derive(clap::Args)]
pub struct Args {
    /// Where to write them. Files that differ from these are never replaced
    #[arg(default_value = ".")]
    folder: PathBuf,
    #[arg(long, help = format!("{MODEL_HELP} [default: SmolLM2-135M-Instruct]"))]
    model: Option<String>,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        // A recipe's paths are relative to it, and this one is relative to the current folder.
        let model = self.model.map(|name| {
            std::fs::canonicalize(&name).map_or(name, |path| path.display().to_string())
        });
        let line = |line: &str| match &model {
            Some(model) if line.starts_with("model =") => {
                format!("model = {}\n", toml::Value::from(model.as_str()))
            }
            _ => line.replace("../calibration/sample/", "data/") + "\n",
        };
        let recipe = String::from_iter(QUICKSTART.lines().map(line));
        let samples = SAMPLES.map(|(name, text)| (self.folder.join("data").join(name), text));
        let files = Vec::from_iter(
            samples
                .into_iter()
                .chain([(self.folder.join(RECIPE), recipe.as_str())]),
        );
        for (path, text) in &files {
            let is_free = path.symlink_metadata().is_err()
                || std::fs::read(path).is_ok_and(|bytes| bytes == text.as_bytes());
            ensure!(
                is_free,
                "{} exists and differs; move it, or name another folder",
                path.display()
            );
        }
        files.iter().try_for_each(|(path, text)| {
            write_atomically(path, |out| out.write_all(text.as_bytes()))
        })?;

        let names = Vec::from_iter(
            files
                .iter()
                .map(|(path, _)| path.strip_prefix(".").unwrap_or(path).display().to_string()),
        );
        let next = format!("fulmen run {} --serve", names[SAMPLES.len()]);
        output.show(
            &json!({"files": names, "next": next}),
            format!("wrote {}\nnext: {next}", names.join(", ")),
        )
    }
}
