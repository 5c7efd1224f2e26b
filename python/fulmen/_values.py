"""Spells Python's values as JSON, so that a value in a dict gives the prompt that it gives in a frame."""

import datetime
import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from . import _native
from ._errors import UsageError

EPOCH = datetime.datetime(1970, 1, 1)
MICROSECOND = datetime.timedelta(microseconds=1)


def to_json(value: object) -> str:
    """Spells a request, a row or questions as JSON."""
    try:
        return json.dumps(_to_plain_value(value))
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    except RecursionError:
        raise UsageError("a value contains itself, or is nested too deeply") from None


def without_numpy(value: Any) -> Any:
    """Python's own type for a scalar of NumPy. Anything else is returned as it is."""
    numpy = sys.modules.get("numpy")
    if not (numpy and isinstance(value, numpy.generic)):
        return value
    # `item` would give the float32 49.2 as 49.20000076293945, and a time in nanoseconds as an integer.
    if isinstance(value, numpy.floating):
        return float(str(value))
    if isinstance(value, numpy.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, numpy.timedelta64):
        return value.astype("timedelta64[us]").item()
    return value.item()


def _to_plain_value(value: Any) -> object:
    value = without_numpy(value)
    if _is_missing(value):
        return None
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {without_numpy(key): _to_plain_value(item) for key, item in value.items()}
    if isinstance(value, datetime.datetime):
        return _spell_datetime(value)
    if isinstance(value, datetime.timedelta):
        return _native.spell_duration(1000 * (value // MICROSECOND))
    if isinstance(value, datetime.date | datetime.time | os.PathLike):
        return str(value)
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and isinstance(value, numpy.ndarray) and value.ndim > 0
    if is_array or isinstance(value, list | tuple):
        return [_to_plain_value(item) for item in value]
    # A series of pandas and a tensor of PyTorch have this method.
    if hasattr(value, "tolist"):
        return _to_plain_value(value.tolist())
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON; convert it to text")


def _is_missing(value: object) -> bool:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return True
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _spell_datetime(moment: datetime.datetime) -> str:
    # Subtracting pandas' own timestamps would overflow after 292 years.
    plain = datetime.datetime.combine(moment.date(), moment.time())
    offset = moment.utcoffset() or datetime.timedelta()
    microseconds = (plain - EPOCH - offset) // MICROSECOND
    if moment.tzinfo is None:
        return _native.spell_timestamp(microseconds, None)
    # Only a fixed zone has an offset without a date. A frame gives the times of a named zone in UTC.
    fixed_offset = moment.tzinfo.utcoffset(None) or datetime.timedelta()
    return _native.spell_timestamp(microseconds, int(fixed_offset.total_seconds()))
