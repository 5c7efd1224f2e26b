//! Answers a box question. The model generates a box, and may be asked two yes/no questions:
//! whether the target is in the image at all (presence), and whether the box fits it (tightness).

use std::sync::Arc;

use crate::answer::Answer;
use crate::bounds::Bounds;
use crate::box_decoder::BoxDecoder;
use crate::contract::{BoxConfidence, BoxRules};
use crate::error::{RequestError, RequestSettingError};
use crate::generation::Generation;
use crate::images::{PromptMedia, image_placeholder};
use crate::json::{Json, JsonStyle, Object};
use crate::probabilities::softmax;
use crate::prompt::{Prompt, ReadState};
use crate::prompter::Prompter;
use crate::question::{AnswerOption, BoxQuestion, Question, QuestionType};
use crate::request::Request;

/// Stands for the target in the contract's yes/no questions.
const TARGET_PLACEHOLDER: &str = "{target}";
/// What the target is called if the instructions do not describe it.
const DEFAULT_TARGET: &str = "the target";
/// A box's confidence is rounded to six decimals.
const CONFIDENCE_ROUNDING: f64 = 1e6;

/// A yes/no read about a box question.
#[derive(Clone, Debug)]
pub(crate) struct BoxCheck {
    pub prompt: Prompt,
    pub state: ReadState,
}

/// One box question on its way to an answer.
#[derive(Clone, Debug)]
pub(crate) struct BoxSearch {
    pub question_id: String,
    /// The index of the searched image among the request's images.
    pub image_index: usize,
    pub generation: Generation,
    presence: Option<BoxCheck>,
    /// Added once the box has been generated.
    tightness: Option<BoxCheck>,
    /// The one image that is searched.
    media: PromptMedia,
    /// What is searched for, as the yes/no questions name it.
    target: String,
}

impl BoxSearch {
    /// Starts a search for each of the request's box questions. If `enabled` is given, it overrides
    /// the contract's `box.enabled`.
    pub fn for_request(
        request: &Request,
        media: &PromptMedia,
        prompter: &Prompter,
        enabled: Option<bool>,
    ) -> Result<Vec<Self>, RequestError> {
        if request.boxes.is_empty() {
            return Ok(Vec::new());
        }
        prompter.image_support()?;
        let rules = match &prompter.contract().boxes {
            Some(rules) if enabled.unwrap_or(rules.enabled) => rules,
            _ => return Err(RequestSettingError::BoxesOff.into()),
        };
        if media.pictures.is_empty() {
            return Err(RequestSettingError::BoxWithoutImage.into());
        }
        let mut searches = Vec::new();
        let mut total_tokens = 0;
        for question in &request.boxes {
            let search = Self::new(question, &request.state, media, rules, prompter)?;
            total_tokens += search.input_tokens();
            RequestError::check_total_tokens(total_tokens)?;
            searches.push(search);
        }
        Ok(searches)
    }

    fn new(
        question: &BoxQuestion,
        record: &Json,
        request_media: &PromptMedia,
        rules: &BoxRules,
        prompter: &Prompter,
    ) -> Result<Self, RequestError> {
        let instructions = question.instructions.to_text(JsonStyle::Inline);
        let image_index = choose_image(&instructions, record, request_media.pictures.len());
        let mut media = request_media.with_only(request_media.pictures[image_index].clone());
        let box_tokens = prompter
            .box_tokens(rules)
            .map_err(|missing| RequestError::question(&question.id, missing))?;
        let decoder = BoxDecoder::new(rules, box_tokens);

        let user_text = [
            media.markers[0].as_str(),
            prompter.tokenizer().escape(instructions.trim()).as_str(),
            rules.request.as_str(),
            rules.convention.format_instruction().as_str(),
        ]
        .concat();
        let text = prompter.chat_format().render(&rules.system, &user_text);
        // Only this prompt must leave room for the box. The yes/no reads generate nothing.
        media.reserved_tokens = decoder.max_characters_left();
        let prompt = prompter.encode(&question.id, text, &media)?;
        media.reserved_tokens = 0;

        let mut search = Self {
            question_id: question.id.clone(),
            image_index,
            generation: Generation::of_box(prompt, decoder),
            presence: None,
            tightness: None,
            media,
            target: target_name(&instructions),
        };
        if rules.presence {
            let check = search.new_check(&rules.presence_question, &search.media, prompter)?;
            search.presence = Some(check);
        }
        Ok(search)
    }

    fn decoder(&self) -> &BoxDecoder {
        self.generation
            .box_decoder()
            .expect("a box search generates a box")
    }

    /// A pending read of the yes/no question `wording` about the one image in `media`.
    fn new_check(
        &self,
        wording: &str,
        media: &PromptMedia,
        prompter: &Prompter,
    ) -> Result<BoxCheck, RequestError> {
        let option = |key: &str, description: &str| AnswerOption {
            key: key.to_owned(),
            description: Json::String(description.to_owned()),
        };
        let question = Question {
            id: self.question_id.clone(),
            kind: QuestionType::Noul,
            instructions: Some(Json::String(
                wording.replace(TARGET_PLACEHOLDER, &self.target),
            )),
            options: vec![option("true", "yes"), option("false", "no")],
            threshold: None,
        };
        let mut fields = Object::new();
        fields.insert("image".to_owned(), Json::String(image_placeholder(0)));
        let record = prompter.record_text(&Json::Object(fields));
        Ok(BoxCheck {
            prompt: prompter.prompt(&record, &question, media)?,
            state: ReadState::Pending,
        })
    }

    /// Adds the read that shows the generated box drawn on the image, if the contract takes the
    /// confidence from that read and a box was found.
    pub fn add_tightness_check(&mut self, prompter: &Prompter) -> Result<(), RequestError> {
        let decoder = self.decoder();
        if decoder.rules.confidence != BoxConfidence::Tightness {
            return Ok(());
        }
        let Some(bounds) = decoder.bounds() else {
            return Ok(());
        };
        let outlined = self.media.pictures[0].outlined(bounds.edges());
        let media = self.media.with_only(Arc::new(outlined));
        let check = self.new_check(&decoder.rules.tightness_question, &media, prompter)?;
        self.tightness = Some(check);
        Ok(())
    }

    /// The presence check and then the tightness check, as far as they exist.
    pub fn checks(&self) -> impl Iterator<Item = &BoxCheck> + Clone {
        self.presence.iter().chain(&self.tightness)
    }

    /// The same checks as [`checks`](Self::checks), in the same order.
    pub fn checks_mut(&mut self) -> impl Iterator<Item = &mut BoxCheck> {
        self.presence.iter_mut().chain(&mut self.tightness)
    }

    /// The checks take their temperature from the contract, and not from the calibration.
    pub fn check_temperature(&self) -> f64 {
        self.decoder().rules.temperature
    }

    /// The tokens of the generation's prompt and of the checks' prompts.
    pub fn input_tokens(&self) -> usize {
        let check_tokens: usize = self
            .checks()
            .map(|check| check.prompt.token_ids.len())
            .sum();
        self.generation.prompt.token_ids.len() + check_tokens
    }

    /// The answer, once the box has been generated and the checks have been read.
    pub fn answer(&self) -> Answer {
        let bounds = self.decoder().bounds();
        let confidence: f64 = match (bounds, &self.tightness) {
            (None, _) => 0.0,
            (Some(_), Some(tightness)) => self.probability_of_yes(tightness),
            (Some(_), None) => self.decoder().confidence(),
        };
        let confidence = (confidence * CONFIDENCE_ROUNDING).round() / CONFIDENCE_ROUNDING;
        let present = match &self.presence {
            Some(presence) => self.probability_of_yes(presence),
            None => confidence,
        };
        Answer::Box {
            bounds: bounds.unwrap_or(Bounds::WHOLE),
            confidence,
            found: bounds.is_some(),
            present,
        }
    }

    fn probability_of_yes(&self, check: &BoxCheck) -> f64 {
        let logits = check.prompt.option_logits(check.state.label_logits());
        softmax(&logits, self.check_temperature())[Question::YES]
    }
}

/// The index of the image that the instructions are about. That is the image under a key of the
/// record that they name in backticks, or else the image whose placeholder they contain, or else
/// the first image.
fn choose_image(instructions: &str, record: &Json, image_count: usize) -> usize {
    let keys_in_backticks = instructions.split('`').skip(1).step_by(2);
    for key in keys_in_backticks {
        if let Some(value) = record.get(key).and_then(Json::as_str)
            && let Some(index) = (0..image_count).find(|&index| value == image_placeholder(index))
        {
            return index;
        }
    }
    (0..image_count)
        .find(|&index| instructions.contains(&image_placeholder(index)))
        .unwrap_or(0)
}

/// What the instructions search for: their text without a final "in `key`", and without backticks.
fn target_name(instructions: &str) -> String {
    let description = strip_final_image_key(instructions).unwrap_or(instructions);
    let without_backticks = description.replace('`', "");
    match without_backticks.trim() {
        "" => DEFAULT_TARGET.to_owned(),
        name => name.to_owned(),
    }
}

/// The text before a final "in `key`", if the instructions end in that way.
fn strip_final_image_key(instructions: &str) -> Option<&str> {
    let sentence = instructions.trim().trim_end_matches(['.', '?']);
    let (before_key, _key) = sentence.strip_suffix('`')?.rsplit_once('`')?;
    let before_in = before_key.trim_end().strip_suffix("in")?;
    // The "in" must be a word of its own, and not the end of a word such as "bin".
    let is_whole_word = before_in.is_empty() || before_in.ends_with(char::is_whitespace);
    is_whole_word.then_some(before_in)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_name_a_target_and_an_image() {
        let record =
            Json::parse(r#"{"note": "x", "before": "[image 1]", "after": "[image 2]"}"#).unwrap();
        for (instructions, target, image_index) in [
            ("the coffee mug in `after`", "the coffee mug", 1),
            ("the `note` in `before`.", "the note", 0),
            ("the bin `after`", "the bin after", 1),
            ("the cat in [image 2]", "the cat in [image 2]", 1),
            ("in `other`", "the target", 0),
        ] {
            assert_eq!(target_name(instructions), target);
            assert_eq!(choose_image(instructions, &record, 2), image_index);
        }
    }
}
