//! The files of one commit, each of which is taken from the cache or else downloaded.

use std::path::{Path, PathBuf};

use fulmen_decision::{DecisionFile, ServeConfig};

use super::cache::RepositoryCache;
use super::client::HubClient;
use super::download::Download;
use super::error::HubError;
use super::id::is_inner_path;
use super::listing::{self, ListedFile, Listing};

/// A cached file up to this size is hashed at each use. Of a larger one, only the size is checked.
const MAX_REHASHED_BYTES: u64 = 1 << 20;

/// One commit of a repository.
pub struct Snapshot<'a> {
    pub commit: String,
    /// Whether `files` is the hub's listing. If not, it has only what the cache holds.
    pub is_listed: bool,
    files: Listing,
    cache: &'a RepositoryCache,
    /// Absent if only the cache may be used.
    client: Option<&'a HubClient<'a>>,
}

impl<'a> Snapshot<'a> {
    /// A snapshot that downloads what the cache lacks.
    pub fn online(
        cache: &'a RepositoryCache,
        commit: String,
        files: Listing,
        client: &'a HubClient<'a>,
    ) -> Self {
        Self {
            commit,
            is_listed: true,
            files,
            cache,
            client: Some(client),
        }
    }

    /// A snapshot that uses the cache alone.
    pub fn cached(cache: &'a RepositoryCache, commit: String) -> Self {
        let stored = cache.read_listing(&commit);
        Self {
            is_listed: stored.is_some(),
            files: stored.unwrap_or_else(|| listing::of_folder(&cache.snapshot(&commit))),
            commit,
            cache,
            client: None,
        }
    }

    /// The paths of the commit's files, in order, except any that would lead out of the cache.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.files.keys().map(String::as_str);
        names.filter(|name| is_inner_path(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.listed(name).is_some()
    }

    fn listed(&self, name: &str) -> Option<&ListedFile> {
        self.files.get(name).filter(|_| is_inner_path(name))
    }

    /// Where the file or folder `name` is on this machine once it has been fetched.
    pub fn path(&self, name: &str) -> PathBuf {
        let folder = self.cache.snapshot(&self.commit);
        match name.trim_end_matches('/') {
            "" => folder,
            name => folder.join(name),
        }
    }

    /// Fails if the cache may hold only some of the files of the model whose paths start with
    /// `prefix`. A model that lacked its `serve_config.json` would run, and answer wrongly.
    ///
    /// Older clients store no listing. They fetch either the whole repository, or the files that
    /// transformers knows, which include neither a model card nor a file of decision settings.
    pub fn check_whole(&self, prefix: &str) -> Result<(), HubError> {
        if self.is_listed || !self.cache.has_downloads() {
            return Ok(());
        }
        let has_settings = [DecisionFile::FILE, ServeConfig::FILE]
            .iter()
            .any(|file| self.has(&format!("{prefix}{file}")));
        let is_whole_download = self.has("README.md") && !self.cache.has_guesses(&self.commit);
        if has_settings || is_whole_download {
            return Ok(());
        }
        let folder = self.path(prefix);
        Err(HubError::MayBePartial { folder })
    }

    /// Fetches the files `names`, unless any of them is missing from the commit.
    pub fn fetch_all(&self, names: &[String]) -> Result<(), HubError> {
        if let Some(name) = names.iter().find(|name| !self.has(name)) {
            return Err(HubError::Missing { file: name.clone() });
        }
        names.iter().try_for_each(|name| self.fetch(name))
    }

    /// Puts the file `name` into the snapshot's folder. Nothing is written if it is there, so a
    /// read-only cache serves.
    pub fn fetch(&self, name: &str) -> Result<(), HubError> {
        let missing = || HubError::Missing { file: name.into() };
        let listed = self.listed(name).ok_or_else(missing)?;
        let path = self.path(name);
        if is_intact(&path, listed) {
            return Ok(());
        }
        let Some(hash) = listed.hash() else {
            // The hub withholds the hash from a user without access, and its refusal says why.
            let client = self.client.ok_or_else(missing)?;
            client.get_file(&self.commit, name, 0)?;
            return Err(HubError::NoHash { file: name.into() });
        };
        let blob = self.cache.blob(hash);
        if self.client.is_none() && !is_intact(&blob, listed) {
            return Err(missing());
        }

        let _lock = self.cache.lock(hash, name)?;
        // Another process may have fetched the file in the meantime.
        if !is_intact(&path, listed) && !is_intact(&blob, listed) {
            if path.exists() || blob.exists() {
                tracing::warn!("the cached {name} differs from the hub's, and is downloaded again");
            }
            let download = Download {
                client: self.client.ok_or_else(missing)?,
                commit: &self.commit,
                name,
                listed,
            };
            download.run(&blob)?;
        }
        if !is_intact(&path, listed) {
            self.cache.link(&self.commit, name, hash)?;
        }
        Ok(())
    }
}

/// Whether the file at `path` is the listed one. Other clients have stored the text of an HTTP
/// error under a file's hash, so a blob's name proves nothing.
fn is_intact(path: &Path, listed: &ListedFile) -> bool {
    let metadata = path.metadata();
    if !metadata.is_ok_and(|metadata| metadata.is_file() && metadata.len() == listed.size) {
        return false;
    }
    match listed.hash() {
        Some(hash) if listed.size <= MAX_REHASHED_BYTES => {
            listed.hash_of(path).is_ok_and(|found| found == hash)
        }
        _ => true,
    }
}
