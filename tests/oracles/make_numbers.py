"""Write the fixtures that need no model: Python's JSON output, and temperatures and metrics from scipy.

A read is the stored label logits of one question, with its right answer. A noul is a yes/no question.
"""

import json
import struct
from typing import Any

import numpy as np
from peers import FIXTURES, request
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from scipy.stats import bootstrap

TRUE_TEMPERATURES = {"choice": 2.0, "noul": 0.6, "score": 1.0}


def write_spellings(random: np.random.Generator) -> None:
    """Writes how Python's `json.dumps` spells awkward numbers, keys and characters in each style."""
    edges = "0.0 -0.0 -0 1E2 49.20 0.0001 0.00009999 1e15 1e16 9999999999999998.0 5e-324 1e23 1e400 -1e400"
    from_random_bits = [struct.unpack("d", random.bytes(8))[0] for _ in range(100)]
    ordinary = [float(random.normal() * 10.0**exponent) for exponent in range(-7, 20)]
    ties = [2.0**50 + quarters / 4 for quarters in range(1, 8)]
    numbers = edges.split() + [f"{x:.20e}" for x in from_random_bits + ordinary + ties if np.isfinite(x)]
    sources = [
        f"[{', '.join(numbers)}]",
        '{"b": 1, "a": {"z": [], "y": {}, "x": [[1], {"k": null}]}, "b": -99999999999999999999999999}',
        json.dumps("".join(map(chr, range(0x82))) + "é\u2028\ufeff😀"),
        json.dumps(request()),
    ]
    styles: dict[str, dict[str, Any]] = {
        "compact": {"separators": (",", ":"), "ensure_ascii": False},
        "inline": {"ensure_ascii": False},
        "indented": {"indent": 1, "ensure_ascii": False},
        "indented-ascii": {"indent": 1},
    }
    cases = [
        {
            "source": source,
            "spellings": {name: json.dumps(json.loads(source), **style) for name, style in styles.items()},
        }
        for source in sources
    ]
    (FIXTURES / "spellings.json").write_text(json.dumps(cases, indent=1) + "\n")


def draw_read(random: np.random.Generator, kind: str, index: int) -> dict[str, Any]:
    """Draws a simulated read, whose right answer follows its logits at the true temperature of its type."""
    count = 2 if kind == "noul" else int(random.integers(3, 6))
    logits = random.normal(0, 1.5 * TRUE_TEMPERATURES[kind], count).round(3)
    truth = softmax(logits / TRUE_TEMPERATURES[kind])
    read = {"id": f"row-{index}", "question": kind, "type": kind, "attention_mode": "causal"}
    options = ["true", "false"] if kind == "noul" else [str(option) for option in range(count)]
    answer: dict[str, Any] = {"gold": int(random.choice(count, p=truth))}
    if kind == "score":
        answer["target"] = (random.multinomial(4, truth) / 4).tolist()
    return read | {"options": options, "logits": logits.tolist()} | answer


def best_temperature(reads: list[dict[str, Any]]) -> float:
    """Returns the temperature that minimizes the negative log-likelihood of the reads."""

    def nll(temperature: float) -> float:
        total = 0.0
        for read in reads:
            target = read.get("target", np.eye(len(read["logits"]))[read["gold"]])
            total -= np.dot(target, log_softmax(np.array(read["logits"]) / temperature))
        return total

    return float(minimize_scalar(nll, bounds=(0.05, 20), method="bounded", options={"xatol": 1e-9}).x)


def metrics(reads: list[dict[str, Any]], temperatures: dict[str, float]) -> dict[str, float]:
    """Returns the accuracy, negative log-likelihood, Brier score and 10-bin expected calibration error."""
    rows = [(softmax(np.array(read["logits"]) / temperatures[read["type"]]), read["gold"]) for read in reads]
    right = np.array([p.argmax() == gold for p, gold in rows])
    confidence = np.array([p.max() for p, _ in rows])
    bins = np.minimum((confidence * 10).astype(int), 9)
    return {
        "count": len(rows),
        "accuracy": right.mean(),
        "nll": np.mean([-np.log(p[gold]) for p, gold in rows]),
        "brier": np.mean([np.sum((p - np.eye(len(p))[gold]) ** 2) for p, gold in rows]),
        "ece": sum((bins == b).mean() * abs(right[bins == b].mean() - confidence[bins == b].mean()) for b in set(bins)),
    }


def write_statistics(random: np.random.Generator) -> None:
    """Writes 300 simulated reads, their fitted temperatures with bootstrap intervals, and their metrics."""
    by_type = {kind: [draw_read(random, kind, index) for index in range(100)] for kind in TRUE_TEMPERATURES}
    reads = [read for group in by_type.values() for read in group]
    header = {"format": "fulmen-reads", "version": 1, "model": "simulated", "made_from": {}, "count": len(reads)}
    (FIXTURES / "reads.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [header, *reads]))

    temperatures = {kind: best_temperature(group) for kind, group in by_type.items()}
    intervals = {}
    for kind, group in by_type.items():
        draws = [best_temperature([group[position] for position in random.integers(0, 100, 100)]) for _ in range(400)]
        intervals[kind] = np.percentile(draws, [2.5, 97.5]).tolist()
    expected = {
        "temperatures": temperatures,
        "intervals": intervals,
        "overall": metrics(reads, temperatures),
        "by_type": {kind: metrics(group, temperatures) for kind, group in by_type.items()},
    }
    (FIXTURES / "reads-reference.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_comparison(random: np.random.Generator) -> None:
    """Writes the comparison of the stored reads with a perturbed copy.

    The copy adds a sine term to each logit, and is scored at temperature 2.
    """
    before = [json.loads(line) for line in (FIXTURES / "reads.jsonl").read_text().splitlines()[1:]]
    after = [read | {"logits": [logit + np.sin(7 * logit) for logit in read["logits"]]} for read in before]
    changes = [np.abs(softmax(a["logits"]) - softmax(b["logits"])).max() for a, b in zip(before, after, strict=True)]
    top_options = np.array([[np.argmax(read["logits"]) for read in reads] for reads in (before, after)])
    hits = (top_options == [read["gold"] for read in before]).reshape(2, 3, 100).mean(1)
    interval = bootstrap([hits[1] - hits[0]], np.mean, method="percentile", rng=random).confidence_interval
    reference, perturbed = (
        metrics(reads, dict.fromkeys(TRUE_TEMPERATURES, t)) for reads, t in ((before, 1.0), (after, 2.0))
    )
    expected = {
        "same_answers": np.mean(top_options[0] == top_options[1]),
        "mean_change": np.mean(changes),
        "p95_change": np.percentile(changes, 95),
        "accuracy_interval": list(interval),
    }
    expected |= {key: perturbed[key] for key in ("count", "accuracy", "ece")}
    expected |= {f"reference_{key}": reference[key] for key in ("accuracy", "ece")}
    (FIXTURES / "comparison-reference.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_spellings(np.random.default_rng(1))
    write_statistics(np.random.default_rng(2))
    write_comparison(np.random.default_rng(3))
