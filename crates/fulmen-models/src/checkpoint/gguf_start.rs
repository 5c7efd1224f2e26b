//! Checks the start of a GGUF file, so that a download can stop before the weights.

use std::path::Path;

use fulmen_formats::{FormatError, gguf};

use super::weights::Checkpoint;
use crate::architectures::Architecture;
use crate::config::GGUF_ARCHITECTURE_KEY;

impl Checkpoint {
    /// Fails if the unfinished GGUF file at `path` has an architecture or a tensor type that is not
    /// supported. Errors call the file `name`.
    pub fn check_gguf_start(path: &Path, name: &Path) -> Result<(), FormatError> {
        // Of a model in several files, only the first names the architecture.
        if let Some(metadata) = gguf::read_start(path, name)?
            && let Ok(found) = metadata.get::<String>(GGUF_ARCHITECTURE_KEY)
        {
            Architecture::of_gguf_name(GGUF_ARCHITECTURE_KEY, &found)
                .map_err(|error| FormatError::invalid(name, error))?;
        }
        Ok(())
    }
}
