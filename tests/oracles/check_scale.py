"""Measure how `split`, `read` and `eval` scale, and check the limits on rows and reads.

Usage: check_scale.py [--shrink FACTOR] [targets] [ratios] [limits]

Every command runs with its memory capped at 4 GiB. It needs Linux and 3 GB of temporary space.
`--shrink` divides the sizes of `targets` and `ratios`, for a quick trial.
"""

import argparse
import itertools
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from peers import FIXTURES, FULMEN

MEMORY_CAP = 4 << 30
MODEL = FIXTURES / "llama"
MAX_ROWS = 5_000_000
MAX_READS = 10_000_000
MAX_QUESTIONS = 1024
MAX_ROW_BYTES = 16 << 20
MAX_REFUSAL_SECONDS = 20
MAX_SECONDS_TO_PROGRESS = 5
# Ten times the input may cost this many times the CPU time, which allows for caches and for sorting.
MAX_RATIO = 13


@dataclass
class Run:
    status: int
    seconds: float
    cpu_seconds: float
    mebibytes: float
    seconds_to_progress: float
    messages: str

    def __str__(self) -> str:
        figures = f"{self.seconds:.1f} s, {self.mebibytes:.0f} MiB"
        return figures if self.status == 0 else f"{figures}, {self.messages.strip()[-170:]}"


failures: list[str] = []


def report(name: str, is_right: bool, figure: object) -> None:
    print(f"{'ok  ' if is_right else 'FAIL'} {name}: {figure}", flush=True)
    if not is_right:
        failures.append(name)


def run(line: str) -> Run:
    """Runs a command, and deletes what it wrote to `out`."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [FULMEN, *line.split()],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
    )
    assert process.stderr
    messages = []
    progress_times = []
    for message in process.stderr:
        messages.append(message)
        if re.search(r": \d+(%| rows)$", message):
            progress_times.append(time.perf_counter() - started)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    shutil.rmtree("out", ignore_errors=True)
    return Run(
        status=os.waitstatus_to_exitcode(status),
        seconds=seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        mebibytes=usage.ru_maxrss / 1024,
        seconds_to_progress=min(progress_times, default=seconds),
        messages="".join(messages),
    )


def write(name: str, header: str, lines: Iterable[str]) -> None:
    with open(name, "w") as file:
        file.writelines(itertools.chain([header], lines))


def write_table(rows: int, labels: int) -> str:
    """Writes a table of short rows, and returns the flags that name it."""
    write("rows.csv", "text,label\n", (f"message {row},intent_{row % labels}\n" for row in range(rows)))
    return "--data rows.csv"


def write_wide_table(rows: int, questions: int) -> str:
    """Writes a table of yes/no questions, whose columns are spelled otherwise than their ids."""
    asked = {f"topic_{index}": {"type": "noul", "instructions": f"About {index}?"} for index in range(questions)}
    Path("questions.json").write_text(json.dumps({"state": "text", "questions": asked}))
    header = ",".join(f"Topic {index}" for index in range(questions))
    cells = [",".join(str((start + index) % 2) for index in range(questions)) for start in range(2)]
    write("rows.csv", f"text,{header}\n", (f"message {row},{cells[row % 2]}\n" for row in range(rows)))
    return "--data rows.csv --questions questions.json"


def write_reads(count: int, options: int, questions: int = 1) -> str:
    """Writes a file of reads, and returns the flags that name it."""
    header = {"format": "fulmen-reads", "version": 1, "model": "simulated", "made_from": {}, "count": count}
    read = {"type": "choice", "attention_mode": "causal", "options": [str(key) for key in range(options)]}
    ends = []
    for index in range(101):
        logits = [(index * 7 + key * 13) % 10 / 2 for key in range(options)]
        ends.append(json.dumps(read | {"logits": logits, "gold": index % options}, separators=(",", ":"))[1:])
    lines = (
        f'{{"id":"{n // questions}","question":"q{n % questions}","fingerprint":"{n}",{ends[n % len(ends)]}\n'
        for n in range(count)
    )
    write("reads.jsonl", json.dumps(header) + "\n", lines)
    return "--reads reads.jsonl"


def check_targets(shrink: int) -> None:
    rows = 1_000_000 // shrink
    done = run(f"split --out parts {write_table(rows, 250)}")
    report(f"split {rows:,} rows of 250 labels", done.status == 0 and done.seconds < 30 and done.mebibytes < 1024, done)
    part = run("split --out out --data parts/test.jsonl")
    report("split a part of them again, with no flag", part.status == 0, part)
    shutil.rmtree("parts", ignore_errors=True)

    rows = 100_000 // shrink
    few = run(f"read --model {MODEL} --out read.jsonl {write_table(rows // 10, 3)}")
    report(f"read {rows // 10:,} rows", few.status == 0, few)
    many = run(f"read --model {MODEL} --out read.jsonl {write_table(rows, 3)}")
    report(f"read {rows:,} rows", many.status == 0 and many.mebibytes < 300, many)
    report_ratio("read, rows", few, many)
    scored = run("eval --reads read.jsonl --csv answers.csv")
    report("eval of those reads", scored.status == 0, scored)
    waited = max(done.seconds_to_progress, many.seconds_to_progress)
    report("the first progress", waited < MAX_SECONDS_TO_PROGRESS, f"after {waited:.1f} s")


def report_ratio(name: str, small: Run, large: Run) -> None:
    ratio = large.cpu_seconds / small.cpu_seconds
    is_right = small.status == large.status == 0 and ratio < MAX_RATIO
    report(f"ten times for {name}", is_right, f"{ratio:.1f} times the CPU time; the larger takes {large}")


def check_ratios(shrink: int) -> None:
    split = "split --out out"
    read = f"read --model {MODEL} --out read.jsonl"
    score = "eval --report page.html --csv answers.csv --against reads.jsonl"
    commands: dict[str, Callable[[int], str]] = {
        "split, rows": lambda n: f"{split} {write_table(n * 30_000 // shrink, 250)}",
        "split, options": lambda n: f"{split} {write_table(100_000 // shrink, n * 25)}",
        "split, questions": lambda n: f"{split} {write_wide_table(max(1000 // shrink, 10), n * 100)}",
        "read, questions": lambda n: f"{read} {write_wide_table(2, n * 100 // min(shrink, 10))}",
        "eval, rows": lambda n: f"{score} {write_reads(n * 20_000 // shrink, 4)}",
        "eval, options": lambda n: f"{score} {write_reads(5000 // shrink, n * 25)}",
        "eval, questions": lambda n: f"{score} {write_reads(n * 20_000 // shrink, 4, n * 100)}",
    }
    for name, command in commands.items():
        report_ratio(name, run(command(1)), run(command(10)))


def check_refusal(name: str, line: str, cause: str) -> Run:
    done = run(line)
    is_right = done.status == 1 and cause in done.messages and done.seconds < MAX_REFUSAL_SECONDS
    report(f"past the limit on {name}", is_right, done)
    return done


def check_success(name: str, line: str) -> None:
    done = run(line)
    report(f"at the limit on {name}", done.status == 0, done)


def check_held_limit(name: str, command: Callable[[int], str], too_many: int) -> None:
    """The refusal says how many fit in memory, and exactly that many must then work."""
    refused = check_refusal(name, command(too_many), "limit of 1 GiB")
    if fitting := re.search(r"only the first (\d+) fit", refused.messages):
        check_success(f"{name}, {int(fitting[1]):,}", command(int(fitting[1])))


def write_long_row(size: int) -> str:
    start = '{"questions":{"q":{"type":"noul"}},"labels":{"q":true},"state":"'
    write("row.jsonl", start, ["x" * (size - len(start) - 2), '"}\n'])
    return "--data row.jsonl"


def check_limits() -> None:
    split = "split --out out --shares all=1"
    check_success("a row's size", f"{split} {write_long_row(MAX_ROW_BYTES)}")
    check_refusal("a row's size", f"{split} {write_long_row(MAX_ROW_BYTES + 1)}", "16 MiB")
    check_success("a row's questions", f"{split} {write_wide_table(2, MAX_QUESTIONS)}")
    check_refusal("a row's questions", f"{split} {write_wide_table(2, MAX_QUESTIONS + 1)}", "1024")
    check_success("a table's labels", f"{split} {write_table(255, 255)}")
    check_refusal("a table's labels", f"{split} {write_table(256, 256)}", "255")

    split = "split --out out"
    check_success("rows", f"{split} {write_table(MAX_ROWS, 250)}")
    with open("rows.csv", "a") as file:
        file.write("one more,intent_0\n")
    check_refusal("rows", f"{split} --data rows.csv", f"{MAX_ROWS} rows")
    rows = MAX_READS // 1000
    check_success("labelled questions", f"{split} {write_wide_table(rows, 1000)}")
    check_refusal("labelled questions", f"{split} {write_wide_table(rows + 1, 1000)}", f"{MAX_READS} labelled")

    check_success("reads", f"eval {write_reads(MAX_READS, 2)}")
    with open("reads.jsonl", "r+") as file:
        header = file.readline()
        file.seek(0)
        file.write(header.replace(str(MAX_READS), str(MAX_READS + 1)))
    check_refusal("reads", "eval --reads reads.jsonl", f"{MAX_READS} reads")

    check_held_limit("held reads", lambda count: f"calibrate {write_reads(count, 2)}", 3_500_000)
    train = f"train --model {MODEL} --out out --max-questions 8"
    check_held_limit("held rows", lambda count: f"{train} {write_table(count, 3)}", 2_500_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("checks", nargs="*", default=["targets", "ratios", "limits"])
    arguments = parser.parse_args()
    checks: dict[str, Callable[[], None]] = {
        "targets": lambda: check_targets(arguments.shrink),
        "ratios": lambda: check_ratios(arguments.shrink),
        "limits": check_limits,
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["FULMEN_HOME"] = f"{scratch}/home"
        for name in arguments.checks:
            checks[name]()
    sys.exit(f"failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
