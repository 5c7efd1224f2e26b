//! One read: a model's raw label logits for one question, with the right answer.
//!
//! *Raw* means that no temperature has been applied. *Gold* means the right answer.

use std::borrow::Cow;
use std::sync::Arc;

use fulmen_decision::{
    AskedQuestion, AttentionMode, Calibration, QuestionCalibrator, QuestionType, first_maximum,
    log_softmax,
};
use serde::{Deserialize, Serialize};

use super::error::ReadError;
use super::option_list::OptionList;
use crate::rows::{Dialect, Gold, Row, Tier, to_hex};

/// How far the sum of a stored soft label may be from 1.
const TARGET_SUM_TOLERANCE: f64 = 1e-3;

/// Lets serde skip the fields that have their default value.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What the numbers in [`Read::logits`] mean.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LogitScale {
    /// Logits, whose softmax is the answer.
    #[default]
    Logits,
    /// Each level of a score was asked as a yes/no question, and its number is the log-odds of yes.
    LevelOdds,
    /// The probabilities that a server returned. [`Reads::new`](crate::Reads::new) converts them to
    /// logits once all answers are in, because floors and rounding only show in the whole set.
    Probabilities,
}

/// A reason why a read is poor evidence for a temperature fit, ordered from mildest to worst.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    /// Some option's probability was rounded to 0.
    Rounded,
    /// The model was trained on this question.
    TrainedOn,
    /// The answer is the mean of several reads.
    Averaged,
    /// The top probability was rounded to 1.
    Saturated,
    /// The server raised the yes/no answer to its floor, the lowest confidence that it reports.
    Floored,
    /// The server gave no valid answer. The logits are only placeholders, and the answer is wrong.
    Refused,
}

/// A model's logits for one labelled question. A reads file has one on each line.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Read {
    /// The row's id.
    pub id: String,
    /// The row's group. Reads of one group are not independent of each other.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<String>,
    /// The row's kind of task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub family: Option<String>,
    /// The row's JevBench difficulty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tier: Option<Tier>,
    /// The question's id.
    pub question: String,
    /// The question's type.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// Whether the prompt was read one-way (causal) or two-way (bidirectional).
    pub attention_mode: AttentionMode,
    /// Whether the request had an image.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: bool,
    /// The keys of the options.
    pub options: OptionList,
    /// One logit for each option, at temperature 1.
    pub logits: Vec<f64>,
    /// What the numbers in `logits` mean.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scale: LogitScale,
    /// The logits from a prompt that listed the options in reverse, in the order of `options`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reversed: Option<Vec<f64>>,
    /// The index of the right option.
    pub gold: usize,
    /// The soft label, if there is one: a probability for each option.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: Option<Vec<f64>>,
    /// The indices of other options that a benchmark accepts as equally right.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: Box<[usize]>,
    /// The index of the answer, if several options are the most probable and a benchmark's rule
    /// does not take the first of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tie_winner: Option<usize>,
    /// The fingerprint: a hash that is equal for the same question about the same record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: Option<String>,
    /// The fingerprint of the text in Unicode's form NFKC, if that is another one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub normal_fingerprint: Option<String>,
    /// The worst of the read's flaws, if it has any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub flaw: Option<Flaw>,
    /// The calibration that a server answered with, if the read is to be scored as it was served.
    /// It takes the place of any other.
    #[serde(skip)]
    pub served_with: Option<Arc<Calibration>>,
}

impl Read {
    /// A causal read of a text question, for a row of which only the `id` is known.
    pub fn new(
        id: String,
        question: String,
        kind: QuestionType,
        options: Vec<String>,
        logits: Vec<f64>,
        gold: Gold,
    ) -> Self {
        Self {
            id,
            group: None,
            family: None,
            tier: None,
            question,
            kind,
            attention_mode: AttentionMode::Causal,
            image: false,
            options: options.into(),
            logits,
            scale: LogitScale::Logits,
            reversed: None,
            gold: gold.option,
            target: gold.target,
            accepted: gold.accepted,
            tie_winner: None,
            fingerprint: None,
            normal_fingerprint: None,
            flaw: None,
            served_with: None,
        }
    }

    /// The key of the right option.
    pub fn gold_key(&self) -> &str {
        &self.options[self.gold]
    }

    /// Whether the server gave no valid answer, so that the read has no probabilities.
    pub fn is_refused(&self) -> bool {
        self.flaw == Some(Flaw::Refused)
    }

    /// The index of the model's answer, which is the most probable option at any temperature.
    pub fn predicted(&self) -> usize {
        self.tie_winner
            .unwrap_or_else(|| first_maximum(&self.logits))
    }

    /// Whether the option at index `option` is the right one, or is accepted as well.
    pub fn accepts(&self, option: usize) -> bool {
        option == self.gold || self.accepted.contains(&option)
    }

    /// Whether the model answered, and its answer is right.
    pub fn is_right(&self) -> bool {
        !self.is_refused() && self.accepts(self.predicted())
    }

    /// The log of the summed probability of the right options, given each option's log.
    pub fn right_log_probability(&self, log_probabilities: &[f64]) -> f64 {
        if self.accepted.is_empty() {
            return log_probabilities[self.gold];
        }
        let options = self.accepted.iter().chain([&self.gold]);
        let right: Vec<f64> = options.map(|&option| log_probabilities[option]).collect();
        // logsumexp(z) = z_0 - log_softmax(z)_0
        right[0] - log_softmax(&right, 1.0)[0]
    }

    /// Makes `option` the answer, if it is as probable as the first most probable option.
    pub(super) fn give_tie_to(&mut self, option: usize) {
        let first = first_maximum(&self.logits);
        if option != first && self.logits[option] == self.logits[first] {
            self.tie_winner = Some(option);
        }
    }

    /// Gives a tie to the key that sorts first, as JevBench's harness does.
    fn break_tie_by_key(&mut self) {
        let top = self.logits.iter().copied().fold(f64::MIN, f64::max);
        let options = self.options.iter().zip(&self.logits).enumerate();
        let tied = options.filter(|(_, (_, logit))| **logit == top);
        if let Some((option, _)) = tied.min_by_key(|(_, (key, _))| *key) {
            self.give_tie_to(option);
        }
    }

    /// The label's probability for the option at index `option`. Without a soft label, the right
    /// options have equal shares, and the others have 0.
    pub fn target_probability(&self, option: usize) -> f64 {
        match &self.target {
            Some(target) => target[option],
            None => f64::from(self.accepts(option)) / (1 + self.accepted.len()) as f64,
        }
    }

    /// The calibration that the read is scored at, if that of its set of reads is `of_set`.
    pub fn calibration_in_force<'a>(&'a self, of_set: &'a Calibration) -> &'a Calibration {
        self.served_with.as_deref().unwrap_or(of_set)
    }

    /// The read's question, as a calibration tells questions apart.
    pub fn asked(&self) -> AskedQuestion<'_> {
        AskedQuestion {
            id: &self.question,
            kind: self.kind,
            options: &self.options,
            has_image: self.image,
            attention_mode: self.attention_mode,
        }
    }

    /// What `calibration` does to this read.
    pub fn calibrator(&self, calibration: &Calibration) -> QuestionCalibrator {
        let calibration = self.calibration_in_force(calibration);
        QuestionCalibrator::new(calibration.for_mode(self.attention_mode), self.asked())
    }

    /// This raw read with the biases of `calibration` in its logits. At its
    /// [`temperature`](Self::temperature), the result has the answer that a server gives.
    pub fn biased(&self, calibration: &Calibration) -> Cow<'_, Self> {
        let calibrator = self.calibrator(calibration);
        if calibrator.biases.is_empty() {
            return Cow::Borrowed(self);
        }
        let mut biased = self.clone();
        calibrator.add_biases(&mut biased.logits);
        if let Some(reversed) = &mut biased.reversed {
            calibrator.add_biases(reversed);
        }
        biased.tie_winner = None;
        Cow::Owned(biased)
    }

    /// Each of `reads` as [`biased`](Self::biased) gives it. They are copied only if one changes.
    pub fn all_biased<'a>(reads: &'a [Self], calibration: &Calibration) -> Cow<'a, [Self]> {
        let mut all = Cow::Borrowed(reads);
        for (index, read) in reads.iter().enumerate() {
            if let Cow::Owned(biased) = read.biased(calibration) {
                all.to_mut()[index] = biased;
            }
        }
        all
    }

    /// The temperature that `calibration` gives this read.
    pub fn temperature(&self, calibration: &Calibration) -> f64 {
        self.calibrator(calibration).scaling.temperature
    }

    /// The natural log of each option's probability at `temperature`.
    pub fn log_probabilities(&self, temperature: f64) -> Vec<f64> {
        if self.scale != LogitScale::LevelOdds {
            return log_softmax(&self.logits, temperature);
        }
        // Each level gets sigmoid(log_odds / T), and the levels are then normalized to sum to 1.
        let log_sigmoids: Vec<f64> = self
            .logits
            .iter()
            .map(|&log_odds| log_softmax(&[log_odds, 0.0], temperature)[0])
            .collect();
        log_softmax(&log_sigmoids, 1.0)
    }

    /// The index of the option yes, if this is a yes/no question.
    pub fn yes_index(&self) -> Option<usize> {
        (self.kind == QuestionType::Noul).then(|| usize::from(self.options[0] == "false"))
    }

    /// Checks a read that came from a file or a server.
    pub(super) fn validate(&self) -> Result<(), ReadError> {
        let option_count = self.options.len();
        let are_valid_logits = |logits: &[f64]| {
            logits.len() == option_count
                && logits
                    .iter()
                    .all(|logit| logit.abs() <= f64::from(f32::MAX))
        };
        if !are_valid_logits(&self.logits) || !self.reversed.as_deref().is_none_or(are_valid_logits)
        {
            return Err(ReadError::InvalidLogits { option_count });
        }
        if self.kind == QuestionType::Noul && option_count != 2 {
            return Err(ReadError::YesNoOptionCount);
        }
        if self.gold >= option_count {
            return Err(ReadError::GoldOutOfRange { option_count });
        }
        let mut indices = self.accepted.iter().chain(&self.tie_winner);
        if indices.any(|&option| option >= option_count) || self.accepted.contains(&self.gold) {
            return Err(ReadError::InvalidOptionIndex);
        }
        if let Some(target) = &self.target {
            let is_distribution = target.len() == option_count
                && target.iter().all(|&probability| probability >= 0.0)
                && (target.iter().sum::<f64>() - 1.0).abs() <= TARGET_SUM_TOLERANCE;
            if !is_distribution {
                return Err(ReadError::InvalidTarget);
            }
        }
        Ok(())
    }

    /// Records `flaw`, unless the read already has a worse one.
    pub(super) fn add_flaw(&mut self, flaw: Flaw) {
        self.flaw = self.flaw.max(Some(flaw));
    }
}

impl Row {
    /// Combines the question at `index` and its label with the `logits` that a model gave it.
    pub fn read(&self, index: usize, attention_mode: AttentionMode, logits: Vec<f64>) -> Read {
        let question = &self.request.questions[index];
        let gold = &self.golds[index];
        let fingerprint = self.fingerprint.of_question(question);
        let mut read = Read {
            id: self.id.clone(),
            group: self.group.clone(),
            family: self.family.clone(),
            tier: self.tier,
            question: question.id.clone(),
            kind: question.kind,
            attention_mode,
            image: !self.request.images.is_empty(),
            options: question
                .options
                .iter()
                .map(|option| option.key.clone())
                .collect(),
            logits,
            scale: LogitScale::Logits,
            reversed: None,
            gold: gold.option,
            target: gold.target.clone(),
            accepted: gold.accepted.clone(),
            tie_winner: None,
            fingerprint: Some(to_hex(fingerprint.as_written)),
            normal_fingerprint: fingerprint.other_form().map(to_hex),
            flaw: None,
            served_with: None,
        };
        if self.dialect == Dialect::JevBench {
            read.break_tie_by_key();
        }
        read
    }
}
