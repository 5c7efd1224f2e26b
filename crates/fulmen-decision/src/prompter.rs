//! Renders and tokenizes prompts. Training, evaluation and serving all get their prompts here.

use std::sync::OnceLock;

use fulmen_image::{Image, ImageSizing};
use minijinja::{Value, context};

use crate::box_decoder::BoxTokens;
use crate::chat_format::ChatFormat;
use crate::contract::{BoxRules, Contract};
use crate::error::{
    ContractError, ImagesError, MissingBoxToken, NoImageSupport, PromptError, QuestionError,
    RequestError,
};
use crate::images::{ImageDecoding, ImageSupport, PromptMedia};
use crate::json::{Json, JsonStyle};
use crate::prompt::{Prompt, common_prefix_len};
use crate::question::{Question, QuestionType};
use crate::request::Request;
use crate::template::{JinjaTemplate, is_python_space};
use crate::tokenizer::{LimitedEncoding, Tokenizer};

/// This many of the record's last tokens may merge with the text that follows the record.
const RECORD_BOUNDARY_TOKENS: usize = 2;

/// A request with a question of each type, on which a template is tried.
const PROBE_REQUEST: &str = r#"{"state": "", "questions": {
    "c": {"criteria": {"a": null, "b": "text"}},
    "n": {"type": "noul"},
    "s": {"type": "score", "instructions": "?", "criteria": [1, 2]}
}}"#;

/// A record for each of the probe's questions. The records start differently, so that the common
/// prefix of the prompts ends before the record.
const PROBE_RECORDS: [&str; 3] = ["a", "{", "\n9"];

/// The label of an option, such as ` A`.
struct OptionLabel {
    text: String,
    /// The label's own token, and then its byte-fallback token if the contract counts that too.
    token_ids: Vec<u32>,
}

/// Makes prompts: a contract, which says how a model is asked, bound to the model's tokenizer.
pub struct Prompter {
    contract: Contract,
    tokenizer: Tokenizer,
    template: JinjaTemplate,
    /// Option `i` takes label `i`.
    labels: Vec<OptionLabel>,
    context: usize,
    system_prefix: Vec<u32>,
    sample_prompt: String,
    chat_format: ChatFormat,
    image_support: Result<ImageSupport, NoImageSupport>,
    /// Finding these tokens takes a scan of the vocabulary, so it waits for the first box question.
    box_tokens: OnceLock<Result<BoxTokens, MissingBoxToken>>,
}

impl Prompter {
    /// Checks the contract's labels and template. Prompts may have up to `context` tokens.
    pub fn new(
        contract: Contract,
        mut tokenizer: Tokenizer,
        context: usize,
    ) -> Result<Self, ContractError> {
        if let Some(split) = contract.split {
            tokenizer.use_split(split)?;
        }
        let labels = tokenize_labels(&contract, &tokenizer)?;
        let name = contract.name.clone();
        let broken_template = |reason: PromptError| ContractError::Template {
            name: name.clone(),
            reason,
        };
        let template = JinjaTemplate::compile(contract.standalone_template(None))
            .map_err(|error| broken_template(PromptError::Jinja(error)))?;
        let mut prompter = Self {
            chat_format: ChatFormat::new(&contract, &contract),
            contract,
            tokenizer,
            template,
            labels,
            context,
            system_prefix: Vec::new(),
            sample_prompt: String::new(),
            image_support: Err(NoImageSupport::NoTower),
            box_tokens: OnceLock::new(),
        };
        prompter.probe_template().map_err(broken_template)?;
        Ok(prompter)
    }

    /// Renders a question of each type, which shows that the template works. From those prompts it
    /// sets the system prefix and the sample prompt.
    fn probe_template(&mut self) -> Result<(), PromptError> {
        let probe = Request::parse(PROBE_REQUEST).expect("the probe is a valid request");
        let mut texts = Vec::new();
        let mut sequences: Vec<Vec<u32>> = Vec::new();
        for (question, record) in probe.questions.iter().zip(PROBE_RECORDS) {
            let text = self.render(record, question, &PromptMedia::default())?;
            sequences.push(self.tokenizer.encode(&text)?);
            texts.push(text);
        }
        let prefix_len = common_prefix_len(sequences.iter().map(Vec::as_slice));
        self.system_prefix = sequences[0][..prefix_len].to_vec();
        self.sample_prompt = texts.swap_remove(0);
        Ok(())
    }

    /// Takes from `fallback` any strings of the chat format that the contract does not define.
    pub fn set_fallback_chat_format(&mut self, fallback: &Contract) {
        self.chat_format = ChatFormat::new(&self.contract, fallback);
    }

    /// Lets prompts have up to `max_images` images, resized as `sizing` says. If `sizing` is an
    /// error, it explains why no vision tower was loaded, and requests with images are refused.
    pub fn set_image_sizing(
        &mut self,
        sizing: Result<ImageSizing, impl ToString>,
        max_images: usize,
    ) {
        self.image_support = match (sizing, &self.contract.images) {
            (Err(reason), _) => Err(NoImageSupport::TowerNotLoaded {
                explanation: reason.to_string(),
            }),
            (Ok(_), None) => Err(NoImageSupport::NoImagesTable),
            (Ok(sizing), Some(rules)) => {
                ImageSupport::new(rules, &self.tokenizer, sizing, max_images)
            }
        };
    }

    /// How images are resized, or why the model takes none.
    pub fn sizing(&self) -> Result<ImageSizing, &NoImageSupport> {
        self.image_support.as_ref().map(|support| support.sizing)
    }

    /// The contract in use.
    pub fn contract(&self) -> &Contract {
        &self.contract
    }

    /// The tokenizer, with the contract's word split.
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

    /// The tokens that most prompts start with: the system prompt and the chat markup around it.
    pub fn system_prefix(&self) -> &[u32] {
        &self.system_prefix
    }

    /// The text of an arbitrary prompt, which shows what the template writes around a question.
    pub(crate) fn sample_prompt(&self) -> &str {
        &self.sample_prompt
    }

    pub(crate) fn chat_format(&self) -> &ChatFormat {
        &self.chat_format
    }

    /// Fails if the model takes no images.
    pub(crate) fn image_support(&self) -> Result<&ImageSupport, RequestError> {
        match &self.image_support {
            Ok(support) => Ok(support),
            Err(reason) => Err(ImagesError::TextOnlyModel(reason.clone()).into()),
        }
    }

    /// Prepares a request's images for its prompts, at the model's default size.
    pub(crate) fn media(
        &self,
        images: &[Image],
        decoding: ImageDecoding,
    ) -> Result<PromptMedia, RequestError> {
        if images.is_empty() {
            return Ok(PromptMedia::default());
        }
        let support = self.image_support()?;
        support.media(images, &support.sizing, decoding)
    }

    pub(crate) fn box_tokens(&self, rules: &BoxRules) -> Result<BoxTokens, MissingBoxToken> {
        self.box_tokens
            .get_or_init(|| BoxTokens::new(rules.convention, &self.tokenizer))
            .clone()
    }

    /// The record as text, in the contract's JSON style. Control tokens are not yet escaped.
    pub(crate) fn record_text(&self, record: &Json) -> String {
        record.to_text(self.contract.state_json)
    }

    /// Fails if the question has more options than the contract has labels.
    pub(crate) fn check_option_count(&self, question: &Question) -> Result<(), RequestError> {
        if question.options.len() > self.labels.len() {
            return Err(RequestError::TooManyOptions {
                id: question.id.clone(),
                found: question.options.len(),
                limit: self.labels.len(),
            });
        }
        Ok(())
    }

    /// Renders and tokenizes a question about a record that [`Tokenizer::escape`] has escaped.
    pub(crate) fn prompt(
        &self,
        escaped_record: &str,
        question: &Question,
        media: &PromptMedia,
    ) -> Result<Prompt, RequestError> {
        self.check_option_count(question)?;
        let text = self
            .render(escaped_record, question, media)
            .map_err(|error| RequestError::question(&question.id, error))?;
        let mut prompt = self.encode(&question.id, text, media)?;
        for (option, label) in self.labels[..question.options.len()].iter().enumerate() {
            for &token_id in &label.token_ids {
                prompt.label_ids.push(token_id);
                prompt.label_options.push(option);
            }
        }
        prompt.record_end = self.find_record_end(&prompt, escaped_record).unwrap_or(0);
        prompt.probability_floor = self.contract.probability_floor;
        Ok(prompt)
    }

    /// Estimates at which token the record ends, by counting the tokens of the text after it.
    fn find_record_end(&self, prompt: &Prompt, escaped_record: &str) -> Option<usize> {
        let record = escaped_record.trim();
        if record.is_empty() {
            return None;
        }
        let (_, after_record) = prompt.text.split_once(record)?;
        let tail_tokens = self.tokenizer.encode_in_pieces(after_record).ok()?.len();
        let unshared_tokens = tail_tokens + RECORD_BOUNDARY_TOKENS;
        Some(prompt.token_ids.len().saturating_sub(unshared_tokens))
    }

    /// Tokenizes `text` into a prompt without labels, and checks that it fits the context.
    /// `question_id` is for errors.
    pub(crate) fn encode(
        &self,
        question_id: &str,
        text: String,
        media: &PromptMedia,
    ) -> Result<Prompt, RequestError> {
        let other_tokens = media.added_tokens() + media.reserved_tokens;
        let encoding = self
            .tokenizer
            .encode_within(&text, self.context.saturating_sub(other_tokens))
            .map_err(|error| RequestError::question(question_id, PromptError::Tokenize(error)))?;
        let mut token_ids = match encoding {
            LimitedEncoding::Fits(token_ids) => token_ids,
            LimitedEncoding::TooLong { least_tokens } => {
                return Err(RequestError::TooLong {
                    id: question_id.to_owned(),
                    tokens: least_tokens + other_tokens,
                    context: self.context,
                });
            }
        };
        if token_ids.is_empty() {
            return Err(RequestError::question(
                question_id,
                QuestionError::EmptyPrompt,
            ));
        }
        let images = media
            .expand_image_tokens(&mut token_ids)
            .map_err(|error| RequestError::question(question_id, error))?;
        Ok(Prompt {
            text,
            token_ids,
            images,
            ..Prompt::of_labels(Vec::new())
        })
    }

    /// Renders the contract's template for a question about an escaped record.
    pub(crate) fn render(
        &self,
        escaped_record: &str,
        question: &Question,
        media: &PromptMedia,
    ) -> Result<String, PromptError> {
        let inputs = context! {
            type => question.kind.name(),
            state => escaped_record,
            instructions => self.template_instructions(question),
            options => self.template_options(question),
            images => media.markers,
            // Fulmen adds no start token by itself. See `Contract::standalone_template`.
            adds_nothing => true,
        };
        self.template.render(inputs).map_err(PromptError::Jinja)
    }

    /// The template's input `instructions`, escaped.
    fn template_instructions(&self, question: &Question) -> String {
        let text = match &question.instructions {
            Some(instructions) => instructions.to_text(self.contract.instructions_json),
            None => String::new(),
        };
        if self.contract.trim_instructions_start {
            self.tokenizer
                .escape(text.trim_start_matches(is_python_space))
        } else {
            self.tokenizer.escape(&text)
        }
    }

    /// The template's input `options`: each option's label, escaped key and escaped description.
    fn template_options(&self, question: &Question) -> Vec<Value> {
        let mut options = Vec::with_capacity(question.options.len());
        for (index, (option, label)) in question.options.iter().zip(&self.labels).enumerate() {
            // A score's level has nothing but its description, so even `null` is written out.
            let has_description =
                option.description != Json::Null || question.kind == QuestionType::Score;
            let mut description = has_description.then(|| {
                let text = option.description.to_text(JsonStyle::Inline);
                self.tokenizer.escape(&text)
            });
            let is_last = index + 1 == question.options.len();
            if is_last && self.contract.trim_last_description {
                description = description.as_deref().map(trim_description);
            }
            options.push(context! {
                label => label.text.as_str(),
                key => self.tokenizer.escape(&option.key),
                description,
            });
        }
        options
    }
}

/// Finds the tokens of the contract's labels. Each label must be one token that no other label is.
fn tokenize_labels(
    contract: &Contract,
    tokenizer: &Tokenizer,
) -> Result<Vec<OptionLabel>, ContractError> {
    let mut labels: Vec<OptionLabel> = Vec::new();
    for text in contract.label_texts() {
        let is_unused = |id: &u32| labels.iter().all(|label| label.token_ids[0] != *id);
        let Some(token_id) = tokenizer.label_token(&text).filter(is_unused) else {
            return Err(ContractError::Label {
                name: contract.name.clone(),
                label: text,
            });
        };
        let mut token_ids = vec![token_id];
        if contract.sum_byte_tokens
            && let Some(byte_token_id) = tokenizer.byte_token(&text)
            && byte_token_id != token_id
        {
            token_ids.push(byte_token_id);
        }
        labels.push(OptionLabel { text, token_ids });
    }
    if labels.len() < 2 {
        return Err(ContractError::NoLabels {
            name: contract.name.clone(),
        });
    }
    Ok(labels)
}

/// Removes trailing white space. A description of white space alone keeps one space, so that a
/// template does not take it for a missing description.
fn trim_description(description: &str) -> String {
    let trimmed = description.trim_end_matches(is_python_space);
    if trimmed.is_empty() && !description.is_empty() {
        " ".to_owned()
    } else {
        trimmed.to_owned()
    }
}
