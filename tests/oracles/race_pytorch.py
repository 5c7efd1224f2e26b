"""Time bidirectional reading alternately in Fulmen, on a GGUF file, and in transformers, on its f32 checkpoint.

usage: race_pytorch.py CHECKPOINT FILE.gguf
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from peers import FULMEN, ROOT, load_transformers, post, server, two_way_logits

ROUNDS = 7
RECORD_CHARACTERS = 500


def main() -> None:
    model = load_transformers(Path(sys.argv[1]))
    generator = random.Random(0)
    model.set_attn_implementation("sdpa")
    rows = [json.loads(line) for line in (ROOT / "calibration/sample/train.jsonl").read_text().splitlines()]
    questions = dict(list(rows[0]["questions"].items())[:1])
    rounds = []
    with server(FULMEN, "serve", "--model", sys.argv[2]) as url, torch.inference_mode():
        # The first round is a warm-up, and is not counted.
        for _ in range(1 + ROUNDS):
            state = " ".join(row["state"] for row in generator.sample(rows, 20))[:RECORD_CHARACTERS]
            # The other program's idle threads spin for a moment after its turn, so wait for them to sleep.
            time.sleep(0.3)
            started = time.perf_counter()
            response = post(url, {"state": state, "questions": questions, "attention_mode": "two-way"})
            ours = time.perf_counter() - started
            assert response["attention_mode"] == "bidirectional"
            # The time depends only on the number of tokens, so transformers gets as many random ones.
            tokens = [generator.randrange(200) for _ in range(response["usage"]["processed_input_tokens"])]
            time.sleep(0.3)
            started = time.perf_counter()
            two_way_logits(model, tokens, [0, 1])
            rounds.append((ours, time.perf_counter() - started))
    ratios = sorted(theirs / ours for ours, theirs in rounds[1:])
    ours, theirs = (1000 * statistics.median(side) for side in zip(*rounds[1:], strict=True))
    print(
        f"{len(tokens)} tokens: Fulmen {ours:.0f} ms, PyTorch {theirs:.0f} ms, "
        f"{statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    main()
