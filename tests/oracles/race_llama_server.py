"""Time Fulmen and llama-server turn about on one GGUF file, with records that never repeat.

usage: race_llama_server.py FILE.gguf LLAMA_SERVER [ITS FLAGS ...]
"""

import json
import random
import statistics
import sys
import time
from typing import Any

from peers import FULMEN, ROOT, fulmen, post, server

ROUNDS = 7
RECORD_TOKENS = 300
MORE_QUESTIONS = {
    "contact": {"type": "noul", "instructions": "Has the customer written before?"},
    "channel": {"instructions": "How should we reply?", "criteria": {"email": None, "phone": None, "chat": None}},
    "urgency": {"type": "score", "instructions": "How urgent is this?", "criteria": ["low", "medium", "high"]},
}


def draw_record(file: str, messages: list[str], generator: random.Random) -> str:
    """Random words of the sample messages, as many as make RECORD_TOKENS tokens."""

    def tokens(state: str) -> int:
        body = {"state": state, "questions": {"q": {"type": "noul"}}}
        return int(fulmen("decide", "--model", file, "-", body=body)["usage"]["input_tokens"])

    words = " ".join(generator.sample(messages, 40)).split()
    tokens_per_word = (tokens(" ".join(words[:200])) - tokens("")) / 200
    return " ".join(words[: round(RECORD_TOKENS / tokens_per_word)])


def seconds(url: str, body: Any) -> float:
    # Idle threads of the other server spin for a moment after its last request.
    time.sleep(0.3)
    start = time.perf_counter()
    post(url, body)
    return time.perf_counter() - start


def main() -> None:
    file, *llama_server = sys.argv[1:]
    rows = [json.loads(line) for line in (ROOT / "calibration/sample/train.jsonl").read_text().splitlines()]
    questions = list((rows[0]["questions"] | MORE_QUESTIONS).items())
    generator = random.Random(0)
    messages = [row["state"] for row in rows]
    records = {count: [draw_record(file, messages, generator) for _ in range(ROUNDS + 1)] for count in (1, 6)}
    with server(FULMEN, "serve", "--model", file) as ours, server(*llama_server, "-m", file) as theirs:
        for count, states in records.items():
            bodies = [{"state": state, "questions": dict(questions[:count])} for state in states]
            _warm_up, *rounds = [(seconds(ours, body), seconds(theirs, body)) for body in bodies]
            ratios = sorted(peer / own for own, peer in rounds)
            own_ms, peer_ms = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
            print(
                f"{count} question(s): Fulmen {own_ms:.0f} ms, llama-server {peer_ms:.0f} ms, "
                f"{statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


if __name__ == "__main__":
    main()
