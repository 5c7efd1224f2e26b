//! The flags of every command that takes labelled rows.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_data::{Dataset, RowOptions};
use fulmen_decision::{Request, RequestError};
use fulmen_engine::{Package, log};
use fulmen_train::Rows;

use crate::output::notice;
use crate::recipe::DataFiles;

pub const DATA_HELP: &str =
    "Labelled rows: JSON Lines, a JSON array, CSV, TSV or Parquet, gzipped or not";

#[derive(Clone, Default, clap::Args)]
pub struct RowArgs {
    /// A JSON or YAML file with the questions of a table, or of rows that have none
    #[arg(long, value_name = "FILE")]
    questions: Option<PathBuf>,
    /// List bad lines and leave them out, instead of stopping
    #[arg(long)]
    pub skip_bad: bool,
    #[arg(skip)]
    pub keeps_boxes: bool,
}

impl RowArgs {
    /// With a recipe's values where no flag was given.
    pub fn or(self, recipe: &DataFiles) -> Self {
        Self {
            questions: self.questions.or(recipe.questions.clone()),
            skip_bad: self.skip_bad || recipe.skip_bad,
            ..self
        }
    }

    pub fn options(&self) -> RowOptions {
        RowOptions {
            questions: self.questions.clone(),
            skip_bad: self.skip_bad,
            keeps_boxes: self.keeps_boxes,
        }
    }

    /// Reads labelled rows, and says what they are and what was left out.
    pub fn open(&self, path: &Path) -> Result<Dataset> {
        let mut data = Dataset::open(path, &self.options())?;
        log(data.summary());
        data.notices.drain(..).for_each(notice);
        Ok(data)
    }

    /// With `--skip-bad`, also leaves out the rows that the model cannot take whole.
    pub fn suit(&self, data: Dataset, package: &Package) -> Result<Dataset> {
        self.sift(data, |request| package.prompter.prompts(request))
    }

    /// The same, but rows that are trained on may be cut.
    pub fn suit_training(&self, rows: Rows, package: &Package) -> Result<Rows> {
        let cut = |data| {
            self.sift(data, |request| {
                package
                    .prompter
                    .served_prompts(request, &package.profile.values)
            })
        };
        Ok(Rows {
            train: cut(rows.train)?,
            replay: rows.replay.map(cut).transpose()?,
            validation: self.suit_any(rows.validation, package)?,
        })
    }

    fn sift<T>(
        &self,
        mut data: Dataset,
        render: impl Fn(&Request) -> Result<T, RequestError>,
    ) -> Result<Dataset> {
        if self.skip_bad {
            data = data.without_unfit(render)?;
            data.notices.drain(..).for_each(notice);
        }
        Ok(data)
    }

    pub fn open_any(&self, path: Option<&Path>) -> Result<Option<Dataset>> {
        path.map(|path| self.open(path)).transpose()
    }

    pub fn suit_any(&self, data: Option<Dataset>, package: &Package) -> Result<Option<Dataset>> {
        data.map(|data| self.suit(data, package)).transpose()
    }
}
