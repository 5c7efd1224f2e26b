//! The new content of a file, held in memory until every file's edit is known.
//!
//! A *store* is a file that holds a model's calibration.

use std::fs;
use std::path::{Path, PathBuf};

use fulmen_decision::Calibration;
use fulmen_formats::gguf::{KeyEditor, Metadata};
use fulmen_formats::reversal::Reversal;
use fulmen_formats::{FormatError, IoContext, StagedFile};

use super::output::ApplyOutput;

/// A file's new content.
pub(super) enum FileEdit<'a> {
    Text {
        path: PathBuf,
        text: String,
    },
    /// The same tensors under new metadata.
    Gguf {
        path: &'a Path,
        editor: &'a KeyEditor,
        metadata: Metadata,
    },
}

impl FileEdit<'_> {
    pub fn path(&self) -> &Path {
        match self {
            Self::Text { path, .. } => path,
            Self::Gguf { path, .. } => path,
        }
    }

    /// The way back from the new content to the file's present one.
    pub fn reversal(&self) -> Result<Reversal, FormatError> {
        match self {
            Self::Text { path, text } if path.exists() => {
                let old = fs::read_to_string(path).reading(path)?;
                Ok(Reversal::of_text(Some(&old), text))
            }
            Self::Text { text, .. } => Ok(Reversal::of_text(None, text)),
            Self::Gguf {
                editor, metadata, ..
            } => Ok(editor.reversal(metadata)),
        }
    }

    /// Writes the new content, without replacing the file yet.
    pub fn stage(&self, output: &ApplyOutput) -> Result<StagedFile, FormatError> {
        output.stage(self.path(), |out| match self {
            Self::Text { text, .. } => out.write_all(text.as_bytes()),
            Self::Gguf {
                editor, metadata, ..
            } => editor.write(metadata, out),
        })
    }
}

/// The edits that write a calibration into one store.
pub(super) struct CalibrationUpdate<'a> {
    pub edits: Vec<FileEdit<'a>>,
    /// The calibration that the store has afterwards. This calibration lacks any value that the
    /// store's format has no place for.
    pub stored: Calibration,
}
