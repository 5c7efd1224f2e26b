"""Measures what `Model.decide` adds to the time that the Rust library takes for the same request.

    python tests/python/time_decide.py [MODEL]

The two are timed in turns. The default model is tiny, so that the noise of its own time hides nothing.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import fulmen

ROOT = Path(__file__).resolve().parents[2]
WARM_UP_ROUNDS = 50
ROUNDS = 1000


def main() -> None:
    model = fulmen.Model(sys.argv[1] if len(sys.argv) > 1 else ROOT / "tests/fixtures/llama")
    row = json.loads((ROOT / "calibration/sample/test.jsonl").read_text().splitlines()[0])
    request = json.dumps({"state": row["state"], "questions": row["questions"]})

    library_times = []
    added_times = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        library_seconds = model._loaded.time_decide(request)
        started = time.perf_counter()
        model.decide(row["state"], row["questions"])
        python_seconds = time.perf_counter() - started
        library_times.append(1000 * library_seconds)
        added_times.append(1000 * (python_seconds - library_seconds))

    lower, median, upper = statistics.quantiles(added_times[WARM_UP_ROUNDS:])
    print(f"the library takes {statistics.median(library_times[WARM_UP_ROUNDS:]):.3f} ms")
    print(f"Python adds {median:.3f} ms (quartiles {lower:.3f} and {upper:.3f}, {ROUNDS} requests)")


if __name__ == "__main__":
    main()
