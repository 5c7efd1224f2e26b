"""Turns keywords into the text of flags, and rows in memory into files that the commands read."""

import datetime
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import _native
from ._errors import UsageError, translated_failures
from ._values import to_json, without_numpy

# The settings that name files of rows.
ROW_SETTINGS = {"data", "validation", "replay", "calibration_data", "trained_on"}


class Inputs:
    """The inputs of one call, with the temporary folder that holds those that are in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Each temporary file, by the name that the command is given for it and shows in its messages.
        self.stand_ins: dict[str, Path] = {}

    def flags(self, function: str, settings: Mapping[str, object]) -> list[tuple[str, str]]:
        """Each setting's name with its value as it would be typed, once for each of its values."""
        with translated_failures():
            _native.check_setting_names(function, list(settings))
        flags = []
        for name, value in settings.items():
            for text in self._texts(name, value):
                flags.append((name, text))
        return flags

    def _texts(self, name: str, value: object) -> list[str]:
        if value is None:
            return []
        if name == "questions" and isinstance(value, Mapping):
            self._add_stand_in("<questions>").write_text(to_json(value), encoding="utf-8")
            return ["<questions>"]
        if name not in ROW_SETTINGS:
            values = value if isinstance(value, list | tuple) else [value]
            return [_to_flag_text(name, item) for item in values]
        if not isinstance(value, list | tuple):
            return [self.rows(name, value)]
        # An empty list is no file for `trained_on`. Elsewhere it is no rows, which the command refuses.
        holds_rows = isinstance(value[0], Mapping) if value else name != "trained_on"
        if holds_rows:
            return [self.rows(name, value)]
        return [self.rows(f"{name}[{index}]", item) for index, item in enumerate(value)]

    def rows(self, name: str, rows: Any) -> str:
        """The path under which the commands find `rows`. `name` is what their messages call rows in memory."""
        if isinstance(rows, str | os.PathLike):
            return os.fsdecode(rows)
        stand_in = f"<{name}>"
        file = self._add_stand_in(stand_in)
        table = _select_dataset_rows(rows)
        polars = sys.modules.get("polars")
        if polars and isinstance(rows, polars.DataFrame):
            # polars exports a column of only nulls with a buffer, which the Arrow crate refuses.
            rows.write_ipc_stream(file)
        elif hasattr(rows, "to_frame"):
            raise UsageError(f'{name} is a single column; pass a table, as in `frame[["text"]]`')
        elif hasattr(table, "__arrow_c_stream__"):
            stream = _export_stream(name, table)
            with translated_failures():
                _native.write_table(stream, file)
        elif isinstance(rows, list | tuple):
            if not all(isinstance(row, Mapping) for row in rows):
                raise UsageError(f'each item of {name} must be a dict, such as {{"text": "The parcel is late."}}')
            with file.open("w", encoding="utf-8") as lines:
                lines.writelines(to_json(row) + "\n" for row in rows)
        else:
            raise UsageError(
                f"{name} cannot be this {type(rows).__name__}; pass a path, a list of dicts, "
                "a data frame, an Arrow table or one split of a dataset"
            )
        return stand_in

    def _add_stand_in(self, name: str) -> Path:
        file = self.folder / f"input-{len(self.stand_ins)}"
        self.stand_ins[name] = file
        return file


@contextmanager
def temporary_inputs() -> Iterator[Inputs]:
    """Inputs whose files are deleted afterwards."""
    # After a second Ctrl-C, the call may still be writing into the folder.
    with TemporaryDirectory(prefix="fulmen-", ignore_cleanup_errors=True) as folder:
        yield Inputs(Path(folder))


def _export_stream(name: str, table: Any) -> object:
    """The capsule of the table's Arrow stream."""
    try:
        return table.__arrow_c_stream__()
    except ImportError as error:
        raise UsageError(f"{name} cannot be read without pyarrow; run `pip install pyarrow`") from error
    # The errors of pyarrow derive from these.
    except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise UsageError(
            f"{name} is not a valid table ({cause}); give each column its own name, and one type, "
            'as `frame[column].astype("string")` does'
        ) from error


def _select_dataset_rows(rows: Any) -> Any:
    """The table of a Hugging Face dataset. Anything else is returned as it is."""
    datasets = sys.modules.get("datasets")
    if not (datasets and isinstance(rows, datasets.Dataset)):
        return rows
    # `rows.data` would still have all rows in their first order, after `shuffle`, `select` or `filter`.
    table = rows.with_format("arrow")[:]
    # The metadata names the classes. Its fingerprint can be random, which would keep a training from resuming.
    return table.replace_schema_metadata(rows.features.arrow_schema.metadata)


def _to_flag_text(name: str, value: object) -> str:
    value = without_numpy(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, Mapping):
        return ",".join(f"{key}={number}" for key, number in value.items())
    raise UsageError(f"{name} cannot be a {type(value).__name__}; pass text, a path, a number or a bool")
