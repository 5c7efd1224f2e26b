//! Reads the start of a GGUF file whose rest has not arrived yet.

use std::path::Path;

use super::header::HeaderReader;
use super::reader::Gguf;
use super::value::Metadata;
use crate::error::FormatError;
use crate::mapping::SharedBytes;

/// Checks as much of the header as the file at `path` holds, and returns its keys if they are all
/// there. Errors call the file `name`.
pub fn read_start(path: &Path, name: &Path) -> Result<Option<Metadata>, FormatError> {
    SharedBytes::map_and_parse(path, |bytes| match Gguf::parse(name, bytes.clone()) {
        Ok(gguf) => Ok(Some(gguf.metadata)),
        Err(FormatError::CutOff { .. }) => {
            let section = HeaderReader::new(name, &bytes).read_metadata_section();
            Ok(section.ok().map(|section| section.metadata))
        }
        Err(error) => Err(error),
    })
}
