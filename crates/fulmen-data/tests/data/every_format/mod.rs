//! One labelled set, written in every format and with every spelling of its labels.

mod writers;

use fulmen_data::{Dataset, FileOptions, RowOptions};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::support::*;
use writers::{Column, Layout};

/// Class codes are text, so the first three are different options.
const TEAMS: [&str; 5] = ["01", "1", "007", "Café", "ship"];
const LEVELS: [&str; 3] = ["low", "mid", "high"];
/// A yes/no question lists yes first.
const YES_AND_NO: [&str; 2] = ["yes", "no"];

/// A record, and the index of the right option of each question that has an answer.
#[derive(Clone, Debug)]
struct Example {
    text: String,
    team: usize,
    angry: Option<usize>,
    urgency: Option<usize>,
}

/// How all labels of a column are written.
#[derive(Clone, Copy, Debug)]
enum Spelling {
    Text,
    UpperCase,
    /// `true`, or a level's index.
    Typed,
    /// `1`, or a level's index, as text.
    Digits,
    /// `1.0`, as pandas writes a column of numbers that has a gap.
    Float,
    /// The text, which a format that can stores as a `ClassLabel` in another order of classes.
    ClassLabel,
}

const SPELLINGS: [Spelling; 6] = [
    Spelling::Text,
    Spelling::UpperCase,
    Spelling::Typed,
    Spelling::Digits,
    Spelling::Float,
    Spelling::ClassLabel,
];

impl Spelling {
    /// The cell for option `index` of `options`.
    fn cell(self, options: &[&str], index: usize) -> Value {
        let is_noul = options == YES_AND_NO;
        let number = if is_noul { 1 - index } else { index };
        match self {
            Self::UpperCase => json!(options[index].to_uppercase()),
            Self::Typed if is_noul => json!(index == 0),
            Self::Typed if options != TEAMS => json!(number),
            Self::Digits if options != TEAMS => json!(number.to_string()),
            Self::Float if options != TEAMS => json!(number as f64),
            _ => json!(options[index]),
        }
    }

    fn column(
        self,
        name: &'static str,
        options: &[&'static str],
        answers: impl Iterator<Item = Option<usize>>,
    ) -> Column {
        let cells = answers.map(|answer| json!(answer.map(|index| self.cell(options, index))));
        let classes = options.iter().rev().copied();
        Column {
            name,
            cells: cells.collect(),
            classes: matches!(self, Self::ClassLabel).then(|| classes.collect()),
        }
    }
}

fn table_of(examples: &[Example], spelling: Spelling) -> Vec<Column> {
    let rows = || examples.iter();
    let texts = Column {
        name: "text",
        cells: rows().map(|row| json!(row.text)).collect(),
        classes: None,
    };
    vec![
        texts,
        spelling.column("team", &TEAMS, rows().map(|row| Some(row.team))),
        spelling.column("angry", &YES_AND_NO, rows().map(|row| row.angry)),
        spelling.column("urgency", &LEVELS, rows().map(|row| row.urgency)),
    ]
}

/// Each row's record, and the right option of each of its questions that has one.
fn labels_of(dataset: &Dataset) -> Vec<Value> {
    let mut rows = Vec::new();
    for row in &dataset.rows {
        let mut labels = json!({"text": row.request.state, "angry": null, "urgency": null});
        for (question, gold) in row.request.questions.iter().zip(&row.golds) {
            labels[&*question.id] = json!(gold.option);
        }
        rows.push(labels);
    }
    rows
}

fn examples() -> impl Strategy<Value = Vec<Example>> {
    let example = (
        "[aé\"#]([aé’\",;|<&\t\n ]{0,6}[a\"])?",
        0..TEAMS.len(),
        prop::option::of(0..YES_AND_NO.len()),
        prop::option::of(0..LEVELS.len()),
    );
    let example = example.prop_map(|(text, team, angry, urgency)| Example {
        text,
        team,
        angry,
        urgency,
    });
    prop::collection::vec(example, 1..6)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 16,
        max_shrink_iters: 0,
        ..Default::default()
    })]

    #[test]
    fn every_format_and_spelling_gives_the_same_labels(
        examples in examples(),
        layout in Layout::arbitrary(),
    ) {
        let scratch = Scratch::new();
        let teams: serde_json::Map<_, _> =
            TEAMS.iter().map(|team| (team.to_string(), Value::Null)).collect();
        let questions = json!({
            "team": {"type": "choice", "criteria": teams},
            "angry": {"type": "noul"},
            "urgency": {"type": "score", "criteria": LEVELS},
        });
        let encoding = layout.named_encoding().parse().unwrap();
        let options = RowOptions {
            questions: Some(scratch.write("questions.json", questions.to_string())),
            file: FileOptions { encoding, ..Default::default() },
            ..Default::default()
        };
        let expected: Vec<Value> = examples
            .iter()
            .map(|row| json!({
                "text": row.text, "team": row.team, "angry": row.angry, "urgency": row.urgency,
            }))
            .collect();

        for spelling in SPELLINGS {
            for (name, content) in writers::every_file(&table_of(&examples, spelling), &layout) {
                let dataset = Dataset::open(&scratch.write(name, content), &options);
                let found = dataset.as_ref().map(labels_of).map_err(ToString::to_string);
                prop_assert_eq!(found.as_ref(), Ok(&expected), "{} with {:?}", name, spelling);
            }
        }
    }
}
