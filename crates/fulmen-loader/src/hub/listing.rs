//! The list of a commit's files, with the size and hash of each.
//!
//! The hub keeps large files in Git LFS, which knows them by their SHA-256. It knows the others by
//! their Git hash. A *Xet hash* names a large file in the hub's newer storage.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use fulmen_formats::{FormatError, IoContext, sha256_files};
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};
use walkdir::WalkDir;

const GIT_HASH_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// A commit's files, by their paths in the repository.
pub type Listing = BTreeMap<String, ListedFile>;

/// One file of a listing, with the keys under which `huggingface_hub` stores it.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct ListedFile {
    pub size: u64,
    /// The Git hash. For a file in Git LFS, this is the hash of its pointer.
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl ListedFile {
    /// The hash of the file's content, which is also its blob's name. To a user without access, the
    /// hub shows asterisks in place of the hashes of a gated repository's large files.
    pub fn hash(&self) -> Option<&str> {
        match &self.lfs_sha256 {
            Some(sha256) => is_hex(sha256, SHA256_DIGITS).then_some(sha256.as_str()),
            None => is_git_hash(&self.blob_id).then_some(self.blob_id.as_str()),
        }
    }

    /// Whether the hub withheld any of the file's hashes.
    pub fn is_redacted(&self) -> bool {
        let xet_hash = self.xet_hash.as_deref();
        self.hash().is_none() || xet_hash.is_some_and(|hash| !is_hex(hash, SHA256_DIGITS))
    }

    /// Hashes the file at `path` in the way that [`hash`](Self::hash) was computed.
    pub fn hash_of(&self, path: &Path) -> Result<String, FormatError> {
        match self.lfs_sha256 {
            Some(_) => sha256_files(&[path]),
            None => git_hash(path).reading(path),
        }
    }
}

/// The files that are in `folder`, without their hashes.
pub fn of_folder(folder: &Path) -> Listing {
    let mut listing = Listing::new();
    for entry in WalkDir::new(folder).into_iter().flatten() {
        // Unlike the entry's own metadata, this follows the link to the blob.
        if let Ok(metadata) = entry.path().metadata()
            && metadata.is_file()
            && let Ok(path) = entry.path().strip_prefix(folder)
        {
            let file = ListedFile {
                size: metadata.len(),
                ..Default::default()
            };
            listing.insert(path.to_string_lossy().replace('\\', "/"), file);
        }
    }
    listing
}

/// Whether `text` is the whole hash of a commit or of a file in Git.
pub fn is_git_hash(text: &str) -> bool {
    is_hex(text, GIT_HASH_DIGITS)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
}

/// What `git hash-object` prints for the file at `path`.
fn git_hash(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hasher = Sha1::new();
    hasher.update(format!("blob {}\0", file.metadata()?.len()));
    let mut buffer = [0; 1 << 14];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            count => hasher.update(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_has_the_hash_that_git_gives_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "hello\n").unwrap();
        // From `echo hello | git hash-object --stdin`.
        let expected = "ce013625030ba8dba906f756967f9e9ca394464a";
        assert_eq!(git_hash(file.path()).unwrap(), expected);
    }
}
