//! The body that answers a request.

use indexmap::IndexMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::boxes::{Check, Search};
use crate::{Answer, AttentionMode, Generation, Inquiry, Pass, Policy, Reading, Tempering};

/// How many leading tokens all the sequences share.
pub fn common_prefix_len<'a>(sequences: impl IntoIterator<Item = &'a [u32]>) -> usize {
    let shared = sequences.into_iter().reduce(|shared, next| {
        &shared[..shared.iter().zip(next).take_while(|(a, b)| a == b).count()]
    });
    shared.map_or(0, <[u32]>::len)
}

/// Token counts as H2O's shim reports them.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Usage {
    /// The tokens of the first prompts with the record uncut, and their common prefix counted once.
    pub input_tokens: usize,
    /// The tokens of every read. Two-way prompts share nothing.
    pub processed_input_tokens: usize,
    /// One for each question, and those of any analyses.
    pub output_tokens: usize,
    /// The tokens of the analyses, if the request asked for any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<usize>,
    /// How many it had, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<usize>,
    /// From the request's arrival to its answer.
    pub latency_ms: f64,
}

impl Usage {
    /// The tokens of some prompts, with their common prefix counted once.
    pub fn sharing_a_prefix<'a>(prompts: impl Iterator<Item = &'a [u32]> + Clone) -> usize {
        let shared = common_prefix_len(prompts.clone());
        shared + prompts.map(|tokens| tokens.len() - shared).sum::<usize>()
    }

    /// The tokens that reading some prompts together takes.
    pub fn processed<'a>(
        mode: AttentionMode,
        prompts: impl Iterator<Item = &'a [u32]> + Clone,
    ) -> usize {
        match mode {
            AttentionMode::Causal => Self::sharing_a_prefix(prompts),
            AttentionMode::Bidirectional => prompts.map(<[u32]>::len).sum(),
        }
    }
}

/// Why a request was read in its mode.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttentionReason {
    /// It is the server's mode.
    Default,
    /// The request named it.
    Requested,
    /// The record is longer than the two-way window.
    OverWindow,
    /// The prompts add up to more than the cap for two-way reading.
    OverTotalTokens,
    /// The model cannot read two-way.
    Architecture,
    /// It has a box question.
    Box,
}

/// What was done for a request.
#[derive(Clone, Debug, Serialize, ToSchema)]
struct EffortUsed {
    tier: &'static str,
    /// The most reads of any question.
    passes_per_decision: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    requested: Option<String>,
    attention_mode: AttentionMode,
    attention_reason: AttentionReason,
    /// How the record was shortened, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_selection: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reread: Option<Reread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    image_reread: Option<Reread>,
    /// By type, if the request set any, or a floor.
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<IndexMap<String, f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    noul_floor: Option<f64>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
struct Reread {
    below: f64,
    first_weight: f64,
    /// The ids of those that were read again.
    questions: Vec<String>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
struct DebugRead {
    prompt: String,
    token_ids: Vec<u32>,
    label_ids: Vec<u32>,
    logits: Vec<f32>,
    label_options: Vec<String>,
    attention_mode: AttentionMode,
    temperature: f64,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
struct DebugGeneration {
    prompt: String,
    token_ids: Vec<u32>,
    generated_ids: Vec<u32>,
}

impl From<&Generation> for DebugGeneration {
    fn from(
        Generation {
            prompt, token_ids, ..
        }: &Generation,
    ) -> Self {
        Self {
            prompt: prompt.text.clone(),
            token_ids: prompt.token_ids.clone(),
            generated_ids: token_ids.clone(),
        }
    }
}

impl DebugRead {
    fn of_check(Check { prompt, logits }: &Check, temperature: f64) -> Self {
        Self {
            prompt: prompt.text.clone(),
            token_ids: prompt.token_ids.clone(),
            label_ids: prompt.label_ids.clone(),
            logits: logits.clone(),
            label_options: prompt
                .label_options
                .iter()
                .map(|&at| (at == 0).to_string())
                .collect(),
            attention_mode: AttentionMode::Causal,
            temperature,
        }
    }
}

/// The response of `POST /v1/systemone`.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct Response {
    pub model: String,
    pub answers: IndexMap<String, Answer>,
    /// By question id, if the request asked for reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub analysis: Option<IndexMap<String, String>>,
    probability_source: &'static str,
    effort_used: EffortUsed,
    pub usage: Usage,
    pub attention_mode: AttentionMode,
    pub attention_reason: AttentionReason,
    #[serde(skip_serializing_if = "Option::is_none")]
    debug: Option<IndexMap<String, Vec<DebugRead>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    debug_generations: Option<IndexMap<String, DebugGeneration>>,
}

impl Inquiry {
    /// The answers, once no prompt is pending.
    pub fn respond(&self, policy: &Policy) -> Response {
        let mut by_question = vec![Vec::new(); self.request.questions.len()];
        self.readings
            .iter()
            .for_each(|reading| by_question[reading.question].push(reading));
        let questions = || self.request.questions.iter().zip(&by_question);
        let answers = questions().map(|(question, readings)| {
            let mut answer = Answer::new(
                question,
                &self.merge(readings, policy),
                self.temperatures.noul_floor,
                policy.score_confidence,
            );
            if let Answer::Choice { orders, .. } = &mut answer {
                *orders = readings
                    .iter()
                    .any(|reading| reading.pass == Pass::Reversed)
                    .then_some(2);
            }
            (question.id.clone(), answer)
        });
        let debug = questions().map(|(question, readings)| {
            (
                question.id.clone(),
                readings.iter().map(|reading| self.debug(reading)).collect(),
            )
        });
        let checks = self.searches.iter().map(|search| {
            (
                search.id.clone(),
                search
                    .checks()
                    .map(|check| DebugRead::of_check(check, search.temperature()))
                    .collect(),
            )
        });
        let analyses = || {
            self.request
                .questions
                .iter()
                .map(|question| question.id.clone())
                .zip(&self.analyses)
        };
        let generations = analyses().map(|(id, (generation, _))| (id, generation.into()));
        let generations = generations.chain(
            self.searches
                .iter()
                .map(|search| (search.id.clone(), (&search.generation).into())),
        );
        let passes = by_question
            .iter()
            .map(|readings| readings.len() + usize::from(!self.analyses.is_empty()));
        let passes = passes.chain(
            self.searches
                .iter()
                .map(|search| 1 + search.checks().count()),
        );
        Response {
            model: policy.model_name.clone(),
            answers: answers
                .chain(
                    self.searches
                        .iter()
                        .map(|search| (search.id.clone(), search.answer())),
                )
                .collect(),
            analysis: self.request.reasoning.map(|_| {
                analyses()
                    .map(|(id, (_, text))| (id, text.clone()))
                    .collect()
            }),
            probability_source: "native",
            effort_used: self.effort(policy, passes.fold(1, usize::max)),
            usage: self.usage(),
            attention_mode: self.attention_mode,
            attention_reason: self.reason,
            debug: self.request.debug.then(|| debug.chain(checks).collect()),
            debug_generations: self
                .request
                .debug
                .then(|| IndexMap::from_iter(generations))
                .filter(|all| !all.is_empty()),
        }
    }

    fn usage(&self) -> Usage {
        let read = [Pass::First, Pass::Reversed, Pass::Reread, Pass::ImageReread].map(|pass| {
            let readings = self
                .readings
                .iter()
                .filter(move |reading| reading.pass == pass);
            Usage::processed(
                self.attention_mode,
                readings.map(|reading| reading.prompt.token_ids.as_slice()),
            )
        });
        let analysed = Usage::sharing_a_prefix(
            self.analyses
                .iter()
                .map(|(generation, _)| generation.prompt.token_ids.as_slice()),
        );
        let written = self
            .analyses
            .iter()
            .map(|(generation, _)| generation.token_ids.len())
            .sum();
        let searched: usize = self.searches.iter().map(Search::input_tokens).sum();
        Usage {
            input_tokens: self.billed_tokens + searched,
            processed_input_tokens: read.iter().sum::<usize>() + analysed + searched,
            output_tokens: self.request.questions.len() + self.searches.len() + written,
            reasoning_tokens: self.request.reasoning.map(|_| written),
            images: Some(self.request.images.len()).filter(|&count| count > 0),
            latency_ms: self.arrived.elapsed().as_secs_f64() * 1e3,
        }
    }

    /// The two orders are averaged, and a re-read is then weighed against that.
    fn merge(&self, readings: &[&Reading], policy: &Policy) -> Vec<f64> {
        let mut merged = self.probabilities(readings[0]);
        for reading in &readings[1..] {
            let kept = if reading.pass == Pass::Reread {
                policy.profile.first_weight()
            } else {
                0.5
            };
            merged
                .iter_mut()
                .zip(self.probabilities(reading))
                .for_each(|(merged, new)| *merged = kept * *merged + (1.0 - kept) * new);
        }
        merged
    }

    fn effort(&self, policy: &Policy, passes_per_decision: usize) -> EffortUsed {
        let reread = |pass: Pass, below: f64, first_weight: f64| {
            let readings = self.readings.iter().filter(|reading| reading.pass == pass);
            let questions = Vec::from_iter(
                readings.map(|reading| self.request.questions[reading.question].id.clone()),
            );
            (!questions.is_empty()).then_some(Reread {
                below,
                first_weight,
                questions,
            })
        };
        let methods = indexmap::IndexSet::<_>::from_iter(
            self.shortened
                .iter()
                .flatten()
                .map(|shortened| shortened.method),
        );
        let tempered =
            Some(&self.temperatures).filter(|_| self.request.tempering != Tempering::default());
        EffortUsed {
            tier: "fast",
            passes_per_decision,
            requested: self.request.effort.clone().filter(|tier| tier != "fast"),
            attention_mode: self.attention_mode,
            attention_reason: self.reason,
            state_selection: (!methods.is_empty()).then(|| Vec::from_iter(methods).join(" | ")),
            reread: reread(
                Pass::Reread,
                policy.profile.reread_below,
                policy.profile.first_weight(),
            ),
            image_reread: reread(Pass::ImageReread, policy.profile.image_reread_below, 0.5),
            temperature: tempered.map(|temperatures| {
                let image = temperatures
                    .image
                    .filter(|_| !self.request.images.is_empty());
                temperatures
                    .by_type()
                    .into_iter()
                    .chain(image.map(|image| ("image".into(), image)))
                    .collect()
            }),
            noul_floor: tempered.map(|temperatures| temperatures.noul_floor),
        }
    }

    fn debug(&self, reading: &Reading) -> DebugRead {
        let (options, prompt) = (
            &self.request.questions[reading.question].options,
            &reading.prompt,
        );
        let key = |&at: &usize| {
            options[if reading.is_reversed {
                options.len() - 1 - at
            } else {
                at
            }]
            .key
            .clone()
        };
        DebugRead {
            prompt: prompt.text.clone(),
            token_ids: prompt.token_ids.clone(),
            label_ids: prompt.label_ids.clone(),
            logits: reading.logits.clone(),
            label_options: prompt.label_options.iter().map(key).collect(),
            attention_mode: self.attention_mode,
            temperature: self.temperature(reading),
        }
    }
}
