//! SHA-256 of bytes and of files.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::{FormatError, IoContext};

const READ_BUFFER_BYTES: usize = 1 << 20;

/// The SHA-256 of `bytes`, in lower-case hex.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The SHA-256 of the files' contents joined in order, as `cat FILES | sha256sum` prints it.
pub fn sha256_files(paths: &[impl AsRef<Path>]) -> Result<String, FormatError> {
    sha256_files_and_bytes(paths, &[])
}

/// The SHA-256 of the files' contents joined in order, and followed by `bytes`.
pub fn sha256_files_and_bytes(
    paths: &[impl AsRef<Path>],
    bytes: &[u8],
) -> Result<String, FormatError> {
    let mut hasher = Sha256::new();
    for path in paths.iter().map(AsRef::as_ref) {
        let mut reader =
            BufReader::with_capacity(READ_BUFFER_BYTES, File::open(path).reading(path)?);
        loop {
            let chunk = reader.fill_buf().reading(path)?;
            if chunk.is_empty() {
                break;
            }
            hasher.update(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
    }
    hasher.update(bytes);
    Ok(hex::encode(hasher.finalize()))
}
