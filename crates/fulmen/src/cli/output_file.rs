//! A file that a flag such as `--out` names, claimed before the command's work starts.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_formats::{FileClaim, write_atomically};

use crate::cli::output;

pub struct OutputFile {
    path: PathBuf,
    claim: FileClaim,
}

impl OutputFile {
    /// Claims `path` for a file of `format`. Fails if it is one of the command's `inputs`.
    pub fn claim(path: &Path, format: &str, inputs: &[PathBuf]) -> Result<Self> {
        let claim = FileClaim::for_format(path, format, inputs)?;
        if claim.is_standard_output() {
            output::print_results_to_standard_error();
        }
        Ok(Self {
            path: path.into(),
            claim,
        })
    }

    /// Claims the file of a flag that may be absent.
    pub fn claim_optional(
        path: Option<&Path>,
        format: &str,
        inputs: &[PathBuf],
    ) -> Result<Option<Self>> {
        path.map(|path| Self::claim(path, format, inputs))
            .transpose()
    }

    /// Whether the output goes to a pipe or a device, beside which no file can be kept.
    pub fn is_stream(&self) -> bool {
        self.claim.is_stream()
    }

    /// The path to write to. Fails if another command has taken the file over.
    pub fn path(&self) -> Result<&Path> {
        self.claim.check_held()?;
        Ok(&self.path)
    }

    pub fn write(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        Ok(write_atomically(self.path()?, write)?)
    }
}
