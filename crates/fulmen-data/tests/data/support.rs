//! Helpers that write files of rows and open them as datasets.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use fulmen_data::{DataError, Dataset, RowOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

/// One question of each type: choice, noul (yes/no) and score.
pub const QUESTIONS: &str = r#"{
    "team": {"type": "choice", "criteria": {"ship": null, "bill": null}},
    "angry": {"type": "noul"},
    "urgency": {"type": "score", "criteria": ["low", "mid", "high"]}
}"#;

/// A temporary folder, which is removed when dropped.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Writes a file into the folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }
}

/// Opens a file of rows. `questions` is the file of questions for rows that have none of their own.
pub fn open(path: &Path, questions: Option<&Path>) -> Result<Dataset, DataError> {
    let options = RowOptions {
        questions: questions.map(Path::to_path_buf),
        ..Default::default()
    };
    Dataset::open(path, &options)
}

/// Each row as `[id, group, record, distributions]`, with one gold distribution per question.
/// That of a yes/no question is `[yes, no]`.
pub fn rows_as_json(dataset: &Dataset) -> Value {
    let mut rows = Vec::new();
    for row in &dataset.rows {
        let distributions: Vec<_> = row
            .golds
            .iter()
            .zip(&row.request.questions)
            .map(|(gold, question)| gold.distribution(question.options.len()))
            .collect();
        rows.push(json!([row.id, row.group, row.request.state, distributions]));
    }
    Value::Array(rows)
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}
