//! The reasons for which a calibration is not written into a model.

use fulmen_formats::identity::CalibrationMismatch;
use fulmen_loader::LoadError;

/// Why `calibrate --apply` refuses a file or folder. Each message follows that path.
#[derive(Debug, thiserror::Error)]
pub(super) enum ApplyRefusal {
    /// The path does not exist, or is in the Hugging Face hub's cache.
    #[error(
        "--apply takes a file or folder of your own, and never edits the hub's cache; copy the \
         model, or write --out and pass that as --calibration"
    )]
    NotOwnPath,
    #[error("this artifact of the release is missing; name one that is there")]
    MissingArtifact,
    /// A stock copy is a GGUF file without decision keys.
    #[error("the release holds only stock copies, which have no temperatures")]
    OnlyStockCopies,
    /// The GGUF file lacks the metadata from which a server answers questions.
    #[error(
        "it has no decision keys, so no server would read its temperatures; add them with \
         `fulmen export`"
    )]
    NoDecisionKeys,
    /// `load_error` is only quoted, and is not this error's source. The advice that the command
    /// line adds for a source would name flags that do not help here.
    #[error(
        "it has no decision.json, and making one needs the whole model ({load_error}); or write \
         --out, and pass that as --calibration"
    )]
    NoDecisionFile { load_error: Box<LoadError> },
    #[error("{0}; to apply it anyway, pass --allow-other-model")]
    OtherModel(CalibrationMismatch),
    /// `load_error` is only quoted, as in `NoDecisionFile`.
    #[error(
        "the calibration names its model, and this one cannot be opened to compare them \
         ({load_error}); to apply it unchecked, pass --allow-other-model"
    )]
    UnknownModel { load_error: Box<LoadError> },
    /// The file's hash is not the one that its manifest lists.
    #[error("it differs from its manifest, so nothing was changed; copy or export it again")]
    DiffersFromManifest,
}
