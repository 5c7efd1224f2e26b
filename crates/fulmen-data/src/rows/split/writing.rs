//! The second pass of a split, which writes each row to its part's file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fulmen_decision::Image;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::{IoContext, StagedFolder};

use super::Split;
use crate::error::DataError;
use crate::files::find_field;
use crate::progress::Progress;
use crate::rows::parser::ParsedRow;
use crate::rows::shared_questions::SharedQuestions;

/// Shared questions are written into every row while that takes at most this much in all, because
/// such a part needs no other file. Beyond it, the rows name a file of the questions.
const MAX_REPEATED_QUESTION_BYTES: usize = 16 << 20;

/// What the parts of a split refer to.
#[derive(Default)]
pub struct SplitFiles {
    /// The names of the files of questions that were written beside the parts.
    pub questions: BTreeSet<String>,
    /// The images that the rows name, by their path. They have not been copied.
    pub images: BTreeMap<PathBuf, Image>,
}

/// A row as its part holds it.
struct WrittenRow {
    line: String,
    images: Vec<Image>,
    /// The questions whose file the line names.
    named_questions: Option<Arc<SharedQuestions>>,
}

impl Split {
    /// Writes the parts into `folder`, each with its rows in their original order.
    pub fn write(&self, folder: &StagedFolder) -> Result<SplitFiles, DataError> {
        let mut writers = Vec::new();
        for part in &self.parts {
            let path = folder.path().join(part.file_name());
            let file = File::create_new(&path).writing(&path)?;
            writers.push((path, BufWriter::new(file)));
        }

        let rows = &self.survey.rows;
        let names_questions = self.survey.repeated_question_bytes > MAX_REPEATED_QUESTION_BYTES;
        let keeps_cells = self.keeps_cells;
        let written_rows =
            self.reader
                .revisit(rows.iter().map(|row| row.place), |mut row| {
                    match row.cells.take().filter(|_| keeps_cells) {
                        Some(cells) => WrittenRow::of_cells(cells, row),
                        None => WrittenRow::new(row, names_questions),
                    }
                });
        let progress = Progress::steps("writing the parts", rows.len());
        let mut files = SplitFiles::default();
        for (row, written) in rows.iter().zip(written_rows) {
            let written = written?;
            let (path, writer) = &mut writers[self.part_of_group[row.group]];
            writeln!(writer, "{}", written.line).writing(path)?;
            files.add(written, folder.path())?;
            progress.advance(1);
        }
        for (path, mut writer) in writers {
            writer.flush().writing(&path)?;
            writer.get_ref().sync_all().writing(&path)?;
        }
        Ok(files)
    }
}

impl SplitFiles {
    fn add(&mut self, row: WrittenRow, folder: &Path) -> Result<(), DataError> {
        for image in row.images {
            if let Some(path) = image.path() {
                self.images.insert(path.into(), image.clone());
            }
        }
        if let Some(questions) = row.named_questions
            && self.questions.insert(questions.file_name())
        {
            questions.save_in(folder)?;
        }
        Ok(())
    }
}

impl WrittenRow {
    /// A row that is written as its `cells`, with any id that came from its line's number.
    fn of_cells(mut cells: Object, parsed: ParsedRow) -> Self {
        if !parsed.has_own_id && find_field(&cells, "id").is_none() {
            cells.shift_insert(0, "id".into(), Json::String(parsed.row.id));
        }
        Self {
            line: Json::Object(cells).to_document(),
            images: parsed.row.request.images,
            named_questions: None,
        }
    }

    /// Makes explicit what would be lost in another file: an id that came from the line's number, a
    /// tier (JevBench's difficulty) that came from the file's name, and the shared questions.
    fn new(parsed: ParsedRow, names_questions: bool) -> Self {
        let ParsedRow {
            row,
            mut fields,
            shared,
            has_own_id,
            ..
        } = parsed;
        if !has_own_id {
            fields.shift_insert(0, "id".into(), Json::String(row.id.clone()));
        }
        if let Some(tier) = row.tier {
            let name = format!("{tier:?}").to_lowercase();
            fields.insert("tier".into(), Json::String(name));
        }
        if let Some(shared) = &shared {
            let questions = if names_questions {
                Json::String(shared.file_name())
            } else {
                Json::Object(shared.json.clone())
            };
            fields.insert("questions".into(), questions);
        }
        Self {
            line: Json::Object(fields).to_document(),
            images: row.request.images,
            named_questions: shared.filter(|_| names_questions),
        }
    }
}
