"""Servers of the release build."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FULMEN = ROOT / "target/release/fulmen"
MODEL = ROOT / "tests/fixtures/qwen3_5"
PHOTO = ROOT / "tests/fixtures/images/tall.png"
KEY = "local-test-key"


@pytest.fixture(scope="module")
def serve() -> Iterator[Callable[..., str]]:
    """Starts a server of the tiny Qwen3.5 with further flags, and gives its address."""
    with ExitStack() as stack:

        def start(*flags: str) -> str:
            command = [str(FULMEN), "serve", "--model", str(MODEL), "--port", "0", "--quiet", *flags]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return next(found[0] for line in process.stderr or () if (found := re.search(r"http://\S+", line)))

        yield start
