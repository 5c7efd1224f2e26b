"""Load a server with many clients, and read records of growing length. Linux only, as it reads /proc.

usage: check_load.py MODEL [SECONDS]
"""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from check_llama_server import numbers
from peers import FIXTURES, FULMEN, ROOT, post, server_process

CLIENTS = 64


def memory(process: subprocess.Popen[bytes], field: str) -> float:
    """In MiB."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def run_clients(url: str, cases: list[tuple[Any, list[float]]], seconds: float) -> Counter[str]:
    deadline = time.monotonic() + seconds

    def client(turn: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        while time.monotonic() < deadline:
            body, want = cases[(turn := turn + 7) % len(cases)]
            try:
                gap = max(abs(a - b) for a, b in zip(numbers(post(url, body)), want, strict=True))
                outcomes["right" if gap <= 1e-4 else "wrong"] += 1
            except urllib.error.HTTPError as refusal:
                outcomes[str(refusal.code)] += 1
                time.sleep(float(refusal.headers.get("Retry-After", 1)) / 10)
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)), Counter())


def check_load(model: str, seconds: float) -> bool:
    rows = [json.loads(line) for line in (ROOT / "calibration/sample/test.jsonl").read_text().splitlines()[:20]]
    with server_process(FULMEN, "serve", "--model", model, "--queue", CLIENTS // 2) as (url, process):
        health = url.replace("v1/systemone", "health")
        modes = json.load(urllib.request.urlopen(health))["modes"]
        bodies = [row | {"attention_mode": modes[at % len(modes)]} for at, row in enumerate(rows)]
        cases = [(body, numbers(post(url, body))) for body in bodies]
        delays, heaps = [], []
        with ProcessPoolExecutor(1) as pool:
            clients = pool.submit(run_clients, url, cases, seconds)
            while not clients.done():
                start = time.perf_counter()
                urllib.request.urlopen(health).read()
                delays.append(time.perf_counter() - start)
                heaps.append(memory(process, "RssAnon"))
                time.sleep(0.1)
    quarters = [max(heaps[part * len(heaps) // 4 : (part + 1) * len(heaps) // 4]) for part in range(4)]
    print(f"{CLIENTS} clients for {seconds:.0f} s: {dict(clients.result())}")
    print(f"slowest of {len(delays)} /health: {1e3 * max(delays):.0f} ms; peak heap by quarter: {quarters} MiB")
    return clients.result().keys() <= {"right", "429"} and max(delays) < 0.1 and quarters[3] < 1.1 * max(quarters[:2])


def check_lengths(architecture: str, mode: str) -> bool:
    extra = []
    for length in (3_200, 32_000):
        flags = ("--context", 40_000, "--attention-mode", mode, "--two-way-window", 0, "--max-total-tokens", 0)
        with server_process(FULMEN, "serve", "--model", FIXTURES / architecture, *flags) as (url, process):
            response = post(url, {"state": "7" * length, "questions": {"q": {"type": "noul"}}})
            assert response["usage"]["processed_input_tokens"] > length and response["attention_mode"] == mode
            # The weights and the program are mapped files.
            extra.append(memory(process, "VmHWM") - memory(process, "RssFile"))
    print(f"{architecture}, {mode}: {extra[0]:.0f} MiB for 3,200 tokens, {extra[1]:.0f} MiB for 32,000", flush=True)
    return extra[1] <= 10 * extra[0]


if __name__ == "__main__":
    passed = [check_load(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 120)]
    passed += [check_lengths(architecture, "causal") for architecture in ("qwen3_5", "gemma4", "llama")]
    passed += [check_lengths(architecture, "bidirectional") for architecture in ("qwen3_5", "gemma4")]
    sys.exit(not all(passed))
