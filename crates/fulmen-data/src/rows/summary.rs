//! What a file of rows holds: the line that tells the user, and the names of its scores' levels.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_decision::QuestionType;
use indexmap::IndexSet;

use super::row::Row;
use crate::level_names::LevelNames;

/// Counts of rows and questions.
#[derive(Default)]
pub(super) struct RowSummary {
    rows: usize,
    formats: IndexSet<&'static str>,
    by_type: BTreeMap<QuestionType, QuestionCounts>,
    boxes: usize,
    image_rows: usize,
    pub levels: LevelNames,
}

struct QuestionCounts {
    count: usize,
    fewest_options: usize,
    most_options: usize,
}

impl RowSummary {
    pub fn add(&mut self, row: &Row) {
        self.rows += 1;
        self.formats.insert(row.dialect.name());
        self.boxes += row.gold_boxes.len();
        self.image_rows += usize::from(!row.request.images.is_empty());
        for question in &row.request.questions {
            self.levels.add_question(question);
            let counts = self.by_type.entry(question.kind).or_insert(QuestionCounts {
                count: 0,
                fewest_options: usize::MAX,
                most_options: 0,
            });
            counts.count += 1;
            counts.fewest_options = counts.fewest_options.min(question.options.len());
            counts.most_options = counts.most_options.max(question.options.len());
        }
    }

    /// One line with the rows' formats, and the counts of questions by type.
    pub fn describe(&self, path: &Path) -> String {
        let mut contents: Vec<String> = self
            .by_type
            .iter()
            .map(|(&kind, counts)| counts.describe(kind))
            .collect();
        if self.boxes > 0 {
            contents.push(format!("{} box", self.boxes));
        }
        if self.image_rows > 0 {
            contents.push(format!("{} rows with images", self.image_rows));
        }
        let formats: Vec<&str> = self.formats.iter().copied().collect();
        format!(
            "{}: {} rows ({}): {}",
            path.display(),
            self.rows,
            formats.join(", "),
            contents.join(", ")
        )
    }
}

impl QuestionCounts {
    /// Describes the questions of one type, as in `12 choice of 2 to 5 options`.
    fn describe(&self, kind: QuestionType) -> String {
        let Self {
            count,
            fewest_options,
            most_options,
        } = self;
        if kind == QuestionType::Noul {
            format!("{count} {kind}")
        } else if fewest_options == most_options {
            format!("{count} {kind} of {most_options} options")
        } else {
            format!("{count} {kind} of {fewest_options} to {most_options} options")
        }
    }
}
