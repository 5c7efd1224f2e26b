//! A set of reads that stays in its files, and is visited one read at a time.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use fulmen_decision::{AttentionMode, Calibration};
use fulmen_formats::FormatError;

use super::boxes::BoxRead;
use super::collection::{Reads, ReadsHeader, write_reads_file};
use super::held::HeldReads;
use super::read::Read;
use super::trained_on::TrainedOn;
use crate::error::DataError;
use crate::limits::HeldMemory;
use crate::progress::Progress;

/// Some reads in a file, which have been checked and can be read any number of times.
pub(super) trait FiledReads {
    /// The reads in their order, as logits at temperature 1.
    fn reads(&self) -> Box<dyn Iterator<Item = Result<Read, DataError>> + '_>;
}

/// Where some of a stream's reads are.
pub(super) enum ReadSource {
    Filed(Box<dyn FiledReads>),
    Held(Vec<Read>),
}

/// What is known of a stream's reads without visiting them.
#[derive(Clone, Debug, Default)]
pub struct ReadTally {
    /// The number of reads, without those of box questions.
    pub count: usize,
    /// The attention modes that occur.
    pub modes: BTreeSet<AttentionMode>,
    /// Whether some read has no fingerprint.
    pub lacks_fingerprints: bool,
    /// Whether some read is scored at other values than temperature 1, because it was served so.
    pub has_served_values: bool,
}

impl ReadTally {
    pub(super) fn add(&mut self, read: &Read) {
        self.count += 1;
        self.modes.insert(read.attention_mode);
        self.lacks_fingerprints |= read.fingerprint.is_none();
        let served_with = read.served_with.as_deref();
        self.has_served_values |= served_with.is_some_and(|own| *own != Calibration::default());
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.count += other.count;
        self.modes.extend(other.modes);
        self.lacks_fingerprints |= other.lacks_fingerprints;
        self.has_served_values |= other.has_served_values;
    }
}

/// One model's reads of a set of labelled questions. [`Reads`] is the same in memory.
pub struct ReadStream {
    /// Where the reads come from.
    pub header: ReadsHeader,
    /// The answers to the box questions.
    pub boxes: Vec<BoxRead>,
    /// The counts of the other reads.
    pub tally: ReadTally,
    /// The file that messages name.
    pub(super) path: PathBuf,
    pub(super) sources: Vec<ReadSource>,
    /// The questions whose reads are marked as they come from their files.
    trained_on: Vec<TrainedOn>,
}

impl ReadStream {
    pub(super) fn new(
        path: &Path,
        mut header: ReadsHeader,
        source: ReadSource,
        tally: ReadTally,
        boxes: Vec<BoxRead>,
    ) -> Self {
        header.count = tally.count + boxes.len();
        Self {
            header,
            boxes,
            tally,
            path: path.into(),
            sources: vec![source],
            trained_on: Vec::new(),
        }
    }

    /// The stream of reads that are in memory, and that came from the file at `path`.
    pub(super) fn of_held(path: &Path, held: Reads) -> Self {
        let mut tally = ReadTally::default();
        for read in &held.reads {
            tally.add(read);
        }
        let source = ReadSource::Held(held.reads);
        Self::new(path, held.header, source, tally, held.boxes)
    }

    /// Marks the reads of the questions that the model was trained on.
    pub fn mark(&mut self, trained_on: TrainedOn) {
        for source in &mut self.sources {
            if let ReadSource::Held(reads) = source {
                trained_on.mark(reads);
            }
        }
        self.trained_on.push(trained_on);
    }

    fn marked(&self, mut read: Read) -> Read {
        for trained_on in &self.trained_on {
            trained_on.mark(std::slice::from_mut(&mut read));
        }
        read
    }

    /// Every read except those of box questions. Its progress is shown as `task`.
    pub fn reads(&self, task: &str) -> impl Iterator<Item = Result<Cow<'_, Read>, DataError>> {
        let progress = Progress::steps(task, self.tally.count);
        self.sources
            .iter()
            .flat_map(|source| self.reads_of(source))
            .inspect(move |_| progress.advance(1))
    }

    fn reads_of<'a>(
        &'a self,
        source: &'a ReadSource,
    ) -> Box<dyn Iterator<Item = Result<Cow<'a, Read>, DataError>> + 'a> {
        match source {
            ReadSource::Held(reads) => Box::new(reads.iter().map(|read| Ok(Cow::Borrowed(read)))),
            ReadSource::Filed(filed) => {
                Box::new(filed.reads().map(|read| Ok(Cow::Owned(self.marked(read?)))))
            }
        }
    }

    /// Loads the reads into memory. Fails if they are past the limit on what may be held.
    pub fn hold(&mut self) -> Result<(), DataError> {
        self.hold_with(&mut HeldReads::new())
    }

    pub(super) fn hold_with(&mut self, held: &mut HeldReads) -> Result<(), DataError> {
        if let [ReadSource::Held(_)] = self.sources[..] {
            return Ok(());
        }
        let progress = Progress::steps("loading the reads", self.tally.count);
        let mut all = Vec::with_capacity(self.tally.count.min(HeldMemory::capacity::<Read>()));
        let sources = std::mem::take(&mut self.sources);
        let mut keep = |mut read: Read| {
            held.admit(&self.path, &mut read)?;
            all.push(read);
            progress.advance(1);
            Ok::<(), DataError>(())
        };
        for source in sources {
            match source {
                ReadSource::Held(reads) => reads.into_iter().try_for_each(&mut keep)?,
                ReadSource::Filed(filed) => {
                    for read in filed.reads() {
                        keep(self.marked(read?))?;
                    }
                }
            }
        }
        self.sources = vec![ReadSource::Held(all)];
        Ok(())
    }

    /// The reads in memory. Fails as [`hold`](Self::hold) does.
    pub fn into_reads(mut self) -> Result<Reads, DataError> {
        self.hold()?;
        let Some(ReadSource::Held(reads)) = self.sources.pop() else {
            unreachable!("the reads are held")
        };
        Ok(Reads {
            header: self.header,
            reads,
            boxes: self.boxes,
        })
    }

    /// Writes the reads file atomically, and calls `on_read` with each read on the way.
    pub fn save(&self, path: &Path, mut on_read: impl FnMut(&Read)) -> Result<(), FormatError> {
        let task = format!("writing {}", path.display());
        let reads = self.reads(&task).map(|read| {
            let read = read.map_err(io::Error::other)?;
            on_read(&read);
            Ok(read)
        });
        write_reads_file(path, &self.header, reads, &self.boxes)
    }
}
