"""The package's exceptions."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._result import Result


class Error(Exception):
    """A call has failed. The message is the command's."""

    result: Result | None = None
    """The result of a command that finished its work and then failed a check, such as an export's gate."""


class UsageError(Error):
    """A keyword is unknown or missing, or its value is malformed."""


@contextmanager
def translated_failures() -> Iterator[None]:
    """Raises the native module's failures as the package's exceptions."""
    try:
        yield
    except _native.Failure as failure:
        message, is_misuse, result = failure.args
        error = UsageError(message) if is_misuse else Error(message)
        if result is not None:
            error.result = Result(json.loads(result))
        raise error from None
