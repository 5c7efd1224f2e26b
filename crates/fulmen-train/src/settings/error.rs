//! The errors of training settings that are out of range, or that do not suit the run.
//!
//! *Replay* rows are earlier training data that is mixed in. A row's *family* is an optional name
//! for its kind of task.

/// Why the settings are refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum TrainingSettingsError {
    #[error("{name} is {value}; it must be from 1 to {max}")]
    CountOutOfRange {
        name: &'static str,
        value: usize,
        max: usize,
    },
    #[error("{name} is {value}; it must be above 0")]
    NotPositive { name: &'static str, value: f64 },
    #[error("{name} is {value}; it must be from 0 to {max}")]
    OutOfRange {
        name: &'static str,
        value: f64,
        max: f64,
    },
    #[error("batch and batch_tokens both set the size of a step; give only one")]
    TwoBatchSizes,
    #[error("rank and alpha are for the method lora; leave them out")]
    RankWithoutLora,
    #[error("label-rows takes no lessons, as it trains no layer that could learn them")]
    LessonsForLabelRows,
    #[error("this architecture reads one-way only; leave out two_way")]
    TwoWayUnsupported,
    #[error("replay_share needs rows to replay; pass --replay")]
    NoReplayRows,
    #[error("patience and validate_every need validation rows; pass --validation")]
    NoValidationRows,
    /// `family_weights` names a family that no row has, so that weight would have no effect.
    #[error("{family:?} has a weight, and is no row's family")]
    UnknownFamily { family: String },
}
