//! The body that answers a request.

use indexmap::IndexMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Answer, AttentionMode, Inquiry, Pass, Policy, Reading, Tempering};

/// How many leading tokens all the sequences share.
pub fn common_prefix_len<'a>(sequences: impl IntoIterator<Item = &'a [u32]>) -> usize {
    let shared = sequences
        .into_iter()
        .reduce(|shared, next| &shared[..shared.iter().zip(next).take_while(|(a, b)| a == b).count()]);
    shared.map_or(0, <[u32]>::len)
}

/// Token counts as H2O's shim reports them.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Usage {
    /// The tokens of the first prompts with the record uncut, and their common prefix counted once.
    pub input_tokens: usize,
    /// The tokens of every read. Two-way prompts share nothing.
    pub processed_input_tokens: usize,
    /// One for each question.
    pub output_tokens: usize,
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
    pub fn processed<'a>(mode: AttentionMode, prompts: impl Iterator<Item = &'a [u32]> + Clone) -> usize {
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

/// The response of `POST /v1/systemone`.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct Response {
    pub model: String,
    pub answers: IndexMap<String, Answer>,
    probability_source: &'static str,
    effort_used: EffortUsed,
    pub usage: Usage,
    pub attention_mode: AttentionMode,
    pub attention_reason: AttentionReason,
    #[serde(skip_serializing_if = "Option::is_none")]
    debug: Option<IndexMap<String, Vec<DebugRead>>>,
}

impl Inquiry {
    /// The answers, once no prompt is pending.
    pub fn respond(&self, policy: &Policy) -> Response {
        let mut by_question = vec![Vec::new(); self.request.questions.len()];
        self.readings.iter().for_each(|reading| by_question[reading.question].push(reading));
        let questions = || self.request.questions.iter().zip(&by_question);
        let answers = questions().map(|(question, readings)| {
            let mut answer = Answer::new(
                question,
                &self.merge(readings, policy),
                self.temperatures.noul_floor,
                policy.score_confidence,
            );
            if let Answer::Choice { orders, .. } = &mut answer {
                *orders = readings.iter().any(|reading| reading.pass == Pass::Reversed).then_some(2);
            }
            (question.id.clone(), answer)
        });
        let debug = questions().map(|(question, readings)| {
            (question.id.clone(), readings.iter().map(|reading| self.debug(reading)).collect())
        });
        let processed = [Pass::First, Pass::Reversed, Pass::Reread].map(|pass| {
            let readings = self.readings.iter().filter(move |reading| reading.pass == pass);
            Usage::processed(self.attention_mode, readings.map(|reading| reading.prompt.token_ids.as_slice()))
        });
        Response {
            model: policy.model_name.clone(),
            answers: answers.collect(),
            probability_source: "native",
            effort_used: self.effort(policy, by_question.iter().map(Vec::len).fold(1, usize::max)),
            usage: Usage {
                input_tokens: self.billed_tokens,
                processed_input_tokens: processed.iter().sum(),
                output_tokens: by_question.len(),
                latency_ms: self.arrived.elapsed().as_secs_f64() * 1e3,
            },
            attention_mode: self.attention_mode,
            attention_reason: self.reason,
            debug: self.request.debug.then(|| debug.collect()),
        }
    }

    /// The two orders are averaged, and a re-read is then weighed against that.
    fn merge(&self, readings: &[&Reading], policy: &Policy) -> Vec<f64> {
        let mut merged = self.probabilities(readings[0]);
        for reading in &readings[1..] {
            let kept = if reading.pass == Pass::Reread { policy.profile.first_weight() } else { 0.5 };
            merged
                .iter_mut()
                .zip(self.probabilities(reading))
                .for_each(|(merged, new)| *merged = kept * *merged + (1.0 - kept) * new);
        }
        merged
    }

    fn effort(&self, policy: &Policy, passes_per_decision: usize) -> EffortUsed {
        let rereads = self.readings.iter().filter(|reading| reading.pass == Pass::Reread);
        let questions =
            Vec::from_iter(rereads.map(|reading| self.request.questions[reading.question].id.clone()));
        let methods = indexmap::IndexSet::<_>::from_iter(
            self.shortened.iter().flatten().map(|shortened| shortened.method),
        );
        let tempered = Some(&self.temperatures).filter(|_| self.request.tempering != Tempering::default());
        EffortUsed {
            tier: "fast",
            passes_per_decision,
            requested: self.request.effort.clone().filter(|tier| tier != "fast"),
            attention_mode: self.attention_mode,
            attention_reason: self.reason,
            state_selection: (!methods.is_empty()).then(|| Vec::from_iter(methods).join(" | ")),
            reread: (!questions.is_empty()).then(|| Reread {
                below: policy.profile.reread_below,
                first_weight: policy.profile.first_weight(),
                questions,
            }),
            temperature: tempered.map(|temperatures| temperatures.by_type()),
            noul_floor: tempered.map(|temperatures| temperatures.noul_floor),
        }
    }

    fn debug(&self, reading: &Reading) -> DebugRead {
        let (options, prompt) = (&self.request.questions[reading.question].options, &reading.prompt);
        let key =
            |&at: &usize| options[if reading.is_reversed { options.len() - 1 - at } else { at }].key.clone();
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
