//! Records that hold logits or probabilities with the right answer: decider's, and tables of the same.

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_decision::{AttentionMode, QuestionType, first_maximum};

use super::{Read, Scale, probabilities};
use crate::Gold;
use crate::files::{field, folded, name, number, unpacked};
use crate::rows::labels::Options;

/// The keys that hold a record's numbers. In a table, `logits:KEY` and `probs:KEY` are one option's column.
const NUMBERS: [(&str, Scale); 6] = [
    ("level_logits", Scale::LevelOdds),
    ("logits", Scale::Logits),
    ("logit", Scale::Logits),
    ("probs", Scale::Probabilities),
    ("prob", Scale::Probabilities),
    ("probabilities", Scale::Probabilities),
];
const GOLD: [&str; 2] = ["gold", "label"];

/// Whether a record with these keys has numbers.
pub(super) fn has_numbers<'a>(mut keys: impl Iterator<Item = &'a String>) -> bool {
    keys.any(|key| {
        NUMBERS
            .iter()
            .any(|(name, _)| folded(name) == folded(key.split(':').next().unwrap_or_default()))
    })
}

fn numbers(fields: &Object) -> Option<(Json, Scale)> {
    NUMBERS.into_iter().find_map(|(key, scale)| {
        let columns = fields
            .iter()
            .filter(|(_, cell)| **cell != Json::Null)
            .filter_map(|(column, cell)| {
                let (_, option) = column
                    .split_once(':')
                    .filter(|(start, _)| folded(start) == key)?;
                Some((option.trim().to_owned(), cell.clone()))
            });
        let spread = || {
            Some(Object::from_iter(columns))
                .filter(|spread| !spread.is_empty())
                .map(Json::Object)
        };
        Some((
            given(fields, key).cloned().map(unpacked).or_else(spread)?,
            scale,
        ))
    })
}

fn given<'a>(fields: &'a Object, key: &str) -> Option<&'a Json> {
    field(fields, key).filter(|value| **value != Json::Null)
}

/// A level's `[no, yes]` logits count only by their difference.
fn log_odds(pair: &Json) -> Result<Json, String> {
    let odds = if let Json::Array(pair) = pair
        && let [no, yes] = &pair[..]
    {
        number(yes).zip(number(no))
    } else {
        None
    };
    odds.map(|(yes, no)| Json::Float(yes - no))
        .ok_or("\"level_logits\" must hold a [no, yes] pair for each level".into())
}

/// `None` if the record has no right answer.
pub(super) fn parse(
    line: usize,
    fields: &Object,
    usual_mode: AttentionMode,
) -> Result<Option<Read>, String> {
    let text = |key: &str| given(fields, key).map(|value| value.to_text(JsonStyle::Compact));
    let (mut values, scale) =
        numbers(fields).ok_or("it has no \"logits\", \"probs\" or \"level_logits\"")?;
    let kind = match text("type") {
        None => return Err("\"type\" is missing; give choice, noul or score".into()),
        Some(kind) => serde_json::from_value(kind.to_lowercase().into())
            .map_err(|_| format!("the type {kind:?} is unknown; use choice, noul or score"))?,
    };
    if let (Json::Array(pairs), Scale::LevelOdds) = (&values, scale) {
        values = Json::Array(pairs.iter().map(log_odds).collect::<Result<_, _>>()?);
    }
    if let (Some(odds), Scale::Logits, QuestionType::Noul) = (number(&values), scale, kind) {
        values = Json::Array(vec![Json::Float(0.0), Json::Float(odds)]);
    }
    let is_listed = matches!(values, Json::Array(_));
    let named = match (given(fields, "options").cloned().map(unpacked), &values) {
        (Some(Json::Array(keys)), Json::Array(listed)) => {
            let keys = Vec::from_iter(keys.iter().map(|key| key.to_text(JsonStyle::Compact)));
            let keyed = Object::from_iter(keys.iter().cloned().zip(listed.iter().cloned()));
            if keyed.len() != listed.len() || keys.len() != listed.len() {
                return Err(format!(
                    "\"options\" must have a different name for each of the {} numbers",
                    listed.len()
                ));
            }
            Some(keyed)
        }
        (_, values) => values.as_object().cloned(),
    };
    let count = named.as_ref().map_or(
        if let Json::Array(listed) = &values {
            listed.len()
        } else {
            0
        },
        Object::len,
    );
    let numbered = || Vec::from_iter((0..count).map(|at| at.to_string()));
    let keys = match (kind, &named) {
        (QuestionType::Noul, _) => vec!["true".into(), "false".into()],
        (QuestionType::Score, Some(named)) if named.keys().all(|key| numbered().contains(key)) => {
            numbered()
        }
        (QuestionType::Score, Some(named))
            if !is_listed && named.keys().all(|key| key.parse::<f64>().is_ok()) =>
        {
            return Err(format!(
                "a score's levels must be numbered from 0 to {} without a gap",
                count - 1
            ));
        }
        (_, Some(named)) => named.keys().cloned().collect(),
        (_, None) => numbered(),
    };
    let options = Options::new(kind, &keys);

    let shares = options.numbers(&named.clone().map_or(values, Json::Object))?;
    let logits = match scale {
        Scale::Probabilities => probabilities::validate(shares)?,
        _ => shares
            .into_iter()
            .collect::<Option<_>>()
            .ok_or("an option has no logit")?,
    };

    let in_own_order = |target: Json| match (target, named.as_ref().filter(|_| is_listed)) {
        (Json::Array(shares), Some(named)) if shares.len() == count => {
            Json::Object(named.keys().cloned().zip(shares).collect())
        }
        (target, _) => target,
    };
    let target = given(fields, "target")
        .map(|target| options.distribution(&in_own_order(unpacked(target.clone()))))
        .transpose()?;
    if target.is_none() && GOLD.iter().all(|key| field(fields, key).is_none()) {
        return Err("\"gold\" is missing; give the right option's index".into());
    }
    let option = match (given(fields, GOLD[0]), given(fields, GOLD[1])) {
        (Some(unknown), _)
            if number(unknown) == Some(-1.0) && (is_listed || options.index(unknown).is_err()) =>
        {
            None
        }
        // A number counts along the record's own list, whatever its options are called. Among columns, a name wins.
        (Some(gold), _)
            if let (Some(at), Some(named)) = (number(gold), &named)
                && (is_listed || options.index(gold).is_err()) =>
        {
            let key = named
                .keys()
                .enumerate()
                .find(|(index, _)| *index as f64 == at)
                .ok_or(format!(
                    "\"gold\" must be the index of one of the {count} options"
                ))?
                .1;
            Some(options.index(&Json::String(key.clone()))?)
        }
        (gold, label) => gold
            .or(label)
            .map(|label| options.index(label))
            .transpose()?,
    };
    let Some(option) = option.or(target.as_deref().map(first_maximum)) else {
        return Ok(None);
    };

    let mode = text("attention_mode").map(|mode| {
        AttentionMode::from_name(&mode.to_lowercase()).ok_or(format!(
            "the mode {mode:?} is unknown; use causal or bidirectional"
        ))
    });
    let (id, question) = (
        text("id").unwrap_or(format!("line-{line}")),
        name(fields, "question").unwrap_or(kind.to_string()),
    );
    let read = Read {
        group: text("group"),
        family: text("family"),
        attention_mode: mode.transpose()?.unwrap_or(usual_mode),
        image: text("image").is_some_and(|flag| {
            !["false", "no", "0", "0.0"].contains(&flag.to_lowercase().as_str())
        }),
        scale,
        ..Read::new(id, question, kind, keys, logits, Gold { option, target })
    };
    read.validated().map(Some)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::files::JsonFile;

    fn read(text: &str) -> Result<Option<Read>, String> {
        parse(1, &JsonFile::parse(text)?, AttentionMode::Causal)
    }

    #[test]
    fn every_spelling_of_a_yes_no_record_puts_yes_first() {
        for rest in [
            r#""logits": [-1, 2], "gold": 1"#,
            r#""logits": [2, -1], "options": ["true", "false"], "gold": 0"#,
            r#""logits": "[2, -1]", "options": "[\"yes\", \"no\"]", "gold": "0""#,
            r#""logits": [2, -1], "options": ["true", "false"], "target": [0.9, 0.1]"#,
            r#""logits": {"no": -1, "yes": 2}, "gold": true"#,
            r#""Logit:No": "-1,0", "Logit:Yes": "2", "Label": "YES""#,
        ] {
            let read = read(&format!(r#"{{"type": "noul", {rest}}}"#))
                .unwrap()
                .unwrap();
            assert_eq!((read.logits, read.gold), (vec![2.0, -1.0], 0), "{rest}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1024, ..Default::default() })]

        #[test]
        fn a_damaged_record_is_an_error_or_gives_probabilities(which in 0..3usize, at in 0..60usize, patch in r#"[0-9e"{}\[\],:.-]?"#) {
            let mut text: Vec<char> = [
                r#"{"type":"score","level_logits":[[0,1],[2,1]],"gold":1,"target":[1,3]}"#,
                r#"{"type":"noul","logits":[0.25,0.75],"options":["no","yes"],"gold":1}"#,
                r#"{"type":"choice","logits":{"a":1,"b":200000},"gold":"b","group":"one"}"#,
            ][which].chars().collect();
            text.splice(at..=at, patch.chars());
            if let Ok(Some(read)) = read(&String::from_iter(text)) {
                prop_assert!((read.log_probabilities(0.7).iter().map(|p| p.exp()).sum::<f64>() - 1.0).abs() < 1e-9);
            }
        }
    }
}
