//! The prompts of a re-read, which shows the model the record a second time, after the question.
//!
//! There are two layouts. `twice` repeats the user's turn. `header` starts with a list of all the
//! request's questions, and comes from FlexDM, another decision-model project.

use std::sync::Arc;

use crate::error::{ContractError, TokenizeError};
use crate::json::{Json, JsonStyle, Object};
use crate::profile::RereadLayout;
use crate::prompt::Prompt;
use crate::prompter::Prompter;
use crate::question::{Question, QuestionType};
use crate::tokenizer::Tokenizer;

// These strings are FlexDM's; see NOTICE.
const READ_AGAIN: &str = "\n\nRead the same input again before answering:\n";
const QUESTION_LIST_HEADING: &str = "Questions that will be asked about the context:\n";
const DEFAULT_NOUL_INSTRUCTIONS: &str = "Which answer fits the context?";
/// The text that starts the assistant's turn, so that the next token is an option's label.
const ASSISTANT_TURN_START: &str = "Answer: (";

/// In the header layout, up to this many options are tokenized as one text. With more options, each
/// label is tokenized apart from the rest of its line.
const MAX_OPTIONS_IN_ONE_PIECE: usize = 10;

/// In the header layout, the elements of an array that is at least this long are numbered.
const MIN_NUMBERED_ARRAY_LEN: usize = 8;

/// Makes re-read prompts in one layout, for one model's vocabulary.
#[derive(Clone, Debug)]
pub struct Rereader {
    layout: RereadLayout,
    /// The header layout's labels: those of `A` to `Z` and `AA` to `ZZ` that are single tokens.
    labels: Vec<LetterLabel>,
}

#[derive(Clone, Debug)]
struct LetterLabel {
    text: String,
    token_id: u32,
}

/// What a re-read's prompt is made from.
pub(crate) struct RereadInput<'a> {
    pub record: &'a Json,
    /// The question that is read again.
    pub question: &'a Question,
    /// The prompt of the question's first read.
    pub first_prompt: &'a Prompt,
    /// Every question of the request. The header layout lists them before the record.
    pub all_questions: &'a [Arc<Question>],
}

impl Rereader {
    /// Fails if the user's turn cannot be found in the contract's prompts.
    pub fn new(layout: RereadLayout, prompter: &Prompter) -> Result<Self, ContractError> {
        if prompter
            .chat_format()
            .split(prompter.sample_prompt())
            .is_none()
        {
            return Err(ContractError::RereadNeedsUserTurn {
                name: prompter.contract().name.clone(),
            });
        }
        if layout == RereadLayout::Header && prompter.tokenizer().adds_leading_space() {
            return Err(ContractError::RereadNeedsWholePrompt);
        }
        Ok(Self {
            layout,
            labels: letter_labels(prompter.tokenizer()),
        })
    }

    /// Whether this layout reads questions of this type again.
    pub(crate) fn covers(&self, kind: QuestionType) -> bool {
        match self.layout {
            RereadLayout::Header => kind != QuestionType::Score,
            RereadLayout::Twice => kind != QuestionType::Noul,
        }
    }

    /// Whether the prompt lists the options last to first. The header layout puts no before yes.
    pub(crate) fn reverses_options(&self, kind: QuestionType) -> bool {
        self.layout == RereadLayout::Header && kind == QuestionType::Noul
    }

    /// The prompt of the re-read, or `None` if the layout cannot express the question or the prompt
    /// would not fit the context.
    pub(crate) fn prompt(
        &self,
        prompter: &Prompter,
        input: &RereadInput,
    ) -> Result<Option<Prompt>, TokenizeError> {
        let mut prompt;
        // The prompt's text, in pieces that are tokenized one by one.
        let pieces = match self.layout {
            RereadLayout::Twice => {
                let Some(first) = prompter.chat_format().split(&input.first_prompt.text) else {
                    return Ok(None);
                };
                prompt = input.first_prompt.clone();
                let user_text = first.user_text;
                vec![[first.before, user_text, READ_AGAIN, user_text, first.after].concat()]
            }
            RereadLayout::Header => {
                let Some(labels) = self.labels.get(..input.question.options.len()) else {
                    return Ok(None);
                };
                prompt = Prompt::of_labels(labels.iter().map(|label| label.token_id).collect());
                self.header_pieces(prompter, input)
            }
        };
        prompt.text = pieces.concat();
        prompt.token_ids.clear();
        for piece in &pieces {
            prompt.token_ids.extend(prompter.tokenizer().encode(piece)?);
        }
        let fits = prompt.token_ids.len() <= prompter.context();
        Ok(fits.then_some(prompt))
    }

    /// The header layout: a list of all questions, the record and the question, and then all three
    /// again. Where the pieces are cut decides the tokens, so it is part of the layout.
    fn header_pieces(&self, prompter: &Prompter, input: &RereadInput) -> Vec<String> {
        let tokenizer = prompter.tokenizer();
        let chat_format = prompter.chat_format();

        let mut question_list = QUESTION_LIST_HEADING.to_owned();
        for question in input.all_questions {
            question_list += &format!("- {}\n", instructions_text(question, tokenizer));
        }
        question_list.push('\n');
        let record = escaped_text(&number_long_arrays(input.record), tokenizer);
        let context = format!("Context:\n{record}");
        let repetition = format!("{READ_AGAIN}{question_list}{context}");
        let question_pieces = self.question_pieces(input.question, tokenizer);

        let mut pieces = vec![chat_format.before_lone_user.clone(), question_list, context];
        pieces.extend_from_slice(&question_pieces);
        pieces.push(repetition);
        pieces.extend(question_pieces);
        pieces.push(chat_format.after_user.clone());
        pieces.push(ASSISTANT_TURN_START.to_owned());
        pieces
    }

    /// The question and its options in the header layout, one `(A) name: description` to a line.
    fn question_pieces(&self, question: &Question, tokenizer: &Tokenizer) -> Vec<String> {
        let options = &question.options;
        let named_descriptions: Vec<(&str, &Json)> = if question.kind == QuestionType::Noul {
            vec![
                ("no", &options[Question::NO].description),
                ("yes", &options[Question::YES].description),
            ]
        } else {
            options
                .iter()
                .map(|option| (option.key.as_str(), &option.description))
                .collect()
        };

        let mut option_pieces: Vec<String> = Vec::new();
        for ((name, description), label) in named_descriptions.into_iter().zip(&self.labels) {
            let mut after_label = format!(") {}", tokenizer.escape(name));
            if !is_blank(description) {
                after_label += ": ";
                after_label += &escaped_text(description, tokenizer);
            }
            option_pieces.extend(["\n(".to_owned(), label.text.clone(), after_label]);
        }

        let instructions = instructions_text(question, tokenizer);
        let mut pieces = vec![format!("\n\nQuestion: {instructions}\nOptions:")];
        if options.len() <= MAX_OPTIONS_IN_ONE_PIECE {
            pieces.push(option_pieces.concat());
        } else {
            pieces.extend(option_pieces);
        }
        pieces
    }
}

fn letter_labels(tokenizer: &Tokenizer) -> Vec<LetterLabel> {
    let mut texts: Vec<String> = ('A'..='Z').map(String::from).collect();
    for first in 'A'..='Z' {
        texts.extend(('A'..='Z').map(|second| format!("{first}{second}")));
    }
    let mut labels = Vec::new();
    for text in texts {
        if let Some(token_id) = tokenizer.single_token(&text) {
            labels.push(LetterLabel { text, token_id });
        }
    }
    labels
}

fn is_blank(value: &Json) -> bool {
    *value == Json::Null || value.as_str() == Some("")
}

fn escaped_text(value: &Json, tokenizer: &Tokenizer) -> String {
    tokenizer.escape(&value.to_text(JsonStyle::Inline))
}

/// A question's instructions as the header layout writes them.
fn instructions_text(question: &Question, tokenizer: &Tokenizer) -> String {
    let instructions = question.instructions.as_ref();
    if question.kind == QuestionType::Noul && instructions.is_none_or(is_blank) {
        return DEFAULT_NOUL_INSTRUCTIONS.to_owned();
    }
    match instructions {
        Some(instructions) => escaped_text(instructions, tokenizer),
        None => String::new(),
    }
}

/// Copies `value`, and gives each element of a long array an `_index` field.
fn number_long_arrays(value: &Json) -> Json {
    match value {
        Json::Array(items) => {
            let copies = items.iter().map(number_long_arrays);
            if items.len() < MIN_NUMBERED_ARRAY_LEN {
                return Json::Array(copies.collect());
            }
            let numbered = copies
                .enumerate()
                .map(|(index, item)| with_index(index, item));
            Json::Array(numbered.collect())
        }
        Json::Object(entries) => {
            let copies = entries
                .iter()
                .map(|(key, item)| (key.clone(), number_long_arrays(item)));
            Json::Object(copies.collect())
        }
        other => other.clone(),
    }
}

/// An object of `_index` and the item's own fields. An item that is no object goes under `value`.
fn with_index(index: usize, item: Json) -> Json {
    let mut entries = Object::new();
    entries.insert("_index".to_owned(), Json::Integer(index.to_string()));
    match item {
        Json::Object(fields) => entries.extend(fields),
        other => {
            entries.insert("value".to_owned(), other);
        }
    }
    Json::Object(entries)
}
