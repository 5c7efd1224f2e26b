"""Measure fits by question and thresholds on real rows whose class shares have drifted.

For each seed, the script pools the rows of one question, divides them in halves, and drops rows
from both until the labels have the given shares. It calibrates on one half, and scores the other.
It prints the means over the seeds. MODEL must not have been trained on ROWS.

usage: check_drift.py MODEL ROWS... --question ID --shares 0.7,0.2,0.1 [--automate 0.8]
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from peers import FULMEN

Read = dict[str, Any]


def run(*arguments: str | Path) -> Any:
    """Returns a command's JSON. `eval` also prints that when it fails for a broken promise."""
    done = subprocess.run([FULMEN, *arguments, "--json"], capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def resampled(reads: list[Read], shares: list[float]) -> list[Read]:
    """Returns as many of the reads as can have these shares of labels, without repeating any."""
    by_label = [[read for read in reads if read["gold"] == label] for label in range(len(shares))]
    size = min(len(of_label) / share for of_label, share in zip(by_label, shares, strict=True))
    return [read for of_label, share in zip(by_label, shares, strict=True) for read in of_label[: round(size * share)]]


def write_reads(path: Path, header: Read, reads: list[Read]) -> Path:
    path.write_text("".join(json.dumps(line) + "\n" for line in [header | {"count": len(reads)}, *reads]))
    return path


def measure(fitted: Path, held_out: Path, flags: list[str]) -> Any:
    """Calibrates on one file of reads, and returns the scores on the other."""
    calibration = fitted.with_name("calibration.json")
    run("calibrate", "--reads", fitted, "--out", calibration, *flags)
    return run("eval", "--reads", held_out, "--calibration", calibration)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", nargs="+", type=Path)
    parser.add_argument("--question", required=True)
    parser.add_argument("--shares", required=True, help="the share of each option, in the question's order")
    parser.add_argument("--automate", default="0.8")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    shares = [float(share) for share in args.shares.split(",")]
    variants = {
        "the type's refit": [],
        "--per-question": ["--per-question"],
        "with --automate": ["--per-question", "--automate", args.automate],
    }

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines = [line for path in args.rows for line in path.read_bytes().splitlines()]
        rows = folder / "rows.jsonl"
        rows.write_bytes(b"".join(line + b"\n" for line in lines if args.question in json.loads(line)["questions"]))
        run("read", "--model", args.model, "--data", rows, "--out", folder / "reads.jsonl")
        header, *reads = map(json.loads, (folder / "reads.jsonl").read_bytes().splitlines())
        reads = [read for read in reads if read["question"] == args.question]

        scores: dict[str, list[Any]] = {name: [] for name in variants}
        for seed in range(args.seeds):
            random.Random(seed).shuffle(reads)
            fitted = write_reads(folder / "fitted.jsonl", header, resampled(reads[::2], shares))
            held_out = write_reads(folder / "held-out.jsonl", header, resampled(reads[1::2], shares))
            for name, flags in variants.items():
                scores[name].append(measure(fitted, held_out, flags))

    for name, results in scores.items():
        keys = ("count", "accuracy", "commonest_accuracy", "nll")
        print(name, *(f"{key} {mean(result['overall'][key] for result in results):.3f}" for key in keys), sep=", ")
    checks = [check for result in scores["with --automate"] for check in result["thresholds"] if check["coverage"]]
    print(f"a threshold for {args.automate} automated answers with {len(checks)} of {args.seeds} seeds")
    for check in checks:
        print(f"  coverage {check['coverage']:.3f}, held-out accuracy {check['accuracy']:.3f}")


if __name__ == "__main__":
    main()
