"""Stress a server with working, stalled and idle clients under a cap on its memory. Then check that its memory grows
at most linearly with a record's length.

The script reads /proc, so it runs only on Linux.

usage: check_load.py MODEL [SECONDS]
"""

import json
import resource
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peers import FIXTURES, FULMEN, ROOT, numbers, post, server_process

CLIENTS = 64
STALLED_UPLOADS = 500
IDLE_CONNECTIONS = 5000
MEMORY_CAP_BYTES = 2 << 30
# The uploads take these sizes in turn, and each stops one byte short.
UPLOAD_BYTES = (15 << 20, 1 << 20, 100 << 10)
# The server closes stalled and idle connections in the end, so they are all opened again this often.
REOPEN_SECONDS = 30


def memory_mib(process: subprocess.Popen[bytes], field: str) -> float:
    """Returns one memory field of /proc/PID/status, in MiB."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def run_clients(url: str, cases: list[tuple[Any, list[float]]], seconds: float) -> Counter[str]:
    """Sends requests from many threads, and counts right answers, wrong answers and each HTTP error status.

    Each case is a request body and its expected probabilities.
    """
    deadline = time.monotonic() + seconds

    def client(case_index: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        while time.monotonic() < deadline:
            body, want = cases[(case_index := case_index + 7) % len(cases)]
            try:
                gap = max(abs(a - b) for a, b in zip(numbers(post(url, body)), want, strict=True))
                outcomes["right" if gap <= 1e-4 else "wrong"] += 1
            except urllib.error.HTTPError as refusal:
                outcomes[str(refusal.code)] += 1
                time.sleep(float(refusal.headers.get("Retry-After", 1)) / 10)
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)), Counter())


def hold_connections(url: str, seconds: float) -> None:
    """Keeps opening connections that send nothing, and others that never finish their bodies."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    parts = urllib.parse.urlsplit(url)
    address = (parts.hostname, parts.port or 80)
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        with ExitStack() as connections:
            for _ in range(IDLE_CONNECTIONS):
                connections.enter_context(socket.create_connection(address))
            for index in range(STALLED_UPLOADS):
                size = UPLOAD_BYTES[index % len(UPLOAD_BYTES)]
                upload = connections.enter_context(socket.create_connection(address))
                upload.sendall(f"POST {parts.path} HTTP/1.1\r\nContent-Length: {size + 1}\r\n\r\n".encode())
                upload.sendall(bytes(size))
            time.sleep(max(0, min(started + REOPEN_SECONDS, deadline) - time.monotonic()))


def check_load(model: str, seconds: float) -> bool:
    """Returns whether an overloaded server answers correctly or with 429, keeps /health fast, and does not leak."""
    rows = [json.loads(line) for line in (ROOT / "calibration/sample/test.jsonl").read_text().splitlines()[:20]]
    # The limit on files is the usual soft one, which the server has to raise.
    limits = ("prlimit", f"--data={MEMORY_CAP_BYTES}", "--nofile=1024:")
    with server_process(*limits, FULMEN, "serve", "--model", model, "--queue", CLIENTS // 2) as (url, process):
        health = url.replace("v1/systemone", "health")
        modes = json.load(urllib.request.urlopen(health))["modes"]
        bodies = [row | {"attention_mode": modes[index % len(modes)]} for index, row in enumerate(rows)]
        cases = [(body, numbers(post(url, body))) for body in bodies]
        latencies = []
        heap_sizes = []
        with ProcessPoolExecutor(2) as pool:
            holder = pool.submit(hold_connections, url, seconds)
            clients = pool.submit(run_clients, url, cases, seconds)
            while not clients.done():
                start = time.perf_counter()
                urllib.request.urlopen(health).read()
                latencies.append(time.perf_counter() - start)
                heap_sizes.append(memory_mib(process, "RssAnon"))
                time.sleep(0.1)
            holder.result()
    quarters = [max(heap_sizes[part * len(heap_sizes) // 4 : (part + 1) * len(heap_sizes) // 4]) for part in range(4)]
    print(f"{CLIENTS} clients for {seconds:.0f} s: {dict(clients.result())}")
    print(f"slowest of {len(latencies)} /health: {1e3 * max(latencies):.0f} ms; peak heap by quarter: {quarters} MiB")
    return (
        clients.result().keys() <= {"right", "429"} and max(latencies) < 0.1 and quarters[3] < 1.1 * max(quarters[:2])
    )


def check_lengths(architecture: str, mode: str) -> bool:
    """Returns whether a record ten times as long needs at most ten times the memory."""
    peaks = []
    for length in (3_200, 32_000):
        flags = ("--context", 40_000, "--attention-mode", mode, "--two-way-window", 0, "--max-total-tokens", 0)
        with server_process(FULMEN, "serve", "--model", FIXTURES / architecture, *flags) as (url, process):
            response = post(url, {"state": "7" * length, "questions": {"q": {"type": "noul"}}})
            assert response["usage"]["processed_input_tokens"] > length and response["attention_mode"] == mode
            # The weights and the program are memory-mapped files, which are left out of the peak.
            peaks.append(memory_mib(process, "VmHWM") - memory_mib(process, "RssFile"))
    print(f"{architecture}, {mode}: {peaks[0]:.0f} MiB for 3,200 tokens, {peaks[1]:.0f} MiB for 32,000", flush=True)
    return peaks[1] <= 10 * peaks[0]


if __name__ == "__main__":
    passed = [check_load(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 120)]
    passed += [check_lengths(architecture, "causal") for architecture in ("qwen3_5", "gemma4", "llama")]
    passed += [check_lengths(architecture, "bidirectional") for architecture in ("qwen3_5", "gemma4")]
    sys.exit(not all(passed))
