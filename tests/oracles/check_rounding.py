"""Compare how much the rounding of activations changes the probabilities in Fulmen and in llama-server.

Both serve one quantized GGUF file, which must have no temperatures. The reference is an F32 copy of that file. The
check fails if Fulmen's mean change is more than 1.1 times llama-server's.

usage: check_rounding.py LLAMA_SERVER FILE.gguf ROWS.jsonl
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from check_llama_server import EXACT_FLAGS
from peers import FULMEN, fulmen, post, server

QUESTION_COUNT = 200


def probabilities(bodies: list[Any], *command: object) -> list[list[float]]:
    """Starts the server `command`, sends it the requests, and returns each answer's probabilities."""
    with server(*command) as url:
        answers = [answer for body in bodies for answer in post(url, body)["answers"].values()]
    return [
        [answer["noul"]] if "noul" in answer else [p for _, p in sorted(answer["probabilities"].items())]
        for answer in answers[:QUESTION_COUNT]
    ]


def main() -> None:
    llama_server, file, rows = sys.argv[1:]
    bodies: list[Any] = []
    for row in map(json.loads, Path(rows).read_text().splitlines()):
        if sum(len(body["questions"]) for body in bodies) < QUESTION_COUNT:
            bodies.append({"state": row["state"], "questions": row["questions"]})
    with tempfile.TemporaryDirectory() as scratch:
        manifest = fulmen("export", "--model", file, "--to", "F32", "--out", f"{scratch}/copy")
        copy = f"{scratch}/copy/{manifest['artifacts'][0]['path']}"
        # llama-server computes the reference too, so that it does not depend on Fulmen's forward pass.
        reference = probabilities(bodies, llama_server, "-m", copy, *EXACT_FLAGS)
    assert len(reference) == QUESTION_COUNT
    mean_changes = []
    commands: dict[str, list[object]] = {
        "llama-server": [llama_server, "-m", file],
        "Fulmen": [FULMEN, "serve", "--model", file, "--as-llama-server"],
        "Fulmen, cpu-exact": [FULMEN, "serve", "--model", file, "--as-llama-server", "--device", "cpu-exact"],
    }
    for name, command in commands.items():
        pairs = zip(probabilities(bodies, *command), reference, strict=True)
        changes = [max(abs(a - b) for a, b in zip(got, want, strict=True)) for got, want in pairs]
        mean_changes.append(statistics.mean(changes))
        print(f"{name}: mean change {mean_changes[-1]:.1e}, largest {max(changes):.1e}")
    sys.exit(int(max(mean_changes[1:]) > 1.1 * mean_changes[0]))


if __name__ == "__main__":
    main()
