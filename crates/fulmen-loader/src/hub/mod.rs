//! Fetches models from the Hugging Face hub, through its standard cache.
//!
//! A *tag*, such as `Q8_0`, is the end of a GGUF file's name, and selects that file. A *blob* is a
//! file's content in the cache, and a *snapshot* is the folder of links to the blobs of one commit.

mod error;
mod resume;

use std::path::{Path, PathBuf};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use fulmen_formats::Manifest;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFRepositorySync, RepoTypeModel};

pub use error::HubError;

use crate::file_names::{is_legal_text, is_mmproj};
use crate::progress::Progress;

/// The name endings of the small files that a model is run or exported with.
const SUPPORTING_ENDINGS: [&str; 4] = [".json", ".jinja", "merges.txt", "README.md"];
/// How long to wait for a repository's list of files, unless `HF_HUB_ETAG_TIMEOUT` is set.
const LISTING_TIMEOUT_SECONDS: u64 = 20;
/// The GGUF file to take if the id has no tag.
const DEFAULT_TAG: &str = "Q8_0";

type HubRepository = HFRepositorySync<RepoTypeModel>;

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

/// A model's id on the hub: `owner/name[@revision][:TAG]`. The tag selects a GGUF file.
#[derive(Debug, PartialEq)]
pub(crate) struct HubId<'a> {
    owner: &'a str,
    name: &'a str,
    revision: Option<&'a str>,
    tag: Option<&'a str>,
}

/// The cached files of one commit of a repository.
pub(crate) struct HubSnapshot {
    folder: PathBuf,
    /// The files that were asked for. A GGUF model comes first.
    files: Vec<String>,
}

impl HubSnapshot {
    /// The GGUF file, or the folder of a checkpoint.
    pub fn model_path(&self) -> PathBuf {
        if self.files[0].ends_with(".gguf") {
            self.folder.join(&self.files[0])
        } else {
            self.folder.clone()
        }
    }

    /// The commit's hash, after which the cache names the folder.
    pub fn commit(&self) -> Option<String> {
        self.folder
            .file_name()
            .map(|commit| commit.to_string_lossy().into())
    }
}

/// Whether `path` is in a hub cache, the configured one or any other, or is a link into one.
pub fn is_in_hub_cache(path: &Path) -> bool {
    let cache = hf_hub::resolve_cache_dir().canonicalize().ok();
    let is_cache_folder = |folder: &Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let is_repository = name.starts_with("models--") && folder.join("snapshots").is_dir();
        is_repository || Some(folder) == cache.as_deref()
    };
    let is_inside = |path: &Path| {
        path.canonicalize()
            .is_ok_and(|resolved| resolved.ancestors().any(is_cache_folder))
    };
    is_inside(path) || path.parent().is_some_and(is_inside)
}

/// Whether `part` is safe to use as one component of a path or URL.
fn is_plain_name(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Splits `text` into what comes before `separator`, and what comes after it if it is there.
fn split_suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((head, suffix)) => (head, Some(suffix)),
        None => (text, None),
    }
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

impl<'a> HubId<'a> {
    /// Returns `None` for text that is no hub id, such as a path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, tag) = split_suffix(text, ':');
        let (repository, revision) = split_suffix(rest, '@');
        let (owner, name) = repository.split_once('/')?;
        let is_valid = is_plain_name(owner)
            && is_plain_name(name)
            && !name.ends_with(".gguf")
            && tag.is_none_or(is_plain_name)
            && revision.is_none_or(|revision| revision.split('/').all(is_plain_name));
        is_valid.then_some(Self {
            owner,
            name,
            revision,
            tag,
        })
    }

    /// `owner/name`
    pub fn repository(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    /// `owner/name[:TAG]`
    pub fn without_revision(&self) -> String {
        match self.tag {
            Some(tag) => format!("{}:{tag}", self.repository()),
            None => self.repository(),
        }
    }

    /// Downloads the files that the cache lacks. Offline, or if the repository cannot be listed,
    /// the cache alone is used.
    pub fn fetch(
        &self,
        default_revision: Option<&str>,
        scope: FetchScope,
    ) -> Result<HubSnapshot, HubError> {
        let revision = self.revision.or(default_revision).unwrap_or("main");
        let listing = if is_offline() {
            Err(HubError::Offline)
        } else {
            self.list_files(revision)
        };
        match listing {
            Ok((remote, files)) => {
                let files = self.choose_files(files, scope)?;
                self.download(&remote, revision, files)
            }
            Err(error) => self.cached_snapshot(revision, scope).ok_or(error),
        }
    }

    /// Lists the repository's files. The client has no timeout of its own, so the request is made
    /// on another thread.
    fn list_files(&self, revision: &str) -> Result<(HubRepository, Vec<String>), HubError> {
        let client = HFClient::builder().retry_max_attempts(2).build_sync()?;
        let remote = client.model(self.owner, self.name);
        let revision = revision.to_owned();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let info = remote.info().revision(revision).send();
            // Sending fails only after the timeout, when nobody needs the answer.
            let _ = sender.send((remote, info));
        });
        let seconds = env::var("HF_HUB_ETAG_TIMEOUT")
            .ok()
            .and_then(|text| text.parse().ok())
            .unwrap_or(LISTING_TIMEOUT_SECONDS);
        let (remote, info) = receiver
            .recv_timeout(Duration::from_secs(seconds))
            .map_err(|_| HubError::Timeout { seconds })?;
        let siblings = info?.siblings.unwrap_or_default();
        let files = siblings
            .into_iter()
            .map(|sibling| sibling.rfilename)
            .collect();
        Ok((remote, files))
    }

    fn cache_folder(&self) -> PathBuf {
        hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.owner, self.name))
    }

    fn download(
        &self,
        remote: &HubRepository,
        revision: &str,
        files: Vec<String>,
    ) -> Result<HubSnapshot, HubError> {
        let repository = self.repository();
        let mut folder = PathBuf::new();
        for file in &files {
            if file.ends_with(".safetensors") || file.ends_with(".gguf") {
                let blobs = self.cache_folder().join("blobs");
                // The library's caller may be on a thread of an async runtime, where the blocking
                // HTTP client refuses to run.
                let joined = thread::scope(|scope| {
                    scope
                        .spawn(|| resume::fetch_blob(&repository, revision, file, &blobs))
                        .join()
                });
                joined
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    .map_err(|cause| HubError::Download {
                        file: file.clone(),
                        cause,
                    })?;
            }
            // For a blob that is already in the cache, the client only links it into the snapshot.
            let progress = DownloadProgress {
                file: file.clone(),
                bar: OnceLock::new(),
            };
            let path = remote
                .download_file()
                .filename(file)
                .revision(revision)
                .progress(progress)
                .send()?;
            folder = path.parent().map(Path::to_owned).unwrap_or_default();
        }
        Ok(HubSnapshot { folder, files })
    }

    /// The snapshot of `revision`, if the cache has the files that are needed.
    fn cached_snapshot(&self, revision: &str, scope: FetchScope) -> Option<HubSnapshot> {
        let repository = self.cache_folder();
        // A revision that is no branch or tag in `refs` is itself a commit.
        let commit =
            fs::read_to_string(repository.join("refs").join(revision)).unwrap_or(revision.into());
        let folder = repository.join("snapshots").join(commit.trim());
        let cached_files = fs::read_dir(&folder)
            .ok()?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        let files = self.choose_files(cached_files, scope).ok()?;
        Some(HubSnapshot { folder, files })
    }

    /// Chooses the files to download, in order: a checkpoint's, or one GGUF model's.
    fn choose_files(
        &self,
        mut files: Vec<String>,
        scope: FetchScope,
    ) -> Result<Vec<String>, HubError> {
        // This also drops the files in subfolders, whose names have a slash.
        files.retain(|file| is_plain_name(file));
        files.sort();
        let weights = files_where(&files, |file| {
            file.ends_with(".safetensors")
                && (file.starts_with("model") || file.starts_with("adapter_model"))
        });
        let supporting = files_where(&files, |file| {
            SUPPORTING_ENDINGS
                .iter()
                .any(|ending| file.ends_with(ending))
                || is_legal_text(file)
        });
        if scope == FetchScope::NoWeights {
            let has_config = supporting.iter().any(|file| file.ends_with("config.json"));
            if self.tag.is_some() || !has_config {
                return Err(HubError::NoConfig);
            }
            return Ok(supporting);
        }
        if self.tag.is_none() && !weights.is_empty() {
            // The weights come last, so that an interrupted download never looks like a whole model
            // that has no calibration.
            return Ok([supporting, weights].concat());
        }
        self.choose_gguf_files(&files, scope)
    }

    /// Chooses the GGUF file with this id's tag, the manifest and a vision tower.
    fn choose_gguf_files(
        &self,
        files: &[String],
        scope: FetchScope,
    ) -> Result<Vec<String>, HubError> {
        let models = files_where(files, |file| file.ends_with(".gguf") && !is_mmproj(file));
        if models.is_empty() {
            return Err(match self.tag {
                Some(tag) => HubError::TagWithoutGguf { tag: tag.into() },
                None => HubError::NoWeights,
            });
        }
        let tag = self.tag.unwrap_or(DEFAULT_TAG);
        let endings = ['-', '.'].map(|separator| format!("{separator}{}.gguf", tag.to_lowercase()));
        let tagged = files_where(&models, |file| {
            endings
                .iter()
                .any(|ending| file.to_lowercase().ends_with(ending))
        });
        // The shortest name wins, so that `Q8_0` does not select `stock-Q8_0`, a copy of the model
        // that lacks the metadata for answering questions.
        let Some(model) = tagged.into_iter().min_by_key(String::len) else {
            return Err(HubError::UnknownTag {
                tag: tag.into(),
                files: models,
            });
        };

        let mut chosen = vec![model];
        // The manifest has the model's self-checks: requests with their expected answers.
        chosen.extend(files_where(files, |file| file == Manifest::FILE));
        if scope == FetchScope::Everything {
            let towers = files_where(files, is_mmproj);
            let f16_tower = towers
                .iter()
                .find(|file| file.to_lowercase().ends_with("-f16.gguf"));
            if let Some(tower) = f16_tower.or(towers.first()) {
                chosen.push(tower.clone());
            }
        }
        Ok(chosen)
    }
}

fn files_where(files: &[String], predicate: impl Fn(&str) -> bool) -> Vec<String> {
    files
        .iter()
        .filter(|file| predicate(file))
        .cloned()
        .collect()
}

/// Shows the hub client's progress on one file. The bar appears with the first bytes.
struct DownloadProgress {
    file: String,
    bar: OnceLock<Progress>,
}

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        self.bar
            .get_or_init(|| Progress::bytes(&format!("downloading {}", self.file), total))
            .set_position(done);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GGUF_FILES: [&str; 5] = [
        "m-stock-Q8_0.gguf",
        "m-Q8_0.gguf",
        "m-BF16.gguf",
        "mmproj-m-BF16.gguf",
        "mmproj-m-F16.gguf",
    ];

    fn choose(id: &str, files: &[&str]) -> Result<Vec<String>, HubError> {
        let files = files.iter().map(|file| file.to_string()).collect();
        HubId::parse(id)
            .unwrap()
            .choose_files(files, FetchScope::Everything)
    }

    #[test]
    fn an_id_may_have_a_revision_and_a_tag() {
        let expected = HubId {
            owner: "a",
            name: "b-1.5",
            revision: Some("refs/pr/2"),
            tag: Some("Q8_0"),
        };
        assert_eq!(HubId::parse("a/b-1.5@refs/pr/2:Q8_0"), Some(expected));
    }

    #[test]
    fn a_path_is_not_an_id() {
        for path in [
            "a", "./a", "../a", "/a", "a/b/c", "a/b.gguf", "a/b@../c", "a/b:", "a/",
        ] {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
    }

    #[test]
    fn the_default_gguf_is_q8_0_with_the_f16_tower() {
        assert_eq!(
            choose("a/b", &GGUF_FILES).unwrap(),
            ["m-Q8_0.gguf", "mmproj-m-F16.gguf"]
        );
    }

    #[test]
    fn a_tag_selects_a_file_whatever_its_case() {
        assert_eq!(
            choose("a/b:stock-q8_0", &GGUF_FILES).unwrap()[0],
            "m-stock-Q8_0.gguf"
        );
    }

    #[test]
    fn the_error_for_an_unknown_tag_lists_the_files() {
        // `F16` is only part of the tag `BF16`, and an `mmproj` file is not a model.
        let error = choose("a/b:F16", &GGUF_FILES).unwrap_err();
        assert!(error.to_string().contains("m-BF16.gguf"));
    }

    #[test]
    fn a_checkpoint_is_fetched_without_its_subfolders() {
        let files = [
            "model.safetensors",
            "onnx/config.json",
            "tokenizer.json",
            "adapter/adapter_model.safetensors",
        ];
        assert_eq!(
            choose("a/b", &files).unwrap(),
            ["tokenizer.json", "model.safetensors"]
        );
    }
}
