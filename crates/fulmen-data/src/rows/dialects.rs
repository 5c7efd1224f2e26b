//! Translates the row formats of other tools into Fulmen's own, in which `questions`, `labels` and
//! `targets` are objects keyed by question id. docs/formats/rows.md shows each format.
//!
//! Such a format is a *dialect*. kev, any2jev, archai-jev, laya, decider and decisionformer are
//! other projects that train decision models. A *target* is a soft label, and a *teacher* is a
//! model whose answers serve as labels. JevBench calls its rows *items*.

use fulmen_decision::json::{Json, Object};

use super::error::RowError;
use super::one_question_rows::{is_box_item, translate_box_item, translate_listed_options};
use super::option_keys::LevelNumbers;
use super::spelling::is_digits;
use crate::files::{non_null, non_null_text, parse_embedded_json};

/// In a translated row of the Decision Index, the list of each question's right options.
pub(super) const ACCEPTED_KEY: &str = "accepted";
/// In a translated row of laya, the labels that count only between tied shares.
pub(super) const TIE_BREAKERS_KEY: &str = "expected";

/// The id of a question that has none. The questions of a list also get their number, as in `q1`.
const DEFAULT_QUESTION_ID: &str = "q";
/// The keys of a row that are accepted in upper or lower case.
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
/// The keys of a row whose values are objects or lists, and may therefore be JSON text.
const NESTED_KEYS: [&str; 16] = [
    "questions",
    "question",
    "labels",
    "targets",
    "target",
    "gold",
    "expected",
    "answers",
    "teachers",
    "options",
    "option_descriptions",
    "soft_target",
    "provenance",
    "scoring",
    "_meta",
    "_evaluation",
];
/// The values of decider's `group`, which are kinds of message.
const DECIDER_MESSAGE_KINDS: [&str; 3] = ["generic", "specific", "catchall"];
/// The keys of a question that are accepted in upper or lower case.
const QUESTION_KEYS: [&str; 6] = [
    "type",
    "instructions",
    "criteria",
    "label",
    "target",
    "answer",
];

/// The format of a row. Most are named after the tool or benchmark that writes them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Dialect {
    Fulmen,
    JevBench,
    DecisionIndex,
    Kev,
    Laya,
    Decisionformer,
    Decider,
    /// An image with one box question.
    BoxItem,
    /// A row of plain columns, whose questions are in a separate file.
    Flat,
}

impl Dialect {
    /// The format's name in a dataset's summary.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fulmen => "Fulmen or mlx-decision",
            Self::JevBench => "JevBench",
            Self::DecisionIndex => "Decision Index",
            Self::Kev => "kev",
            Self::Laya => "laya",
            Self::Decisionformer => "decisionformer",
            Self::Decider => "decider",
            Self::BoxItem => "box items",
            Self::Flat => "with shared questions",
        }
    }

    /// Whether a label between two answers, such as 0.7 for a yes/no question, is a soft label.
    pub fn allows_fractional_labels(self) -> bool {
        matches!(self, Self::Laya | Self::Decisionformer)
    }

    /// What a number means as the label of a score. The other tools define it as an index.
    pub fn level_numbers(self) -> LevelNumbers {
        match self {
            Self::Fulmen | Self::Flat => LevelNumbers::Unstated,
            _ => LevelNumbers::Indices,
        }
    }

    /// Completes "questions that", for the questions of such rows that are not scored.
    pub fn why_unlabelled(self) -> &'static str {
        match self {
            Self::DecisionIndex => "have no label, or that the Decision Index scores as a ranking",
            Self::Kev => "have no label, or that kev marks as unknowable",
            Self::Decider => "have no label, or one that decider's teacher did not confirm",
            _ => "have no label",
        }
    }
}

/// Detects a row's dialect from its keys, and rewrites the row in Fulmen's own format.
pub(super) fn translate(row: &mut Object) -> Result<Dialect, RowError> {
    lowercase_known_keys(row, &ROW_KEYS);
    parse_json_text(row);
    let has = |key: &str| non_null(row, key).is_some();
    let has_any = |keys: &[&str]| keys.iter().any(|key| has(key));
    if !has("state") && has_any(&["logits", "probs", "level_logits", "response"]) {
        return Err(RowError::IsModelOutput);
    }
    let dialect = match (non_null(row, "questions"), non_null(row, "question")) {
        (Some(Json::Array(_)), _) => translate_decider(row),
        (None, Some(Json::Object(_))) => translate_single_question(row),
        (None, Some(Json::String(_))) if has("options") => translate_listed_options(row)?,
        (None, None) if is_box_item(row) => translate_box_item(row),
        (None, _) => return Err(RowError::MissingQuestions),
        _ if has("labels") => translate_own(row),
        _ if has("_evaluation") => translate_decision_index(row),
        _ if has_any(&["gold", "expected", "answers", "teachers"]) => translate_keyed_answers(row)?,
        _ if has("targets") => Dialect::Fulmen,
        _ => translate_kev(row)?,
    };
    normalize_case(row);
    Ok(dialect)
}

/// Parses the values that are JSON text, as they are in a row that once was a table's. The record
/// is parsed only if the questions are such text too, because a record may be any text.
fn parse_json_text(row: &mut Object) {
    let has_text_questions = matches!(row.get("questions"), Some(Json::String(_)));
    for (key, value) in row {
        let is_nested =
            NESTED_KEYS.contains(&key.as_str()) || (key == "state" && has_text_questions);
        if is_nested && matches!(value, Json::String(_)) {
            *value = parse_embedded_json(std::mem::replace(value, Json::Null));
        }
    }
}

/// Lowercases the known keys of a row and of its questions, and each question's type.
pub(super) fn normalize_case(row: &mut Object) {
    lowercase_known_keys(row, &ROW_KEYS);
    for (_, question) in questions_mut(row) {
        lowercase_known_keys(question, &QUESTION_KEYS);
        if let Some(Json::String(kind)) = question.get_mut("type") {
            *kind = kind.trim().to_lowercase();
        }
    }
}

/// Removes `key`, and returns its value unless that is null.
pub(super) fn remove_field(row: &mut Object, key: &str) -> Option<Json> {
    row.shift_remove(key).filter(|value| *value != Json::Null)
}

pub(super) fn insert_if_some(row: &mut Object, key: &str, value: Option<Json>) {
    if let Some(value) = value {
        row.insert(key.into(), value);
    }
}

/// Lowercases each key that is one of `known` in another case, unless the lowercase key exists.
fn lowercase_known_keys(fields: &mut Object, known: &[&str]) {
    let needs_lowercasing = |key: &str| {
        known
            .iter()
            .any(|known| key.eq_ignore_ascii_case(known) && !fields.contains_key(*known))
    };
    let keys: Vec<String> = fields
        .keys()
        .filter(|key| needs_lowercasing(key))
        .cloned()
        .collect();
    for key in keys {
        let value = remove_field(fields, &key);
        insert_if_some(fields, &key.to_lowercase(), value);
    }
}

/// The row's questions with their ids. Malformed questions are skipped here, and reported when the
/// request is parsed.
fn questions_mut(row: &mut Object) -> Vec<(&String, &mut Object)> {
    let Some(Json::Object(questions)) = row.get_mut("questions") else {
        return Vec::new();
    };
    questions
        .iter_mut()
        .filter_map(|(id, question)| match question {
            Json::Object(fields) => Some((id, fields)),
            _ => None,
        })
        .collect()
}

/// Whether the question `id` of a row is a score.
fn is_score(row: &Object, id: &str) -> bool {
    let question = row.get("questions").and_then(|questions| questions.get(id));
    let kind = question.and_then(|question| question.get("type")?.as_str());
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case("score"))
}

/// Turns the text of an index into a number, so that it is not taken for a level's description.
fn as_number(label: Json) -> Json {
    match label {
        Json::String(text) if is_digits(&text) && (text == "0" || !text.starts_with('0')) => {
            Json::Integer(text)
        }
        other => other,
    }
}

/// Prepares a row of Fulmen's own format.
///
/// Fulmen 0.1.0 split a table into rows that have `targets`, and each level's index as text. In
/// such a row, "3" must not pass for the description of a rating from 1 to 5.
fn translate_own(row: &mut Object) -> Dialect {
    let Some(targets @ Json::Object(_)) = row.get("targets") else {
        return Dialect::Fulmen;
    };
    let Some(Json::Object(labels)) = row.get("labels") else {
        return Dialect::Fulmen;
    };
    let mut labels = labels.clone();
    for (id, label) in &mut labels {
        let may_be_index = targets
            .get(id)
            .is_none_or(|target| target.get("0").is_some());
        if may_be_index && is_score(row, id) {
            *label = as_number(label.clone());
        }
    }
    row.insert("labels".into(), Json::Object(labels));
    Dialect::Fulmen
}

/// Translates a row of kev, whose answers are inside its questions or under `_meta.gold`.
fn translate_kev(row: &mut Object) -> Result<Dialect, RowError> {
    let meta = row.get("_meta").cloned().unwrap_or(Json::Null);
    extract_inline_labels(row, "label");
    if non_null(row, "labels").is_none()
        && let Some(gold) = meta.get("gold")
    {
        row.insert("gold".into(), gold.clone());
        collect_keyed_answers(row)?;
    }
    // The record of an unknowable question lacks the facts, so its label is arbitrary.
    let is_unknowable = |source: Option<&Json>| source.and_then(Json::as_str) == Some("unknowable");
    remove_answers(row, |question| {
        is_unknowable(meta.get("source")) || is_unknowable(question.get("src"))
    });
    Ok(Dialect::Kev)
}

/// Removes the label and the target of each question for which `is_excluded` holds.
fn remove_answers(row: &mut Object, is_excluded: impl Fn(&Object) -> bool) {
    let excluded: Vec<String> = questions_mut(row)
        .into_iter()
        .filter(|(_, question)| is_excluded(question))
        .map(|(id, _)| id.clone())
        .collect();
    for key in ["labels", "targets"] {
        if let Some(Json::Object(answers)) = row.get_mut(key) {
            for id in &excluded {
                answers.swap_remove(id);
            }
        }
    }
}

/// Translates a row whose questions contain their own label, under `label_key`, and whose ids are
/// under `_meta`. kev, any2jev and archai-jev write such rows.
fn extract_inline_labels(row: &mut Object, label_key: &str) {
    for (question_key, row_key) in [(label_key, "labels"), ("target", "targets")] {
        let mut by_question = Object::new();
        for (id, question) in questions_mut(row) {
            lowercase_known_keys(question, &QUESTION_KEYS);
            if let Some(value) = question.shift_remove(question_key) {
                by_question.insert(id.clone(), value);
            }
        }
        if !by_question.is_empty() {
            row.insert(row_key.into(), Json::Object(by_question));
        }
    }
    let meta = remove_field(row, "_meta").unwrap_or(Json::Null);
    for (meta_key, row_key) in [("id", "id"), ("group_id", "group"), ("source", "family")] {
        let value = non_null(row, row_key).or(meta.get(meta_key)).cloned();
        insert_if_some(row, row_key, value);
    }
}

/// Translates a teacher row of decider: a list of questions, each with its `answer`, where -1 means
/// that the answer is unknown.
fn translate_decider(row: &mut Object) -> Dialect {
    if let Some(Json::Array(list)) = remove_field(row, "questions") {
        let by_id = (1..)
            .zip(list)
            .map(|(number, question)| (format!("{DEFAULT_QUESTION_ID}{number}"), question));
        row.insert("questions".into(), Json::Object(by_id.collect()));
    }
    extract_inline_labels(row, "answer");
    if let Some(Json::Object(labels)) = row.get_mut("labels") {
        labels.retain(|_, label| label.as_f64() != Some(-1.0));
    }

    let kind =
        non_null_text(row, "group").filter(|group| DECIDER_MESSAGE_KINDS.contains(&&**group));
    if kind.is_some() {
        row.shift_remove("group");
    }
    // decider drops an answer that its teacher did not give again. The exception is a generic
    // message that the teacher sent to the catch-all option, which is the teacher's known bias.
    let catch_all = remove_field(row, "catchall").filter(|_| kind.as_deref() == Some("generic"));
    remove_answers(row, |question| {
        let is_known_bias =
            catch_all.is_some() && question.get("teacher_pred") == catch_all.as_ref();
        question.get("teacher_ok") == Some(&Json::Bool(false)) && !is_known_bias
    });
    Dialect::Decider
}

/// Translates a row with one `question`. It is a JevBench item if `labels` lists the options, and
/// otherwise decisionformer's short form.
fn translate_single_question(row: &mut Object) -> Dialect {
    let mut question = remove_field(row, "question");
    let provenance = remove_field(row, "provenance").unwrap_or(Json::Null);
    let Some(Json::Array(option_keys)) = remove_field(row, "labels") else {
        adopt_decisionformer_grouping(row);
        let label = remove_field(row, "label");
        let target = remove_field(row, "target");
        insert_single_question(row, question, label, target);
        return Dialect::Decisionformer;
    };

    let keys = || {
        option_keys
            .iter()
            .filter_map(Json::as_str)
            .map(String::from)
    };
    if let Some(Json::Object(question)) = &mut question
        && non_null(question, "criteria").is_none()
        && non_null_text(question, "type").is_none_or(|kind| kind == "choice")
    {
        let criteria = keys().map(|key| (key, Json::Null)).collect();
        question.insert("criteria".into(), Json::Object(criteria));
    }
    let is_excluded = provenance.get("exclude_reason").is_some();
    let mut label = remove_field(row, "expected").filter(|_| !is_excluded);
    let kind = question.as_ref().and_then(|question| question.get("type"));
    if kind.and_then(Json::as_str) == Some("score") {
        label = label.map(as_number);
    }
    let target = match provenance.get("gold_probs") {
        _ if label.is_none() => None,
        // A list is in the order of `labels`, which need not be the order of the criteria.
        Some(Json::Array(list)) if list.len() == option_keys.len() => {
            Some(Json::Object(keys().zip(list.iter().cloned()).collect()))
        }
        other => other.cloned(),
    };
    insert_single_question(row, question, label, target);
    Dialect::JevBench
}

/// Stores a row's only question, label and target under [`DEFAULT_QUESTION_ID`].
pub(super) fn insert_single_question(
    row: &mut Object,
    question: Option<Json>,
    label: Option<Json>,
    target: Option<Json>,
) {
    for (key, value) in [
        ("questions", question),
        ("labels", label),
        ("targets", target),
    ] {
        let mut by_id = Object::new();
        insert_if_some(&mut by_id, DEFAULT_QUESTION_ID, value);
        row.insert(key.into(), Json::Object(by_id));
    }
}

/// Translates a row of the Decision Index, whose ids are under `_evaluation` and whose labels are
/// under `expected`.
fn translate_decision_index(row: &mut Object) -> Dialect {
    let evaluation = match remove_field(row, "_evaluation") {
        Some(Json::Object(fields)) => fields,
        _ => Object::new(),
    };
    insert_if_some(row, "id", non_null(&evaluation, "run_id").cloned());
    if let Some(group_id) = non_null_text(&evaluation, "group_id") {
        let catalog_id = non_null_text(&evaluation, "catalog_id").unwrap_or_default();
        row.insert(
            "group".into(),
            Json::String(format!("{catalog_id}:{group_id}")),
        );
    }
    let family = non_null(row, "family")
        .or(non_null(&evaluation, "dataset"))
        .cloned();
    insert_if_some(row, "family", family);

    let mut labels = remove_field(row, "expected").unwrap_or(Json::Object(Object::new()));
    let mut accepted = Object::new();
    if let Some(scoring) = non_null(row, "scoring")
        && let Json::Object(labels) = &mut labels
    {
        // A ranking labels only its relevant documents, so every label that it has says yes.
        if scoring.get("type").and_then(Json::as_str) == Some("retrieval_ranking") {
            labels.clear();
        }
        for (id, label) in labels.iter_mut() {
            let listed = scoring.get("accepted");
            if let Some(Json::Array(options)) = listed.map(|all| all.get(id).unwrap_or(all))
                && let Some(first) = options.first()
            {
                if !options.contains(label) {
                    *label = first.clone();
                }
                accepted.insert(id.clone(), Json::Array(options.clone()));
            }
        }
        // Any other answer that is not a single option belongs to a scorer of the benchmark's own.
        labels
            .retain(|_, label| !matches!(label, Json::Array(_) | Json::Object(_) | Json::Float(_)));
    }
    row.insert("labels".into(), labels);
    row.insert(ACCEPTED_KEY.into(), Json::Object(accepted));
    Dialect::DecisionIndex
}

/// Translates a row whose answers are keyed by question id under `answers`, `expected` or `gold`.
/// laya stores distributions there, and decisionformer stores labels.
fn translate_keyed_answers(row: &mut Object) -> Result<Dialect, RowError> {
    let may_be_decisionformer = ["gold", "answers", "teachers", "family"]
        .iter()
        .any(|key| non_null(row, key).is_some());
    let has_distributions = collect_keyed_answers(row)?;
    if has_distributions || !may_be_decisionformer {
        return Ok(Dialect::Laya);
    }
    adopt_decisionformer_grouping(row);
    Ok(Dialect::Decisionformer)
}

/// Moves a row's keyed answers to `labels` and `targets`. Returns whether any was a distribution.
fn collect_keyed_answers(row: &mut Object) -> Result<bool, RowError> {
    let mut has_distributions = false;
    let mut labels = Object::new();
    let mut tie_breakers = Object::new();
    let mut targets = remove_keyed_object(row, "targets")?;
    // If several keys answer one question, the later key wins.
    for key in ["answers", "expected", "gold"] {
        for (id, answer) in remove_keyed_object(row, key)? {
            if let Some(probabilities) = answer.get("probabilities") {
                has_distributions = true;
                let earlier_label = labels.swap_remove(&id);
                let own_label = answer.get("label").cloned();
                if own_label.is_none() {
                    insert_if_some(&mut tie_breakers, &id, earlier_label);
                } else if is_score(row, &id) && probabilities.get("0").is_some() {
                    insert_if_some(&mut labels, &id, own_label.map(as_number));
                } else {
                    insert_if_some(&mut labels, &id, own_label);
                }
                targets.insert(id, probabilities.clone());
            } else if answer != Json::Null {
                labels.insert(id, answer);
            }
        }
    }
    // A teacher's distribution is used only for a question that has no other answer.
    for (id, probabilities) in remove_keyed_object(row, "teachers")? {
        if !labels.contains_key(&id) {
            targets.entry(id).or_insert(probabilities);
        }
    }

    row.insert("labels".into(), Json::Object(labels));
    row.insert("targets".into(), Json::Object(targets));
    row.insert(TIE_BREAKERS_KEY.into(), Json::Object(tie_breakers));
    Ok(has_distributions)
}

/// Removes and returns the object under `key`. A missing key gives an empty object.
fn remove_keyed_object(row: &mut Object, key: &'static str) -> Result<Object, RowError> {
    match remove_field(row, key) {
        None => Ok(Object::new()),
        Some(Json::Object(entries)) => Ok(entries),
        Some(_) => Err(RowError::NotKeyedByQuestion { key }),
    }
}

/// Renames decisionformer's `family`, the rows that must stay in one split, to `group`, and its
/// `task`, the kind of task, to `family`. A row that has a `group` stays as it is.
pub(super) fn adopt_decisionformer_grouping(row: &mut Object) {
    if non_null(row, "group").is_none() {
        let family = remove_field(row, "family");
        let task = remove_field(row, "task");
        insert_if_some(row, "group", family);
        insert_if_some(row, "family", task);
    }
}
