//! Downloads one file, small or large, into its blob. Only bytes with the listed size and hash
//! become a blob, and an interrupted download resumes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, IoContext};
use fulmen_models::Checkpoint;
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::CONTENT_RANGE;

use super::client::HubClient;
use super::error::{HubError, RequestError};
use super::listing::ListedFile;
use super::retries::{Patience, Retries};
use crate::Progress;
use crate::file_names::is_mmproj;

const BUFFER_BYTES: usize = 1 << 20;
/// This much of a GGUF file holds its header, even with Gemma 4's vocabulary, which takes 16 MB.
const GGUF_START_BYTES: u64 = 32 << 20;

/// The download of one file of a commit.
pub struct Download<'a> {
    pub client: &'a HubClient<'a>,
    pub commit: &'a str,
    pub name: &'a str,
    pub listed: &'a ListedFile,
}

impl Download<'_> {
    /// Writes the file to `blob`, whose lock the caller holds.
    pub fn run(&self, blob: &Path) -> Result<(), HubError> {
        let size = self.listed.size;
        let mut partial = PartialFile::open(blob, size)?;
        let progress = Progress::bytes(&format!("downloading {}", self.name), size);
        progress.start_at(partial.length as usize);

        if self.name.ends_with(".gguf") && !is_mmproj(self.name) && size > GGUF_START_BYTES {
            self.fill(&mut partial, GGUF_START_BYTES, &progress)?;
            if let Err(error) = Checkpoint::check_gguf_start(&partial.path, Path::new(self.name)) {
                partial.remove()?;
                return Err(HubError::Refused(error));
            }
        }
        self.fill(&mut partial, size, &progress)?;

        if Some(self.listed.hash_of(&partial.path)?.as_str()) != self.listed.hash() {
            partial.remove()?;
            let file = self.name.into();
            return Err(HubError::WrongHash { file });
        }
        partial.file.sync_all().writing(&partial.path)?;
        Ok(fs::rename(&partial.path, blob).writing(blob)?)
    }

    /// Brings `partial` to at least `end` bytes, retrying for as long as the attempts get further.
    fn fill(
        &self,
        partial: &mut PartialFile,
        end: u64,
        progress: &Progress,
    ) -> Result<(), HubError> {
        let mut retries = Retries::new(Patience::Full);
        let mut furthest = partial.length;
        while partial.length < end {
            let error = match self.receive(partial, end, progress) {
                Err(HubError::Request(error)) => error,
                outcome => return outcome,
            };
            if partial.length > furthest {
                furthest = partial.length;
                retries = Retries::new(Patience::Full);
            }
            let waited = retries.wait_after(error);
            waited.map_err(|cause| HubError::Download {
                file: self.name.into(),
                cause,
                kept_bytes: partial.length,
            })?;
        }
        Ok(())
    }

    /// Makes one request for what `partial` lacks up to `end`, and appends whatever arrives.
    fn receive(
        &self,
        partial: &mut PartialFile,
        end: u64,
        progress: &Progress,
    ) -> Result<(), HubError> {
        let response = self.client.get_file(self.commit, self.name, partial.length);
        let response = response?;
        let start = self.start_of(&response, partial.length)?;
        partial.truncate(start)?;

        let mut body = response.take(end - start);
        let mut buffer = vec![0; BUFFER_BYTES];
        while partial.length < end {
            let count = body.read(&mut buffer).map_err(RequestError::Broken)?;
            if count == 0 {
                // A body that ends in good order but too early is something other than the file.
                partial.truncate(start)?;
                return Err(RequestError::WrongSize.into());
            }
            partial.append(&buffer[..count])?;
            progress.set_position(partial.length);
        }
        Ok(())
    }

    /// The offset in the file at which the body of `response` starts. Fails unless the body is the
    /// whole file, or its rest from `asked_start`.
    fn start_of(&self, response: &Response, asked_start: u64) -> Result<u64, RequestError> {
        let size = self.listed.size;
        // A server that ignores the range sends the whole file.
        let mut start = 0;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let expected = format!("bytes {asked_start}-{}/{size}", size - 1);
            let range = response.headers().get(CONTENT_RANGE);
            if range.is_none_or(|range| *range != *expected) {
                return Err(RequestError::WrongSize);
            }
            start = asked_start;
        }
        match response.content_length() {
            Some(length) if length != size - start => Err(RequestError::WrongSize),
            _ => Ok(start),
        }
    }
}

/// The part of a blob that has arrived so far.
struct PartialFile {
    path: PathBuf,
    file: File,
    length: u64,
}

impl PartialFile {
    /// Opens what an earlier command left of `blob`, which is to have `size` bytes.
    fn open(blob: &Path, size: u64) -> Result<Self, FormatError> {
        let path = blob.with_extension("incomplete");
        // Fulmen 0.1.0 left an interrupted download under this name.
        let former_path = blob.with_extension("partial");
        if former_path.exists() {
            fs::rename(&former_path, &path).writing(&path)?;
        }
        let file = File::options().create(true).append(true).open(&path);
        let file = file.writing(&path)?;
        let length = file.metadata().reading(&path)?.len();
        let mut partial = Self { path, file, length };
        if length > size {
            partial.truncate(0)?;
        }
        Ok(partial)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), FormatError> {
        self.file.write_all(bytes).writing(&self.path)?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> Result<(), FormatError> {
        self.file.set_len(length).writing(&self.path)?;
        self.length = length;
        Ok(())
    }

    fn remove(&self) -> Result<(), FormatError> {
        fs::remove_file(&self.path).writing(&self.path)
    }
}
