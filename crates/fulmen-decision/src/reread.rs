//! The prompts of a re-read, in which the model meets the record again with the question already in view.

use crate::frame::Frame;
use crate::json::{Json, JsonStyle, Object};
use crate::{ContractError, Prompt, Prompter, Question, QuestionType, RereadLayout};

// These strings are FlexDM's; see NOTICE.
const AGAIN: &str = "\n\nRead the same input again before answering:\n";
const LIST_HEADING: &str = "Questions that will be asked about the context:\n";
const USUAL_YES_NO_QUESTION: &str = "Which answer fits the context?";
const ANSWER_SLOT: &str = "Answer: (";
/// With more options, each label is tokenized apart from its line.
const FEW_OPTIONS: usize = 10;
/// The elements of an array this long are told their positions.
const LONG_ARRAY: usize = 8;

/// A layout, bound to a model's vocabulary.
#[derive(Clone, Debug)]
pub struct Rereader {
    layout: RereadLayout,
    labels: Vec<(String, u32)>,
}

/// What a re-read is about.
pub(crate) struct Subject<'a> {
    pub state: &'a Json,
    pub question: &'a Question,
    pub first: &'a Prompt,
    /// All of the request's.
    pub questions: &'a [Question],
}

impl Rereader {
    /// Fails if the user's turn cannot be told from the rest of a prompt.
    pub fn new(layout: RereadLayout, prompter: &Prompter) -> Result<Self, ContractError> {
        let letters = || ('A'..='Z').map(String::from);
        let names = letters().chain(
            letters().flat_map(|first| letters().map(move |second| first.clone() + &second)),
        );
        let labels = names.filter_map(|name| {
            prompter
                .tokenizer()
                .single_token(&name)
                .map(|id| (name, id))
        });
        match prompter.frame.split(prompter.sample()) {
            Some(_) => Ok(Self {
                layout,
                labels: labels.collect(),
            }),
            None => Err(ContractError::Template {
                name: prompter.contract().name.clone(),
                reason: format!("a re-read needs {}", Frame::NEEDS),
            }),
        }
    }

    /// Whether questions of this type are read again.
    pub(crate) fn covers(&self, kind: QuestionType) -> bool {
        kind != if self.layout == RereadLayout::Header {
            QuestionType::Score
        } else {
            QuestionType::Noul
        }
    }

    /// The prompt, and whether it lists the options in reverse. `None` if it would not fit.
    pub(crate) fn prompt(
        &self,
        prompter: &Prompter,
        subject: Subject,
    ) -> Result<Option<(Prompt, bool)>, String> {
        let Subject {
            question, first, ..
        } = subject;
        let (pieces, mut prompt) = match (self.layout, prompter.frame.split(&first.text)) {
            (RereadLayout::Twice, Some([before, turn, after])) => (
                vec![[before, turn, AGAIN, turn, after].concat()],
                first.clone(),
            ),
            (RereadLayout::Header, _) if question.options.len() <= self.labels.len() => {
                let labels = self.labels[..question.options.len()]
                    .iter()
                    .map(|(_, id)| *id);
                (
                    self.header_pieces(prompter, subject),
                    Prompt::of_labels(labels.collect()),
                )
            }
            _ => return Ok(None),
        };
        prompt.text = pieces.concat();
        prompt.token_ids = pieces
            .iter()
            .map(|piece| prompter.tokenizer().encode(piece))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let is_reversed =
            self.layout == RereadLayout::Header && question.kind == QuestionType::Noul;
        Ok((prompt.token_ids.len() <= prompter.context()).then_some((prompt, is_reversed)))
    }

    /// Each piece is tokenized apart.
    fn header_pieces(
        &self,
        prompter: &Prompter,
        Subject {
            state,
            question,
            questions,
            ..
        }: Subject,
    ) -> Vec<String> {
        let text = |value: &Json| {
            prompter
                .tokenizer()
                .escape(&value.to_text(JsonStyle::Inline))
        };
        let is_given = |value: &&Json| **value != Json::Null && value.as_str() != Some("");
        let asked = |question: &Question| match (&question.instructions, question.kind) {
            (given, QuestionType::Noul) => given
                .as_ref()
                .filter(is_given)
                .map_or(USUAL_YES_NO_QUESTION.into(), text),
            (given, _) => given.as_ref().map(text).unwrap_or_default(),
        };
        let list = format!(
            "{LIST_HEADING}{}\n",
            String::from_iter(
                questions
                    .iter()
                    .map(|question| format!("- {}\n", asked(question)))
            )
        );
        let context = format!("Context:\n{}", text(&with_positions(state)));

        let mut options = Vec::from_iter(
            question
                .options
                .iter()
                .map(|option| (option.key.as_str(), &option.description)),
        );
        if question.kind == QuestionType::Noul {
            options = vec![("no", options[1].1), ("yes", options[0].1)];
        }
        let lines =
            options
                .into_iter()
                .zip(&self.labels)
                .flat_map(|((name, description), (label, _))| {
                    let description = Some(description)
                        .filter(is_given)
                        .map_or(String::new(), |given| format!(": {}", text(given)));
                    [
                        "\n(".into(),
                        label.clone(),
                        format!(") {}{description}", prompter.tokenizer().escape(name)),
                    ]
                });
        let mut asking = vec![format!("\n\nQuestion: {}\nOptions:", asked(question))];
        match question.options.len() <= FEW_OPTIONS {
            true => asking.push(lines.collect()),
            false => asking.extend(lines),
        }
        let again = format!("{AGAIN}{list}{context}");
        let closing = vec![prompter.frame.after_user.clone(), ANSWER_SLOT.into()];
        [
            vec![prompter.frame.before_lone_user.clone(), list, context],
            asking.clone(),
            vec![again],
            asking,
            closing,
        ]
        .concat()
    }
}

fn with_positions(value: &Json) -> Json {
    let numbered = |(position, item): (usize, Json)| {
        let mut entries = Object::from([("_index".into(), Json::Integer(position.to_string()))]);
        match item {
            Json::Object(own) => entries.extend(own),
            other => drop(entries.insert("value".into(), other)),
        }
        Json::Object(entries)
    };
    match value {
        Json::Array(items) if items.len() >= LONG_ARRAY => Json::Array(
            items
                .iter()
                .map(with_positions)
                .enumerate()
                .map(numbered)
                .collect(),
        ),
        Json::Array(items) => Json::Array(items.iter().map(with_positions).collect()),
        Json::Object(entries) => Json::Object(
            entries
                .iter()
                .map(|(key, item)| (key.clone(), with_positions(item)))
                .collect(),
        ),
        other => other.clone(),
    }
}
