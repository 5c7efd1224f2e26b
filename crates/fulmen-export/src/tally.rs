//! Counting what is written: bytes for a progress bar, and tensors by type.

use std::collections::BTreeMap;
use std::io::{self, Write};

use fulmen_engine::Progress;
use fulmen_formats::TensorHeader;

pub fn tensor_types<'a>(
    headers: impl IntoIterator<Item = &'a TensorHeader>,
) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    headers
        .into_iter()
        .for_each(|header| *counts.entry(header.encoding.to_string()).or_default() += 1);
    counts
}

pub fn progress(task: &str, headers: &[TensorHeader]) -> Progress {
    Progress::bytes(
        &format!("writing {task}"),
        headers.iter().map(|header| header.byte_len() as u64).sum(),
    )
}

/// A writer that moves a progress bar.
pub struct Tallied<'a>(pub &'a mut dyn Write, pub &'a Progress);

impl Write for Tallied<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .write(bytes)
            .inspect(|&written| self.1.advance(written))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
