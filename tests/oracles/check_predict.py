"""Check `predict` against the server, pandas and transformers, and measure its time and memory.

usage: check_predict.py [--model MODEL] [--shrink FACTOR] [memory] [speed] [answers] [card]

`--model` is for `answers` and `speed`; the others use the tests' tiny models. `--shrink` divides the
numbers of rows of `speed` and `memory`, for a quick trial. It needs Linux.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

from check_scale import failures, report, run, write
from peers import ARCHITECTURES, FIXTURES, FULMEN, fulmen, post, server

TINY_MODEL = FIXTURES / "llama"
FORMATS = ("jsonl", "csv", "parquet")
ROLES = ("--text", "subject,body", "--labels", "team,refund,stars", "--id", "ticket")
# These factors allow for what two runs of one command differ by.
TIME_NOISE = 1.03
MEMORY_NOISE = 1.05


def probabilities_of(question: str, answer: dict) -> dict[str, float]:
    """A server's answer, by the names of a table's columns."""
    if answer["type"] == "noul":
        return {f"{question}:true": answer["noul"], f"{question}:false": 1 - answer["noul"]}
    names = answer.get("legend", {})
    return {f"{question}:{names.get(key, key)}": value for key, value in answer["probabilities"].items()}


def probabilities_in(answers: dict) -> dict[str, float]:
    return {name: value for item in answers.items() for name, value in probabilities_of(*item).items()}


def check_answers(model: str) -> None:
    """Goes from a workbook to each kind of file, which pandas reads."""
    import pandas as pd
    from make_tickets import write_tickets

    write_tickets(Path("tickets.xlsx"), 60)
    fulmen("init", "--model", model, "--data", "tickets.xlsx", *ROLES)
    fulmen("run", "tickets.toml")
    release = "runs/tickets/release"
    new = pd.read_excel("tickets.xlsx", header=1)[["Body", "Ticket", "Subject"]]
    new.to_excel("new.xlsx", index=False)
    for extension in FORMATS:
        fulmen("predict", "--model", release, "--data", "new.xlsx", "--out", f"answers.{extension}")

    questions = json.loads(Path("tickets-questions.json").read_text())["questions"]
    with server(FULMEN, "serve", "--model", release) as url:
        records = new[["Subject", "Body"]].to_dict("records")
        responses = [post(url, {"state": record, "questions": questions}) for record in records]
    served = pd.DataFrame([probabilities_in(response["answers"]) for response in responses])

    lines = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    tables = {
        "jsonl": pd.DataFrame([{"id": line["id"]} | probabilities_in(line["answers"]) for line in lines]),
        "csv": pd.read_csv("answers.csv", dtype={"id": str}),
        "parquet": pd.read_parquet("answers.parquet"),
    }
    for extension, table in tables.items():
        gap = abs(table[served.columns].to_numpy() - served.to_numpy()).max()
        has_ids = list(table["id"]) == [str(ticket) for ticket in new["Ticket"]]
        report(f"{extension} against the server", has_ids and gap <= 1e-6, f"{gap:.1e}")


def check_card() -> None:
    """Runs the Python code of each architecture's card, and has Fulmen answer the card's request."""
    temperatures = {"choice": 0.5, "noul": 0.5, "score": 0.5}
    calibration = {"format": "fulmen-calibration", "version": 1, "causal": temperatures}
    Path("calibration.json").write_text(json.dumps(calibration))
    for name in ARCHITECTURES:
        flags = ["--calibration", "calibration.json", "--to", "safetensors", "--out", name]
        fulmen("export", "--model", FIXTURES / name, *flags)
        card = Path(name, "README.md").read_text()
        [request] = re.findall(r"<<'EOF'\n(.*?)\nEOF", card, re.DOTALL)
        [code] = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
        variables: dict = {}
        with contextlib.chdir(name):
            exec(code, variables)
        response = fulmen("decide", "-", "--model", name, "--attention-mode", "one-way", body=json.loads(request))
        gap = abs(variables["probabilities"]["true"] - response["answers"]["late"]["noul"])
        report(f"the card of {name} in transformers", gap <= 1e-4, f"{gap:.1e}")


def write_table(rows: int) -> str:
    """Writes a labelled table with two questions, and returns the flags that name it."""
    questions = {
        "team": {"instructions": "Which team?", "criteria": {"billing": None, "shipping": None}},
        "late": {"type": "noul", "instructions": "Is it late?"},
    }
    Path("questions.json").write_text(json.dumps(questions))
    write("rows.csv", "id,text,team,late\n", (f"{row},Parcel {row} is late.,shipping,yes\n" for row in range(rows)))
    return "--data rows.csv --questions questions.json"


def check_speed(model: str, shrink: int) -> None:
    rows = (2000 if model == str(TINY_MODEL) else 100) // shrink
    flags = f"--model {model} {write_table(rows)}"
    seconds: dict[str, list[float]] = {"read": [], "predict": []}
    for _ in range(3):
        for command, out in (("read", "reads.jsonl"), ("predict", "timed.csv")):
            done = run(f"{command} {flags} --out {out}")
            assert done.status == 0, done.messages
            seconds[command].append(done.seconds)
    read, predict = (statistics.median(times) for times in seconds.values())
    report(f"{rows} rows", predict <= TIME_NOISE * read, f"predict {predict:.2f} s, read {read:.2f} s")


def check_memory(shrink: int) -> None:
    counts = (10_000 // shrink, 100_000 // shrink)
    for extension in FORMATS:
        few, many = (run(f"predict --model {TINY_MODEL} {write_table(n)} --out large.{extension}") for n in counts)
        is_flat = few.status == many.status == 0 and many.mebibytes <= MEMORY_NOISE * few.mebibytes
        report(f"{extension}, {counts[0]} and {counts[1]} rows", is_flat, f"{few}; {many}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=str(TINY_MODEL))
    parser.add_argument("--shrink", type=int, default=1)
    # A child's peak memory counts this process's too, so it is measured before pandas and torch are imported.
    parser.add_argument("parts", nargs="*", default=["memory", "speed", "answers", "card"])
    arguments = parser.parse_args()
    model = os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model
    checks = {
        "answers": lambda: check_answers(model),
        "card": check_card,
        "speed": lambda: check_speed(model, arguments.shrink),
        "memory": lambda: check_memory(arguments.shrink),
    }
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["FULMEN_HOME"] = f"{scratch}/home"
        for part in arguments.parts:
            checks[part]()
    sys.exit(int(bool(failures)))


if __name__ == "__main__":
    main()
