"""The functions that run a command."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native
from ._calls import run_long_call
from ._errors import Error
from ._inputs import Inputs, temporary_inputs
from ._result import Result
from ._settings import CalibrateSettings, EvaluateSettings, ExportSettings, TrainSettings

if TYPE_CHECKING:
    from typing_extensions import Unpack


def train(**settings: Unpack[TrainSettings]) -> Result:
    """Fine-tunes `model` on the rows of `data`, and writes it to the folder `out`, as `fulmen train` does.

    Ctrl-C saves a checkpoint, from which the same call resumes.
    """
    with temporary_inputs() as inputs:
        result = _run("train", settings, inputs)
    if not settings.get("dry_run"):
        result.report_html = _read_page(Path(settings["out"], "training.html"))
    return result


def calibrate(**settings: Unpack[CalibrateSettings]) -> Result:
    """Fits temperatures, as `fulmen calibrate` does. Pass `out` or `apply` to store them."""
    # Without reads, the command only applies or undoes a calibration, and has nothing to report.
    if any(settings.get(source) for source in ("model", "reads", "endpoint")):
        return _run_with_report("calibrate", settings)
    with temporary_inputs() as inputs:
        return _run("calibrate", {**settings, "report": settings.get("report") or None}, inputs)


def evaluate(**settings: Unpack[EvaluateSettings]) -> Result:
    """Scores `model` on the rows of `data`, or scores stored `reads`, as `fulmen eval` does."""
    return _run_with_report("evaluate", settings)


def export(**settings: Unpack[ExportSettings]) -> Result:
    """Writes a release of `model` in the formats of `to`, as `fulmen export` does, and returns its manifest."""
    with temporary_inputs() as inputs:
        return _run("export", settings, inputs)


def _run(function: str, settings: Mapping[str, Any], inputs: Inputs) -> Result:
    flags = inputs.flags(function, settings)
    text = run_long_call(lambda: _native.run_function(function, flags), inputs.stand_ins)
    return Result(json.loads(text))


def _run_with_report(function: str, settings: Mapping[str, Any]) -> Result:
    """Runs a command that has `--report`, and gives the result its page unless `report` is False."""
    with temporary_inputs() as inputs:
        report = settings.get("report")
        if report is False:
            return _run(function, {**settings, "report": None}, inputs)
        if report is None or report is True:
            report = inputs.folder / "report.html"
        try:
            result = _run(function, {**settings, "report": report}, inputs)
        except Error as error:
            if error.result is not None:
                error.result.report_html = _read_page(report)
            raise
        result.report_html = _read_page(report)
        return result


def _read_page(path: str | os.PathLike[str]) -> str | None:
    # A report may have gone to a pipe, which cannot be read back.
    page = Path(path)
    return page.read_text(encoding="utf-8") if page.is_file() else None
