//! One repository's folder in the cache, in the layout of `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH              a file's content
//! models--OWNER--NAME/blobs/HASH.incomplete   the start of it
//! models--OWNER--NAME/snapshots/COMMIT/PATH   a link to a blob
//! models--OWNER--NAME/trees/COMMIT.json       the commit's listing
//! models--OWNER--NAME/refs/REVISION           the commit of a branch or tag
//! .locks/models--OWNER--NAME/HASH.lock        held while a blob is written or linked
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, IoContext, text, write_atomically};
use serde::{Deserialize, Serialize};

use super::id::HubId;
use super::listing::{ListedFile, Listing, is_git_hash};
use super::settings;

const REPOSITORY_PREFIX: &str = "models--";
const SNAPSHOTS: &str = "snapshots";
const BLOBS: &str = "blobs";
const LISTING_VERSION: u64 = 1;

/// The content of `trees/COMMIT.json`.
#[derive(Deserialize, Serialize)]
struct StoredListing<Files> {
    format_version: u64,
    files: Files,
}

/// Whether `path` is in a hub cache, the configured one or any other, or is a link into one.
pub fn is_in_hub_cache(path: &Path) -> bool {
    let cache = settings::cache_folder().canonicalize().ok();
    let is_cache_folder = |folder: &Path| is_repository(folder) || Some(folder) == cache.as_deref();
    let is_inside = |path: &Path| {
        path.canonicalize()
            .is_ok_and(|resolved| resolved.ancestors().any(is_cache_folder))
    };
    is_inside(path) || path.parent().is_some_and(is_inside)
}

/// The top folder of the snapshot that `path` is in, if it is in one.
pub(crate) fn snapshot_root(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| {
        folder.parent().is_some_and(|snapshots| {
            snapshots.ends_with(SNAPSHOTS) && snapshots.parent().is_some_and(is_repository)
        })
    })
}

fn is_repository(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(REPOSITORY_PREFIX) && folder.join(SNAPSHOTS).is_dir()
}

/// Where one repository's files are cached. Its folders need not exist.
pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub fn of(id: &HubId) -> Self {
        let cache = settings::cache_folder();
        let name = format!("{REPOSITORY_PREFIX}{}--{}", id.owner, id.name);
        Self {
            folder: cache.join(&name),
            locks: cache.join(".locks").join(name),
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join(SNAPSHOTS).join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join(BLOBS).join(hash)
    }

    /// The commit that `revision` had when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_git_hash(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.revision_file(revision)).ok()?;
        let commit = text.trim();
        is_git_hash(commit).then(|| commit.into())
    }

    pub fn write_revision(&self, revision: &str, commit: &str) -> Result<(), FormatError> {
        // Python's client would take a line feed for a part of the commit.
        write_atomically(&self.revision_file(revision), |out| write!(out, "{commit}"))
    }

    fn revision_file(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The stored listing of `commit`, unless it is absent, damaged or of another version.
    pub fn read_listing(&self, commit: &str) -> Option<Listing> {
        let stored: StoredListing<Listing> = text::read_json(&self.listing_file(commit)).ok()?;
        let is_redacted = stored.files.values().any(ListedFile::is_redacted);
        (stored.format_version == LISTING_VERSION && !is_redacted).then_some(stored.files)
    }

    /// Stores the listing of `commit`. A redacted one is left out, as it would outlast the user's
    /// lack of access.
    pub fn write_listing(&self, commit: &str, listing: &Listing) -> Result<(), FormatError> {
        if listing.values().any(ListedFile::is_redacted) {
            return Ok(());
        }
        self.create()?;
        let stored = StoredListing {
            format_version: LISTING_VERSION,
            files: listing,
        };
        text::write_json(&self.listing_file(commit), &stored)
    }

    fn listing_file(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    /// Whether a client has downloaded into this repository. If not, its user put the files there.
    pub fn has_downloads(&self) -> bool {
        self.folder.join(BLOBS).exists()
    }

    /// Whether a client has asked for files of `commit` by guessing their names, as transformers
    /// does. Python's client records each wrong guess.
    pub fn has_guesses(&self, commit: &str) -> bool {
        self.folder.join(".no_exist").join(commit).exists()
    }

    fn create(&self) -> Result<(), FormatError> {
        // Python's client calls a repository without `snapshots` corrupted.
        for name in [SNAPSHOTS, BLOBS] {
            let folder = self.folder.join(name);
            fs::create_dir_all(&folder).writing(&folder)?;
        }
        Ok(())
    }

    /// Waits until no other process writes the blob `hash`, which is that of the file `name`. The
    /// lock lasts until the returned file is closed.
    pub fn lock(&self, hash: &str, name: &str) -> Result<File, FormatError> {
        self.create()?;
        fs::create_dir_all(&self.locks).writing(&self.locks)?;
        let path = self.locks.join(format!("{hash}.lock"));
        let file = File::options().create(true).append(true).open(&path);
        let file = file.writing(&path)?;
        // Any other error comes from a file system without locks. There, the check of the hash
        // catches two writers of one blob.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            tracing::info!("waiting for another download of {name}");
            file.lock().writing(&path)?;
        }
        Ok(file)
    }

    /// Makes the blob `hash` the file `name` of `commit`, in place of whatever is there.
    pub fn link(&self, commit: &str, name: &str, hash: &str) -> Result<(), FormatError> {
        let link = self.snapshot(commit).join(name);
        if let Some(folder) = link.parent() {
            fs::create_dir_all(folder).writing(folder)?;
        }
        if link.symlink_metadata().is_ok() {
            fs::remove_file(&link).writing(&link)?;
        }
        // The link is relative, so that the cache can be moved.
        let to_repository = "../".repeat(name.split('/').count() + 1);
        let target = Path::new(&to_repository).join(BLOBS).join(hash);
        let has_no_links = [ErrorKind::Unsupported, ErrorKind::PermissionDenied];
        match symlink(&target, &link) {
            // On a file system without links, the snapshot holds the content itself.
            Err(error) if has_no_links.contains(&error.kind()) => {
                fs::rename(self.blob(hash), &link)
            }
            outcome => outcome,
        }
        .writing(&link)
    }
}

#[cfg(unix)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_target: &Path, _link: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}
