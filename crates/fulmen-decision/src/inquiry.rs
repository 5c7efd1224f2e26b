//! One request on its way to an answer: routed, read once, and read again where it is unsure.

use std::time::Instant;

use crate::json::Json;
use crate::long_record::{Fitted, Record, Shortened};
use crate::profile::QUESTION_RESERVE;
use crate::prompt::check_total;
use crate::reread::Subject;
use crate::{
    AttentionMode, AttentionReason, Calibration, Orders, OrdersGate, Profile, Prompt, Prompter, QuestionType,
    Request, RequestError, Rereader, ScoreConfidence, Temperatures, Usage, softmax,
};

/// What decides how a model's requests are read and answered.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Policy {
    pub model_name: String,
    pub profile: Profile,
    pub score_confidence: ScoreConfidence,
    pub reads_two_way: bool,
    /// Present if the profile has re-reads.
    pub rereader: Option<Rereader>,
}

/// Why a prompt is read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(missing_docs)]
pub enum Pass {
    First,
    Reversed,
    Reread,
}

/// One prompt of an inquiry.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Reading {
    /// The index of its question.
    pub question: usize,
    pub pass: Pass,
    pub prompt: Prompt,
    /// Whether the prompt lists the options last to first.
    pub(crate) is_reversed: bool,
    /// One for each label token; empty until it has been read.
    pub(crate) logits: Vec<f32>,
}

impl Reading {
    /// One logit for each option, in the request's order.
    pub fn option_logits(&self) -> Vec<f64> {
        let mut logits = self.prompt.option_logits(&self.logits);
        if self.is_reversed {
            logits.reverse();
        }
        logits
    }
}

/// A request with its prompts, and the logits that have come back so far.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Inquiry {
    pub request: Request,
    pub attention_mode: AttentionMode,
    /// The first reads, in the order of the questions, then any second ones.
    pub readings: Vec<Reading>,
    pub(crate) reason: AttentionReason,
    pub(crate) temperatures: Temperatures,
    pub(crate) shortened: Vec<Option<Shortened>>,
    pub(crate) billed_tokens: usize,
    pub(crate) arrived: Instant,
}

impl Inquiry {
    /// Renders the first prompts and chooses the attention mode. It gives up once it is no longer wanted.
    pub fn new(
        mut request: Request,
        prompter: &Prompter,
        policy: &Policy,
        calibration: &Calibration,
        arrived: Instant,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Self, RequestError> {
        if request.attention_mode == Some(AttentionMode::Bidirectional) && !policy.reads_two_way {
            return Err(RequestError::Setting("attention_mode bidirectional is not served: this architecture reads one-way only; send causal".into()));
        }
        request.questions.iter().try_for_each(|question| prompter.check_options(question).map(drop))?;
        let mut record = Record::new(prompter, &request.state, &policy.profile)?;
        let (mut fitted, mut total) = (Vec::new(), 0);
        for question in &request.questions {
            if !is_wanted() {
                return Err(RequestError::Abandoned);
            }
            total += fitted.push_mut(record.fit(question)?).prompt.token_ids.len();
            check_total(total)?;
        }
        let billed_tokens = match fitted.iter().any(|fitted| fitted.shortened.is_some()) {
            true => record.billed_tokens(&request.questions).map_err(RequestError::Malformed)?,
            false => Usage::sharing_a_prefix(fitted.iter().map(|fitted| fitted.prompt.token_ids.as_slice())),
        };
        let (attention_mode, reason) = route(&request, policy, &record, &fitted)?;
        // No read needs the whole record then, and it would wait in the queue.
        if fitted.iter().all(|fitted| fitted.shortened.is_some()) {
            request.state = Json::Null;
        }
        let temperatures = policy.profile.tempering().apply(calibration.for_mode(attention_mode).clone());
        let firsts = fitted.into_iter().enumerate().map(|(question, Fitted { prompt, shortened })| {
            (
                Reading { question, pass: Pass::First, prompt, is_reversed: false, logits: Vec::new() },
                shortened,
            )
        });
        let (readings, shortened) = firsts.unzip();
        let temperatures = request.tempering.apply(temperatures);
        Ok(Self {
            request,
            attention_mode,
            readings,
            reason,
            temperatures,
            shortened,
            billed_tokens,
            arrived,
        })
    }

    /// The prompts that wait for their logits. There are none once it can be answered.
    pub fn pending(&self) -> impl Iterator<Item = &Prompt> + Clone {
        self.readings.iter().filter(|reading| reading.logits.is_empty()).map(|reading| &reading.prompt)
    }

    /// Takes the logits of each pending prompt. After the first reads, it adds the second ones that they call for.
    pub fn receive(
        &mut self,
        logits: &mut impl Iterator<Item = Vec<f32>>,
        prompter: &Prompter,
        policy: &Policy,
    ) -> Result<(), RequestError> {
        let were_firsts = self.readings[0].logits.is_empty();
        self.readings
            .iter_mut()
            .filter(|reading| reading.logits.is_empty())
            .zip(logits)
            .for_each(|(reading, logits)| reading.logits = logits);
        if !were_firsts {
            return Ok(());
        }
        let (state, mut total) = (prompter.state_text(&self.request.state), 0);
        for question in 0..self.request.questions.len() {
            for (pass, prompt, is_reversed) in self.second_reads(question, &state, prompter, policy)? {
                total += prompt.token_ids.len();
                check_total(total)?;
                self.readings.push(Reading { question, pass, prompt, is_reversed, logits: Vec::new() });
            }
        }
        Ok(())
    }

    pub(crate) fn temperature(&self, reading: &Reading) -> f64 {
        let question = &self.request.questions[reading.question];
        self.temperatures.of(question.kind, question.options.len())
    }

    pub(crate) fn probabilities(&self, reading: &Reading) -> Vec<f64> {
        softmax(&reading.option_logits(), self.temperature(reading))
    }

    /// A second read that would not fit the context is left out.
    fn second_reads(
        &self,
        at: usize,
        state: &str,
        prompter: &Prompter,
        policy: &Policy,
    ) -> Result<Vec<(Pass, Prompt, bool)>, RequestError> {
        let (profile, shortened) = (&policy.profile, self.shortened[at].as_ref());
        let question = shortened.map_or(&self.request.questions[at], |shortened| &shortened.question);
        let mut ranked = self.probabilities(&self.readings[at]);
        ranked.sort_by(|a, b| b.total_cmp(a));
        let [top, second, ..] = ranked[..] else { return Ok(Vec::new()) };
        let mut reads = Vec::new();

        let wants_reversal = match (self.request.orders.unwrap_or(profile.orders), profile.orders_gate) {
            (Orders::One, _) => false,
            (Orders::Two, _) => true,
            (Orders::Auto, OrdersGate::Cutoff) => top < profile.orders_cutoff,
            (Orders::Auto, OrdersGate::Margin) => top - second < profile.orders_margin,
        };
        if wants_reversal && question.kind == QuestionType::Choice {
            let mut reversed = question.clone();
            reversed.options.reverse();
            let record = prompter.tokenizer().escape(shortened.map_or(state, |shortened| &shortened.record));
            match prompter.prompt(&record, &reversed) {
                Err(RequestError::TooLong { .. }) => {}
                prompt => reads.push((Pass::Reversed, prompt?, true)),
            }
        }

        let is_short = profile.reread_max_tokens == 0 || self.billed_tokens <= profile.reread_max_tokens;
        let is_wanted =
            |rereader: &&Rereader| is_short && top < profile.reread_below && rereader.covers(question.kind);
        if let Some(rereader) = policy.rereader.as_ref().filter(is_wanted) {
            let record = shortened.map(|shortened| Json::String(shortened.record.clone()));
            let state = record.as_ref().unwrap_or(&self.request.state);
            let subject = Subject {
                state,
                question,
                first: &self.readings[at].prompt,
                questions: &self.request.questions,
            };
            let prompt = rereader.prompt(prompter, subject).map_err(RequestError::Malformed)?;
            reads.extend(prompt.map(|(prompt, is_reversed)| (Pass::Reread, prompt, is_reversed)));
        }
        Ok(reads)
    }
}

/// A request that asks for two-way reading is let past the cap on its total, but not past the window.
fn route(
    request: &Request,
    policy: &Policy,
    record: &Record,
    fitted: &[Fitted],
) -> Result<(AttentionMode, AttentionReason), RequestError> {
    let Profile { attention_mode: usual, two_way_window: window, max_total_tokens: cap, .. } = policy.profile;
    let wish = request
        .attention_mode
        .map_or((usual, AttentionReason::Default), |mode| (mode, AttentionReason::Requested));
    if wish.0 == AttentionMode::Causal {
        return Ok(wish);
    }
    let lengths = || fitted.iter().map(|fitted| fitted.prompt.token_ids.len());
    let longest = &fitted[lengths().enumerate().max_by_key(|&(_, length)| length).map_or(0, |(at, _)| at)];
    let obstacle = if !policy.reads_two_way {
        AttentionReason::Architecture
    } else if window > 0
        && (longest.prompt.token_ids.len() > window.saturating_add(QUESTION_RESERVE)
            || record.exceeds(longest, window)?)
    {
        AttentionReason::OverWindow
    } else if cap > 0 && lengths().sum::<usize>() > cap && request.attention_mode.is_none() {
        AttentionReason::OverTotalTokens
    } else {
        return Ok(wish);
    };
    Ok((AttentionMode::Causal, obstacle))
}
