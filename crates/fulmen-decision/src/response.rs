//! The body that answers a request.

use std::time::Duration;

use indexmap::IndexMap;
use serde::Serialize;

use crate::{Answer, AttentionMode, Calibration, Prompt, Request, ScoreConfidence, softmax};

/// How many leading tokens all the sequences share.
pub fn common_prefix_len<'a>(sequences: impl IntoIterator<Item = &'a [u32]>) -> usize {
    let shared = sequences
        .into_iter()
        .reduce(|shared, next| &shared[..shared.iter().zip(next).take_while(|(a, b)| a == b).count()]);
    shared.map_or(0, <[u32]>::len)
}

/// Token counts as H2O's shim reports them.
#[derive(Clone, Debug, Serialize)]
pub struct Usage {
    /// All prompts' tokens, with their common prefix counted once.
    pub input_tokens: usize,
    /// The same as `input_tokens` for a one-way read.
    pub processed_input_tokens: usize,
    /// One for each question.
    pub output_tokens: usize,
    /// From the request's arrival to its answer.
    pub latency_ms: f64,
}

impl Usage {
    /// The counts for a one-way read of a request's prompts.
    pub fn one_way(prompts: &[Prompt], latency: Duration) -> Self {
        let sequences = || prompts.iter().map(|prompt| prompt.token_ids.as_slice());
        let shared = common_prefix_len(sequences());
        let input_tokens = shared + sequences().map(|tokens| tokens.len() - shared).sum::<usize>();
        Self {
            input_tokens,
            processed_input_tokens: input_tokens,
            output_tokens: prompts.len(),
            latency_ms: latency.as_secs_f64() * 1e3,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
struct EffortUsed {
    tier: &'static str,
    passes_per_decision: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    requested: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
}

#[derive(Clone, Debug, Serialize)]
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
#[derive(Clone, Debug, Serialize)]
pub struct Response {
    model: String,
    answers: IndexMap<String, Answer>,
    probability_source: &'static str,
    effort_used: EffortUsed,
    usage: Usage,
    attention_mode: AttentionMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    debug: Option<IndexMap<String, Vec<DebugRead>>>,
}

/// The settings that turn a model's reads into responses.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Responder {
    pub model_name: String,
    pub calibration: Calibration,
    pub score_confidence: ScoreConfidence,
    /// The mode that the model's own config asks for.
    pub default_mode: AttentionMode,
}

impl Responder {
    /// Answers `request` from the one-way label logits of each question's prompt.
    pub fn respond(
        &self,
        request: &Request,
        prompts: Vec<Prompt>,
        logits: Vec<Vec<f32>>,
        latency: Duration,
    ) -> Response {
        let attention_mode = AttentionMode::Causal;
        let temperatures = self.calibration.for_mode(attention_mode);
        let usage = Usage::one_way(&prompts, latency);
        let (mut answers, mut debug) = (IndexMap::new(), IndexMap::new());
        for ((question, prompt), logits) in request.questions.iter().zip(prompts).zip(logits) {
            let temperature = temperatures.of(question.kind, question.options.len());
            let probabilities = softmax(&prompt.option_logits(&logits), temperature);
            let answer =
                Answer::new(question, &probabilities, temperatures.noul_floor, self.score_confidence);
            answers.insert(question.id.clone(), answer);
            let read = DebugRead {
                label_options: prompt
                    .label_options
                    .iter()
                    .map(|&at| question.options[at].key.clone())
                    .collect(),
                prompt: prompt.text,
                token_ids: prompt.token_ids,
                label_ids: prompt.label_ids,
                logits,
                attention_mode,
                temperature,
            };
            debug.insert(question.id.clone(), vec![read]);
        }
        let downgraded = request.attention_mode.unwrap_or(self.default_mode) != attention_mode;
        Response {
            model: self.model_name.clone(),
            answers,
            probability_source: "native",
            effort_used: EffortUsed {
                tier: "fast",
                passes_per_decision: 1,
                requested: request.effort.clone().filter(|tier| tier != "fast"),
                note: downgraded.then_some(Self::READ_ONE_WAY),
            },
            usage,
            attention_mode,
            debug: request.debug.then_some(debug),
        }
    }

    /// What users are told when a model that defaults to two-way reading is read one-way.
    pub const READ_ONE_WAY: &str = "this model defaults to two-way reading, which this build lacks; it is read one-way, with its one-way temperatures";
}
