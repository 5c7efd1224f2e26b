//! The *journal* of a running `fulmen predict`: a file beside the output, with one line for each
//! batch of rows that has been answered.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{Arithmetic, FormatError, IoContext};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::Prediction;
use crate::files::AppendedFile;
use crate::reads::{ReadJournal, have_same_inputs};

/// Everything that determines a run's answers.
#[derive(Deserialize, Serialize)]
struct JournalHeader {
    made_from: MadeFrom,
}

impl Stored for JournalHeader {
    const FORMAT: &str = "fulmen-prediction-journal";
    const VERSION: u64 = 1;
}

/// The message follows the journal's name.
#[derive(Debug, thiserror::Error)]
#[error(
    "it holds the unfinished answers of a run with other rows, another model, another calibration \
     or other settings; delete it to start again, or name another output"
)]
struct JournalOfAnotherRun;

/// The predictions of one batch.
#[derive(Deserialize, Serialize)]
struct JournalEntry {
    /// The number of rows before the batch.
    start: usize,
    predictions: Vec<Prediction>,
}

/// The predictions that a run has made so far, which are those of its first rows.
pub struct PredictionJournal {
    path: PathBuf,
    header: JournalHeader,
    /// The first batch creates the file, so that a run that fails at its start leaves none.
    file: Option<AppendedFile>,
    count: usize,
    /// The folder of a journal that cannot be resumed.
    _temporary_folder: Option<TempDir>,
}

impl PredictionJournal {
    /// Without `out`, the journal is temporary.
    pub(super) fn open(out: Option<&Path>, made_from: MadeFrom) -> Result<Self, FormatError> {
        let mut temporary_folder = None;
        let path = match out {
            Some(out) => ReadJournal::path_for(out),
            None => {
                let folder = TempDir::new().writing(&std::env::temp_dir())?;
                temporary_folder.insert(folder).path().join("journal")
            }
        };
        let mut journal = Self {
            path,
            header: JournalHeader { made_from },
            file: None,
            count: 0,
            _temporary_folder: temporary_folder,
        };
        if journal.path.exists() {
            journal.file = Some(journal.open_file()?);
            for prediction in journal.predictions().reading(&journal.path)? {
                prediction.reading(&journal.path)?;
                journal.count += 1;
            }
        }
        Ok(journal)
    }

    fn open_file(&self) -> Result<AppendedFile, FormatError> {
        let (file, existing) = AppendedFile::open_claimed(&self.path, &self.header)?;
        let current = &self.header.made_from;
        let is_same_run = |JournalHeader { made_from }: JournalHeader| {
            have_same_inputs(&made_from, current)
                && Arithmetic::recorded_in(&made_from) == Arithmetic::recorded_in(current)
        };
        if !existing.is_none_or(is_same_run) {
            return Err(FormatError::invalid(&self.path, JournalOfAnotherRun));
        }
        Ok(file)
    }

    /// The number of rows that have been answered.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Saves the predictions of the next batch of rows.
    pub fn add(&mut self, predictions: Vec<Prediction>) -> Result<(), FormatError> {
        let entry = JournalEntry {
            start: self.count,
            predictions,
        };
        let line = serde_json::to_string(&entry).expect("predictions serialize") + "\n";
        let file = match self.file.take() {
            Some(file) => file,
            None => self.open_file()?,
        };
        self.file.insert(file).append(&line)?;
        self.count += entry.predictions.len();
        Ok(())
    }

    /// The predictions in the order of their rows.
    ///
    /// A power cut can leave a damaged line. The batches after it are then passed over, until a
    /// resumed run has appended the missing one.
    pub(super) fn predictions(
        &self,
    ) -> io::Result<impl Iterator<Item = io::Result<Prediction>> + use<>> {
        let lines = BufReader::new(File::open(&self.path)?).split(b'\n');
        let mut count = 0;
        Ok(lines.skip(1).flat_map(move |line| {
            let line = match line {
                Ok(line) => line,
                Err(error) => return vec![Err(error)],
            };
            match serde_json::from_slice::<JournalEntry>(&line) {
                Ok(entry) if entry.start == count => {
                    count += entry.predictions.len();
                    entry.predictions.into_iter().map(Ok).collect()
                }
                _ => Vec::new(),
            }
        }))
    }

    pub(super) fn remove(self) -> Result<(), FormatError> {
        fs::remove_file(&self.path).writing(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(line: usize) -> Vec<Prediction> {
        vec![Prediction {
            line,
            id: line.to_string(),
            margin: None,
            answers: serde_json::json!({}),
        }]
    }

    #[test]
    fn a_damaged_batch_and_those_after_it_are_answered_again() {
        let folder = TempDir::new().unwrap();
        let out = folder.path().join("out.csv");
        let open = || PredictionJournal::open(Some(&out), MadeFrom::new()).unwrap();
        let mut journal = open();
        for line in 1..=3 {
            journal.add(batch(line)).unwrap();
        }
        let path = journal.path.clone();
        drop(journal);
        let text = fs::read_to_string(&path).unwrap();
        fs::write(&path, text.replace("{\"start\":1", "\0\0") + "{\"sta").unwrap();

        let mut journal = open();
        assert_eq!(journal.count(), 1);
        for line in 2..=4 {
            journal.add(batch(line)).unwrap();
        }
        let predictions = journal.predictions().unwrap();
        let lines: Vec<usize> = predictions.map(|found| found.unwrap().line).collect();
        assert_eq!(lines, [1, 2, 3, 4]);
    }
}
