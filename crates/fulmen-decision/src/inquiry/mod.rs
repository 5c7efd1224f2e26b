//! One request on its way to a response.
//!
//! An [`Inquiry`] never runs the model. It says what it needs, and the engine brings the results:
//!
//! 1. [`Inquiry::new`] renders a prompt for each question and chooses the attention mode.
//! 2. If the request has box questions or asks for reasoning, the engine runs the
//!    [`Inquiry::generations`] and calls [`Inquiry::finish_generation`].
//! 3. While there are [`Inquiry::pending`] prompts, the engine reads them and calls
//!    [`Inquiry::receive_logits`]. There is one round for each [`ReadStage`].
//! 4. [`Inquiry::respond`] makes the response.

mod read;
mod respond;
mod routing;
mod second_reads;

use std::sync::Arc;
use std::time::Instant;

pub use read::{QuestionRead, ReadKind};

use crate::answer::ScoreConfidence;
use crate::attention::{AttentionMode, AttentionReason};
use crate::box_search::BoxSearch;
use crate::calibration::{Calibration, Temperatures};
use crate::error::{RequestError, RequestSettingError};
use crate::generation::Generation;
use crate::images::{ImageDecoding, PromptMedia};
use crate::json::Json;
use crate::long_record::{FittedPrompt, RecordFitter, ShortenedRecord};
use crate::profile::Profile;
use crate::prompt::{Prompt, ReadState};
use crate::prompter::Prompter;
use crate::question::Question;
use crate::question::QuestionType;
use crate::question_calibrator::{AskedQuestion, QuestionCalibrator};
use crate::reasoning::{QuestionAnalysis, Reasoner};
use crate::recurring::level_name;
use crate::request::Request;
use crate::reread::Rereader;
use crate::usage::Usage;

/// Everything but the calibration that decides how a model's requests are read and answered.
#[derive(Clone, Debug)]
pub struct ServingPolicy {
    /// The `model` of responses.
    pub model_name: String,
    /// The serving settings.
    pub profile: Profile,
    /// The formula for a score's confidence.
    pub score_confidence: ScoreConfidence,
    /// Whether the model's architecture supports two-way attention.
    pub reads_two_way: bool,
    /// Makes the prompts of re-reads, which ask an unsure question again with the record shown
    /// twice. `None` if the profile has no re-reads.
    pub rereader: Option<Rereader>,
}

/// Which prompts an inquiry wants read next. The stages come in this order, and any may be skipped.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum ReadStage {
    /// One prompt for each question.
    FirstReads,
    /// Further prompts for the questions whose first read was unsure, and for every choice if both
    /// orders of the options are always read.
    SecondReads,
    /// The yes/no prompts about boxes. They have a round of their own, as they are always one-way.
    BoxChecks,
    /// Every prompt has been read.
    Done,
}

/// A request with its prompts, and the logits that have come back so far.
#[derive(Clone, Debug)]
pub struct Inquiry {
    /// The request. Its record is `null` if every prompt uses a shortened copy instead.
    pub request: Request,
    /// The mode in which the questions are read.
    pub attention_mode: AttentionMode,
    /// The first reads, in the order of the questions, and then any second reads.
    pub reads: Vec<QuestionRead>,
    attention_reason: AttentionReason,
    media: PromptMedia,
    /// One search for each box question.
    box_searches: Vec<BoxSearch>,
    /// One analysis (the reasoning before an answer) for each question if the request asks for
    /// reasoning, and otherwise none.
    analyses: Vec<QuestionAnalysis>,
    is_generating: bool,
    /// The calibration for `attention_mode`, with the profile's and the request's overrides.
    temperatures: Temperatures,
    /// What `temperatures` do to each question.
    calibrators: Vec<QuestionCalibrator>,
    /// Whether the calibration has thresholds, so that each answer says whether it is automated.
    has_promises: bool,
    /// For each question, how its prompt was shortened to fit, if it was.
    shortened: Vec<Option<ShortenedRecord>>,
    /// The count that the response reports as `usage.input_tokens`: the tokens of the first prompts
    /// with the record uncut. Their common prefix counts once.
    billed_tokens: usize,
    arrived: Instant,
}

impl Inquiry {
    /// Renders the first prompts and chooses the attention mode. Before each question, and
    /// before each piece of a long record, it calls `is_wanted`, and gives up if that is false.
    pub fn new(
        mut request: Request,
        prompter: &Prompter,
        policy: &ServingPolicy,
        calibration: &Calibration,
        arrived: Instant,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Self, RequestError> {
        let profile = &policy.profile;
        check_supported(&request, prompter, policy)?;
        let reasoning = match request.reasoning {
            Some(max_tokens) => Some((Reasoner::new(prompter)?, max_tokens)),
            None => None,
        };

        let mut media = prompter.media(&request.images, ImageDecoding::Immediate)?;
        let boxes_enabled = profile.boxes.map(|setting| setting.0);
        let box_searches = BoxSearch::for_request(&request, &media, prompter, boxes_enabled)?;
        if let Some((reasoner, max_tokens)) = &reasoning {
            media.reserved_tokens = reasoner.reserved_tokens(*max_tokens)?;
        }

        let mut fitter = RecordFitter::new(prompter, &request.state, profile, &media, is_wanted)?;
        let fitted = fit_questions(&mut fitter, &request.questions)?;
        let billed_tokens = count_billed_tokens(&fitter, &request.questions, &fitted)?;
        let route = routing::choose_route(&request, prompter, policy, &fitter, &fitted)?;

        let mut analyses = Vec::new();
        if let Some((reasoner, max_tokens)) = &reasoning {
            for (question, fitted) in request.questions.iter().zip(&fitted) {
                analyses.push(reasoner.start(&question.id, &fitted.prompt, *max_tokens)?);
            }
        }

        // If no read needs the whole record, it need not take up memory in the server's queue.
        if fitted.iter().all(|fitted| fitted.shortened.is_some()) {
            request.state = Json::Null;
        }

        let calibrated = calibration.for_mode(route.mode).clone();
        let served = profile.calibration_overrides().apply(calibrated);
        let mut temperatures = request.calibration_overrides.apply(served);
        for question in request.questions.iter() {
            if question.kind == QuestionType::Score {
                let descriptions = question.option_names();
                let levels = Vec::from_iter(descriptions.iter().map(|text| level_name(text)));
                temperatures.forget_other_levels(&question.id, &levels);
            }
        }
        let calibrators = question_calibrators(&request, route.mode, &temperatures);

        let mut reads = Vec::with_capacity(fitted.len());
        let mut shortened = Vec::with_capacity(fitted.len());
        for (question_index, fitted) in fitted.into_iter().enumerate() {
            reads.push(QuestionRead::new(
                question_index,
                ReadKind::First,
                fitted.prompt,
            ));
            shortened.push(fitted.shortened);
        }
        Ok(Self {
            is_generating: !box_searches.is_empty() || !analyses.is_empty(),
            request,
            attention_mode: route.mode,
            reads,
            attention_reason: route.reason,
            media,
            box_searches,
            analyses,
            temperatures,
            calibrators,
            has_promises: calibration.promises().next().is_some(),
            shortened,
            billed_tokens,
            arrived,
        })
    }

    /// About how much memory the record, the prompts and the images' pixels take.
    pub fn byte_len(&self) -> usize {
        let reads = self.reads.iter().map(|read| &read.prompt);
        let boxes = self.box_searches.iter().map(|search| &search.generation);
        let analyses = self.analyses.iter().map(|analysis| &analysis.generation);
        let generations = boxes.chain(analyses).map(|generation| &generation.prompt);
        let prompt_bytes: usize = reads
            .chain(generations)
            .map(|prompt| prompt.text.len() + size_of_val(prompt.token_ids.as_slice()))
            .sum();
        let shortened = self.shortened.iter().flatten();
        let shortened_bytes: usize = shortened.map(|kept| kept.record.len()).sum();
        let pictures = self.media.pictures.iter();
        let pixel_bytes: usize = pictures.map(|picture| picture.pixel_bytes()).sum();
        json_bytes(&self.request.state) + prompt_bytes + shortened_bytes + pixel_bytes
    }

    /// Whether boxes or analyses are still to be generated, which takes a forward pass per token.
    pub fn is_generating(&self) -> bool {
        self.is_generating
    }

    /// What must be generated before anything is read. Call
    /// [`finish_generation`](Self::finish_generation) once that is done.
    pub fn generations(&mut self) -> Vec<&mut Generation> {
        if !self.is_generating {
            return Vec::new();
        }
        let boxes = self
            .box_searches
            .iter_mut()
            .map(|search| &mut search.generation);
        let analyses = self
            .analyses
            .iter_mut()
            .map(|analysis| &mut analysis.generation);
        boxes.chain(analyses).collect()
    }

    /// Makes the prompts that depend on what was generated.
    pub fn finish_generation(&mut self, prompter: &Prompter) -> Result<(), RequestError> {
        if !self.is_generating {
            return Ok(());
        }
        self.is_generating = false;
        for (analysis, read) in self.analyses.iter_mut().zip(&mut self.reads) {
            let question_id = &self.request.questions[read.question_index].id;
            read.prompt = Reasoner::new(prompter)?.finish(question_id, &read.prompt, analysis)?;
        }
        for search in &mut self.box_searches {
            search.add_tightness_check(prompter)?;
        }
        Ok(())
    }

    /// The stage of the earliest read that is still pending.
    fn stage(&self) -> ReadStage {
        let pending_read = self.reads.iter().find(|read| read.state.is_pending());
        let has_pending_check = self
            .box_searches
            .iter()
            .flat_map(BoxSearch::checks)
            .any(|check| check.state.is_pending());
        match pending_read {
            Some(read) if read.kind == ReadKind::First => ReadStage::FirstReads,
            Some(_) => ReadStage::SecondReads,
            None if has_pending_check => ReadStage::BoxChecks,
            None => ReadStage::Done,
        }
    }

    /// The prompts that the model must read next. There are none once the inquiry can be answered.
    pub fn pending(&self) -> impl Iterator<Item = &Prompt> + Clone {
        let searches: &[BoxSearch] = if self.stage() == ReadStage::BoxChecks {
            &self.box_searches
        } else {
            &[]
        };
        let question_prompts = self
            .reads
            .iter()
            .filter(|read| read.state.is_pending())
            .map(|read| &read.prompt);
        let check_prompts = searches
            .iter()
            .flat_map(BoxSearch::checks)
            .filter(|check| check.state.is_pending())
            .map(|check| &check.prompt);
        question_prompts.chain(check_prompts)
    }

    /// The attention mode in which the [`pending`](Self::pending) prompts must be read.
    pub fn pending_mode(&self) -> AttentionMode {
        match self.stage() {
            ReadStage::FirstReads | ReadStage::SecondReads => self.attention_mode,
            ReadStage::BoxChecks | ReadStage::Done => AttentionMode::Causal,
        }
    }

    /// Takes one item of `logits` for each [`pending`](Self::pending) prompt, and leaves the rest
    /// for other inquiries. After the first reads, it adds the second reads that they call for, and
    /// asks `is_wanted` after tokenizing each.
    pub fn receive_logits(
        &mut self,
        logits: &mut impl Iterator<Item = Vec<f32>>,
        prompter: &Prompter,
        policy: &ServingPolicy,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(), RequestError> {
        match self.stage() {
            ReadStage::FirstReads => {
                self.complete_pending_reads(logits);
                // An analysis is about one prompt, and would mislead the model under another.
                if self.request.reasoning.is_none()
                    && let Err(error) = self.add_second_reads(prompter, policy, is_wanted)
                {
                    // Another try must fail in the same way, and not answer from some of the reads.
                    self.reads.truncate(self.request.questions.len());
                    for read in &mut self.reads {
                        read.state = ReadState::Pending;
                    }
                    return Err(error);
                }
            }
            ReadStage::SecondReads => self.complete_pending_reads(logits),
            ReadStage::BoxChecks => {
                let checks = self.box_searches.iter_mut().flat_map(BoxSearch::checks_mut);
                for (check, label_logits) in checks.zip(logits) {
                    check.state = ReadState::Done(label_logits);
                }
            }
            ReadStage::Done => {}
        }
        Ok(())
    }

    fn complete_pending_reads(&mut self, logits: &mut impl Iterator<Item = Vec<f32>>) {
        let pending_reads = self.reads.iter_mut().filter(|read| read.state.is_pending());
        for (read, label_logits) in pending_reads.zip(logits) {
            read.state = ReadState::Done(label_logits);
        }
    }

    fn has_images(&self) -> bool {
        !self.request.images.is_empty()
    }

    /// Whether a question's first read reaches its threshold. Thresholds are tested on such reads
    /// alone, and not on those that follow an analysis or see a shortened record.
    fn first_read_is_promised(&self, question_index: usize) -> bool {
        let probabilities = self.probabilities(&self.reads[question_index]);
        self.request.reasoning.is_none()
            && self.shortened[question_index].is_none()
            && self.calibrators[question_index].automates(&probabilities)
    }

    /// The probabilities of a finished read in the request's order of options, before any floor.
    fn probabilities(&self, read: &QuestionRead) -> Vec<f64> {
        self.calibrators[read.question_index].probabilities(read.option_logits())
    }
}

/// About how much memory a parsed value takes. A list of zeros takes 40 times that of its text.
fn json_bytes(value: &Json) -> usize {
    let inner_bytes = match value {
        Json::Null | Json::Bool(_) | Json::Float(_) => 0,
        Json::Integer(text) | Json::String(text) => text.len(),
        Json::Array(items) => items.iter().map(json_bytes).sum(),
        Json::Object(fields) => fields
            .iter()
            .map(|(key, value)| size_of::<String>() + key.len() + json_bytes(value))
            .sum(),
    };
    size_of::<Json>() + inner_bytes
}

/// What `temperatures` do to each question of a request that is read in `attention_mode`.
fn question_calibrators(
    request: &Request,
    attention_mode: AttentionMode,
    temperatures: &Temperatures,
) -> Vec<QuestionCalibrator> {
    let mut calibrators = Vec::with_capacity(request.questions.len());
    for question in &request.questions {
        let options = Vec::from_iter(question.options.iter().map(|option| option.key.clone()));
        let asked = AskedQuestion {
            id: &question.id,
            kind: question.kind,
            options: &options,
            has_image: !request.images.is_empty(),
            attention_mode,
        };
        calibrators.push(QuestionCalibrator::new(temperatures, asked));
    }
    calibrators
}

/// Refuses what this model cannot do, before any work is spent on the request.
fn check_supported(
    request: &Request,
    prompter: &Prompter,
    policy: &ServingPolicy,
) -> Result<(), RequestError> {
    if request.attention_mode == Some(AttentionMode::Bidirectional) && !policy.reads_two_way {
        return Err(RequestSettingError::TwoWayNotServed.into());
    }
    for question in &request.questions {
        prompter.check_option_count(question)?;
    }
    let is_text_only = request.images.is_empty() && request.boxes.is_empty();
    if request.reasoning.is_some() && !is_text_only {
        return Err(RequestSettingError::ReasoningWithImages.into());
    }
    Ok(())
}

/// Makes the first prompt of each question, with as much of the record as fits.
fn fit_questions(
    fitter: &mut RecordFitter,
    questions: &[Arc<Question>],
) -> Result<Vec<FittedPrompt>, RequestError> {
    let mut prompts = Vec::with_capacity(questions.len());
    let mut total_tokens = 0;
    for question in questions {
        let fitted = fitter.fit(question)?;
        total_tokens += fitted.prompt.token_ids.len();
        RequestError::check_total_tokens(total_tokens)?;
        prompts.push(fitted);
    }
    Ok(prompts)
}

/// Counts the tokens that the response reports as `usage.input_tokens`, by which a service would
/// bill the request. The whole record counts, even if the prompts were shortened.
fn count_billed_tokens(
    fitter: &RecordFitter,
    questions: &[Arc<Question>],
    fitted: &[FittedPrompt],
) -> Result<usize, RequestError> {
    if fitted.iter().any(|fitted| fitted.shortened.is_some()) {
        return fitter.count_uncut_tokens(questions);
    }
    let sequences = fitted
        .iter()
        .map(|fitted| fitted.prompt.token_ids.as_slice());
    Ok(Usage::sharing_a_prefix(sequences))
}
