"""Write what scikit-learn, scipy and NumPy say about the stored reads, and tables as pyarrow saves them."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from make_numbers import best_temperature
from peers import FIXTURES
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from scipy.stats import bootstrap
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, brier_score_loss, confusion_matrix, log_loss

OUT = FIXTURES / "calibration"
TIER_WEIGHTS = {"easy": 0.1, "standard": 0.2, "judge": 0.3, "hard": 0.4}
Reads = list[dict[str, Any]]


def answers(reads: Reads, temperature: float = 1.0) -> list[Any]:
    return [softmax(np.array(read["logits"]) / temperature) for read in reads]


def by_scikit_learn(reads: Reads) -> dict[str, float]:
    gold, shares = [read["gold"] for read in reads], np.array(answers(reads))
    labels = range(shares.shape[1])
    return {
        "count": len(reads),
        "accuracy": accuracy_score(gold, shares.argmax(1)),
        "nll": log_loss(gold, shares, labels=labels),
        "brier": brier_score_loss(gold, shares, labels=labels, scale_by_half=False),
    }


def ece(said: Any, right: Any) -> float:
    observed, predicted = calibration_curve(right, said, n_bins=10)
    counts = np.unique(np.minimum(np.array(said) * 10, 9).astype(int), return_counts=True)[1]
    return float(np.average(abs(observed - predicted), weights=counts))


def board(reads: Reads, floor: float) -> dict[str, float]:
    """JevBench v1.6, with the tiers dealt out in turn."""
    items: dict[str, list[tuple[str, Any, int]]] = {}
    for at, (read, p) in enumerate(zip(reads, answers(reads), strict=True)):
        if read["type"] == "noul" and p.max() < floor:
            p = np.where(p == p.max(), floor, 1 - floor)
        items.setdefault(read["type"], []).append((list(TIER_WEIGHTS)[at % 4], p, read["gold"]))

    def competence(kind: str, tier: str) -> float:
        own = [(p, gold) for other, p, gold in items[kind] if other == tier]
        if kind == "choice":
            chance = np.mean([1 / len(p) for p, _ in own])
            return float((np.mean([p.argmax() == gold for p, gold in own]) - chance) / (1 - chance))
        if kind == "noul":
            return float((np.mean([p[0] >= 0.8 if gold == 0 else p[0] <= 0.2 for p, gold in own]) - 0.5) / 0.5)
        errors = [abs(p @ np.arange(len(p)) - gold) / (len(p) - 1) for p, gold in own]
        chances = [np.mean(abs(np.arange(len(p)) - gold)) / (len(p) - 1) for p, gold in own]
        return float(1 - np.mean(errors) / np.mean(chances))

    def top_ece(own: list[tuple[str, Any, int]]) -> float:
        return ece([p.max() for _, p, _ in own], [p.argmax() == gold for _, p, gold in own])

    rps = [np.mean((np.cumsum(p)[:-1] - (gold <= np.arange(len(p) - 1))) ** 2) for _, p, gold in items["score"]]
    parts = [
        max(0, 1 - 2 * top_ece([item for item in items["choice"] if item[0] == "hard"])),
        max(0, 1 - 2 * ece([p[0] for _, p, _ in items["noul"]], [gold == 0 for *_, gold in items["noul"]])),
        (max(0, 1 - 2 * top_ece(items["score"])) + 1 - float(np.mean(rps))) / 2,
    ]
    every = [item for own in items.values() for item in own]
    said, wrong = np.array([p.max() for _, p, _ in every]), np.array([p.argmax() != gold for _, p, gold in every])
    types = [max(0, sum(weight * competence(kind, tier) for tier, weight in TIER_WEIGHTS.items())) for kind in items]
    return {
        "intelligence": 100 * float(np.mean(types)),
        "calibration": 100 * float(np.mean(parts)),
        "coverage_at_5_percent_error": max(np.mean(said >= t) for t in said if wrong[said >= t].mean() <= 0.05),
    }


def paired_nll(reads: Reads, random: np.random.Generator) -> dict[str, Any]:
    """Temperature 2 against temperature 1. The three reads of a row are one group."""
    losses = [[-np.log(p[read["gold"]]) for read, p in zip(reads, answers(reads, t), strict=True)] for t in (2, 1)]
    by_row = np.subtract(*losses).reshape(3, -1).mean(0)
    interval = bootstrap([by_row], np.mean, method="percentile", rng=random).confidence_interval
    return {"difference": by_row.mean(), "interval": list(interval)}


def write_records(random: np.random.Generator) -> dict[str, float]:
    """decider's records: scores read a level at a time, and choices of up to 200 options."""
    levels, choices = [], []
    for _ in range(60):
        pairs = random.normal(0, 3, (int(random.integers(3, 6)), 2)).round(2)
        yes = expit(np.diff(pairs)[:, 0] / 1.5)
        gold = int(random.choice(len(yes), p=yes / yes.sum()))
        levels.append({"type": "score", "level_logits": pairs.tolist(), "gold": gold})
        logits = random.normal(0, 0.3, int(random.choice([2, 40, 200]))).round(1)
        logits[0] += int(random.integers(3, 12))
        gold = int(random.choice(len(logits), p=softmax(logits / 1.7)))
        choices.append({"type": "choice", "logits": logits.tolist(), "gold": gold})
    lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in levels + choices]
    (OUT / "records.jsonl").write_text("".join(lines))

    def nll(temperature: float) -> float:
        shares = [expit(np.diff(np.array(record["level_logits"]))[:, 0] / temperature) for record in levels]
        return -sum(np.log(yes[record["gold"]] / yes.sum()) for yes, record in zip(shares, levels, strict=True))

    by_level = minimize_scalar(nll, bounds=(0.05, 20), method="bounded", options={"xatol": 1e-9}).x
    return {"choice": best_temperature(choices), "score": float(by_level)}


def write_tables() -> None:
    columns = {
        "id": [1, 2],
        "text": ['Late; "very", café', "Two\nlines"],
        "team": pa.array(["ship", "bill"]).dictionary_encode(),
        "angry": [True, None],
        "urgency": [1.25, 2.0],
    }
    for compression in ("snappy", "zstd", "gzip"):
        pq.write_table(
            pa.table(columns), OUT / f"rows-{compression}.parquet", compression=compression, store_schema=False
        )


def main() -> None:
    OUT.mkdir(exist_ok=True)
    reads = [json.loads(line) for line in (FIXTURES / "reads.jsonl").read_text().splitlines()[1:]]
    shares, random = answers(reads), np.random.default_rng(4)
    said, right = [p.max() for p in shares], [p.argmax() == read["gold"] for p, read in zip(shares, reads, strict=True)]
    scores = [read for read in reads if read["type"] == "score"]
    expected = {
        "by_option_count": {
            count: by_scikit_learn([read for read in reads if len(read["logits"]) == count]) for count in range(2, 6)
        },
        "ece": ece(said, right),
        "reliability": [values.tolist() for values in calibration_curve(right, said, n_bins=10)],
        "confusion": confusion_matrix(
            [read["gold"] for read in scores], [p.argmax() for p in answers(scores)]
        ).tolist(),
        "board": [board(reads, floor) for floor in (0, 0.801)],
        "paired_nll": paired_nll(reads, random),
        "record_temperatures": write_records(random),
    }
    (OUT / "reference.json").write_text(json.dumps(expected, indent=1) + "\n")
    write_tables()


if __name__ == "__main__":
    main()
