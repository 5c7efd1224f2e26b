//! `fulmen split`: divides a file of labelled rows into parts, such as train, calibration and test.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_data::{SplitPart, SplitShare, split};
use fulmen_decision::Image;
use fulmen_formats::{IoContext, StagedFolder, sha256_files, write_atomically};
use indexmap::IndexMap;
use serde_json::json;

use crate::hints::data::describe_notice;
use crate::output::{OutputFormat, notices, table};
use crate::row_args::{DATA_HELP, RowArgs};

#[derive(clap::Args)]
pub struct SplitCommand {
    #[arg(long, value_name = "FILE", help = DATA_HELP)]
    data: PathBuf,
    /// The folder in which each part is written as NAME.jsonl
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The names of the parts, and their relative sizes
    #[arg(
        long,
        value_name = "NAME=SHARE",
        value_delimiter = ',',
        default_value = "train=80,calibration=10,test=10"
    )]
    shares: Vec<SplitShare>,
    /// The seed that assigns the rows to the parts. Rows with the same record or the same `group`
    /// form a group, which stays in one part
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Write into a folder that is not empty, replacing files of the same names
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    row_args: RowArgs,
}

impl SplitCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let row_options = self.row_args.options();
        let (parts, split_notices) = split(&self.data, &row_options, &self.shares, self.seed)?;
        notices(split_notices.iter().map(describe_notice));

        let staged = StagedFolder::new(&self.out, self.overwrite)?;
        for part in &parts {
            let name = file_name(part);
            ensure!(
                !is_same_file(&self.out.join(&name), &self.data),
                "{name} would replace the file that is being split; choose another --out"
            );
            write_atomically(&staged.path().join(&name), |out| {
                out.write_all(part.text.as_bytes())
            })?;
        }
        // An image's path in a row is relative to the row's file, so the images are copied too.
        let images = images_by_destination(&parts, &self.out);
        check_existing_images(&images)?;
        staged.commit(&file_name(&parts[0]))?;
        write_missing_images(&images)?;

        let rows = parts.iter().map(|part| {
            [
                self.out.join(file_name(part)).display().to_string(),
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

fn file_name(part: &SplitPart) -> String {
    format!("{}.jsonl", part.name)
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    match (first.canonicalize(), second.canonicalize()) {
        (Ok(first), Ok(second)) => first == second,
        _ => false,
    }
}

/// Returns each image that a row names by a path, under the path that it needs to have in `out`.
fn images_by_destination<'a>(parts: &'a [SplitPart], out: &Path) -> IndexMap<PathBuf, &'a Image> {
    let mut images = IndexMap::new();
    for image in parts.iter().flat_map(|part| &part.images) {
        if let Some(relative_path) = image.path() {
            images.insert(out.join(relative_path), image);
        }
    }
    images
}

/// Fails if a different file is already at the destination of an image.
fn check_existing_images(images: &IndexMap<PathBuf, &Image>) -> Result<()> {
    for (path, image) in images {
        if path.exists() {
            ensure!(
                sha256_files(&[path])? == image.sha256(),
                "{} is not the image that the rows name; choose another --out",
                path.display()
            );
        }
    }
    Ok(())
}

fn write_missing_images(images: &IndexMap<PathBuf, &Image>) -> Result<()> {
    for (path, image) in images {
        if path.exists() {
            continue;
        }
        let bytes = image.bytes()?;
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).writing(path)?;
        }
        write_atomically(path, |out| out.write_all(&bytes))?;
    }
    Ok(())
}
