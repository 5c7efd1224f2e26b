"""Fine-tune, calibrate, release and ask decision models.

Each function runs the `fulmen` command of its name, and takes that command's flags as keywords.
"""

from . import _native
from ._commands import calibrate, evaluate, export, train
from ._errors import Error, UsageError
from ._model import Model
from ._result import Result
from ._settings import (
    CalibrateSettings,
    EvaluateSettings,
    ExportSettings,
    ModelSettings,
    Rows,
    RowSettings,
    TrainSettings,
)

__version__ = _native.VERSION

__all__ = [
    "CalibrateSettings",
    "Error",
    "EvaluateSettings",
    "ExportSettings",
    "Model",
    "ModelSettings",
    "Result",
    "RowSettings",
    "Rows",
    "TrainSettings",
    "UsageError",
    "calibrate",
    "evaluate",
    "export",
    "train",
]
