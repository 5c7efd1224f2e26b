//! Other tools' rows, rewritten into Fulmen's own form. docs/formats/rows.md lists them.

use fulmen_decision::json::{Json, Object};

use crate::files::name;

/// The id of the question of a row that has only one.
const ONLY_QUESTION: &str = "q";
const ROW_KEYS: [&str; 11] = [
    "id",
    "group",
    "family",
    "state",
    "questions",
    "question",
    "labels",
    "targets",
    "gold",
    "expected",
    "answers",
];
const QUESTION_KEYS: [&str; 6] = [
    "type",
    "instructions",
    "criteria",
    "label",
    "target",
    "answer",
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Dialect {
    Own,
    JevBench,
    DecisionIndex,
    Kev,
    Laya,
    Decisionformer,
    Decider,
    /// Its questions are in another file.
    Flat,
}

impl Dialect {
    pub fn name(self) -> &'static str {
        match self {
            Self::Own => "Fulmen or mlx-decision",
            Self::JevBench => "JevBench",
            Self::DecisionIndex => "Decision Index",
            Self::Kev => "kev",
            Self::Laya => "laya",
            Self::Decisionformer => "decisionformer",
            Self::Decider => "decider",
            Self::Flat => "with shared questions",
        }
    }

    /// Whether a label between two answers is a soft one.
    pub fn has_fractions(self) -> bool {
        matches!(self, Self::Laya | Self::Decisionformer | Self::Flat)
    }
}

/// Gives the row `questions`, `labels` and `targets` by question id, and says whose it was.
pub(super) fn translate(row: &mut Object) -> Result<Dialect, String> {
    lower_keys(row, &ROW_KEYS);
    let has = |key: &str| given(row, key).is_some();
    if !has("state")
        && ["logits", "probs", "level_logits", "response"]
            .into_iter()
            .any(has)
    {
        return Err(
            "this is a model's answer, and not a labelled row; pass the file as --reads".into(),
        );
    }
    let dialect = match (given(row, "questions"), given(row, "question")) {
        (Some(Json::Array(_)), _) => listed_questions(row),
        (None, Some(Json::Object(_))) => one_question(row),
        (None, _) => {
            return Err(
                "\"questions\" is missing; put them in the row, or name their file with --questions".into()
            );
        }
        _ if has("labels") => Dialect::Own,
        _ if has("_evaluation") => decision_index(row),
        _ if ["gold", "expected", "answers", "teachers"]
            .into_iter()
            .any(has) =>
        {
            answers_by_question(row)?
        }
        _ if has("targets") => Dialect::Own,
        _ => labels_inside(row, "label"),
    };
    tidy(row);
    Ok(dialect)
}

/// Puts the known keys, and each question's type, in lower case.
pub(super) fn tidy(row: &mut Object) {
    lower_keys(row, &ROW_KEYS);
    for question in questions(row).map(|(_, question)| question) {
        if let Some(Json::String(kind)) = question.get_mut("type") {
            *kind = kind.trim().to_lowercase();
        }
    }
}

fn given<'a>(row: &'a Object, key: &str) -> Option<&'a Json> {
    row.get(key).filter(|value| **value != Json::Null)
}

fn take(row: &mut Object, key: &str) -> Option<Json> {
    row.shift_remove(key).filter(|value| *value != Json::Null)
}

fn set(row: &mut Object, key: &str, value: Option<Json>) {
    row.extend(value.map(|value| (key.into(), value)));
}

fn lower_keys(fields: &mut Object, known: &[&str]) {
    let is_misspelled = |key: &&String| {
        known
            .iter()
            .any(|known| key.eq_ignore_ascii_case(known) && !fields.contains_key(*known))
    };
    for key in Vec::from_iter(fields.keys().filter(is_misspelled).cloned()) {
        let value = take(fields, &key);
        set(fields, &key.to_lowercase(), value);
    }
}

fn questions(row: &mut Object) -> impl Iterator<Item = (&String, &mut Object)> {
    let all = if let Some(Json::Object(all)) = row.get_mut("questions") {
        Some(all)
    } else {
        None
    };
    all.into_iter().flatten().filter_map(|(id, question)| {
        let Json::Object(question) = question else {
            return None;
        };
        lower_keys(question, &QUESTION_KEYS);
        Some((id, question))
    })
}

/// kev, any2jev and archai-jev.
fn labels_inside(row: &mut Object, label_key: &str) -> Dialect {
    for (inner, outer) in [(label_key, "labels"), ("target", "targets")] {
        let found = Object::from_iter(
            questions(row)
                .filter_map(|(id, question)| Some((id.clone(), question.shift_remove(inner)?))),
        );
        set(
            row,
            outer,
            (!found.is_empty()).then_some(Json::Object(found)),
        );
    }
    let meta = take(row, "_meta").unwrap_or(Json::Null);
    for (theirs, ours) in [("id", "id"), ("group_id", "group"), ("source", "family")] {
        set(row, ours, given(row, ours).or(meta.get(theirs)).cloned());
    }
    Dialect::Kev
}

/// decider's teacher rows.
fn listed_questions(row: &mut Object) -> Dialect {
    if let Some(Json::Array(listed)) = take(row, "questions") {
        let numbered = (1..)
            .zip(listed)
            .map(|(number, question)| (format!("{ONLY_QUESTION}{number}"), question));
        set(row, "questions", Some(Json::Object(numbered.collect())));
    }
    labels_inside(row, "answer");
    if let Some(Json::Object(labels)) = row.get_mut("labels") {
        labels.retain(|_, label| label.as_f64() != Some(-1.0));
    }
    Dialect::Decider
}

/// JevBench's items, and decisionformer's short form.
fn one_question(row: &mut Object) -> Dialect {
    let only = |value: Option<Json>| {
        Some(Json::Object(Object::from_iter(
            value.map(|value| (ONLY_QUESTION.into(), value)),
        )))
    };
    let (mut question, provenance) = (
        take(row, "question"),
        take(row, "provenance").unwrap_or(Json::Null),
    );
    let (dialect, label, target) = match take(row, "labels") {
        Some(Json::Array(labels)) => {
            let keys = || labels.iter().filter_map(Json::as_str).map(String::from);
            if let Some(Json::Object(question)) = &mut question
                && given(question, "criteria").is_none()
                && name(question, "type").is_none_or(|kind| kind == "choice")
            {
                set(
                    question,
                    "criteria",
                    Some(Json::Object(keys().map(|key| (key, Json::Null)).collect())),
                );
            }
            // A list follows `labels`, whose order need not be that of the criteria.
            let target = provenance
                .get("gold_probs")
                .cloned()
                .map(|shares| match shares {
                    Json::Array(shares) if shares.len() == labels.len() => {
                        Json::Object(keys().zip(shares).collect())
                    }
                    keyed => keyed,
                });
            let label =
                take(row, "expected").filter(|_| provenance.get("exclude_reason").is_none());
            (Dialect::JevBench, label.clone(), label.and(target))
        }
        _ => {
            family_as_group(row);
            (
                Dialect::Decisionformer,
                take(row, "label"),
                take(row, "target"),
            )
        }
    };
    for (key, value) in [
        ("questions", question),
        ("labels", label),
        ("targets", target),
    ] {
        set(row, key, only(value));
    }
    dialect
}

fn decision_index(row: &mut Object) -> Dialect {
    let evaluation = take(row, "_evaluation")
        .and_then(|value| value.as_object().cloned())
        .unwrap_or_default();
    let case = name(&evaluation, "group_id").map(|case| {
        format!(
            "{}:{case}",
            name(&evaluation, "catalog_id").unwrap_or_default()
        )
    });
    set(row, "id", given(&evaluation, "run_id").cloned());
    set(row, "group", case.map(Json::String));
    set(
        row,
        "family",
        given(row, "family")
            .or(given(&evaluation, "dataset"))
            .cloned(),
    );
    let mut labels = take(row, "expected").unwrap_or(Json::Object(Object::new()));
    if let (Json::Object(labels), true) = (&mut labels, given(row, "scoring").is_some()) {
        // A ranking, a set of accepted answers or a forecast has no one right option.
        labels
            .retain(|_, label| !matches!(label, Json::Array(_) | Json::Object(_) | Json::Float(_)));
    }
    set(row, "labels", Some(labels));
    Dialect::DecisionIndex
}

/// laya, whose `gold` holds distributions, and decisionformer, whose `gold` holds labels.
fn answers_by_question(row: &mut Object) -> Result<Dialect, String> {
    let is_laya = ["gold", "answers", "teachers", "family"]
        .iter()
        .all(|key| given(row, key).is_none());
    let mut dialect = if is_laya {
        Dialect::Laya
    } else {
        Dialect::Decisionformer
    };
    let mut object = |key: &str| match take(row, key) {
        None => Ok(Object::new()),
        Some(Json::Object(entries)) => Ok(entries),
        Some(_) => Err(format!("\"{key}\" must be an object keyed by question id")),
    };
    let (mut labels, mut targets) = (Object::new(), object("targets")?);
    for (id, answer) in [object("answers")?, object("expected")?, object("gold")?]
        .into_iter()
        .flatten()
    {
        if let Some(shares) = answer.get("probabilities") {
            dialect = Dialect::Laya;
            labels.shift_remove(&id);
            targets.insert(id, shares.clone());
        } else if answer != Json::Null {
            labels.insert(id, answer);
        }
    }
    for (id, shares) in object("teachers")?
        .into_iter()
        .filter(|(id, _)| !labels.contains_key(id))
    {
        targets.entry(id).or_insert(shares);
    }
    if dialect == Dialect::Decisionformer {
        family_as_group(row);
    }
    set(row, "labels", Some(Json::Object(labels)));
    set(row, "targets", Some(Json::Object(targets)));
    Ok(dialect)
}

/// In decisionformer, `family` is what must stay in one split, and `task` the kind of task.
fn family_as_group(row: &mut Object) {
    if given(row, "group").is_none() {
        let (family, task) = (take(row, "family"), take(row, "task"));
        set(row, "group", family);
        set(row, "family", task);
    }
}
