//! One request on its way to an answer: routed, generated for where it must be, read, and read again where it is unsure.

use std::time::Instant;

use fulmen_image::Picture;

use crate::boxes::Search;
use crate::images::Scene;
use crate::json::Json;
use crate::long_record::{Fitted, Record, Shortened};
use crate::profile::QUESTION_RESERVE;
use crate::prompt::check_total;
use crate::reasoning::Reasoner;
use crate::{
    AttentionMode, AttentionReason, Calibration, Generation, Profile, Prompt, Prompter, Request,
    RequestError, Rereader, ScoreConfidence, Temperatures, Usage, softmax,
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
    ImageReread,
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
    pub(crate) scene: Scene,
    /// One for each box question.
    pub(crate) searches: Vec<Search>,
    /// One for each question if the request asks for reasoning, with its text once it is written.
    pub(crate) analyses: Vec<(Generation, String)>,
    is_generating: bool,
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
        request
            .questions
            .iter()
            .try_for_each(|question| prompter.check_options(question).map(drop))?;
        if request.reasoning.is_some() && request.images.len() + request.boxes.len() > 0 {
            return Err(RequestError::Setting(
                "reasoning is for text only; leave it out, or send no images and no box questions"
                    .into(),
            ));
        }
        let reasoner = request
            .reasoning
            .map(|limit| Reasoner::new(prompter).map(|reasoner| (reasoner, limit)))
            .transpose()?;
        let mut scene = prompter.scene(&request.images, Picture::prepared)?;
        let searches = Search::all(
            &request,
            &scene,
            prompter,
            policy.profile.boxes.map(|switch| switch.0),
        )?;
        scene.reserve = reasoner
            .as_ref()
            .map_or(Ok(0), |(reasoner, limit)| reasoner.reserve(*limit))?;
        let mut record = Record::new(prompter, &request.state, &policy.profile, &scene)?;
        let (mut fitted, mut total) = (Vec::new(), 0);
        for question in &request.questions {
            if !is_wanted() {
                return Err(RequestError::Abandoned);
            }
            total += fitted
                .push_mut(record.fit(question)?)
                .prompt
                .token_ids
                .len();
            check_total(total)?;
        }
        let billed_tokens = match fitted.iter().any(|fitted| fitted.shortened.is_some()) {
            true => record
                .billed_tokens(&request.questions)
                .map_err(RequestError::Malformed)?,
            false => Usage::sharing_a_prefix(
                fitted
                    .iter()
                    .map(|fitted| fitted.prompt.token_ids.as_slice()),
            ),
        };
        let (attention_mode, reason) = route(&request, prompter, policy, &record, &fitted)?;
        let analyses = reasoner.iter().flat_map(|(reasoner, limit)| {
            request
                .questions
                .iter()
                .zip(&fitted)
                .map(|(question, fitted)| {
                    Ok((
                        reasoner.start(&question.id, &fitted.prompt, *limit)?,
                        String::new(),
                    ))
                })
        });
        let analyses = analyses.collect::<Result<Vec<_>, RequestError>>()?;
        // No read needs the whole record then, and it would wait in the queue.
        if fitted.iter().all(|fitted| fitted.shortened.is_some()) {
            request.state = Json::Null;
        }
        let temperatures = policy
            .profile
            .tempering()
            .apply(calibration.for_mode(attention_mode).clone());
        let firsts =
            fitted
                .into_iter()
                .enumerate()
                .map(|(question, Fitted { prompt, shortened })| {
                    (
                        Reading {
                            question,
                            pass: Pass::First,
                            prompt,
                            is_reversed: false,
                            logits: Vec::new(),
                        },
                        shortened,
                    )
                });
        let (readings, shortened) = firsts.unzip();
        let temperatures = request.tempering.apply(temperatures);
        Ok(Self {
            is_generating: searches.len() + analyses.len() > 0,
            scene,
            searches,
            analyses,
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

    /// What must be generated before anything is read. Call [`generated`](Self::generated) once that is done.
    pub fn generations(&mut self) -> Vec<&mut Generation> {
        let boxes = self
            .searches
            .iter_mut()
            .map(|search| &mut search.generation);
        boxes
            .chain(self.analyses.iter_mut().map(|(generation, _)| generation))
            .filter(|_| self.is_generating)
            .collect()
    }

    /// Makes the prompts that depend on what was generated.
    pub fn generated(&mut self, prompter: &Prompter) -> Result<(), RequestError> {
        if !std::mem::take(&mut self.is_generating) {
            return Ok(());
        }
        for (((written, analysis), reading), question) in self
            .analyses
            .iter_mut()
            .zip(&mut self.readings)
            .zip(&self.request.questions)
        {
            (*analysis, reading.prompt) =
                Reasoner::new(prompter)?.finish(&question.id, &reading.prompt, written)?;
        }
        self.searches
            .iter_mut()
            .try_for_each(|search| search.follow_up(prompter))
    }

    /// Whether it generates, which takes a pass for each token.
    pub fn is_generating(&self) -> bool {
        self.is_generating
    }

    /// The reads about boxes come last, as they are always one-way.
    fn is_checking_boxes(&self) -> bool {
        self.readings
            .iter()
            .all(|reading| !reading.logits.is_empty())
    }

    /// The prompts that wait for their logits. There are none once it can be answered.
    pub fn pending(&self) -> impl Iterator<Item = &Prompt> + Clone {
        let readings = self
            .readings
            .iter()
            .map(|reading| (&reading.prompt, &reading.logits));
        let searches = if self.is_checking_boxes() {
            &self.searches[..]
        } else {
            &[]
        };
        let checks = searches
            .iter()
            .flat_map(Search::checks)
            .map(|check| (&check.prompt, &check.logits));
        readings
            .chain(checks)
            .filter(|(_, logits)| logits.is_empty())
            .map(|(prompt, _)| prompt)
    }

    /// The mode in which those are read.
    pub fn pending_mode(&self) -> AttentionMode {
        if self.is_checking_boxes() {
            AttentionMode::Causal
        } else {
            self.attention_mode
        }
    }

    /// Takes the logits of each pending prompt. After the first reads, it adds the second ones that they call for.
    pub fn receive(
        &mut self,
        logits: &mut impl Iterator<Item = Vec<f32>>,
        prompter: &Prompter,
        policy: &Policy,
    ) -> Result<(), RequestError> {
        if self.is_checking_boxes() {
            let checks = self
                .searches
                .iter_mut()
                .flat_map(|search| search.presence.iter_mut().chain(&mut search.tightness));
            checks
                .zip(logits)
                .for_each(|(check, logits)| check.logits = logits);
            return Ok(());
        }
        let were_firsts = self.readings[0].logits.is_empty();
        self.readings
            .iter_mut()
            .filter(|reading| reading.logits.is_empty())
            .zip(logits)
            .for_each(|(reading, logits)| reading.logits = logits);
        // An analysis is about one prompt, and would mislead under another.
        if !were_firsts || self.request.reasoning.is_some() {
            return Ok(());
        }
        let (state, mut total) = (prompter.state_text(&self.request.state), 0);
        for question in 0..self.request.questions.len() {
            for (pass, prompt, is_reversed) in
                self.second_reads(question, &state, prompter, policy)?
            {
                total += prompt.token_ids.len();
                check_total(total)?;
                self.readings.push(Reading {
                    question,
                    pass,
                    prompt,
                    is_reversed,
                    logits: Vec::new(),
                });
            }
        }
        Ok(())
    }

    pub(crate) fn temperature(&self, reading: &Reading) -> f64 {
        let question = &self.request.questions[reading.question];
        let for_images = self
            .temperatures
            .image
            .filter(|_| !self.request.images.is_empty());
        for_images.unwrap_or_else(|| self.temperatures.of(question.kind, question.options.len()))
    }

    pub(crate) fn probabilities(&self, reading: &Reading) -> Vec<f64> {
        softmax(&reading.option_logits(), self.temperature(reading))
    }
}

/// A request that asks for two-way reading is let past the cap on its total, but not past the window.
fn route(
    request: &Request,
    prompter: &Prompter,
    policy: &Policy,
    record: &Record,
    fitted: &[Fitted],
) -> Result<(AttentionMode, AttentionReason), RequestError> {
    let Profile {
        attention_mode: usual,
        two_way_window: window,
        max_total_tokens: cap,
        ..
    } = policy.profile;
    let wish = request
        .attention_mode
        .map_or((usual, AttentionReason::Default), |mode| {
            (mode, AttentionReason::Requested)
        });
    if wish.0 == AttentionMode::Causal {
        return Ok(wish);
    }
    let boxes_rule = prompter
        .contract()
        .boxes
        .as_ref()
        .is_some_and(|rules| rules.reads_request_one_way);
    if fitted.is_empty() || (boxes_rule && !request.boxes.is_empty()) {
        return Ok((AttentionMode::Causal, AttentionReason::Box));
    }
    let lengths = || fitted.iter().map(|fitted| fitted.prompt.token_ids.len());
    let longest = &fitted[lengths()
        .enumerate()
        .max_by_key(|&(_, length)| length)
        .map_or(0, |(at, _)| at)];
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
