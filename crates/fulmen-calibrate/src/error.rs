//! The errors of fitting and comparing reads.

/// Why reads cannot be fitted or compared.
#[derive(Debug, thiserror::Error)]
pub enum CalibrateError {
    /// Every question has a single option, which gets probability 1 at any temperature.
    #[error("no temperature could be fitted (no question has two options)")]
    OnlySingleOptions,
    /// The fit failed for every question type.
    #[error("no temperature could be fitted ({})", reasons.join("; "))]
    NothingFitted {
        /// One entry for each failed fit: its question type and why it failed.
        reasons: Vec<String>,
    },
    /// No read of one set has a partner in the other set.
    #[error(
        "the two sets of reads cannot be compared: they share no question; \
         read the same rows with both models"
    )]
    NoSharedQuestions,
    /// The two sets disagree about the type or the right answer of a question.
    #[error(
        "the two sets of reads cannot be compared: question {question:?} of row {row:?} has \
         another right answer in each; read the same rows with both models"
    )]
    ConflictingLabels {
        /// The question's id.
        question: String,
        /// The row's id.
        row: String,
    },
}
