"""Records scipy's answers for the fits of recurring questions, and for the test of a threshold.

It writes tests/fixtures/calibration/questions.json, and takes a few seconds.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from scipy.stats import binomtest

OUT = Path(__file__).parent.parent / "fixtures" / "calibration" / "questions.json"
ACCURACY = 0.95
SIGNIFICANCE = 0.05


def optimum(logits: Any, targets: Any, free_temperature: bool, free_biases: bool) -> dict[str, Any]:
    """Minimizes the summed NLL plus half the squared biases. A value that is not free is 1 or 0."""

    def objective(values: Any) -> float:
        temperature, biases = values[0], values[1:]
        nll = -np.sum(targets * log_softmax(logits / temperature + biases, axis=1))
        return float(nll + biases @ biases / 2)

    options = logits.shape[1]
    bounds = [(0.05, 20) if free_temperature else (1, 1)] + [(-20, 20) if free_biases else (0, 0)] * options
    start = np.array([1.0] + [0.0] * options)
    settings = {"ftol": 1e-16, "gtol": 1e-9}
    best = minimize(objective, start, method="L-BFGS-B", jac="3-point", bounds=bounds, options=settings).x
    return {
        "free_temperature": free_temperature,
        "free_biases": free_biases,
        "temperature": best[0],
        "biases": best[1:].tolist(),
    }


def fit_case(
    random: np.random.Generator, count: int, temperature: float, biases: list[float], is_soft: bool
) -> dict[str, Any]:
    """Simulates one question whose true values are given, and fits it in each of the three ways."""
    logits = random.normal(0, 4, (count, len(biases))).round(1)
    truth = softmax(logits / temperature + biases, axis=1)
    votes = 4 if is_soft else 1
    targets = random.multinomial(votes, truth) / votes
    optima = [optimum(logits, targets, *free) for free in [(True, False), (False, True), (True, True)]]
    return {"logits": logits.tolist(), "targets": targets.tolist(), "optima": optima}


def binomial_case(count: int, wrong: int) -> list[Any]:
    """Returns the counts, whether they prove the accuracy, and its one-sided lower bound."""
    test = binomtest(count - wrong, count, ACCURACY, alternative="greater")
    low = test.proportion_ci(1 - SIGNIFICANCE, method="exact").low
    return [count, wrong, bool(test.pvalue <= SIGNIFICANCE), low]


def main() -> None:
    """Writes the fixture."""
    random = np.random.default_rng(0)
    fits = [
        fit_case(random, 200, 3.0, [2.0, 0.0, -2.0], is_soft=False),
        fit_case(random, 40, 1.5, [1.0, -1.0], is_soft=True),
        # The last option is never right, so only the prior keeps its bias finite.
        fit_case(random, 40, 2.0, [1.0, 0.0, 0.0, 0.5, -30.0], is_soft=False),
        # The logits point the wrong way, so the best temperature is the highest that is allowed.
        fit_case(random, 40, -5.0, [1.0, 0.0], is_soft=False),
    ]
    counts = [(58, 0), (59, 0), (92, 1), (93, 1), (1000, 38), (1000, 39), (20000, 949), (20000, 950)]
    fixture = {"fits": fits, "binomial": [binomial_case(*case) for case in counts]}
    OUT.write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
