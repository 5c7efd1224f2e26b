"""Write tests/fixtures/calibration, which holds reference metrics for the stored reads, and Parquet test files.

A read is the stored label logits of one question, with its right answer. The metrics come from scikit-learn, scipy and
NumPy, and the Parquet files from pyarrow.
"""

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


def probabilities_of(reads: Reads, temperature: float = 1.0) -> list[Any]:
    """Returns the probabilities of each read's options at a temperature."""
    return [softmax(np.array(read["logits"]) / temperature) for read in reads]


def by_scikit_learn(reads: Reads) -> dict[str, float]:
    """Returns scikit-learn's metrics for reads that all have the same number of options."""
    gold = [read["gold"] for read in reads]
    probabilities = np.array(probabilities_of(reads))
    labels = range(probabilities.shape[1])
    return {
        "count": len(reads),
        "accuracy": accuracy_score(gold, probabilities.argmax(1)),
        "nll": log_loss(gold, probabilities, labels=labels),
        "brier": brier_score_loss(gold, probabilities, labels=labels, scale_by_half=False),
    }


def ece(confidence: Any, right: Any) -> float:
    """Returns the expected calibration error over ten bins of equal width."""
    observed, predicted = calibration_curve(right, confidence, n_bins=10)
    counts = np.unique(np.minimum(np.array(confidence) * 10, 9).astype(int), return_counts=True)[1]
    return float(np.average(abs(observed - predicted), weights=counts))


def leaderboard_scores(reads: Reads, floor: float) -> dict[str, float]:
    """Returns the leaderboard scores of JevBench v1.6.

    The reads are assigned to the difficulty tiers in rotation. `floor` is the lowest probability that the likelier
    answer to a yes/no question may have.
    """
    items: dict[str, list[tuple[str, Any, int]]] = {}
    for index, (read, p) in enumerate(zip(reads, probabilities_of(reads), strict=True)):
        if read["type"] == "noul" and p.max() < floor:
            p = np.where(p == p.max(), floor, 1 - floor)
        items.setdefault(read["type"], []).append((list(TIER_WEIGHTS)[index % 4], p, read["gold"]))

    def competence(kind: str, tier: str) -> float:
        """Returns the score of one question type in one tier, where 0 is chance and 1 is perfect."""
        group = [(p, gold) for other, p, gold in items[kind] if other == tier]
        if kind == "choice":
            chance = np.mean([1 / len(p) for p, _ in group])
            return float((np.mean([p.argmax() == gold for p, gold in group]) - chance) / (1 - chance))
        if kind == "noul":
            return float((np.mean([p[0] >= 0.8 if gold == 0 else p[0] <= 0.2 for p, gold in group]) - 0.5) / 0.5)
        errors = [abs(p @ np.arange(len(p)) - gold) / (len(p) - 1) for p, gold in group]
        chances = [np.mean(abs(np.arange(len(p)) - gold)) / (len(p) - 1) for p, gold in group]
        return float(1 - np.mean(errors) / np.mean(chances))

    def top_ece(group: list[tuple[str, Any, int]]) -> float:
        """Returns the expected calibration error of the likeliest option."""
        return ece([p.max() for _, p, _ in group], [p.argmax() == gold for _, p, gold in group])

    # The ranked probability score compares the cumulative distributions of the answer and of the truth.
    rps = [np.mean((np.cumsum(p)[:-1] - (gold <= np.arange(len(p) - 1))) ** 2) for _, p, gold in items["score"]]
    parts = [
        max(0, 1 - 2 * top_ece([item for item in items["choice"] if item[0] == "hard"])),
        max(0, 1 - 2 * ece([p[0] for _, p, _ in items["noul"]], [gold == 0 for *_, gold in items["noul"]])),
        (max(0, 1 - 2 * top_ece(items["score"])) + 1 - float(np.mean(rps))) / 2,
    ]
    all_items = [item for group in items.values() for item in group]
    confidence = np.array([p.max() for _, p, _ in all_items])
    wrong = np.array([p.argmax() != gold for _, p, gold in all_items])
    types = [max(0, sum(weight * competence(kind, tier) for tier, weight in TIER_WEIGHTS.items())) for kind in items]
    return {
        "intelligence": 100 * float(np.mean(types)),
        "calibration": 100 * float(np.mean(parts)),
        "coverage_at_5_percent_error": max(
            np.mean(confidence >= cutoff) for cutoff in confidence if wrong[confidence >= cutoff].mean() <= 0.05
        ),
    }


def paired_nll(reads: Reads, random: np.random.Generator) -> dict[str, Any]:
    """Returns the mean NLL at temperature 2 minus that at temperature 1, with a bootstrap interval.

    The three reads of a row are resampled together.
    """
    losses = [
        [-np.log(p[read["gold"]]) for read, p in zip(reads, probabilities_of(reads, temperature), strict=True)]
        for temperature in (2, 1)
    ]
    by_row = np.subtract(*losses).reshape(3, -1).mean(0)
    interval = bootstrap([by_row], np.mean, method="percentile", rng=random).confidence_interval
    return {"difference": by_row.mean(), "interval": list(interval)}


def write_records(random: np.random.Generator) -> dict[str, float]:
    """Writes simulated logits in the format of the decider project, and returns their fitted temperatures.

    A score has a pair of no and yes logits for each level. A choice has up to 200 options.
    """
    levels = []
    choices = []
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
        probabilities = [expit(np.diff(np.array(record["level_logits"]))[:, 0] / temperature) for record in levels]
        return -sum(np.log(yes[record["gold"]] / yes.sum()) for yes, record in zip(probabilities, levels, strict=True))

    by_level = minimize_scalar(nll, bounds=(0.05, 20), method="bounded", options={"xatol": 1e-9}).x
    return {"choice": best_temperature(choices), "score": float(by_level)}


def write_tables() -> None:
    """Writes one small table as Parquet with each compression codec."""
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
    probabilities = probabilities_of(reads)
    random = np.random.default_rng(4)
    confidence = [p.max() for p in probabilities]
    right = [p.argmax() == read["gold"] for p, read in zip(probabilities, reads, strict=True)]
    scores = [read for read in reads if read["type"] == "score"]
    expected = {
        "by_option_count": {
            count: by_scikit_learn([read for read in reads if len(read["logits"]) == count]) for count in range(2, 6)
        },
        "ece": ece(confidence, right),
        "reliability": [values.tolist() for values in calibration_curve(right, confidence, n_bins=10)],
        "confusion": confusion_matrix(
            [read["gold"] for read in scores], [p.argmax() for p in probabilities_of(scores)]
        ).tolist(),
        "board": [leaderboard_scores(reads, floor) for floor in (0, 0.801)],
        "paired_nll": paired_nll(reads, random),
        "record_temperatures": write_records(random),
    }
    (OUT / "reference.json").write_text(json.dumps(expected, indent=1) + "\n")
    write_tables()


if __name__ == "__main__":
    main()
