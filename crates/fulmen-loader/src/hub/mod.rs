//! Fetches models from the Hugging Face hub, through the cache that `huggingface_hub` uses too.
//!
//! A revision is first resolved to a commit. That commit's *listing* gives the size and hash of
//! each file, and every file is fetched at that commit and checked against it. A *blob* is a file's
//! content in the cache, and a *snapshot* is the folder of links to the blobs of one commit.

mod cache;
mod client;
mod download;
mod error;
mod gguf_names;
mod id;
mod listing;
mod retries;
mod selection;
mod settings;
mod snapshot;

use std::path::PathBuf;
use std::{panic, thread};

pub use cache::is_in_hub_cache;
pub(crate) use cache::snapshot_root;
pub use error::HubError;
pub(crate) use id::HubId;

use cache::RepositoryCache;
use client::HubClient;
use retries::Patience;
use snapshot::Snapshot;

const DEFAULT_REVISION: &str = "main";

/// Which files of a hub model to download.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FetchScope {
    /// All that is needed to run the model.
    Everything,
    /// All but a GGUF file's vision tower.
    TextModel,
    /// Only the config, the tokenizer and other small files.
    NoWeights,
}

/// A model whose files are all in the cache.
pub(crate) struct CachedModel {
    /// The GGUF file, or the folder of a checkpoint or an adapter.
    pub path: PathBuf,
    pub commit: String,
}

/// Downloads the files of the model `id` that the cache lacks. `default_revision` is used if the id
/// names none.
pub(crate) fn fetch(
    id: &HubId,
    default_revision: Option<&str>,
    scope: FetchScope,
    ignored_keys: &[String],
) -> Result<CachedModel, HubError> {
    let revision = id.revision.or(default_revision).unwrap_or(DEFAULT_REVISION);
    // An adapter's config may name any revision, and it becomes a path in the cache.
    if !id::is_revision(revision) {
        return Err(HubError::InvalidRevision(revision.into()));
    }
    let fetch = Fetch {
        id,
        revision,
        scope,
        ignored_keys,
        cache: RepositoryCache::of(id),
    };
    // The library's caller may be on a thread of an async runtime, where the blocking HTTP client
    // refuses to run.
    let joined = thread::scope(|threads| threads.spawn(|| fetch.run()).join());
    joined.unwrap_or_else(|panic| panic::resume_unwind(panic))
}

/// The fetching of one model at one revision.
struct Fetch<'a> {
    id: &'a HubId<'a>,
    revision: &'a str,
    scope: FetchScope,
    ignored_keys: &'a [String],
    cache: RepositoryCache,
}

impl Fetch<'_> {
    fn run(&self) -> Result<CachedModel, HubError> {
        let cached = self.find_in_cache();
        if settings::is_offline() {
            return cached.map_err(|gap| HubError::Offline.with_cache_gap(gap));
        }
        let patience = match cached {
            Ok(_) => Patience::Brief,
            Err(_) => Patience::Full,
        };
        let client = HubClient::new(self.id)?;
        let snapshot = match self.pin(&client, patience) {
            Ok(snapshot) => snapshot,
            Err(error) => {
                return match cached {
                    Ok(model) => Ok(self.fall_back(model, &error)),
                    Err(gap) => Err(error.with_cache_gap(gap)),
                };
            }
        };
        match (self.download(&snapshot), cached) {
            // Trying again would not bring the new commit, so the earlier one is the best there is.
            (Err(error), Ok(model)) if error.bars_update() && model.commit != snapshot.commit => {
                Ok(self.fall_back(model, &error))
            }
            (outcome, _) => outcome,
        }
    }

    /// The model at the commit that the revision had when it was last fetched.
    fn find_in_cache(&self) -> Result<CachedModel, HubError> {
        let commit = self.cache.commit_of(self.revision);
        let commit = commit.ok_or(HubError::NotCached)?;
        let snapshot = Snapshot::cached(&self.cache, commit);
        if snapshot.names().next().is_none() {
            return Err(HubError::NotCached);
        }
        self.select(&snapshot)
    }

    /// Resolves the revision to a commit, and lists that commit's files.
    fn pin<'a>(
        &'a self,
        client: &'a HubClient,
        patience: Patience,
    ) -> Result<Snapshot<'a>, HubError> {
        let commit = if listing::is_git_hash(self.revision) {
            self.revision.to_owned()
        } else {
            client.resolve(self.revision, patience)?
        };
        let listing = match self.cache.read_listing(&commit) {
            Some(listing) => listing,
            None => {
                let listing = client.list(&commit, patience)?;
                // A read-only cache that has the files serves without the listing.
                let _ = self.cache.write_listing(&commit, &listing);
                listing
            }
        };
        Ok(Snapshot::online(&self.cache, commit, listing, client))
    }

    fn download(&self, snapshot: &Snapshot) -> Result<CachedModel, HubError> {
        let model = self.select(snapshot)?;
        // The revision moves last, and not for a config alone, so that offline use always finds the
        // last commit that was fetched whole.
        let should_move = match self.cache.commit_of(self.revision) {
            Some(commit) => commit != model.commit && self.scope != FetchScope::NoWeights,
            None => true,
        };
        if should_move {
            // A read-only cache keeps its revision, and the model is usable all the same.
            let _ = self.cache.write_revision(self.revision, &model.commit);
        }
        Ok(model)
    }

    fn select(&self, snapshot: &Snapshot) -> Result<CachedModel, HubError> {
        Ok(CachedModel {
            path: selection::fetch_model(snapshot, self.id, self.scope, self.ignored_keys)?,
            commit: snapshot.commit.clone(),
        })
    }

    fn fall_back(&self, model: CachedModel, error: &HubError) -> CachedModel {
        tracing::warn!(
            "using the cached commit {} of {}, because asking the hub failed: {error}",
            model.commit,
            self.id.repository()
        );
        model
    }
}
