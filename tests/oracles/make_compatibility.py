"""Record a new compatibility fixture: files that later versions must still open, and answers they must still give.

usage: make_compatibility.py NAME
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peers import FIXTURES, FULMEN, fulmen, server

EXACT = "--device cpu-exact"
TRAIN = f"train --model example/tiny --data rows.jsonl --out unfinished --rank 1 --batch 3 --epochs 3 {EXACT}"
READ = f"read --model run/adapter --data rows.jsonl --out unfinished.jsonl {EXACT}"
SERVE = f"serve --model run/release --log-reads log.jsonl {EXACT}"
COMMANDS = [
    f"run recipe.toml --out run {EXACT}",
    "inspect run/adapter",
    f"verify run/release {EXACT}",
    f"decide request.json --model run/adapter --calibration run/calibration.json {EXACT}",
    f"decide request.json --model example/tiny --contract contract.toml --profile profile.toml {EXACT}",
    "calibrate --reads run/calibration-reads.jsonl --out refit.json",
    "eval --reads run/test-reads-after.jsonl --against run/test-reads-before.jsonl",
    "eval --reads log.jsonl --labels labels.jsonl",
    READ,
    TRAIN,
    "split --data rows.jsonl --out parts",
    "export --model run/adapter --to FP8,Q4_K_M --dry-run",
    "plan --model run/release --device-memory 24GiB",
    "init project",
]
RECIPE = """model = "example/tiny"
[data]
train = "rows.jsonl"
calibration = "held-out.jsonl"
test = "held-out.jsonl"
[train]
rank = 2
epochs = 6
learning_rate = 0.01
[calibrate]
always_refit = true
[export]
to = ["Q8_0"]
gates.default = { min_same_answers = 0.5 }
"""
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"billing": "payments", "other": None}},
    "late": {"type": "noul", "instructions": "Late?", "threshold": 0.7},
    "mood": {"type": "score", "instructions": "Mood?", "criteria": ["bad", "good"]},
}
REQUEST = {"state": {"text": "late"}, "questions": QUESTIONS}
OPENAI_REQUEST = {
    "model": "example/tiny",
    "input": "late",
    "questions": [{"type": "predicate", "instructions": "Late?"}],
}
CALLS: list[dict[str, Any]] = [
    {"route": "/health"},
    {"route": "/v1/models"},
    {"route": "/v1/systemone", "body": REQUEST | {"kwargs": {"temperature": 2, "noul_floor": 0.8}}},
    {"route": "/api/alpha/decisions", "body": {"state": "", "questions": {"q": {"type": "noul"}}, "debug": True}},
    {"route": "/v1/decisions", "body": OPENAI_REQUEST},
    {"route": "/v1/calibration/reload", "body": {}},
    {"route": "/v1/systemone", "body": {"state": "", "questions": {}}},
    {"route": "/v1/systemone", "body": {"state": "", "questions": {"q": {"type": "essay"}}}},
]
# These keys hold times, memory sizes, versions and wording, which may change between runs or versions.
VARYING_KEYS = {
    *("latency_ms", "seconds", "questions_per_second", "created", "release_date", "kernels", "id"),
    *("peak_memory_bytes", "work_bytes", "generator", "version", "detail", "message", "reason", "notices"),
}


def rows(numbers: range) -> str:
    """Returns JSONL text with one labelled row for each number."""

    def row(number: int) -> dict[str, Any]:
        is_yes = number % 4 > 0
        labels = {"team": "billing" if is_yes else "other", "late": is_yes, "mood": int(is_yes)}
        return {"state": f"note {number}", "questions": QUESTIONS, "labels": labels}

    return "".join(json.dumps(row(number)) + "\n" for number in numbers)


def masked(value: Any) -> Any:
    """Replaces with an asterisk every value that varies between runs, and every temporary path."""
    if isinstance(value, dict):
        return {key: "*" if key in VARYING_KEYS else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return "*" if isinstance(value, str) and tempfile.gettempdir() in value else value


def call(url: str, route: str, body: Any = None) -> dict[str, Any]:
    """Sends a GET, or a POST if there is a body, and returns the status and the masked response."""
    data = None if body is None else json.dumps(body).encode()
    sent = urllib.request.Request(url.removesuffix("/v1/systemone") + route, data, {"x-request-id": "first"})
    try:
        response = urllib.request.urlopen(sent)
    except urllib.error.HTTPError as refusal:
        response = refusal
    return {"status": response.status, "response": masked(json.load(response))}


def interrupt(line: str, has_begun: Callable[[], bool]) -> None:
    """Runs a fulmen command and sends it SIGINT once `has_begun` is true, so that it leaves files to resume from."""
    with subprocess.Popen([FULMEN, *line.split()], stderr=subprocess.DEVNULL) as process:
        while not has_begun():
            assert process.poll() is None, line
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)


def has_lines(path: str, count: int) -> Callable[[], bool]:
    """Returns a function that tells whether a file has at least `count` lines yet."""
    return lambda: Path(path).exists() and Path(path).read_text().count("\n") >= count


def leave_unfinished_work(train: str, read: str, serve: str, request: Any) -> None:
    """Interrupts a `train` and a `read` command, and has a server log one request."""
    interrupt(train, has_lines("unfinished.training/metrics.jsonl", 3))
    interrupt(read, has_lines("unfinished.jsonl.partial", 2))
    assert Path("unfinished.training/state.json").exists() and Path("unfinished.jsonl.partial").exists()
    with server(FULMEN, *serve.split()) as url:
        call(url, "/v1/systemone", request)


def store_files() -> None:
    """Fills the current folder with inputs, a finished run, two interrupted commands and a server's log."""
    contract = FIXTURES.parents[1] / "configs/contracts/h2o-lightning-4b.toml"
    files = {
        "recipe.toml": RECIPE,
        "rows.jsonl": rows(range(24)),
        "held-out.jsonl": rows(range(24, 48)),
        "request.json": json.dumps(REQUEST),
        "labels.jsonl": json.dumps({"id": "first", "labels": {"late": True}}),
        "contract.toml": contract.read_text(),
        "profile.toml": 'orders = 2\nselector = "bm25"\nmax_state_tokens = 100\n',
    }
    for name, text in files.items():
        Path(name).write_text(text)
    fulmen(*COMMANDS[0].split())
    leave_unfinished_work(TRAIN, READ, SERVE, REQUEST)


def main() -> None:
    out = FIXTURES / "compatibility" / sys.argv[1]
    commit = "1" * 40
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as scratch:
        # The tiny model is placed in an offline Hugging Face cache, under the name example/tiny.
        repository = Path(home) / "hub/models--example--tiny"
        shutil.copytree(FIXTURES / "llama", repository / "snapshots" / commit, ignore=shutil.ignore_patterns("adapter"))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        os.environ |= {"HF_HOME": home, "HF_HUB_OFFLINE": "1"}
        os.chdir(scratch)
        store_files()
        shutil.copytree(scratch, out)

        commands = [{"line": line, "result": masked(fulmen(*line.split()))} for line in COMMANDS]
        with server(FULMEN, *SERVE.split()) as url:
            calls = [request | call(url, **request) for request in CALLS]
        recorded = {"commands": commands, "server": SERVE, "calls": calls}
        (out / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
