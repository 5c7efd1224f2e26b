//! What can be wrong with a file of reads, or with one read, wherever it comes from.

use crate::files::LineSyntaxError;
use crate::rows::LabelError;

/// Why a file cannot be used for reads. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ReadsFileError {
    #[error(
        "expected a fulmen-reads or fulmen-read-log file, a benchmark's results, or lines with \
         logits or probs"
    )]
    UnknownFormat,
    /// Files of labels were given for reads that have their own.
    #[error("these reads have their labels")]
    NeedlessLabels,
    /// Temperatures were given to take out of logits to which no temperature was applied.
    #[error("its logits hold no temperature")]
    NeedlessApplied,
    #[error("its lines say which temperatures they hold")]
    StatedTemperatures,
    #[error("its lines of one type hold different temperatures; give each run its own file")]
    SeveralTemperatures,
    #[error("it holds {found} reads and its first line says {expected}; run `fulmen read` again")]
    WrongCount { found: usize, expected: usize },

    // The journal, in which an unfinished `fulmen read` keeps its progress.
    #[error("it is an unfinished read of another model, mode or file; delete it")]
    JournalOfAnotherRun,
    #[error(
        "it is an unfinished read {} FP8 activations, unlike this run; delete it",
        with_or_without(*is_fp8)
    )]
    JournalOfOtherActivations { is_fp8: bool },
    /// A server switched its model during the run.
    #[error("{earlier:?} read some rows, and now {current:?} answers")]
    ModelChanged { earlier: String, current: String },

    // A server's log.
    #[error(
        "it holds the reads of other weights, or of another config or contract; name a new log"
    )]
    LogOfAnotherModel,
    #[error(
        "it holds reads {} FP8 activations, unlike this server's; name a new log",
        with_or_without(*is_fp8)
    )]
    LogOfOtherActivations { is_fp8: bool },
    /// A log holds no right answers of its own, and none was added or joined to it.
    #[error("no read in this log has a label")]
    UnlabelledLog { has_label_files: bool },
    #[error(
        "no read in this log is from that span of time; {outside} are from other times, and \
         {without_time} have no time"
    )]
    EmptySpan { outside: usize, without_time: usize },
    /// A span of time was given for reads that are not in a log.
    #[error("its reads have no times, as only those of a server's log do")]
    NoTimes,

    // A benchmark's results. They need its *items*, the labelled rows that the server was asked.
    /// No file of items was named, so there is nothing to score the answers against.
    #[error("these results hold no right answers")]
    ResultsWithoutItems,
    #[error("it holds the answers of several models, {models:?}; give each its own file")]
    SeveralModels { models: Vec<String> },
}

fn with_or_without(is_with: bool) -> &'static str {
    if is_with { "with" } else { "without" }
}

/// Why a line of a file, or a server's response, gives no valid read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ReadError {
    #[error(transparent)]
    Syntax(#[from] LineSyntaxError),
    #[error(transparent)]
    Label(#[from] LabelError),

    // The checks of every read.
    #[error(
        "\"logits\" must have one single-precision number for each of the {option_count} options"
    )]
    InvalidLogits { option_count: usize },
    #[error("a yes/no question must have two options")]
    YesNoOptionCount,
    #[error("\"gold\" must be the index of one of the {option_count} options")]
    GoldOutOfRange { option_count: usize },
    #[error("\"accepted\" and \"tie_winner\" must hold indices of options")]
    InvalidOptionIndex,
    #[error("\"target\" must have a probability for each option, summing to 1")]
    InvalidTarget,
    /// A reads file never holds probabilities, as they are converted before it is written.
    #[error("\"scale\" must be logits or level_odds")]
    InvalidScale,
    #[error("a box's edges and probabilities must be from 0 to 1, and \"gold\" must have an area")]
    InvalidBox,

    // Probabilities in place of logits.
    #[error("an option has no probability")]
    MissingProbability,
    #[error("a probability is not from 0 to 1")]
    ProbabilityOutOfRange,
    #[error("the probabilities add up to {total:.3}, and not to 1")]
    NotNormalized { total: f64 },

    // Logit lines, which are other tools' lines of logits or probabilities.
    #[error("it has no \"logits\", \"probs\" or \"level_logits\"")]
    MissingNumbers,
    #[error("\"type\" is missing; give choice, noul or score")]
    MissingType,
    #[error("the type {name:?} is unknown; use choice, noul or score")]
    UnknownType { name: String },
    #[error("\"level_logits\" or \"level_probs\" must hold a [no, yes] pair for each level")]
    InvalidLevelLogits,
    #[error("\"options\" must have a different name for each of the {number_count} numbers")]
    InvalidOptionNames { number_count: usize },
    #[error("a score's levels must be numbered from 0 to {last_level} without a gap")]
    MisnumberedLevels { last_level: usize },
    #[error("an option has no logit")]
    MissingLogit,
    #[error("\"gold\" is missing; give the right option's index")]
    MissingGold,
    #[error("\"{key}\" must be a number over 0")]
    InvalidTemperature { key: &'static str },
    #[error("the mode {name:?} is unknown; use causal or bidirectional")]
    UnknownAttentionMode { name: String },

    // A server's response.
    #[error("the response has no \"answers\"")]
    MissingAnswers,
    #[error("question {question:?}: {cause}")]
    InQuestion { question: String, cause: Box<Self> },
    #[error("it has no answer")]
    Unanswered,
    #[error("its answer has no probabilities")]
    AnswerWithoutProbabilities,
    #[error("question {question:?}: its answer is not a box: {cause}")]
    NotABox {
        question: String,
        cause: serde_json::Error,
    },

    // Joining a benchmark's results, or a server's log, to labels.
    #[error("it has no \"task_id\", \"run_id\" or \"id\"")]
    MissingResultId,
    #[error(
        "the system returned only its answer and no probabilities, so there is nothing to \
         calibrate or score; JevBench's own report has its accuracy"
    )]
    LabelOnly,
    /// A result names a row that is in none of the files of labelled rows.
    #[error("no item has its id")]
    UnknownItem,
    #[error("an earlier item has its id, so results cannot be joined to it")]
    DuplicateItem,
    #[error("it has no \"logits\", and is no other line of a server's log")]
    NotALogLine,
}
