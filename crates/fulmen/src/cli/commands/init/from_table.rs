//! `fulmen init --data`: writes the file of questions, the splits and a recipe for a user's table.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_data::{ColumnRoles, FileOptions, InferredTask, TextEncoding};
use fulmen_formats::{FileClaim, StagedFile, write_atomically};
use serde_json::json;

use super::{RECIPE_TEMPLATE, check_absent_or_identical, short_name};
use crate::cli::commands::split::SplitCommand;
use crate::cli::output::{OutputFormat, table};
use crate::cli::recipe::DataFiles;
use crate::cli::row_args::RowArgs;

/// The summary lists at most this many of a question's options.
const SHOWN_OPTIONS: usize = 8;
/// The files and the model get at most this many characters of the table's name.
const NAME_CHARACTERS: usize = 40;

/// The flags that describe the user's table.
#[derive(clap::Args)]
#[command(next_help_heading = "From your own table")]
pub struct TableArgs {
    /// A labelled table: CSV, TSV, a workbook, Parquet, Arrow, JSON Lines or a saved dataset
    #[arg(long, value_name = "FILE", requires_all = ["text", "labels"])]
    pub data: Option<PathBuf>,
    /// The columns that the model reads, separated by commas
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', requires = "data")]
    text: Vec<String>,
    /// The columns of right answers, separated by commas. Each becomes a question
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', requires = "data")]
    labels: Vec<String>,
    /// The column of the rows' ids [default: a column called id, or else the line's number]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    id: Option<String>,
    /// Keep the rows that have the same value in this column, such as a customer, in one split
    #[arg(long, value_name = "COLUMN", requires = "data")]
    group: Option<String>,
    /// Split by the dates or numbers in this column, so that the test rows are the newest
    #[arg(long, value_name = "COLUMN", requires = "data")]
    by_time: Option<String>,
    /// The sheet to read from a workbook [default: its only sheet with a column of the labels]
    #[arg(long, value_name = "NAME", requires = "data")]
    sheet: Option<String>,
    /// The encoding of a text file without a byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", requires = "data")]
    encoding: Option<TextEncoding>,
    /// List bad lines and skip them, instead of stopping
    #[arg(long, requires = "data")]
    skip_bad: bool,
}

impl TableArgs {
    /// Writes everything that `fulmen run` needs to tune `model` on the table at `data`.
    pub fn write(
        &self,
        data: &Path,
        folder: &Path,
        model: Option<&str>,
        output: OutputFormat,
    ) -> Result<()> {
        let names = FileNames::for_table(data);
        let recipe_path = folder.join(&names.recipe);
        let questions_path = folder.join(&names.questions);
        let parts_path = folder.join(&names.parts);
        let _claim = FileClaim::new(&recipe_path)?;

        let task = self.infer_task(data)?;
        let questions = format!("{:#}\n", task.to_json());
        let recipe = recipe_text(&names, model);
        check_absent_or_identical(&questions_path, &questions)?;
        check_absent_or_identical(&recipe_path, &recipe)?;

        // The split finds the table's bad lines, so nothing is put in place before it has run.
        let staged = StagedFile::new(&questions_path, |out| out.write_all(questions.as_bytes()))?;
        let row_args = RowArgs::default().with_recipe_defaults(&DataFiles {
            questions: Some(staged.path().into()),
            sheet: self.sheet.clone(),
            encoding: self.encoding,
            skip_bad: self.skip_bad,
            ..Default::default()
        });
        let split = SplitCommand::of_table(data, &parts_path, self.by_time.clone(), row_args);
        let parts = split.write()?;
        staged.commit()?;
        // The recipe comes last, so it never lacks its rows.
        write_atomically(&recipe_path, |out| out.write_all(recipe.as_bytes()))?;

        let mut files = vec![short_name(&questions_path)];
        for part in &parts {
            files.push(short_name(&parts_path.join(part.file_name())));
        }
        files.push(short_name(&recipe_path));
        let next = format!("fulmen run {}", short_name(&recipe_path));
        let sections = [
            format!("The model reads: {:?}", task.roles.text),
            questions_table(&task),
            split.describe(&parts),
            format!(
                "wrote {}\ncheck the types and the wording in {}\nnext: {next}",
                files.join(", "),
                short_name(&questions_path)
            ),
        ];
        let result = json!({
            "files": files,
            "text": task.roles.text,
            "questions": task.questions,
            "parts": parts,
            "next": next,
        });
        output.show(&result, sections.join("\n\n"))
    }

    fn infer_task(&self, data: &Path) -> Result<InferredTask> {
        let roles = ColumnRoles {
            text: self.text.clone(),
            labels: self.labels.clone(),
            id: self.id.clone(),
            group: self.group.clone(),
        };
        let options = FileOptions {
            sheet: self.sheet.clone(),
            encoding: self.encoding.unwrap_or_default(),
            ..FileOptions::default()
        };
        Ok(InferredTask::new(data, &roles, &options)?)
    }
}

/// What is written, named after the table, so that several tables can share a folder.
struct FileNames {
    /// The name of the tuned model. It needs no quoting in a shell or in TOML.
    model: String,
    recipe: String,
    questions: String,
    parts: String,
}

impl FileNames {
    fn for_table(data: &Path) -> Self {
        let file_name = data.file_prefix().unwrap_or_default().to_string_lossy();
        let start: String = file_name.chars().take(NAME_CHARACTERS).collect();
        let words: Vec<&str> = start
            .split(|character: char| !character.is_alphanumeric() && character != '_')
            .filter(|word| !word.is_empty())
            .collect();
        let model = if words.is_empty() {
            "table".to_owned()
        } else {
            words.join("-")
        };
        Self {
            recipe: format!("{model}.toml"),
            questions: format!("{model}-questions.json"),
            parts: format!("{model}-parts"),
            model,
        }
    }
}

/// A recipe that leaves every setting of the training at its default.
fn recipe_text(names: &FileNames, model: Option<&str>) -> String {
    let starter: toml::Table = RECIPE_TEMPLATE
        .parse()
        .expect("the starter recipe is valid");
    let base = model.map_or_else(|| starter["model"].clone(), toml::Value::from);
    let FileNames {
        model: name,
        questions,
        parts,
        ..
    } = names;
    format!(
        r#"# Paths are relative to this file. The manual's docs/commands.md explains each key.
model = {base}

# The parts hold the table's cells, so an edit of the questions applies to the next run.
[data]
questions = "{questions}"
train = "{parts}/train.jsonl"
calibration = "{parts}/calibration.jsonl"
test = "{parts}/test.jsonl"

[export]
name = "{name}"
to = ["Q8_0"]
"#
    )
}

fn questions_table(task: &InferredTask) -> String {
    let rows = task.questions.iter().map(|question| {
        let options = &question.options;
        let mut shown = options[..options.len().min(SHOWN_OPTIONS)].join(", ");
        if options.len() > SHOWN_OPTIONS {
            shown += &format!(" and {} more", options.len() - SHOWN_OPTIONS);
        }
        [
            question.id.clone(),
            question.kind.to_string(),
            question.instructions.clone(),
            shown,
        ]
    });
    table(&["column", "type", "question", "options"], rows)
}
