"""Write the fixtures that need no model: Python's JSON spellings, and a fit and scores by scipy."""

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
    edges = "0.0 -0.0 -0 1E2 49.20 0.0001 0.00009999 1e15 1e16 9999999999999998.0 5e-324 1e23 1e400 -1e400"
    any_bits = [struct.unpack("d", random.bytes(8))[0] for _ in range(100)]
    ordinary = [float(random.normal() * 10.0**exponent) for exponent in range(-7, 20)]
    ties = [2.0**50 + quarters / 4 for quarters in range(1, 8)]
    numbers = edges.split() + [f"{x:.20e}" for x in any_bits + ordinary + ties if np.isfinite(x)]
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
        {"source": source, "spellings": {name: json.dumps(json.loads(source), **s) for name, s in styles.items()}}
        for source in sources
    ]
    (FIXTURES / "spellings.json").write_text(json.dumps(cases, indent=1) + "\n")


def draw_read(random: np.random.Generator, kind: str, index: int) -> dict[str, Any]:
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
    def nll(temperature: float) -> float:
        total = 0.0
        for read in reads:
            target = read.get("target", np.eye(len(read["logits"]))[read["gold"]])
            total -= np.dot(target, log_softmax(np.array(read["logits"]) / temperature))
        return total

    return float(minimize_scalar(nll, bounds=(0.05, 20), method="bounded", options={"xatol": 1e-9}).x)


def scores(reads: list[dict[str, Any]], temperatures: dict[str, float]) -> dict[str, float]:
    rows = [(softmax(np.array(read["logits"]) / temperatures[read["type"]]), read["gold"]) for read in reads]
    right = np.array([p.argmax() == gold for p, gold in rows])
    top = np.array([p.max() for p, _ in rows])
    bins = np.minimum((top * 10).astype(int), 9)
    return {
        "count": len(rows),
        "accuracy": right.mean(),
        "nll": np.mean([-np.log(p[gold]) for p, gold in rows]),
        "brier": np.mean([np.sum((p - np.eye(len(p))[gold]) ** 2) for p, gold in rows]),
        "ece": sum((bins == b).mean() * abs(right[bins == b].mean() - top[bins == b].mean()) for b in set(bins)),
    }


def write_statistics(random: np.random.Generator) -> None:
    by_type = {kind: [draw_read(random, kind, index) for index in range(100)] for kind in TRUE_TEMPERATURES}
    reads = [read for group in by_type.values() for read in group]
    header = {"format": "fulmen-reads", "version": 1, "model": "simulated", "made_from": {}, "count": len(reads)}
    (FIXTURES / "reads.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [header, *reads]))

    temperatures = {kind: best_temperature(group) for kind, group in by_type.items()}
    intervals = {}
    for kind, group in by_type.items():
        draws = [best_temperature([group[at] for at in random.integers(0, 100, 100)]) for _ in range(400)]
        intervals[kind] = np.percentile(draws, [2.5, 97.5]).tolist()
    expected = {
        "temperatures": temperatures,
        "intervals": intervals,
        "overall": scores(reads, temperatures),
        "by_type": {kind: scores(group, temperatures) for kind, group in by_type.items()},
    }
    (FIXTURES / "reads-reference.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_comparison(random: np.random.Generator) -> None:
    """The stored reads against a copy whose logits are moved by a sine, and which answers at temperature 2."""
    before = [json.loads(line) for line in (FIXTURES / "reads.jsonl").read_text().splitlines()[1:]]
    after = [read | {"logits": [logit + np.sin(7 * logit) for logit in read["logits"]]} for read in before]
    changes = [np.abs(softmax(a["logits"]) - softmax(b["logits"])).max() for a, b in zip(before, after, strict=True)]
    tops = np.array([[np.argmax(read["logits"]) for read in reads] for reads in (before, after)])
    hits = (tops == [read["gold"] for read in before]).reshape(2, 3, 100).mean(1)
    interval = bootstrap([hits[1] - hits[0]], np.mean, method="percentile", rng=random).confidence_interval
    reference, own = (scores(reads, dict.fromkeys(TRUE_TEMPERATURES, t)) for reads, t in ((before, 1.0), (after, 2.0)))
    expected = {
        "same_answers": np.mean(tops[0] == tops[1]),
        "mean_change": np.mean(changes),
        "p95_change": np.percentile(changes, 95),
        "accuracy_interval": list(interval),
    }
    expected |= {key: own[key] for key in ("count", "accuracy", "ece")}
    expected |= {f"reference_{key}": reference[key] for key in ("accuracy", "ece")}
    (FIXTURES / "comparison-reference.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_spellings(np.random.default_rng(1))
    write_statistics(np.random.default_rng(2))
    write_comparison(np.random.default_rng(3))
