//! Parses *logit lines*, which are other tools' form of a read: one question's logits or
//! probabilities, with its right answer (`gold`). A logit line is a JSON object as the tool
//! `decider` writes it, or a table's row with the same fields.

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_decision::{AttentionMode, QuestionType};

use super::error::ReadError;
use super::logit_dialects::{self, Tempering, is_kev_line};
use super::probabilities::validate_probabilities;
use super::read::{Flaw, LogitScale, Read};
use crate::files::{find_field, non_null_text, normalize_name, parse_embedded_json, parse_number};
use crate::rows::{Gold, INDEX_KEY, LevelNumbers, OptionKeys};

/// The keys that may hold a line's numbers, in order of preference. A table may instead have a
/// column for each option, such as `logits:yes` or `probs:billing`.
const NUMBER_KEYS: [(&str, LogitScale); 7] = [
    ("level_logits", LogitScale::LevelOdds),
    (LEVEL_PROBABILITIES_KEY, LogitScale::LevelOdds),
    ("logits", LogitScale::Logits),
    ("logit", LogitScale::Logits),
    ("probs", LogitScale::Probabilities),
    ("prob", LogitScale::Probabilities),
    ("probabilities", LogitScale::Probabilities),
];
/// The key of a score's `[no, yes]` probabilities for each level.
const LEVEL_PROBABILITIES_KEY: &str = "level_probs";
/// Stands in for a level's probability of 0, which has no logarithm.
const MIN_LEVEL_PROBABILITY: f64 = 1e-12;
/// The value of `gold` for a line whose right answer is unknown.
const UNKNOWN_GOLD: f64 = -1.0;
/// The values of `image` that mean that the request had no image.
const FALSE_SPELLINGS: [&str; 4] = ["false", "no", "0", "0.0"];

/// Whether any of a line's keys, or of a table's columns, holds logits or probabilities.
pub(super) fn has_numbers<'a>(keys: impl Iterator<Item = &'a String>) -> bool {
    let keys: Vec<&String> = keys.collect();
    if is_kev_line(|wanted| keys.iter().any(|key| *key == wanted)) {
        return true;
    }
    keys.iter().any(|key| {
        let name = normalize_name(key.split(':').next().unwrap_or_default());
        NUMBER_KEYS
            .iter()
            .any(|(known, _)| normalize_name(known) == name)
    })
}

/// A logit line that has a right answer.
pub(super) struct LogitLine {
    pub read: Read,
    pub tempering: Tempering,
}

/// Parses the logit line whose line number is `line`. Returns `None` if its right answer is
/// unknown.
pub(super) fn parse_logit_line(
    line: usize,
    fields: Object,
    default_mode: AttentionMode,
) -> Result<Option<LogitLine>, ReadError> {
    let translated = logit_dialects::translate(fields)?;
    let tempering = translated.tempering;
    let read = parse_read(line, &translated.fields, default_mode)?;
    Ok(read.map(|read| LogitLine { read, tempering }))
}

fn parse_read(
    line: usize,
    fields: &Object,
    default_mode: AttentionMode,
) -> Result<Option<Read>, ReadError> {
    let (mut written_values, scale) = find_numbers(fields).ok_or(ReadError::MissingNumbers)?;
    let mut flaw = None;
    if scale == LogitScale::LevelOdds && loose_value(fields, "level_logits").is_none() {
        flaw = take_logarithms(&mut written_values)?;
    }
    let kind = parse_question_type(fields)?;
    let numbers = OptionNumbers::new(fields, expand_log_odds(written_values, scale, kind)?)?;
    let keys = numbers.option_keys(kind)?;
    let options = OptionKeys::new(kind, keys.clone());

    let by_option = options.numbers_by_option(&numbers.values, LevelNumbers::Unstated)?;
    let logits: Vec<f64> = if scale == LogitScale::Probabilities {
        validate_probabilities(by_option)?
    } else {
        by_option
            .into_iter()
            .collect::<Option<_>>()
            .ok_or(ReadError::MissingLogit)?
    };
    let Some(gold) = parse_gold(fields, &numbers, &options)? else {
        return Ok(None);
    };

    let id = loose_text(fields, "id").unwrap_or_else(|| format!("line-{line}"));
    let question = non_null_text(fields, "question").unwrap_or_else(|| kind.to_string());
    let mut read = Read::new(id, question, kind, keys, logits, gold);
    read.group = loose_text(fields, "group");
    read.family = loose_text(fields, "family");
    read.attention_mode = parse_attention_mode(fields)?.unwrap_or(default_mode);
    read.image = loose_text(fields, "image")
        .is_some_and(|flag| !FALSE_SPELLINGS.contains(&flag.to_lowercase().as_str()));
    read.scale = scale;
    read.flaw = flaw;
    read.validate()?;
    Ok(Some(read))
}

/// The value under any spelling of `key`, unless it is null.
fn loose_value<'a>(fields: &'a Object, key: &str) -> Option<&'a Json> {
    find_field(fields, key).filter(|value| **value != Json::Null)
}

/// The text of [`loose_value`].
fn loose_text(fields: &Object, key: &str) -> Option<String> {
    loose_value(fields, key).map(|value| value.to_text(JsonStyle::Compact))
}

/// The line's numbers and their scale, from one field or from a column for each option.
fn find_numbers(fields: &Object) -> Option<(Json, LogitScale)> {
    for (key, scale) in NUMBER_KEYS {
        if let Some(value) = loose_value(fields, key) {
            return Some((parse_embedded_json(value.clone()), scale));
        }
        let mut by_option = Object::new();
        for (column, cell) in fields {
            if let Some((name, option)) = column.split_once(':')
                && normalize_name(name) == key
                && *cell != Json::Null
            {
                by_option.insert(option.trim().to_owned(), cell.clone());
            }
        }
        if !by_option.is_empty() {
            return Some((Json::Object(by_option), scale));
        }
    }
    None
}

fn parse_question_type(fields: &Object) -> Result<QuestionType, ReadError> {
    let name = loose_text(fields, "type").ok_or(ReadError::MissingType)?;
    let lowercase = serde_json::Value::String(name.to_lowercase());
    serde_json::from_value(lowercase).map_err(|_| ReadError::UnknownType { name })
}

fn parse_attention_mode(fields: &Object) -> Result<Option<AttentionMode>, ReadError> {
    let Some(name) = loose_text(fields, "attention_mode") else {
        return Ok(None);
    };
    match AttentionMode::from_name(&name.to_lowercase()) {
        Some(mode) => Ok(Some(mode)),
        None => Err(ReadError::UnknownAttentionMode { name }),
    }
}

/// Turns the `[no, yes]` probabilities of each level into logits. A probability of 0 is a flaw.
fn take_logarithms(pairs: &mut Json) -> Result<Option<Flaw>, ReadError> {
    let Json::Array(pairs) = pairs else {
        return Err(ReadError::InvalidLevelLogits);
    };
    let mut flaw = None;
    for pair in pairs {
        let Json::Array(pair) = pair else {
            return Err(ReadError::InvalidLevelLogits);
        };
        for value in pair {
            let probability = parse_number(value)
                .filter(|probability| (0.0..=1.0).contains(probability))
                .ok_or(ReadError::ProbabilityOutOfRange)?;
            if probability == 0.0 {
                flaw = Some(Flaw::Saturated);
            }
            *value = Json::Float(probability.max(MIN_LEVEL_PROBABILITY).ln());
        }
    }
    Ok(flaw)
}

/// Brings the two forms that involve log-odds to one number for each option. Each level's
/// `[no, yes]` logits become their difference, and a yes/no question's single logit `z` becomes the
/// list `[0, z]`.
fn expand_log_odds(values: Json, scale: LogitScale, kind: QuestionType) -> Result<Json, ReadError> {
    if scale == LogitScale::LevelOdds
        && let Json::Array(pairs) = &values
    {
        let log_odds: Option<Vec<Json>> = pairs.iter().map(log_odds_of_pair).collect();
        return log_odds
            .map(Json::Array)
            .ok_or(ReadError::InvalidLevelLogits);
    }
    if scale == LogitScale::Logits
        && kind == QuestionType::Noul
        && let Some(log_odds) = parse_number(&values)
    {
        return Ok(Json::Array(vec![Json::Float(0.0), Json::Float(log_odds)]));
    }
    Ok(values)
}

/// `yes - no` for a pair of logits `[no, yes]`.
fn log_odds_of_pair(pair: &Json) -> Option<Json> {
    let Json::Array(pair) = pair else {
        return None;
    };
    let [no, yes] = pair.as_slice() else {
        return None;
    };
    Some(Json::Float(parse_number(yes)? - parse_number(no)?))
}

/// A line's numbers, with the names of their options if the line has any.
struct OptionNumbers {
    /// An object by option name in the line's order, a list without names, or a single number.
    values: Json,
    /// Whether the line wrote the numbers as a list, so that their positions have a meaning.
    was_list: bool,
}

impl OptionNumbers {
    /// Pairs a list of `values` with the names in the line's `options`, if it has that field.
    fn new(fields: &Object, values: Json) -> Result<Self, ReadError> {
        let was_list = matches!(values, Json::Array(_));
        let names = loose_value(fields, "options")
            .cloned()
            .map(parse_embedded_json);
        let values = match (names, values) {
            (Some(Json::Array(names)), Json::Array(list)) => {
                let number_count = list.len();
                let by_name: Object = names
                    .iter()
                    .map(|name| name.to_text(JsonStyle::Compact))
                    .zip(list)
                    .collect();
                if names.len() != number_count || by_name.len() != number_count {
                    return Err(ReadError::InvalidOptionNames { number_count });
                }
                Json::Object(by_name)
            }
            (_, values) => values,
        };
        Ok(Self { values, was_list })
    }

    /// The keys of the read's options. Options without names are numbered from 0.
    fn option_keys(&self, kind: QuestionType) -> Result<Vec<String>, ReadError> {
        if kind == QuestionType::Noul {
            return Ok(vec!["true".into(), "false".into()]);
        }
        let by_name = match &self.values {
            Json::Object(by_name) => by_name,
            Json::Array(list) => return Ok(numbered_keys(list.len())),
            _ => return Ok(Vec::new()),
        };
        if kind == QuestionType::Score {
            // Levels that are named by their index are put in order.
            let indices = numbered_keys(by_name.len());
            if by_name.keys().all(|name| indices.contains(name)) {
                return Ok(indices);
            }
            if !self.was_list && by_name.keys().all(|name| name.parse::<f64>().is_ok()) {
                return Err(ReadError::MisnumberedLevels {
                    last_level: by_name.len() - 1,
                });
            }
        }
        Ok(by_name.keys().cloned().collect())
    }

    /// Gives a soft target that is a list the same option names as the line's list of numbers.
    fn name_target(&self, target: Json) -> Json {
        match (target, &self.values) {
            (Json::Array(weights), Json::Object(by_name))
                if self.was_list && weights.len() == by_name.len() =>
            {
                Json::Object(by_name.keys().cloned().zip(weights).collect())
            }
            (target, _) => target,
        }
    }
}

fn numbered_keys(count: usize) -> Vec<String> {
    (0..count).map(|index| index.to_string()).collect()
}

/// Parses the right answer from `gold`, `label` or `target`. Returns `None` if it is unknown.
fn parse_gold(
    fields: &Object,
    numbers: &OptionNumbers,
    options: &OptionKeys,
) -> Result<Option<Gold>, ReadError> {
    let mut target = None;
    if let Some(value) = loose_value(fields, "target") {
        let named = numbers.name_target(parse_embedded_json(value.clone()));
        target = Some(options.distribution(&named, LevelNumbers::Unstated)?);
    }
    // An empty `gold` or `label` means an unknown answer, but one of the fields must exist.
    let has_answer_field = find_field(fields, "gold")
        .or(find_field(fields, "label"))
        .is_some();
    if target.is_none() && !has_answer_field {
        return Err(ReadError::MissingGold);
    }

    let labelled_option = if let Some(gold) = loose_value(fields, "gold") {
        gold_option(gold, numbers, options)?
    } else if let Some(label) = loose_value(fields, "label") {
        Some(options.index_of(label, LevelNumbers::Unstated)?)
    } else {
        None
    };
    Ok(Gold::new(labelled_option.map(Gold::hard), target))
}

/// The index of the option that the field `gold` names, or `None` for [`UNKNOWN_GOLD`].
///
/// A number is a position among the line's own options, and is read like the label of a score whose
/// levels are their names. It is therefore refused if it could be another option's name as well.
/// In an object, where positions mean little, a name wins.
fn gold_option(
    gold: &Json,
    numbers: &OptionNumbers,
    options: &OptionKeys,
) -> Result<Option<usize>, ReadError> {
    let by_name = options.index_of(gold, LevelNumbers::Unstated);
    let stated_position = gold.get(INDEX_KEY);
    let number = parse_number(stated_position.unwrap_or(gold));
    let is_named = by_name.is_ok() && stated_position.is_none();
    if number == Some(UNKNOWN_GOLD) && !is_named {
        return Ok(None);
    }
    let Json::Object(values) = &numbers.values else {
        let label = stated_position.unwrap_or(gold);
        return Ok(Some(options.index_of(label, LevelNumbers::Indices)?));
    };
    if number.is_none() || (is_named && !numbers.was_list) {
        return Ok(Some(by_name?));
    }
    let positions = OptionKeys::new(QuestionType::Score, values.keys().cloned().collect());
    let position = positions.index_of(gold, LevelNumbers::Unstated)?;
    let name = Json::String(positions.names()[position].clone());
    Ok(Some(options.index_of(&name, LevelNumbers::Unstated)?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::files::JsonFile;

    const VALID_LINES: [&str; 3] = [
        r#"{"type":"score","level_logits":[[0,1],[2,1]],"gold":1,"target":[1,3]}"#,
        r#"{"type":"noul","logits":[0.25,0.75],"options":["no","yes"],"gold":1}"#,
        r#"{"type":"choice","logits":{"a":1,"b":200000},"gold":"b","group":"one"}"#,
    ];

    fn parse(text: &str) -> Result<Option<Read>, ReadError> {
        parse_read(1, &JsonFile::parse_object(text)?, AttentionMode::Causal)
    }

    #[test]
    fn every_spelling_of_a_yes_no_line_puts_yes_first() {
        // A list without `options` is `[no, yes]`, and a numeric `gold` is a position in the list.
        // `-1,0` is -1.0 with a decimal comma.
        for fields in [
            r#""logits": [-1, 2], "gold": 1"#,
            r#""logits": [2, -1], "options": ["true", "false"], "gold": 0"#,
            r#""logits": "[2, -1]", "options": "[\"yes\", \"no\"]", "gold": "0""#,
            r#""logits": [2, -1], "options": ["true", "false"], "target": [0.9, 0.1]"#,
            r#""logits": {"no": -1, "yes": 2}, "gold": true"#,
            r#""Logit:No": "-1,0", "Logit:Yes": "2", "Label": "YES""#,
        ] {
            let read = parse(&format!(r#"{{"type": "noul", {fields}}}"#))
                .unwrap()
                .unwrap();
            assert_eq!(read.logits, [2.0, -1.0], "{fields}");
            assert_eq!(read.gold, 0, "{fields}");
        }
    }

    #[test]
    fn a_gold_that_could_be_a_position_or_a_name_is_refused_unless_it_is_text() {
        for kind in ["choice", "score"] {
            let line = |gold: &str| {
                let numbers = r#""logits": [0, 1, 2], "options": ["1", "2", "3"]"#;
                parse(&format!(
                    r#"{{"type": "{kind}", {numbers}, "gold": {gold}}}"#
                ))
            };
            assert_eq!(line(r#""1""#).unwrap().unwrap().gold, 0);
            assert_eq!(line(r#"{"index": 1}"#).unwrap().unwrap().gold, 1);
            for gold in ["0", "1", "3"] {
                let message = line(gold).unwrap_err().to_string();
                assert!(message.contains("could be an index"), "{message}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 1024,
            ..Default::default()
        })]

        #[test]
        fn a_damaged_line_is_an_error_or_gives_probabilities(
            line in 0..VALID_LINES.len(),
            position in 0..60usize,
            replacement in r#"[0-9e"{}\[\],:.-]?"#
        ) {
            let mut characters: Vec<char> = VALID_LINES[line].chars().collect();
            characters.splice(position..=position, replacement.chars());
            let damaged: String = characters.into_iter().collect();

            if let Ok(Some(read)) = parse(&damaged) {
                let total: f64 = read.log_probabilities(0.7).into_iter().map(f64::exp).sum();
                prop_assert!((total - 1.0).abs() < 1e-9);
            }
        }
    }
}
