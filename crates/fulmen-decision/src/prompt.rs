//! The one renderer: training, reading and serving all get their prompts here.

use std::sync::{Arc, OnceLock};

use fulmen_image::{Image, Picture, Sizing};
use minijinja::context;

use crate::boxes::Pieces;
use crate::frame::Frame;
use crate::images::{Scene, Sight};
use crate::json::{Json, JsonStyle};
use crate::template::{Template, is_python_space};
use crate::{
    BoxRules, Contract, ContractError, Question, QuestionType, Request, RequestError, Tokenizer,
};

/// Bounds the work and memory of one request, whose record is repeated for each question.
const MAX_REQUEST_TOKENS: usize = 1 << 23;

/// The record's last tokens may merge with the text that follows.
const SEAM_TOKENS: usize = 2;

pub(crate) fn check_total(tokens: usize) -> Result<(), RequestError> {
    if tokens > MAX_REQUEST_TOKENS {
        Err(RequestError::TooManyTokens {
            limit: MAX_REQUEST_TOKENS,
        })
    } else {
        Ok(())
    }
}

/// One question, ready for the model.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The whole text.
    pub text: String,
    /// Its tokens; never empty.
    pub token_ids: Vec<u32>,
    /// Each image, with the index of its first token.
    pub images: Vec<(usize, Arc<Picture>)>,
    /// The tokens whose logits are read.
    pub label_ids: Vec<u32>,
    /// For each of those, the index of the option that it counts for, in ascending order.
    pub label_options: Vec<usize>,
    /// About how many of its first tokens any other question about the record would share; 0 if that is unknown.
    pub record_end: usize,
    probability_floor: f64,
}

impl Prompt {
    /// One with a token for each option, whose text and tokens are still to be set.
    pub fn of_labels(label_ids: Vec<u32>) -> Self {
        let label_options = (0..label_ids.len()).collect();
        Self {
            text: String::new(),
            token_ids: Vec::new(),
            images: Vec::new(),
            label_ids,
            label_options,
            record_end: 0,
            probability_floor: 0.0,
        }
    }

    /// How many of its first tokens `other` has too, with the same images behind them.
    pub fn shared_with(&self, other: &Self) -> usize {
        let differing = self
            .images
            .iter()
            .zip(&other.images)
            .find(|((_, own), (_, other))| own.key() != other.key());
        crate::common_prefix_len([&self.token_ids[..], &other.token_ids])
            .min(differing.map_or(usize::MAX, |((start, _), _)| *start))
    }

    /// One logit for each option, from one for each label token. An option's tokens add their probabilities.
    pub fn option_logits(&self, label_logits: &[f32]) -> Vec<f64> {
        let add = |a: f64, b: f64| a.max(b) + (-(a - b).abs()).exp().ln_1p();
        let mut logits: Vec<f64> = Vec::new();
        for (&option, &logit) in self.label_options.iter().zip(label_logits) {
            match logits.get_mut(option) {
                Some(sum) => *sum = add(*sum, logit.into()),
                None => logits.push(logit.into()),
            }
        }
        let total = logits
            .iter()
            .copied()
            .reduce(add)
            .expect("a question has an option");
        logits
            .into_iter()
            .map(|logit| logit.max(total + self.probability_floor.ln()))
            .collect()
    }
}

struct Label {
    text: String,
    token_ids: Vec<u32>,
}

/// A contract bound to a tokenizer.
pub struct Prompter {
    contract: Contract,
    tokenizer: Tokenizer,
    template: Template,
    labels: Vec<Label>,
    context: usize,
    opening: Vec<u32>,
    sample: String,
    pub(crate) frame: Frame,
    /// Or else why the model takes no images.
    sight: Result<Sight, String>,
    pieces: OnceLock<Result<Pieces, String>>,
}

impl Prompter {
    /// Checks the labels and the template. Prompts may have up to `context` tokens.
    pub fn new(
        contract: Contract,
        mut tokenizer: Tokenizer,
        context: usize,
    ) -> Result<Self, ContractError> {
        if let Some(split) = contract.split {
            tokenizer.use_split(split)?;
        }
        let name = contract.name.clone();
        let mut labels: Vec<Label> = Vec::new();
        for text in contract.label_texts() {
            let is_new = |id: &u32| labels.iter().all(|label| label.token_ids[0] != *id);
            let Some(id) = tokenizer.single_token(&text).filter(is_new) else {
                return Err(ContractError::Label { name, label: text });
            };
            let byte_token = tokenizer
                .byte_token(&text)
                .filter(|&byte| contract.sum_byte_tokens && byte != id);
            labels.push(Label {
                text,
                token_ids: std::iter::once(id).chain(byte_token).collect(),
            });
        }
        if labels.len() < 2 {
            return Err(ContractError::NoLabels { name });
        }
        let broken = |reason: String| ContractError::Template {
            name: name.clone(),
            reason,
        };
        let template = Template::compile(contract.standalone_template(None))
            .map_err(|error| broken(error.to_string()))?;
        let mut prompter = Self {
            frame: Frame::new(&contract, &contract),
            sight: Err("it has no vision tower".into()),
            pieces: OnceLock::new(),
            contract,
            tokenizer,
            template,
            labels,
            context,
            opening: Vec::new(),
            sample: String::new(),
        };
        (prompter.opening, prompter.sample) = prompter.find_opening().map_err(broken)?;
        Ok(prompter)
    }

    /// Lends the chat format of `usual` to a contract that does not name the parts of its own.
    pub fn borrow_frame(&mut self, usual: &Contract) {
        self.frame = Frame::new(&self.contract, usual);
    }

    /// Lets prompts have up to `max_images` images, or says why they cannot have any.
    pub fn set_sight(&mut self, sizing: Result<Sizing, String>, max_images: usize) {
        let rules = self
            .contract
            .images
            .as_ref()
            .ok_or("its contract has no [images] table");
        self.sight =
            sizing.and_then(|sizing| Sight::new(rules?, &self.tokenizer, sizing, max_images));
    }

    /// How images are sized, or why the model takes none.
    pub fn sizing(&self) -> Result<Sizing, &str> {
        self.sight
            .as_ref()
            .map(|sight| sight.sizing)
            .map_err(String::as_str)
    }

    pub(crate) fn sight(&self) -> Result<&Sight, RequestError> {
        self.sight.as_ref().map_err(|reason| {
            RequestError::Images(format!(
                "this model reads text only, and no images: {reason}"
            ))
        })
    }

    /// The images at their usual size. `finish` gets each picture.
    pub(crate) fn scene(
        &self,
        images: &[Image],
        finish: impl Fn(Picture) -> Result<Picture, String>,
    ) -> Result<Scene, RequestError> {
        if images.is_empty() {
            return Ok(Scene::default());
        }
        self.sight()
            .and_then(|sight| sight.scene(images, &sight.sizing, finish))
    }

    pub(crate) fn box_pieces(&self, rules: &BoxRules) -> Result<Pieces, String> {
        self.pieces
            .get_or_init(|| Pieces::new(rules.convention, &self.tokenizer))
            .clone()
    }

    /// The contract in use.
    pub fn contract(&self) -> &Contract {
        &self.contract
    }

    /// The tokenizer, with the contract's split.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens in a prompt.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Shortens the context to `tokens`, if it is longer.
    pub fn limit_context(&mut self, tokens: usize) {
        self.context = self.context.min(tokens);
    }

    /// The tokens that prompts usually start with: the system text and its frame.
    pub fn opening(&self) -> &[u32] {
        &self.opening
    }

    /// Renders a question of each type, which also shows that the template works.
    /// Returns the tokens that their prompts share, and one prompt.
    fn find_opening(&self) -> Result<(Vec<u32>, String), String> {
        let probe = r#"{"state": "", "questions": {"c": {"criteria": {"a": null, "b": "text"}},
            "n": {"type": "noul"}, "s": {"type": "score", "instructions": "?", "criteria": [1, 2]}}}"#;
        let questions = Request::parse(probe).expect("a valid request").questions;
        let mut sequences = Vec::new();
        for (question, state) in questions.iter().zip(["a", "{", "\n9"]) {
            sequences.push(self.tokenizer.encode(&self.render(
                state,
                question,
                &Scene::default(),
            )?)?);
        }
        let shared = crate::common_prefix_len(sequences.iter().map(Vec::as_slice));
        Ok((
            sequences[0][..shared].to_vec(),
            self.render("a", &questions[0], &Scene::default())?,
        ))
    }

    /// The text of some prompt, which shows the template's frame.
    pub(crate) fn sample(&self) -> &str {
        &self.sample
    }

    /// The record as the contract spells it, before escaping.
    pub(crate) fn state_text(&self, state: &Json) -> String {
        state.to_text(self.contract.state_json)
    }

    pub(crate) fn check_options(&self, question: &Question) -> Result<usize, RequestError> {
        let (found, limit) = (question.options.len(), self.labels.len());
        if found > limit {
            Err(RequestError::TooManyOptions {
                id: question.id.clone(),
                found,
                limit,
            })
        } else {
            Ok(found)
        }
    }

    /// A prompt without labels, for the question with this `id`.
    pub(crate) fn encode(
        &self,
        id: &str,
        text: String,
        scene: &Scene,
    ) -> Result<Prompt, RequestError> {
        let (context, taken) = (self.context, scene.added_tokens() + scene.reserve);
        let failed = |reason| RequestError::Question {
            id: id.into(),
            reason,
        };
        let token_ids = self
            .tokenizer
            .encode_within(&text, context.saturating_sub(taken))
            .map_err(failed)?;
        let mut token_ids = token_ids.map_err(|tokens| RequestError::TooLong {
            id: id.into(),
            tokens: tokens + taken,
            context,
        })?;
        if token_ids.is_empty() {
            return Err(failed(
                "the contract's template gives it an empty prompt".into(),
            ));
        }
        let images = scene.expand(&mut token_ids).map_err(failed)?;
        Ok(Prompt {
            text,
            token_ids,
            images,
            ..Prompt::of_labels(Vec::new())
        })
    }

    /// `state` has been escaped.
    pub(crate) fn prompt(
        &self,
        state: &str,
        question: &Question,
        scene: &Scene,
    ) -> Result<Prompt, RequestError> {
        let found = self.check_options(question)?;
        let text =
            self.render(state, question, scene)
                .map_err(|reason| RequestError::Question {
                    id: question.id.clone(),
                    reason,
                })?;
        let prompt = self.encode(&question.id, text, scene)?;
        let labels = self.labels[..found].iter().enumerate();
        let (label_options, label_ids) = labels
            .flat_map(|(option, label)| label.token_ids.iter().map(move |&id| (option, id)))
            .unzip();
        let after_record = prompt
            .text
            .find(state.trim())
            .filter(|_| !state.trim().is_empty())
            .map(|start| &prompt.text[start + state.trim().len()..]);
        let tail = after_record.and_then(|rest| self.tokenizer.encode_long(rest).ok());
        Ok(Prompt {
            record_end: tail.map_or(0, |tail| {
                prompt
                    .token_ids
                    .len()
                    .saturating_sub(tail.len() + SEAM_TOKENS)
            }),
            label_ids,
            label_options,
            probability_floor: self.contract.probability_floor,
            ..prompt
        })
    }

    pub(crate) fn render(
        &self,
        state: &str,
        question: &Question,
        scene: &Scene,
    ) -> Result<String, String> {
        let escape = |text: &str| self.tokenizer.escape(text);
        let instructions = question
            .instructions
            .as_ref()
            .map(|given| given.to_text(self.contract.instructions_json));
        let mut instructions = instructions.as_deref().unwrap_or_default();
        if self.contract.trim_instructions_start {
            instructions = instructions.trim_start_matches(is_python_space);
        }
        let options = question.options.iter().zip(&self.labels).enumerate().map(
            |(index, (option, label))| {
                let given =
                    option.description != Json::Null || question.kind == QuestionType::Score;
                let mut description =
                    given.then(|| escape(&option.description.to_text(JsonStyle::Inline)));
                if self.contract.trim_last_description && index + 1 == question.options.len() {
                    description = description.as_deref().map(trim_description);
                }
                context! { label => label.text.as_str(), key => escape(&option.key), description }
            },
        );
        let inputs = context! {
            type => question.kind.name(),
            state,
            instructions => escape(instructions),
            options => options.collect::<Vec<_>>(),
            images => scene.markers,
            adds_nothing => true,
        };
        self.template
            .render(inputs)
            .map_err(|error| error.to_string())
    }
}

/// A description of white space alone keeps one space, so that templates do not take it for a missing one.
fn trim_description(description: &str) -> String {
    match description.trim_end_matches(is_python_space) {
        "" if !description.is_empty() => " ".into(),
        trimmed => trimmed.into(),
    }
}
