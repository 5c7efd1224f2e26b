//! Reads: raw logits with their right answers, so that fits and scores need no model.

mod boxes;
mod journal;
mod log;
mod merge;
mod open;
mod probabilities;
mod records;
mod results;

use std::path::Path;

use fulmen_decision::{AttentionMode, Calibration, QuestionType, log_softmax};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, write_atomically};
use serde::{Deserialize, Serialize};

pub use boxes::{BoxAnswer, BoxRead};
pub use journal::Journal;
pub use log::ReadLog;
pub use open::ReadsOptions;
pub use results::reads_of_response;

use crate::{Gold, Tier};

/// Keys of `made_from`.
pub(crate) const DATA: &str = "data_sha256";
pub(crate) const SHARD: &str = "shard";
/// Ends the id of a question's reversed twin, until the two reads are joined.
pub(crate) const REVERSED: &str = " (options reversed)";

/// The first line of a reads file.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ReadsHeader {
    /// The model's name.
    pub model: String,
    /// The hashes of the weights, the contract and the data.
    pub made_from: MadeFrom,
    /// The calibration that the model came with. It has not been applied to the logits.
    pub calibration: Option<Calibration>,
    /// How many reads follow, so that a cut-off file is noticed.
    pub count: usize,
    /// Whether the logits still hold a server's temperatures, which are not known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tempered: bool,
    /// What was left out or assumed when the reads were gathered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Stored for ReadsHeader {
    const FORMAT: &str = "fulmen-reads";
    const VERSION: u64 = 1;
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What a read's numbers are.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scale {
    /// Their softmax is the answer.
    #[default]
    Logits,
    /// Each level was asked as a yes/no question, and this is its log-odds of yes.
    LevelOdds,
    /// A server's answer. It lasts only until all answers are in, as floors and rounding show in the whole set.
    Probabilities,
}

/// Why a read says less about a temperature than it seems to, the mildest first.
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
    /// The answer was raised to a yes/no floor.
    Floored,
}

/// One labelled question through the model.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Read {
    /// The row's id.
    pub id: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub family: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tier: Option<Tier>,
    /// The question's id.
    pub question: String,
    #[serde(rename = "type")]
    pub kind: QuestionType,
    pub attention_mode: AttentionMode,
    /// Whether its request had an image.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: bool,
    /// The options' keys.
    pub options: Vec<String>,
    /// One for each option, at temperature 1.
    pub logits: Vec<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scale: Scale,
    /// The same options' logits when they were listed last to first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reversed: Option<Vec<f64>>,
    /// The index of the right option.
    pub gold: usize,
    /// The soft label, if any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: Option<Vec<f64>>,
    /// The same for the same question about the same record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: Option<String>,
    /// The worst that it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub flaw: Option<Flaw>,
}

impl Read {
    /// A one-way read of a row that is known only by its id.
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
            options,
            logits,
            scale: Scale::Logits,
            reversed: None,
            gold: gold.option,
            target: gold.target,
            fingerprint: None,
            flaw: None,
        }
    }

    /// The right answer's share of the option at index `at`.
    pub fn share(&self, at: usize) -> f64 {
        self.target
            .as_ref()
            .map_or(f64::from(at == self.gold), |target| target[at])
    }

    /// The temperature that `calibration` gives this read.
    pub fn temperature(&self, calibration: &Calibration) -> f64 {
        let temperatures = calibration.for_mode(self.attention_mode);
        temperatures
            .image
            .filter(|_| self.image)
            .unwrap_or_else(|| temperatures.of(self.kind, self.options.len()))
    }

    /// The natural log of each option's probability.
    pub fn log_probabilities(&self, temperature: f64) -> Vec<f64> {
        match self.scale {
            Scale::LevelOdds => {
                let yes = self
                    .logits
                    .iter()
                    .map(|&odds| log_softmax(&[odds, 0.0], temperature)[0]);
                log_softmax(&Vec::from_iter(yes), 1.0)
            }
            _ => log_softmax(&self.logits, temperature),
        }
    }

    /// The index of yes, for a yes/no question.
    pub fn yes(&self) -> Option<usize> {
        (self.kind == QuestionType::Noul).then(|| usize::from(self.options[0] == "false"))
    }

    fn validated(self) -> Result<Self, String> {
        let count = self.options.len();
        let is_sound = |logits: &Vec<f64>| {
            logits.len() == count && logits.iter().all(|logit| logit.abs() <= f32::MAX.into())
        };
        if !is_sound(&self.logits) || !self.reversed.iter().all(is_sound) {
            return Err(format!(
                "\"logits\" must have one single-precision number for each of the {count} options"
            ));
        }
        if self.kind == QuestionType::Noul && count != 2 {
            return Err("a yes/no question must have two options".into());
        }
        if self.gold >= count {
            return Err(format!(
                "\"gold\" must be the index of one of the {count} options"
            ));
        }
        let is_distribution = |target: &Vec<f64>| {
            target.len() == count
                && target.iter().all(|&p| p >= 0.0)
                && (target.iter().sum::<f64>() - 1.0).abs() <= 1e-3
        };
        if !self.target.iter().all(is_distribution) {
            return Err("\"target\" must have a probability for each option, summing to 1".into());
        }
        Ok(self)
    }

    pub(crate) fn add_flaw(&mut self, flaw: Flaw) {
        self.flaw = self.flaw.max(Some(flaw));
    }
}

/// The content of a reads file.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Reads {
    pub header: ReadsHeader,
    pub reads: Vec<Read>,
    pub boxes: Vec<BoxRead>,
}

impl Reads {
    /// Finishes reads as they were gathered: probabilities become logits, and reversed twins join their questions.
    /// Probabilities are taken to be at the header's calibration, unless the header says that they are `tempered`.
    pub fn new(mut header: ReadsHeader, mut gathered: Vec<Read>) -> Self {
        let floors = probabilities::to_logits(
            &mut gathered,
            header.calibration.as_ref().filter(|_| !header.tempered),
        );
        for (mode, floor) in floors
            .into_iter()
            .map(|(mode, floor)| (mode, (floor * 1e6).round() / 1e6))
            .rev()
        {
            if let Some(shipped) = header
                .calibration
                .as_mut()
                .filter(|shipped| floor < 1.0 && shipped.for_mode(mode).noul_floor != floor)
            {
                shipped.for_mode_mut(mode).noul_floor = floor;
            }
        }
        gathered.dedup_by(|twin, first| {
            let is_twin = twin.id == first.id
                && twin.question.strip_suffix(REVERSED) == Some(&first.question);
            if is_twin {
                first.reversed = Some(twin.logits.iter().rev().copied().collect());
            }
            is_twin
        });
        Self {
            header: ReadsHeader {
                count: gathered.len(),
                ..header
            },
            reads: gathered,
            boxes: Vec::new(),
        }
    }

    /// The same with the answers to its box questions.
    pub fn with_boxes(self, boxes: Vec<BoxRead>) -> Self {
        Self {
            header: ReadsHeader {
                count: self.reads.len() + boxes.len(),
                ..self.header
            },
            boxes,
            ..self
        }
    }

    /// The model's calibration, or temperature 1 if it has none.
    pub fn calibration(&self) -> Calibration {
        self.header.calibration.clone().unwrap_or_default()
    }

    /// Writes the file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        write_atomically(path, |out| {
            writeln!(out, "{}", self.header.to_stored())?;
            self.reads.iter().try_for_each(|read| {
                serde_json::to_writer(&mut *out, read)?;
                writeln!(out)
            })?;
            self.boxes
                .iter()
                .try_for_each(|read| writeln!(out, "{}", serde_json::json!(read)))
        })
    }
}
