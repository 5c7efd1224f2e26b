//! `fulmen split`: divides a file of labelled rows into parts, such as train, calibration and test.

mod listing;

use std::collections::btree_map::Entry;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_data::{Split, SplitFiles, SplitOptions, SplitPart, SplitShare};
use fulmen_formats::stored::Stored;
use fulmen_formats::{
    FileSet, StagedFolder, check_not_input, sha256, sha256_files, write_atomically,
};
use serde_json::json;

use crate::cli::hints::data::describe_notice;
use crate::cli::output::{OutputFormat, notices, table};
use crate::cli::row_args::{DATA_HELP, RowArgs};
pub use listing::SplitListing;

const DEFAULT_SHARES: &str = "train=80,calibration=10,test=10";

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
        default_value = DEFAULT_SHARES
    )]
    shares: Vec<SplitShare>,
    /// The seed that assigns the rows to the parts. Rows with the same record or the same `group`
    /// form a group, which stays in one part
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Divide the rows by the dates or numbers in this column, and not at random. The parts follow
    /// each other in time, and the part `test` gets the newest rows
    #[arg(long, value_name = "COLUMN")]
    by_time: Option<String>,
    /// Write into a folder that is not empty, replacing all of an earlier split there
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    row_args: RowArgs,
    /// Whether a table's rows are written as their cells, without their questions.
    #[arg(skip)]
    keeps_cells: bool,
}

impl SplitCommand {
    /// The default split of a table into `out`, whose parts still need the file of questions. An
    /// edit of that file then applies to them.
    pub fn of_table(data: &Path, out: &Path, by_time: Option<String>, row_args: RowArgs) -> Self {
        let shares = DEFAULT_SHARES.split(',').map(str::parse);
        Self {
            data: data.into(),
            out: out.into(),
            shares: shares
                .collect::<Result<_, _>>()
                .expect("the default is valid"),
            seed: 0,
            by_time,
            overwrite: true,
            row_args,
            keeps_cells: true,
        }
    }

    pub fn run(self, output: OutputFormat) -> Result<()> {
        let parts = self.write()?;
        output.show(
            &json!({"out": self.out.to_string_lossy(), "parts": parts}),
            self.describe(&parts),
        )
    }

    /// Writes the parts, and returns their sizes.
    pub fn write(&self) -> Result<Vec<SplitPart>> {
        let staged = StagedFolder::new(&self.out, self.overwrite)?;
        let earlier_files = SplitListing::own_files(&self.out)?;
        let row_options = self.row_args.options();
        let options = SplitOptions {
            shares: self.shares.clone(),
            seed: self.seed,
            by_time: self.by_time.clone(),
        };
        let mut split = Split::new(&self.data, &row_options, &options)?;
        split.keeps_cells = self.keeps_cells;
        notices(split.notices.iter().map(describe_notice));

        let files = split.write(&staged)?;
        let parts = &split.parts;
        let mut listing = SplitListing {
            columns: split.columns().cloned().unwrap_or_default(),
            ..Default::default()
        };
        let hash_of = |name: &str| sha256_files(&[staged.path().join(name)]);
        for part in parts {
            let name = part.file_name();
            listing.parts.insert(name.clone().into(), hash_of(&name)?);
        }
        for name in &files.questions {
            listing.questions.insert(name.into(), hash_of(name)?);
        }
        for file in earlier_files.iter().chain(listing.parts.keys()) {
            check_not_input(&self.out.join(file), &[&self.data])?;
        }
        self.stage_images(&files, staged.path(), &earlier_files, &mut listing)?;
        listing.save(&staged.path().join(SplitListing::FILE))?;
        staged.commit(SplitListing::FILE, &earlier_files)?;
        Ok(split.parts)
    }

    /// A table of the parts' files and sizes.
    pub fn describe(&self, parts: &[SplitPart]) -> String {
        let rows = parts.iter().map(|part| {
            [
                self.out.join(part.file_name()).display().to_string(),
                part.rows.to_string(),
                part.groups.to_string(),
                part.questions.to_string(),
            ]
        });
        table(&["file", "rows", "groups", "questions"], rows)
    }

    /// Copies each image that a row names by a path, because that path is relative to the row's
    /// file. An image that the user has put in its place is not copied, and stays the user's.
    fn stage_images(
        &self,
        files: &SplitFiles,
        staging: &Path,
        earlier_files: &FileSet,
        listing: &mut SplitListing,
    ) -> Result<()> {
        for (path, image) in &files.images {
            let file: PathBuf = path
                .components()
                .filter(|part| *part != Component::CurDir)
                .collect();
            let destination = self.out.join(&file);
            if destination.exists() && !earlier_files.contains(&file) {
                ensure!(
                    sha256_files(&[&destination])? == image.sha256(),
                    "{} is not the image that the rows name; choose another --out",
                    destination.display()
                );
            } else if let Entry::Vacant(entry) = listing.images.entry(file) {
                let bytes = image.bytes()?;
                write_atomically(&staging.join(entry.key()), |out| out.write_all(&bytes))?;
                entry.insert(sha256(bytes));
            }
        }
        Ok(())
    }
}
