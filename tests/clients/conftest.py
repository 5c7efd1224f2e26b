"""Paths and the server fixture that the client tests share. The tests run the release build."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FULMEN = ROOT / "target/release/fulmen"
MODEL = ROOT / "tests/fixtures/qwen3_5"
PHOTO = ROOT / "tests/fixtures/images/tall.png"
KEY = "local-test-key"


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keeps what Fulmen stores on the machine out of the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FULMEN_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_other_hosts() -> Iterator[None]:
    """Keeps the client packages from checking for updates, exporting traces or using a proxy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
        patch.setenv("DO_NOT_TRACK", "1")
        patch.setenv("OTEL_SDK_DISABLED", "true")
        patch.setenv("no_proxy", "*")
        yield


@dataclass
class Server:
    """A `fulmen serve` that is ready."""

    process: subprocess.Popen[str]
    url: str


@contextmanager
def running_server(*flags: str, model: Path = MODEL) -> Iterator[Server]:
    """Serves a model with extra flags until the block ends."""
    command = [str(FULMEN), "serve", "--model", str(model), "--port", "0", "--quiet", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            # The server picks a free port and prints its URL on stderr.
            url = next(found[0] for line in process.stderr or () if (found := re.search(r"http://\S+", line)))
            yield Server(process, url)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def serve() -> Iterator[Callable[..., str]]:
    """Yields a function that serves a model with extra flags and returns the server's URL.

    The default model is the tiny Qwen3.5. The servers are stopped when the test module ends.
    """
    with ExitStack() as stack:

        def start(*flags: str, model: Path = MODEL) -> str:
            return stack.enter_context(running_server(*flags, model=model)).url

        yield start
