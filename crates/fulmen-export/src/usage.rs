//! The manifest's `usage`: what a model card needs to show how the model is asked.
//!
//! The example request has placeholders for its record, because a card must quote no user's row.

use fulmen_data::LevelNames;
use fulmen_decision::json::JsonStyle;
use fulmen_decision::{Prompter, Question, QuestionType, RecordedColumns, Request};
use fulmen_models::CheckpointOrigin;
use serde::Serialize;
use serde_json::{Value, json};

use crate::plan::ExportPlan;

/// A title names at most this many questions.
const TITLE_QUESTIONS: usize = 3;

#[derive(Serialize)]
pub(crate) struct ModelUsage {
    title: String,
    /// The recurring questions that the model was trained on.
    questions: Vec<QuestionSummary>,
    /// The names of the levels of those that are scores, for the card's table of biases.
    #[serde(skip_serializing_if = "LevelNames::is_empty")]
    levels: LevelNames,
    /// How the training table's columns became the record, if there was a table.
    record: Option<Value>,
    /// The text of a request. A template would not keep the order of an object's keys.
    request: String,
    /// The prompt for the request's first question, unless the model cannot take it.
    prompt: Option<ExamplePrompt>,
    /// The class of transformers that loads the model's folders.
    auto_class: &'static str,
}

#[derive(Serialize)]
struct QuestionSummary {
    id: String,
    #[serde(rename = "type")]
    kind: QuestionType,
    instructions: String,
    /// The options' keys, or the texts of a score's levels.
    options: Vec<String>,
}

#[derive(Serialize)]
struct ExamplePrompt {
    question: String,
    #[serde(rename = "type")]
    kind: QuestionType,
    text: String,
    /// The options' keys, as an answer gives them.
    options: Vec<String>,
    /// For each option, the tokens whose probabilities count for it.
    label_ids: Vec<Vec<u32>>,
}

pub(crate) fn of_plan(plan: &ExportPlan) -> ModelUsage {
    let decision = &plan.decision;
    let mut asked = decision.questions.clone();
    if asked.is_empty() {
        let question = json!({"type": "noul", "instructions": "Is something late?"});
        asked.insert("late".into(), question);
    }
    // llama-server requires instructions, and empty ones give the same prompt as none.
    for question in asked.values_mut().filter_map(Value::as_object_mut) {
        question.entry("instructions").or_insert(json!(""));
    }
    let body = json!({"state": example_record(&decision.columns), "questions": asked});
    let request_text = format!("{body:#}");
    let request = Request::parse(&request_text).ok();

    let questions: Vec<QuestionSummary> = request
        .iter()
        .flat_map(|request| &request.questions)
        .filter(|question| decision.questions.contains_key(&question.id))
        .map(|question| QuestionSummary::of(question))
        .collect();
    let is_composite = matches!(
        plan.model_files.checkpoint.origin(),
        CheckpointOrigin::Folder { config, .. } if config.json.get("text_config").is_some()
    );
    ModelUsage {
        title: title(plan, &questions),
        questions,
        levels: LevelNames::of_trained(&decision.questions),
        record: decision.columns.get("state").cloned(),
        request: request_text,
        prompt: request.and_then(|request| ExamplePrompt::new(request, &plan.model_files.prompter)),
        auto_class: if is_composite {
            "AutoModelForImageTextToText"
        } else {
            "AutoModelForCausalLM"
        },
    }
}

/// A tuned model has the name of its base, unless the user has named it. The title then says what
/// it was tuned for, so that nobody takes the card for that of the base.
fn title(plan: &ExportPlan, questions: &[QuestionSummary]) -> String {
    let name = &plan.decision.name;
    let is_tuned = plan.model_files.adapter.is_some() || plan.model_files.training_id().is_some();
    if plan.settings.name.is_some() || !is_tuned {
        return name.clone();
    }
    let ids: Vec<&str> = questions.iter().map(|question| &*question.id).collect();
    match ids.len() {
        0 => format!("{name}, fine-tuned"),
        1..=TITLE_QUESTIONS => format!("{name}, fine-tuned for {}", ids.join(", ")),
        count => format!("{name}, fine-tuned for {count} questions"),
    }
}

/// A record of the shape that the model was trained on, with `{column}` in place of each cell.
fn example_record(columns: &RecordedColumns) -> Value {
    let placeholder = |column: &str| json!(format!("{{{column}}}"));
    match columns.get("state") {
        None => json!("Put the record here."),
        Some(Value::Array(names)) => names
            .iter()
            .filter_map(Value::as_str)
            .map(|name| (name, placeholder(name)))
            .collect(),
        Some(Value::String(name)) if !name.contains('{') => placeholder(name),
        Some(templates) => templates.clone(),
    }
}

impl QuestionSummary {
    fn of(question: &Question) -> Self {
        let options = question.options.iter().map(|option| match question.kind {
            QuestionType::Score => option.description.to_text(JsonStyle::Inline),
            QuestionType::Choice | QuestionType::Noul => option.key.clone(),
        });
        let instructions = question.instructions.as_ref();
        Self {
            id: question.id.clone(),
            kind: question.kind,
            instructions: instructions
                .map_or(String::new(), |text| text.to_text(JsonStyle::Inline)),
            options: options.collect(),
        }
    }
}

impl ExamplePrompt {
    fn new(mut request: Request, prompter: &Prompter) -> Option<Self> {
        request.questions.truncate(1);
        let prompt = prompter.prompts(&request).ok()?.pop()?;
        let question = request.questions.first()?;
        let mut label_ids = vec![Vec::new(); question.options.len()];
        for (&option, &token_id) in prompt.label_options.iter().zip(&prompt.label_ids) {
            label_ids[option].push(token_id);
        }
        Some(Self {
            question: question.id.clone(),
            kind: question.kind,
            text: prompt.text,
            options: question
                .options
                .iter()
                .map(|option| option.key.clone())
                .collect(),
            label_ids,
        })
    }
}
