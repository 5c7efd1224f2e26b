//! Models from the Hugging Face hub, through its standard cache.

mod resume;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use fulmen_formats::Manifest;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use crate::license::is_legal_text;
use crate::vision::is_mmproj;
use crate::{EngineError, Fetch, Progress, Source};

/// Small files that a model is read or exported with.
const SUPPORTING_ENDINGS: [&str; 4] = [".json", ".jinja", "merges.txt", "README.md"];
const LISTING_TIMEOUT_SECONDS: u64 = 20;

type Remote = HFRepositorySync<RepoTypeModel>;

/// `owner/name[@revision][:TAG]`
#[derive(Debug, PartialEq)]
pub(crate) struct HubId<'a> {
    owner: &'a str,
    name: &'a str,
    revision: Option<&'a str>,
    tag: Option<&'a str>,
}

/// Whether `path` is in the hub's cache, this one or any other, or is a link into it.
pub fn is_in_hub_cache(path: &Path) -> bool {
    let cache = hf_hub::resolve_cache_dir().canonicalize().ok();
    let is_repository = |folder: &Path| {
        folder
            .file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with("models--"))
            && folder.join("snapshots").is_dir()
    };
    let resolved = [Some(path), path.parent()]
        .into_iter()
        .flatten()
        .filter_map(|path| path.canonicalize().ok());
    Vec::from_iter(resolved)
        .iter()
        .flat_map(|path| path.ancestors())
        .any(|folder| Some(folder) == cache.as_deref() || is_repository(folder))
}

fn is_plain_name(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl<'a> HubId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let split = |text: &'a str, at| {
            text.split_once(at)
                .map_or((text, None), |(head, tail)| (head, Some(tail)))
        };
        let (rest, tag) = split(text, ':');
        let (repository, revision) = split(rest, '@');
        let (owner, name) = repository.split_once('/')?;
        let mut parts = [owner, name]
            .into_iter()
            .chain(tag)
            .chain(revision.into_iter().flat_map(|r| r.split('/')));
        (parts.all(is_plain_name) && !name.ends_with(".gguf")).then_some(Self {
            owner,
            name,
            revision,
            tag,
        })
    }

    /// Downloads what the cache lacks. Offline, or if the hub cannot be reached, the cache alone is used.
    pub fn fetch(
        &self,
        default_revision: Option<&str>,
        fetch: Fetch,
    ) -> Result<Source, EngineError> {
        let repository = format!("{}/{}", self.owner, self.name);
        let revision = self.revision.or(default_revision).unwrap_or("main");
        let offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
        let listed = match offline {
            true => {
                Err("HF_HUB_OFFLINE is set and the model is not in the cache; unset it, or pass a folder"
                    .into())
            }
            false => self.list(revision),
        };
        let found = match listed {
            Ok((remote, files)) => self
                .choose(files, fetch)
                .and_then(|files| self.download(&remote, revision, files)),
            Err(reason) => self.cached(revision, fetch).ok_or(reason),
        };
        let (snapshot, files) = found.map_err(|reason| EngineError::Hub {
            id: repository.clone(),
            reason,
        })?;
        Ok(Source {
            revision: snapshot
                .file_name()
                .map(|commit| commit.to_string_lossy().into()),
            path: if files[0].ends_with(".gguf") {
                snapshot.join(&files[0])
            } else {
                snapshot
            },
            reference: self
                .tag
                .map_or(repository.clone(), |tag| format!("{repository}:{tag}")),
            name: repository,
        })
    }

    /// The repository's files. The client has no timeout of its own, so it asks from another thread.
    fn list(&self, revision: &str) -> Result<(Remote, Vec<String>), String> {
        let client = HFClient::builder()
            .retry_max_attempts(2)
            .build_sync()
            .map_err(explain)?;
        let (remote, revision) = (client.model(self.owner, self.name), revision.to_owned());
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            drop(
                sender.send(
                    remote
                        .info()
                        .revision(revision)
                        .send()
                        .map(|info| (remote, info)),
                ),
            )
        });
        let seconds = env::var("HF_HUB_ETAG_TIMEOUT")
            .ok()
            .and_then(|text| text.parse().ok());
        let seconds = seconds.unwrap_or(LISTING_TIMEOUT_SECONDS);
        let answer = receiver.recv_timeout(Duration::from_secs(seconds));
        let (remote, info) = answer
            .map_err(|_| unreachable_hub(format!("no answer in {seconds} s")))?
            .map_err(explain)?;
        Ok((
            remote,
            info.siblings
                .into_iter()
                .flatten()
                .map(|sibling| sibling.rfilename)
                .collect(),
        ))
    }

    fn cache_folder(&self) -> PathBuf {
        hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.owner, self.name))
    }

    /// The snapshot's folder, and the files that were fetched into it.
    fn download(
        &self,
        remote: &Remote,
        revision: &str,
        files: Vec<String>,
    ) -> Result<(PathBuf, Vec<String>), String> {
        let (repository, mut snapshot) = (format!("{}/{}", self.owner, self.name), PathBuf::new());
        for file in &files {
            if file.ends_with(".safetensors") || file.ends_with(".gguf") {
                let blobs = self.cache_folder().join("blobs");
                // The library's caller may be on an async runtime's thread, which the blocking client refuses.
                std::thread::scope(|scope| {
                    scope
                        .spawn(|| resume::fetch_blob(&repository, revision, file, &blobs))
                        .join()
                })
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .map_err(|error| format!("{file}: {error}"))?;
            }
            let progress = DownloadProgress {
                file: file.clone(),
                bar: OnceLock::new(),
            };
            let request = remote
                .download_file()
                .filename(file)
                .revision(revision)
                .progress(progress);
            snapshot = request
                .send()
                .map_err(explain)?
                .parent()
                .map(Path::to_owned)
                .unwrap_or_default();
        }
        Ok((snapshot, files))
    }

    fn cached(&self, revision: &str, fetch: Fetch) -> Option<(PathBuf, Vec<String>)> {
        let repository = self.cache_folder();
        let commit =
            fs::read_to_string(repository.join("refs").join(revision)).unwrap_or(revision.into());
        let snapshot = repository.join("snapshots").join(commit.trim());
        let names = fs::read_dir(&snapshot)
            .ok()?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Some((snapshot, self.choose(names.collect(), fetch).ok()?))
    }

    /// One GGUF file with its vision tower, or a checkpoint's files with the weights last. A download that was interrupted
    /// then never looks like a whole model that lacks its calibration.
    fn choose(&self, mut files: Vec<String>, fetch: Fetch) -> Result<Vec<String>, String> {
        files.retain(|file| is_plain_name(file));
        files.sort();
        let with = |is_wanted: &dyn Fn(&str) -> bool| {
            Vec::from_iter(files.iter().filter(|f| is_wanted(f)).cloned())
        };
        let weights = with(&|file| {
            file.ends_with(".safetensors")
                && (file.starts_with("model") || file.starts_with("adapter_model"))
        });
        let supporting = with(&|file| {
            SUPPORTING_ENDINGS.iter().any(|end| file.ends_with(end)) || is_legal_text(file)
        });
        if fetch == Fetch::NoWeights {
            let has_config =
                self.tag.is_none() && supporting.iter().any(|file| file.ends_with("config.json"));
            return if has_config {
                Ok(supporting)
            } else {
                Err("it has no config.json; name the checkpoint's repository".into())
            };
        }
        if self.tag.is_none() && !weights.is_empty() {
            return Ok([supporting, weights].concat());
        }
        let models = with(&|file| file.ends_with(".gguf") && !is_mmproj(file));
        let towers = with(&|file| is_mmproj(file) && fetch == Fetch::Everything);
        let tower = towers
            .into_iter()
            .min_by_key(|file| !file.to_lowercase().ends_with("-f16.gguf"));
        let tag = self.tag.unwrap_or("Q8_0");
        let has_tag = |file: &&String| {
            ['-', '.'].iter().any(|joint| {
                file.to_lowercase()
                    .ends_with(&format!("{joint}{}.gguf", tag.to_lowercase()))
            })
        };
        // The shortest, so that `Q8_0` does not pick `stock-Q8_0`.
        match models.iter().filter(has_tag).min_by_key(|file| file.len()) {
            // The manifest has the file's self-checks.
            Some(file) => Ok([
                vec![file.clone()],
                with(&|file| file == Manifest::FILE),
                Vec::from_iter(tower),
            ]
            .concat()),
            None if models.is_empty() && self.tag.is_some() => {
                Err(format!("it has no GGUF files; leave out :{tag}"))
            }
            None if models.is_empty() => Err("it has no safetensors or GGUF weights".into()),
            None => Err(format!(
                "no file has the tag {tag}; its files are {}",
                models.join(", ")
            )),
        }
    }
}

fn unreachable_hub(cause: impl Display) -> String {
    format!(
        "the hub cannot be reached ({cause}); check the network and HF_ENDPOINT, or pass a folder"
    )
}

fn explain(error: HFError) -> String {
    match error {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            "it does not exist, or is private or gated; check the id and HF_TOKEN".into()
        }
        HFError::RevisionNotFound { revision, .. } => format!("it has no revision {revision}"),
        HFError::Request { source, .. } => {
            let first: &dyn std::error::Error = &source;
            unreachable_hub(
                std::iter::successors(Some(first), |error| error.source())
                    .last()
                    .unwrap_or(first),
            )
        }
        other => other.to_string(),
    }
}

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
            .reach(done);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_told_from_paths() {
        let full = HubId {
            owner: "a",
            name: "b-1.5",
            revision: Some("refs/pr/2"),
            tag: Some("Q8_0"),
        };
        assert_eq!(HubId::parse("a/b-1.5@refs/pr/2:Q8_0"), Some(full));
        for path in [
            "a", "./a", "../a", "/a", "a/b/c", "a/b.gguf", "a/b@../c", "a/b:", "a/",
        ] {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
    }

    #[test]
    fn only_the_needed_files_are_chosen() {
        let choose = |id, files: &[&str]| {
            HubId::parse(id).unwrap().choose(
                files.iter().map(|f| f.to_string()).collect(),
                Fetch::Everything,
            )
        };
        let ggufs = [
            "m-stock-Q8_0.gguf",
            "m-Q8_0.gguf",
            "m-BF16.gguf",
            "mmproj-m-BF16.gguf",
            "mmproj-m-F16.gguf",
        ];
        assert_eq!(
            choose("a/b", &ggufs).unwrap(),
            ["m-Q8_0.gguf", "mmproj-m-F16.gguf"]
        );
        assert_eq!(
            choose("a/b:stock-q8_0", &ggufs).unwrap()[0],
            "m-stock-Q8_0.gguf"
        );
        assert!(
            choose("a/b:F16", &ggufs)
                .unwrap_err()
                .contains("m-BF16.gguf")
        );
        let folder = [
            "model.safetensors",
            "onnx/config.json",
            "tokenizer.json",
            "adapter/adapter_model.safetensors",
        ];
        assert_eq!(
            choose("a/b", &folder).unwrap(),
            ["tokenizer.json", "model.safetensors"]
        );
    }
}
