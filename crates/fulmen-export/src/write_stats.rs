//! Counts what is written: bytes for a progress bar, and tensors by type for the manifest.

use std::collections::BTreeMap;
use std::io::{self, Write};

use fulmen_formats::TensorHeader;
use fulmen_loader::Progress;
use fulmen_models::KeptUpdate;

/// The tensors that were written to a file or a folder.
#[derive(Default)]
pub struct WrittenTensors {
    pub headers: Vec<TensorHeader>,
    /// How much of the adapter's update they keep.
    pub kept_update: KeptUpdate,
}

/// How many tensors there are of each type, by the type's name.
pub fn count_tensor_types(headers: &[TensorHeader]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for header in headers {
        *counts.entry(header.encoding.to_string()).or_default() += 1;
    }
    counts
}

/// A progress bar for writing the tensors of `headers` to a file.
pub fn progress_bar(file_name: &str, headers: &[TensorHeader]) -> Progress {
    let total_bytes = headers.iter().map(|header| header.byte_len() as u64).sum();
    Progress::bytes(&format!("writing {file_name}"), total_bytes)
}

/// A writer that advances a progress bar by the bytes that it writes.
pub struct ProgressWriter<'a> {
    pub inner: &'a mut dyn Write,
    pub progress: &'a Progress,
}

impl Write for ProgressWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.progress.advance(written);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
