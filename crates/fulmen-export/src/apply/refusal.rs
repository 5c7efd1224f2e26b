//! The reasons for which a calibration is not written into a model.

use std::path::PathBuf;

use fulmen_formats::identity::CalibrationMismatch;
use fulmen_loader::LoadError;

/// Why `calibrate --apply` or `--undo` refuses a file or folder. Each message follows that path.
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
    #[error("it has no refit to undo, as there is none in {}", history.display())]
    NothingToUndo { history: PathBuf },
    /// Each refit in a release changes the same manifest, so they are undone latest first.
    #[error("the release's latest refit is of {}; undo that one first", target.display())]
    LaterRefit { target: PathBuf },
    #[error(
        "it has changed since the latest refit, and undoing that would lose the change; to get \
         the earlier values back, save the last `replaced` of {} as a calibration, and apply it",
        history.display()
    )]
    ChangedSinceRefit { history: PathBuf },
    #[error(
        "its latest refit is damaged, so nothing was changed; to get the earlier values back, \
         save that refit's `replaced` as a calibration, and apply it"
    )]
    DamagedHistory,
    #[error(
        "its earlier calibration named a server or a path, and so was kept only on the machine \
         that replaced it; undo the refit there"
    )]
    ReplacedElsewhere,
    #[error(
        "its calibration names a server or a path, and there is no private folder to keep that \
         in; set FULMEN_HOME"
    )]
    NoDataFolder,
}
