//! Lays predictions out as a table, with one line for each row and a few columns for each question.

use std::collections::HashSet;
use std::sync::Arc;

use fulmen_decision::json::JsonStyle;
use fulmen_decision::{Question, QuestionType, Request};
use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::{LINE_KEY, Prediction, margin};

/// Excel's limit.
const MAX_COLUMNS: usize = 16_384;
/// The most columns that a question has besides those of its options.
const COLUMNS_PER_QUESTION: usize = 5;
const BOX_EDGES: [&str; 4] = ["left", "top", "right", "bottom"];

/// Why predictions do not fit a table. Each message follows the output's name.
#[derive(Debug, thiserror::Error)]
pub(super) enum ColumnError {
    #[error(
        "the rows' questions and options need over {MAX_COLUMNS} columns; write a .jsonl file \
         instead"
    )]
    TooMany,
    #[error("two columns would be called {0:?}; rename the question, or write a .jsonl file")]
    Repeated(String),
}

/// The type of a column's cells.
#[derive(Clone, Copy)]
pub(super) enum CellType {
    Integer,
    Number,
    Boolean,
    Text,
}

/// What a column shows of a prediction, or of one of its answers.
enum Field {
    Line,
    Id,
    LeastMargin,
    /// The name of the likeliest option.
    Answer,
    Margin,
    /// The probability of the option with this name.
    Probability(String),
    /// The answer's number under this key.
    Number(&'static str),
    /// The answer's boolean under this key.
    Flag(&'static str),
    /// One of a box's edges.
    Edge(&'static str),
}

pub(super) struct Column {
    pub name: String,
    /// The id of the question that the column is about. It is empty for the row's own columns.
    question: String,
    field: Field,
}

impl Column {
    pub fn cell_type(&self) -> CellType {
        match self.field {
            Field::Line => CellType::Integer,
            Field::Id | Field::Answer => CellType::Text,
            Field::Flag(_) => CellType::Boolean,
            _ => CellType::Number,
        }
    }

    /// The cell is null if the row was not asked the column's question or option.
    pub fn cell(&self, prediction: &Prediction) -> Value {
        let answer = &prediction.answers[&self.question];
        match &self.field {
            Field::Line => prediction.line.into(),
            Field::Id => prediction.id.as_str().into(),
            Field::LeastMargin => prediction.margin.into(),
            Field::Answer => top_option(answer).into(),
            Field::Margin => margin(answer).into(),
            Field::Probability(option) => probability(answer, option).into(),
            Field::Number(key) | Field::Flag(key) => answer[*key].clone(),
            Field::Edge(edge) => answer["box"][*edge].clone(),
        }
    }
}

/// A choice's key, `true` or `false`, or the text of a score's likeliest level.
fn top_option(answer: &Value) -> Option<&str> {
    if let Some(yes) = answer["noul"].as_f64() {
        return Some(if yes >= 0.5 { "true" } else { "false" });
    }
    if let Some(choice) = answer["choice"].as_str() {
        return Some(choice);
    }
    let levels = answer["probabilities"].as_object()?.iter();
    // Of equally likely levels, the first wins.
    let (top_level, _) = levels.reduce(|top, next| {
        if next.1.as_f64() > top.1.as_f64() {
            next
        } else {
            top
        }
    })?;
    answer["legend"][top_level].as_str()
}

fn probability(answer: &Value, option: &str) -> Option<f64> {
    if let Some(yes) = answer["noul"].as_f64() {
        return match option {
            "true" => Some(yes),
            "false" => Some(1.0 - yes),
            _ => None,
        };
    }
    let probabilities = &answer["probabilities"];
    let Some(legend) = answer["legend"].as_object() else {
        return probabilities[option].as_f64();
    };
    // Levels that have the same text share a column.
    legend
        .iter()
        .filter(|(_, text)| text.as_str() == Some(option))
        .filter_map(|(level, _)| probabilities[level].as_f64())
        .reduce(|sum, next| sum + next)
}

/// What the rows ask under one id.
#[derive(Default)]
struct AskedQuestion {
    /// The names of the options. There are none if only a box is asked for.
    options: IndexSet<String>,
    is_score: bool,
    is_box: bool,
    has_threshold: bool,
    /// Most rows share their questions, whose options then need not be looked at again.
    latest: Option<Arc<Question>>,
}

impl AskedQuestion {
    fn add(&mut self, question: &Arc<Question>) {
        if self
            .latest
            .as_ref()
            .is_some_and(|latest| Arc::ptr_eq(latest, question))
        {
            return;
        }
        self.latest = Some(Arc::clone(question));
        self.is_score |= question.kind == QuestionType::Score;
        self.has_threshold |= question.threshold.is_some();
        for option in &question.options {
            self.options.insert(match question.kind {
                // This is how an answer's legend spells the level.
                QuestionType::Score => option.description.to_text(JsonStyle::Inline),
                QuestionType::Choice | QuestionType::Noul => option.key.clone(),
            });
        }
    }

    /// The most columns that the question can have.
    fn width(&self) -> usize {
        let box_columns = if self.is_box { BOX_EDGES.len() } else { 0 };
        COLUMNS_PER_QUESTION + self.options.len() + box_columns
    }

    /// Each column's field, after what its name adds to the question's id.
    fn fields(&self, has_automate: bool) -> Vec<(String, Field)> {
        let number = |key: &'static str| (format!(".{key}"), Field::Number(key));
        let flag = |key: &'static str| (format!(".{key}"), Field::Flag(key));
        let mut fields = Vec::new();
        if !self.options.is_empty() {
            fields.push((String::new(), Field::Answer));
            fields.push((".margin".into(), Field::Margin));
            if has_automate {
                fields.push(flag("automate"));
            }
        }
        if self.has_threshold {
            fields.push(flag("decision"));
        }
        if self.is_score {
            fields.push(number("score"));
        }
        for option in &self.options {
            fields.push((format!(":{option}"), Field::Probability(option.clone())));
        }
        if self.is_box {
            fields.extend([flag("found"), number("present"), number("confidence")]);
            for edge in BOX_EDGES {
                fields.push((format!(".{edge}"), Field::Edge(edge)));
            }
        }
        fields
    }
}

/// The questions of a file, in the order in which its rows first ask them.
#[derive(Default)]
pub(super) struct TableLayout {
    questions: IndexMap<String, AskedQuestion>,
    /// The sum of the questions' widths.
    width: usize,
}

impl TableLayout {
    pub fn add(&mut self, request: &Request) -> Result<(), ColumnError> {
        for question in &request.questions {
            self.update(&question.id, |asked| asked.add(question));
        }
        for question in &request.boxes {
            self.update(&question.id, |asked| asked.is_box = true);
        }
        if self.width > MAX_COLUMNS {
            return Err(ColumnError::TooMany);
        }
        Ok(())
    }

    fn update(&mut self, id: &str, change: impl FnOnce(&mut AskedQuestion)) {
        self.width -= self.questions.get(id).map_or(0, AskedQuestion::width);
        let asked = self.questions.entry(id.to_owned()).or_default();
        change(asked);
        self.width += asked.width();
    }

    /// Fails if two columns could get the same name.
    pub fn check(&self) -> Result<(), ColumnError> {
        let mut names = HashSet::new();
        for column in self.columns(true) {
            if let Some(name) = names.replace(column.name) {
                return Err(ColumnError::Repeated(name));
            }
        }
        Ok(())
    }

    /// `has_automate` is whether the answers say if they are safe to act on.
    pub fn columns(&self, has_automate: bool) -> Vec<Column> {
        let own = [
            (LINE_KEY, Field::Line),
            ("id", Field::Id),
            ("margin", Field::LeastMargin),
        ];
        let mut columns = Vec::from(own.map(|(name, field)| Column {
            name: name.into(),
            question: String::new(),
            field,
        }));
        for (id, asked) in &self.questions {
            for (suffix, field) in asked.fields(has_automate) {
                columns.push(Column {
                    name: format!("{id}{suffix}"),
                    question: id.clone(),
                    field,
                });
            }
        }
        columns
    }
}

#[cfg(test)]
mod tests {
    use fulmen_decision::Bounds;
    use serde_json::json;

    use super::*;

    fn layout_of(questions: Value) -> TableLayout {
        let body = json!({"state": "x", "questions": questions});
        let mut layout = TableLayout::default();
        layout
            .add(&Request::parse(&body.to_string()).unwrap())
            .unwrap();
        layout
    }

    #[test]
    fn each_kind_of_answer_fills_its_own_columns() {
        let layout = layout_of(json!({
            "stars": {"type": "score", "criteria": ["1", "2"]},
            "late": {"type": "noul", "threshold": 0.1},
            "unasked": {"criteria": {"a": null}},
            "logo": {"type": "box"},
        }));
        let prediction = Prediction {
            line: 2,
            id: "007".into(),
            margin: Some(0.5),
            answers: json!({
                "stars": {
                    "score": 0.875,
                    "legend": {"0": "1", "1": "2"},
                    "probabilities": {"0": 0.125, "1": 0.875},
                    "automate": true,
                },
                "late": {"noul": 0.25, "decision": true, "automate": false},
                "logo": {
                    "box": Bounds::from([0.0, 0.25, 0.5, 1.0]),
                    "confidence": 0.5,
                    "found": true,
                    "present": 0.75,
                },
            }),
        };
        let columns = layout.columns(true);
        let cells = columns
            .iter()
            .map(|column| (column.name.clone(), column.cell(&prediction)));
        let expected = json!({
            "fulmen_line": 2, "id": "007", "margin": 0.5,
            "stars": "2", "stars.margin": 0.75, "stars.automate": true, "stars.score": 0.875,
            "stars:1": 0.125, "stars:2": 0.875,
            "late": "false", "late.margin": 0.5, "late.automate": false, "late.decision": true,
            "late:true": 0.25, "late:false": 0.75,
            "unasked": null, "unasked.margin": null, "unasked.automate": null, "unasked:a": null,
            "logo.found": true, "logo.present": 0.75, "logo.confidence": 0.5,
            "logo.left": 0.0, "logo.top": 0.25, "logo.right": 0.5, "logo.bottom": 1.0,
        });
        assert_eq!(Value::Object(cells.collect()), expected);
    }

    #[test]
    fn a_question_cannot_take_the_name_of_another_column() {
        let layout = layout_of(json!({"margin": {"type": "noul"}}));
        assert!(matches!(layout.check(), Err(ColumnError::Repeated(name)) if name == "margin"));
    }

    #[test]
    fn options_that_differ_from_row_to_row_are_refused_at_the_limit() {
        let mut layout = TableLayout::default();
        let first_refused = (0..MAX_COLUMNS).find(|row| {
            let question = json!({"criteria": {row.to_string(): null}});
            let body = json!({"state": "x", "questions": {"q": question}});
            layout
                .add(&Request::parse(&body.to_string()).unwrap())
                .is_err()
        });
        assert_eq!(first_refused, Some(MAX_COLUMNS - COLUMNS_PER_QUESTION));
    }
}
