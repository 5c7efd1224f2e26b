"""A loaded model."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._calls import refuse_forked_process, run_long_call
from ._errors import Error, translated_failures
from ._inputs import temporary_inputs
from ._progress import forward_messages
from ._settings import FilePath, ModelSettings, Rows, RowSettings
from ._values import to_json

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model:
    """A decision model on its devices. Threads may share it."""

    def __init__(self, name: FilePath, **settings: Unpack[ModelSettings]) -> None:
        """Loads a hub id, a GGUF file, or a checkpoint, adapter or release folder.

        The keywords are the flags of `fulmen decide`.
        """
        self.name = os.fsdecode(name)
        with temporary_inputs() as inputs:
            flags = inputs.flags("open", settings)
            self._loaded = run_long_call(lambda: _native.Model(self.name, flags), inputs.stand_ins)

    def __repr__(self) -> str:
        return f"fulmen.Model({self.name!r})"

    @property
    def notices(self) -> list[str]:
        """The warnings about the model, for example that it is not calibrated."""
        return self._loaded.notices()

    def decide(self, state: object, questions: Mapping[str, Mapping[str, Any]], **fields: object) -> dict[str, Any]:
        """Answers `questions` about the record `state`, and returns the response of `POST /v1/systemone`.

        The keywords are the request's other fields, such as `images` or `debug`.
        """
        refuse_forked_process()
        request = to_json({"state": state, "questions": questions, **fields})
        with translated_failures():
            text = self._loaded.decide(request)
        forward_messages()
        response: dict[str, Any] = json.loads(text)
        return response

    def predict(self, rows: Rows, **settings: Unpack[RowSettings]) -> list[dict[str, Any]]:
        """Answers every row, and returns a dict for each, in order, which `pandas.DataFrame` takes.

        The keys are the columns that `fulmen predict` writes to CSV and Parquet, and a yes/no answer is a bool. Rows
        without questions are asked those that the model was trained on.
        """
        with temporary_inputs() as scratch:
            answers = scratch.folder / "answers.parquet"
            try:
                self.predict_to_file(rows, answers, **settings)
            except Error as error:
                # An error about the columns starts with the file's name, which means nothing to the caller.
                error.args = (str(error).removeprefix(f"{answers}: "),)
                raise
            with translated_failures():
                return _with_bools(_native.read_predictions(answers))

    def predict_to_file(self, rows: Rows, out: FilePath, **settings: Unpack[RowSettings]) -> int:
        """Writes the answers to a .jsonl, .csv or .parquet file, as `fulmen predict` does, and returns their number.

        Only a few answers are in memory at a time, and the same call resumes an interrupted one.
        """
        with temporary_inputs() as inputs:
            flags = inputs.flags("predict", settings)
            path = inputs.rows("rows", rows)
            return run_long_call(lambda: self._loaded.predict(path, os.fsdecode(out), flags), inputs.stand_ins)


def _with_bools(predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turns each yes/no answer into a bool, because Python takes the text "false" for true."""
    columns = list(predictions[0])
    for question in [column.removesuffix(":true") for column in columns if column.endswith(":true")]:
        options = {column for column in columns if column.startswith(f"{question}:")}
        if question in columns and options == {f"{question}:true", f"{question}:false"}:
            for prediction in predictions:
                prediction[question] = {"true": True, "false": False}.get(prediction[question])
    return predictions
