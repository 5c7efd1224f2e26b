use std::path::PathBuf;

use anyhow::{Result, ensure};
use fulmen_data::{Part, Share, split};
use fulmen_formats::{IoContext, StagedFolder, sha256_files, write_atomically};
use indexmap::IndexMap;
use serde_json::json;

use crate::output::{Output, notice, table};
use crate::row_args::{DATA_HELP, RowArgs};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_name = "FILE", help = DATA_HELP)]
    data: PathBuf,
    /// The folder for the parts, each a NAME.jsonl
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The parts, and their sizes beside each other
    #[arg(
        long,
        value_name = "NAME=SHARE",
        value_delimiter = ',',
        default_value = "train=80,calibration=10,test=10"
    )]
    shares: Vec<Share>,
    /// Decides which groups go where
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Replace files of the same names in a folder that is not empty
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    rows: RowArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let (parts, notices) = split(&self.data, &self.rows.options(), &self.shares, self.seed)?;
        notices.iter().for_each(notice);
        let (staged, file) = (
            StagedFolder::new(&self.out, self.overwrite)?,
            |part: &Part| format!("{}.jsonl", part.name),
        );
        for part in &parts {
            let is_input = self
                .out
                .join(file(part))
                .canonicalize()
                .is_ok_and(|path| Some(path) == self.data.canonicalize().ok());
            ensure!(
                !is_input,
                "{} would replace the file that is being split; choose another --out",
                file(part)
            );
            write_atomically(&staged.path().join(file(part)), |out| {
                out.write_all(part.text.as_bytes())
            })?;
        }
        // Paths in rows are from their file's folder, so the images must be there too.
        let images = IndexMap::<_, _>::from_iter(
            parts
                .iter()
                .flat_map(|part| &part.images)
                .filter_map(|image| Some((self.out.join(image.path()?), image))),
        );
        for (path, image) in images.iter().filter(|(path, _)| path.exists()) {
            ensure!(
                sha256_files(&[path])? == image.sha256(),
                "{} is not the image that the rows name; choose another --out",
                path.display()
            );
        }
        staged.commit(&file(&parts[0]))?;
        for (path, image) in images.iter().filter(|(path, _)| !path.exists()) {
            let bytes = image.bytes().map_err(anyhow::Error::msg)?;
            path.parent()
                .into_iter()
                .try_for_each(std::fs::create_dir_all)
                .writing(path)?;
            write_atomically(path, |out| out.write_all(&bytes))?;
        }
        let rows = parts.iter().map(|part| {
            [
                self.out.join(file(part)).display().to_string(),
                part.rows.to_string(),
                part.groups.to_string(),
                part.questions.to_string(),
            ]
        });
        output.show(
            &json!({"out": self.out.to_string_lossy(), "parts": parts}),
            table(&["file", "rows", "groups", "questions"], rows),
        )
    }
}
