//! Labelled rows: requests with their right answers.

use std::path::{Path, PathBuf};

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_decision::{MAX_REQUEST_BYTES, Prompt, Prompter, Question, QuestionType, Request, first_maximum};
use fulmen_formats::FormatError;

use crate::lines::{self, DataError, LinesFile, within_line};

/// The right answer to one question.
#[derive(Clone, Debug, PartialEq)]
pub struct Gold {
    /// The index of the right option.
    pub option: usize,
    /// A soft label, if the row has one: a probability for each option.
    pub target: Option<Vec<f64>>,
}

impl Gold {
    /// The soft label, or else all of the probability on the right one of `options` options.
    pub fn distribution(&self, options: usize) -> Vec<f64> {
        self.target.clone().unwrap_or_else(|| (0..options).map(|at| f64::from(at == self.option)).collect())
    }
}

/// A request whose every question has an answer. Questions without one are left out.
#[derive(Clone, Debug)]
pub struct Row {
    /// Where the row stands in its file, from 1.
    pub line: usize,
    /// The row's own id, or `line-N`.
    pub id: String,
    /// Rows of one group are not independent of each other.
    pub group: Option<String>,
    /// The kind of task.
    pub family: Option<String>,
    /// The record and its labelled questions.
    pub request: Request,
    /// One for each question.
    pub golds: Vec<Gold>,
}

/// The rows of one file.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Dataset {
    pub path: PathBuf,
    pub sha256: String,
    pub rows: Vec<Row>,
    /// How many questions had no label.
    pub unlabelled: usize,
}

impl Dataset {
    /// Reads a JSON Lines file. Any bad line fails the whole file.
    pub fn open(path: &Path) -> Result<Self, DataError> {
        let file = LinesFile::open(path)?;
        if file.lines().next().is_some_and(|(_, first)| first.starts_with('[') || first == "{") {
            let reason =
                "expected JSON Lines, with one whole row on each line; `jq -c '.[]'` converts an array";
            return Err(FormatError::invalid(path, reason).into());
        }
        let parsed = lines::collect(path, file.lines().map(|(line, text)| (line, Row::parse(line, text))))?;
        let unlabelled = parsed.iter().map(|(_, unlabelled)| unlabelled).sum();
        let rows: Vec<Row> =
            parsed.into_iter().map(|(row, _)| row).filter(|row| !row.golds.is_empty()).collect();
        if rows.is_empty() {
            let reason =
                "no labelled question was found; a row needs \"state\", \"questions\" and \"labels\"";
            return Err(FormatError::invalid(path, reason).into());
        }
        Ok(Self { path: path.into(), sha256: file.sha256, rows, unlabelled })
    }

    /// How many labelled questions there are.
    pub fn question_count(&self) -> usize {
        self.rows.iter().map(|row| row.golds.len()).sum()
    }

    /// Keeps the first `limit` labelled questions.
    pub fn truncate(&mut self, mut limit: usize) {
        self.rows.retain_mut(|row| {
            row.request.questions.truncate(limit);
            row.golds.truncate(limit);
            limit -= row.golds.len();
            !row.golds.is_empty()
        });
    }

    /// Rows spread evenly over the file that hold about `questions` questions, and the other rows.
    pub fn sample(&self, questions: usize) -> [Self; 2] {
        let (count, total) = (self.rows.len(), self.question_count().max(1));
        let wanted = (count * questions).div_ceil(total).min(count);
        [true, false].map(|is_taken| {
            let rows =
                self.rows.iter().enumerate().filter(|(at, _)| (at * wanted % count < wanted) == is_taken);
            let rows = rows.map(|(_, row)| row.clone()).collect();
            Self { path: self.path.clone(), sha256: self.sha256.clone(), rows, unlabelled: 0 }
        })
    }

    /// Each row's prompts. A row that the model cannot take fails the whole file.
    pub fn prompts(&self, prompter: &Prompter) -> Result<Vec<Vec<Prompt>>, DataError> {
        let prompts = |row: &Row| prompter.prompts(&row.request).map_err(|error| error.to_string());
        lines::collect(&self.path, self.rows.iter().map(|row| (row.line, prompts(row))))
    }
}

impl Row {
    /// The row, and how many of its questions have no label.
    fn parse(line: usize, text: &str) -> Result<(Self, usize), String> {
        if text.len() > MAX_REQUEST_BYTES {
            return Err(Request::too_large().to_string());
        }
        let row = Json::parse(text).map_err(within_line)?;
        let mut request = Request::from_json(&row).map_err(|error| error.to_string())?;
        let (labels, targets) =
            (by_question(&row, "labels", &request)?, by_question(&row, "targets", &request)?);
        if labels.is_none() && targets.is_none() {
            return Err("\"labels\" is missing; give each question's answer under its id".into());
        }
        let (mut golds, mut unlabelled) = (Vec::new(), 0);
        for question in std::mem::take(&mut request.questions) {
            let [label, target] = [labels, targets].map(|given| given?.get(&question.id));
            match gold(&question, label, target)
                .map_err(|reason| format!("question {:?}: {reason}", question.id))?
            {
                Some(gold) => {
                    golds.push(gold);
                    request.questions.push(question);
                }
                None => unlabelled += 1,
            }
        }
        let name = |key: &str| row.get(key).map(|value| value.to_text(JsonStyle::Compact));
        let id = name("id").unwrap_or_else(|| format!("line-{line}"));
        Ok((Self { line, id, group: name("group"), family: name("family"), request, golds }, unlabelled))
    }
}

/// The object under `key`, checked to name only the row's own questions.
fn by_question<'a>(row: &'a Json, key: &str, request: &Request) -> Result<Option<&'a Json>, String> {
    let Some(given) = row.get(key) else { return Ok(None) };
    let entries =
        given.as_object().ok_or_else(|| format!("\"{key}\" must be an object keyed by question id"))?;
    match entries.keys().find(|id| request.questions.iter().all(|question| question.id != **id)) {
        Some(stray) => Err(format!("\"{key}\" names {stray:?}, which is not one of the row's questions")),
        None => Ok(Some(given)),
    }
}

fn gold(question: &Question, label: Option<&Json>, target: Option<&Json>) -> Result<Option<Gold>, String> {
    let shares =
        target.map(|target| target.as_object().ok_or("its target must be an object from option to share"));
    let target = shares.transpose()?.map(|shares| distribution(question, shares)).transpose()?;
    let option = label.map(|label| option_index(question.kind, keys(question), label)).transpose()?;
    Ok(option.or(target.as_deref().map(first_maximum)).map(|option| Gold { option, target }))
}

fn keys(question: &Question) -> impl ExactSizeIterator<Item = &str> + Clone {
    question.options.iter().map(|option| option.key.as_str())
}

/// Which of a question's options a label names.
pub(crate) fn option_index<'a>(
    kind: QuestionType,
    keys: impl ExactSizeIterator<Item = &'a str> + Clone,
    label: &Json,
) -> Result<usize, String> {
    let spelled = match label {
        // Table tools turn a column of integers into floats.
        Json::Float(number) if number.fract() == 0.0 => format!("{number}"),
        other => other.to_text(JsonStyle::Compact),
    };
    let key = match (kind, spelled.to_lowercase().as_str()) {
        (QuestionType::Noul, "true" | "yes" | "1") => "true",
        (QuestionType::Noul, "false" | "no" | "0") => "false",
        _ => &spelled,
    };
    keys.clone().position(|other| other == key).ok_or_else(|| {
        let keys = keys.map(|key| Json::String(key.into()));
        let expected = match kind {
            QuestionType::Choice => format!("one of its options, {}", Json::Array(keys.collect()).excerpt()),
            QuestionType::Noul => "true or false".into(),
            QuestionType::Score => format!("a level's index, from 0 to {}", keys.len().saturating_sub(1)),
        };
        format!("the label {} must be {expected}", label.excerpt())
    })
}

fn distribution(question: &Question, shares: &Object) -> Result<Vec<f64>, String> {
    let mut target = vec![0.0; question.options.len()];
    for (key, share) in shares {
        let valid = share.as_f64().filter(|share| (0.0..1e300).contains(share));
        target[option_index(question.kind, keys(question), &Json::String(key.clone()))?] += valid
            .ok_or_else(|| format!("its target for {key:?} is {}; use a number from 0", share.excerpt()))?;
    }
    match target.iter().sum::<f64>() {
        0.0 => Err("its target is all zeros; give some option a share".into()),
        total => Ok(target.into_iter().map(|share| share / total).collect()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn row(answers: &str) -> String {
        let questions = r#"{"c": {"criteria": {"x": null, "2": null}}, "n": {"type": "noul"}, "s": {"type": "score", "criteria": ["lo", "mid", "hi"]}}"#;
        format!(r#"{{"state": "é", "questions": {questions}, {answers}}}"#)
    }

    fn golds(answers: &str) -> Result<Vec<Gold>, String> {
        Row::parse(1, &row(answers)).map(|(row, _)| row.golds)
    }

    #[test]
    fn labels_are_read_in_their_usual_spellings() {
        for labels in [
            r#"{"c": "2", "n": false, "s": 2}"#,
            r#"{"s": "2", "n": "No", "c": 2}"#,
            r#"{"c": 2.0, "n": 0, "s": 2.0}"#,
        ] {
            let options: Vec<_> =
                golds(&format!(r#""labels": {labels}"#)).unwrap().iter().map(|g| g.option).collect();
            assert_eq!(options, [1, 1, 2]);
        }
    }

    #[test]
    fn targets_follow_their_keys_and_sum_to_one() {
        let golds =
            golds(r#""labels": {"c": null}, "targets": {"n": {"false": 3, "true": 1}, "s": {"2": 0.5}}"#);
        let expected = [(1, vec![0.25, 0.75]), (2, vec![0.0, 0.0, 1.0])];
        assert_eq!(golds.unwrap(), expected.map(|(option, target)| Gold { option, target: Some(target) }));
    }

    #[test]
    fn bad_answers_name_their_cause() {
        for (answers, cause) in [
            (r#""labels": {"c": "y"}"#, r#"one of its options, ["x","2"]"#),
            (r#""labels": {"s": 3}"#, "from 0 to 2"),
            (r#""labels": {"s": 1.5}"#, "from 0 to 2"),
            (r#""labels": {"n": "maybe"}"#, "true or false"),
            (r#""labels": {"typo": true}"#, "not one of the row's questions"),
            (r#""targets": {"n": {"true": -1}}"#, "a number from 0"),
            (r#""targets": {"n": {"true": 0}}"#, "all zeros"),
            (r#""label": {"n": true}"#, "\"labels\" is missing"),
        ] {
            let error = golds(answers).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn files_are_read_as_windows_tools_save_them() {
        let good = row(r#""labels": {"n": true}"#);
        let text = format!("\u{feff}{good}\r\n\r\n{good}");
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.into_bytes(), utf16] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            let data = Dataset::open(file.path()).unwrap();
            assert_eq!(data.rows.iter().map(|row| row.line).collect::<Vec<_>>(), [1, 3]);
            assert_eq!((&data.rows[0].request.state, data.unlabelled), (&Json::String("é".into()), 4));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1024, ..Default::default() })]

        #[test]
        fn a_damaged_row_is_an_error_or_a_consistent_row(at in 0..200usize, patch in r#"[0-9a-z"{}\[\],:.-]?"#) {
            let mut text: Vec<char> = row(r#""labels": {"c": "x", "s": 1}, "targets": {"n": {"true": 0.5}}"#).chars().collect();
            text.splice(at..=at, patch.chars());
            if let Ok((row, _)) = Row::parse(1, &String::from_iter(text)) {
                prop_assert_eq!(row.golds.len(), row.request.questions.len());
                for (gold, question) in row.golds.iter().zip(&row.request.questions) {
                    let total: f64 = gold.distribution(question.options.len()).iter().sum();
                    prop_assert!((total - 1.0).abs() < 1e-9);
                }
            }
        }
    }
}
