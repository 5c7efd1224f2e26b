"""The rows and the models that the tests share, and the command whose results they expect."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas
import pyarrow.parquet

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "tests/fixtures/llama"
# The console script of the installed wheel.
COMMAND = Path(sys.executable).with_name("fulmen")


def sample_rows(part: str) -> list[dict[str, Any]]:
    lines = (ROOT / f"calibration/sample/{part}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


QUESTIONS = sample_rows("test")[0]["questions"]


def sample_frame(part: str) -> pandas.DataFrame:
    """A part of the sample rows as a table, with a column for each question."""
    return pandas.DataFrame({"id": row["id"], "text": row["state"], **row["labels"]} for row in sample_rows(part))


def command(*arguments: object) -> Any:
    """What the command prints under `--json`."""
    finished = subprocess.run([COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(finished.stdout)


def read_answers(path: str) -> list[dict[str, Any]]:
    """A Parquet file of answers to the sample questions, with a bool for the yes/no answer."""
    answers = pyarrow.parquet.read_table(path).to_pylist()
    return [answer | {"refund": answer["refund"] == "true"} for answer in answers]
