"""Record the compatibility fixture of models whose default tokens have changed since Fulmen 0.1.0.

These are a stock Qwen3.5, which that version gave Qwen2's word split, and a Llama 3, which it gave no BOS token.
FULMEN_BINARY must name a binary of that version.

usage: make_tokens_compatibility.py NAME
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from make_compatibility import EXACT, call, leave_unfinished_work, masked
from peers import FIXTURES, FULMEN, fulmen, server

# The checkpoint and the tokenizer of each model in the cache.
MODELS = {"qwen": ("qwen3_5", "qwen3_5"), "llama3": ("llama", "llama3")}
QUESTIONS = {"late": {"type": "noul"}}
REQUEST = {"state": "कुल राशि, กิน", "questions": QUESTIONS, "debug": True}
SETTINGS = "--method label-rows --batch 1 --epochs 1"
RECIPE = """model = "example/{name}"
[data]
train = "rows.jsonl"
[train]
method = "label-rows"
batch = 1
epochs = 1
[export]
to = ["Q8_0"]
stock = ["Q8_0"]
"""
RUN = f"run llama3.toml --out run {EXACT}"
TRAIN = f"train --model example/qwen --data rows.jsonl --out unfinished {SETTINGS} {EXACT}"
READ = f"read --model example/qwen --data rows.jsonl --out unfinished.jsonl {EXACT}"
SERVE = f"serve --model example/qwen --log-reads log.jsonl {EXACT}"
COMMANDS = [
    RUN,
    READ,
    TRAIN,
    f"decide request.json --model unfinished {EXACT}",
    f"decide request.json --model run/adapter {EXACT}",
    f"decide request.json --model run/release {EXACT}",
    f"decide request.json --model run/release/llama3-stock-Q8_0.gguf {EXACT}",
    *(f"decide request.json --model example/{name} --calibration {name}.json {EXACT}" for name in MODELS),
]


def fill_cache(home: Path) -> None:
    """Places the models in an offline Hugging Face cache."""
    commit = "1" * 40
    for name, (weights, tokenizer) in MODELS.items():
        repository = home / f"hub/models--example--{name}"
        snapshot = repository / "snapshots" / commit
        shutil.copytree(FIXTURES / weights, snapshot, ignore=shutil.ignore_patterns("adapter"))
        shutil.copytree(FIXTURES / "tokens" / tokenizer, snapshot, dirs_exist_ok=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    os.environ |= {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}


def write_rows(usual_label: bool) -> None:
    """Three rows in four get `usual_label`."""
    labels = [usual_label if number % 4 else not usual_label for number in range(40)]
    rows = [{"state": f"कुल {n}", "questions": QUESTIONS, "labels": {"late": label}} for n, label in enumerate(labels)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def store_files() -> None:
    """Fills the current folder with a finished run, two calibrations, two interrupted commands and a server's log."""
    Path("request.json").write_text(json.dumps(REQUEST))
    for name in MODELS:
        Path(f"{name}.toml").write_text(RECIPE.format(name=name))
        # A temperature can be fitted only if the model is usually right.
        write_rows(fulmen("decide", "request.json", "--model", f"example/{name}")["answers"]["late"]["noul"] > 0.5)
        fulmen(*f"calibrate --model example/{name} --data rows.jsonl --out {name}.json {EXACT}".split())
    fulmen(*RUN.split())
    leave_unfinished_work(TRAIN, READ, SERVE, REQUEST)


def main() -> None:
    out = FIXTURES / "compatibility" / sys.argv[1]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as scratch:
        fill_cache(Path(home))
        os.chdir(scratch)
        store_files()
        shutil.copytree(scratch, out)
        commands = [{"line": line, "result": masked(fulmen(*line.split()))} for line in COMMANDS]
        with server(FULMEN, *SERVE.split()) as url:
            calls = [{"route": "/v1/systemone", "body": REQUEST} | call(url, "/v1/systemone", REQUEST)]
    recorded = {"commands": commands, "server": SERVE, "calls": calls}
    (out / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
