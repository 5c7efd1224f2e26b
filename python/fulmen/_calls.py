"""Runs long native calls on a worker thread, so that the calling thread can show progress and see Ctrl-C."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from . import _native
from ._errors import Error, translated_failures
from ._nvidia import use_installed_wheels
from ._progress import LOGGER, ProgressBars, forward_messages

T = TypeVar("T")

POLL_SECONDS = 0.1

# The request to stop, the stand-ins and the list of tasks belong to the process, so long calls take turns.
_turn = threading.Lock()
_worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="fulmen")
# The process in which the native module has started its threads.
_started_in: int | None = None


def refuse_forked_process() -> None:
    """Fails in a fork of a process that has used Fulmen. A call there would wait for threads that are gone."""
    if _started_in not in (None, os.getpid()):
        raise Error(
            "Fulmen's threads do not survive a fork, and it was in use before this one; "
            'start the process with multiprocessing.get_context("spawn"), or use threads'
        )


def _start_once() -> None:
    global _started_in
    if _started_in is None:
        use_installed_wheels()
        _native.take_over_output()
        _started_in = os.getpid()


def run_long_call(work: Callable[[], T], stand_ins: dict[str, Path]) -> T:
    """Returns the result of `work`. In it, each name of `stand_ins` means its temporary file."""
    refuse_forked_process()
    with _turn, translated_failures():
        _start_once()
        # After a second Ctrl-C, the previous call may still be stopping.
        _wait_for_worker()
        _native.begin_call(stand_ins)
        call = None
        try:
            call = _worker.submit(work)
            _watch(call)
        except BaseException:
            _native.request_stop()
            _wait_for_worker()
            # Training's error says where it has saved its checkpoint.
            failure = call.exception() if call else None
            if isinstance(failure, _native.Failure):
                LOGGER.warning("%s", failure.args[0])
            raise
        return call.result()


def _wait_for_worker() -> None:
    _watch(_worker.submit(lambda: None))


def _watch(call: Future[Any]) -> None:
    """Shows messages and progress until `call` has ended."""
    bars = ProgressBars()
    try:
        while not wait([call], timeout=POLL_SECONDS).done:
            forward_messages()
            bars.update()
    finally:
        bars.close()
        forward_messages()
