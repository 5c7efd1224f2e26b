//! One box question on its way to an answer: a generation, and yes/no reads about what it found.

use std::sync::Arc;

use super::rules::Confidence;
use super::{Bounds, BoxQuestion, BoxRules, Writer};
use crate::generation::Rule;
use crate::images::{Scene, placeholder};
use crate::json::{Json, JsonStyle, Object};
use crate::prompt::check_total;
use crate::{
    Answer, AnswerOption, Generation, Prompt, Prompter, Question, QuestionType, Request,
    RequestError, softmax,
};

const TARGET: &str = "{target}";
const USUAL_TARGET: &str = "the target";

/// A yes/no read. Its logits are empty until it has been read.
#[derive(Clone, Debug)]
pub struct Check {
    pub prompt: Prompt,
    pub logits: Vec<f32>,
}

#[derive(Clone, Debug)]
pub struct Search {
    pub id: String,
    pub generation: Generation,
    pub presence: Option<Check>,
    pub tightness: Option<Check>,
    /// With the one image that it is about.
    scene: Scene,
    target: String,
}

/// The image whose placeholder is under a key that is named in backticks, or is itself named; else the first.
fn chosen_image(instructions: &str, state: &Json, count: usize) -> usize {
    let mut named = instructions
        .split('`')
        .skip(1)
        .step_by(2)
        .filter_map(|key| state.get(key)?.as_str());
    let by_key = named.find_map(|value| (0..count).find(|&at| value == placeholder(at)));
    by_key
        .or_else(|| (0..count).find(|&at| instructions.contains(&placeholder(at))))
        .unwrap_or(0)
}

/// The instructions without a final "in `name`", and without backticks.
fn target(instructions: &str) -> String {
    let named = instructions
        .trim()
        .trim_end_matches(['.', '?'])
        .strip_suffix('`')
        .and_then(|rest| rest.rsplit_once('`'));
    let before = named
        .and_then(|(before, _)| before.trim_end().strip_suffix("in"))
        .filter(|before| before.trim_end() != *before || before.is_empty());
    Some(
        before
            .unwrap_or(instructions)
            .replace('`', "")
            .trim()
            .to_owned(),
    )
    .filter(|target| !target.is_empty())
    .unwrap_or(USUAL_TARGET.into())
}

impl Search {
    /// One for each of the request's box questions. `is_on` wins over the contract.
    pub fn all(
        request: &Request,
        scene: &Scene,
        prompter: &Prompter,
        is_on: Option<bool>,
    ) -> Result<Vec<Self>, RequestError> {
        if request.boxes.is_empty() {
            return Ok(Vec::new());
        }
        let refuse = |reason: &str| Err(RequestError::Setting(reason.into()));
        prompter.sight()?;
        let Some(rules) = prompter
            .contract()
            .boxes
            .as_ref()
            .filter(|rules| is_on.unwrap_or(rules.enabled))
        else {
            return refuse("box questions are off for this model; serve it with --boxes on");
        };
        if scene.pictures.is_empty() {
            return refuse("a box question needs an image; send one with the request");
        }
        let mut total = 0;
        let search = |question| {
            let search = Self::new(question, &request.state, scene, rules, prompter)?;
            total += search.input_tokens();
            check_total(total).map(|()| search)
        };
        request.boxes.iter().map(search).collect()
    }

    fn new(
        question: &BoxQuestion,
        state: &Json,
        scene: &Scene,
        rules: &BoxRules,
        prompter: &Prompter,
    ) -> Result<Self, RequestError> {
        let (id, instructions) = (
            question.id.clone(),
            question.instructions.to_text(JsonStyle::Inline),
        );
        let mut scene = scene.of_one(
            scene.pictures[chosen_image(&instructions, state, scene.pictures.len())].clone(),
        );
        let writer = Writer::new(
            rules,
            prompter
                .box_pieces(rules)
                .map_err(|reason| RequestError::Question {
                    id: id.clone(),
                    reason,
                })?,
        );
        let escaped = prompter.tokenizer().escape(instructions.trim());
        let turn = [
            scene.markers[0].as_str(),
            &escaped,
            &rules.request,
            &rules.convention.format(),
        ]
        .concat();
        scene.reserve = writer.characters_left();
        let prompt = prompter.encode(&id, prompter.frame.around(&rules.system, &turn), &scene)?;
        let generation = Generation {
            prompt,
            token_ids: Vec::new(),
            rule: Rule::Box(writer),
        };
        scene.reserve = 0;
        let mut search = Self {
            id,
            generation,
            presence: None,
            tightness: None,
            scene,
            target: target(&instructions),
        };
        search.presence = rules
            .presence
            .then(|| search.check(&rules.presence_question, &search.scene, prompter))
            .transpose()?;
        Ok(search)
    }

    fn writer(&self) -> &Writer {
        let Rule::Box(writer) = &self.generation.rule else {
            unreachable!("a search generates a box")
        };
        writer
    }

    fn check(
        &self,
        wording: &str,
        scene: &Scene,
        prompter: &Prompter,
    ) -> Result<Check, RequestError> {
        let option = |(key, description): (&str, &str)| AnswerOption {
            key: key.into(),
            description: Json::String(description.into()),
        };
        let question = Question {
            id: self.id.clone(),
            kind: QuestionType::Noul,
            instructions: Some(Json::String(wording.replace(TARGET, &self.target))),
            options: [("true", "yes"), ("false", "no")].map(option).into(),
            threshold: None,
        };
        let state = Json::Object(Object::from([(
            "image".into(),
            Json::String(placeholder(0)),
        )]));
        Ok(Check {
            prompt: prompter.prompt(&prompter.state_text(&state), &question, scene)?,
            logits: Vec::new(),
        })
    }

    /// Once the box is generated, adds the read of its tightness if the confidence comes from that.
    pub fn follow_up(&mut self, prompter: &Prompter) -> Result<(), RequestError> {
        let rules = &self.writer().rules;
        if let Some(bounds) = self
            .writer()
            .bounds()
            .filter(|_| rules.confidence == Confidence::Tightness)
        {
            let outlined = self
                .scene
                .of_one(Arc::new(self.scene.pictures[0].outlined(bounds.edges())));
            self.tightness = Some(self.check(&rules.tightness_question, &outlined, prompter)?);
        }
        Ok(())
    }

    pub fn checks(&self) -> impl Iterator<Item = &Check> + Clone {
        self.presence.iter().chain(&self.tightness)
    }

    pub fn temperature(&self) -> f64 {
        self.writer().rules.temperature
    }

    /// The tokens of all its prompts.
    pub fn input_tokens(&self) -> usize {
        self.checks()
            .map(|check| &check.prompt)
            .chain([&self.generation.prompt])
            .map(|prompt| prompt.token_ids.len())
            .sum()
    }

    pub fn answer(&self) -> Answer {
        let yes = |check: &Check| {
            softmax(
                &check.prompt.option_logits(&check.logits),
                self.temperature(),
            )[0]
        };
        let bounds = self.writer().bounds();
        let confidence = bounds.map_or(0.0, |_| {
            self.tightness
                .as_ref()
                .map_or(self.writer().confidence(), yes)
        });
        let confidence = (confidence * 1e6).round() / 1e6;
        Answer::Box {
            bounds: bounds.unwrap_or(Bounds::WHOLE),
            confidence,
            found: bounds.is_some(),
            present: self.presence.as_ref().map_or(confidence, yes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_name_a_target_and_an_image() {
        let state =
            Json::parse(r#"{"note": "x", "before": "[image 1]", "after": "[image 2]"}"#).unwrap();
        for (instructions, named, image) in [
            ("the coffee mug in `after`", "the coffee mug", 1),
            ("the `note` in `before`.", "the note", 0),
            ("the bin `after`", "the bin after", 1),
            ("the cat in [image 2]", "the cat in [image 2]", 1),
            ("in `other`", "the target", 0),
        ] {
            assert_eq!(
                (
                    target(instructions).as_str(),
                    chosen_image(instructions, &state, 2)
                ),
                (named, image)
            );
        }
    }
}
