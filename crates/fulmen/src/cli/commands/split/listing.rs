//! `split.json`, by which a later split tells the files of this one from the user's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fulmen_decision::RecordedColumns;
use fulmen_formats::stored::Stored;
use fulmen_formats::{FileSet, FormatError, has_format, sha256_files};
use serde::{Deserialize, Serialize};

/// The files that a split wrote, by their path in its folder, each with its SHA-256.
#[derive(Default, Deserialize, Serialize)]
pub struct SplitListing {
    pub parts: BTreeMap<PathBuf, String>,
    pub images: BTreeMap<PathBuf, String>,
    /// The files of questions that the parts' rows name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub questions: BTreeMap<PathBuf, String>,
    /// How the parts' rows were made from a table, which a model that is trained on one records.
    #[serde(default, skip_serializing_if = "RecordedColumns::is_empty")]
    pub columns: RecordedColumns,
}

impl Stored for SplitListing {
    const FORMAT: &str = "fulmen-split";
    const VERSION: u64 = 1;
}

impl SplitListing {
    pub const FILE: &str = "split.json";

    /// The columns that the rows at `part` were made from, if a split of a table wrote them.
    pub fn columns_of_part(part: &Path) -> Result<Option<RecordedColumns>, FormatError> {
        let path = part.with_file_name(Self::FILE);
        if !has_format(&path, Self::FORMAT) {
            return Ok(None);
        }
        let listing = Self::load(&path)?;
        let name = Path::new(part.file_name().unwrap_or_default());
        let is_from_table = listing.parts.contains_key(name) && !listing.columns.is_empty();
        Ok(is_from_table.then_some(listing.columns))
    }

    /// The unchanged files of the split in `folder`, if there is one.
    ///
    /// Fails if a part was edited. Deleting that part would lose the edits, and keeping it would
    /// leave rows that overlap the new parts.
    pub fn own_files(folder: &Path) -> Result<FileSet, FormatError> {
        let path = folder.join(Self::FILE);
        if !has_format(&path, Self::FORMAT) {
            return Ok(FileSet::new());
        }
        let listing = Self::load(&path)?;
        let mut files = FileSet::from([Self::FILE.into()]);
        let named_files = listing.images.iter().chain(&listing.questions);
        for (file, listed_hash) in listing.parts.iter().chain(named_files) {
            let path = folder.join(file);
            if !path.is_file() {
                continue;
            }
            if sha256_files(&[&path])? == *listed_hash {
                files.insert(file.clone());
            } else if listing.parts.contains_key(file) {
                return Err(FormatError::ForeignFile { path });
            }
        }
        Ok(files)
    }
}
