"""Time `fulmen calibrate` on 100,000 and on 1,000,000 simulated reads, and measure its peak memory."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from make_numbers import TRUE_TEMPERATURES, draw_read
from peers import FULMEN


def write_reads(path: Path, count: int) -> None:
    """Writes a file of `count` simulated reads, which are the label logits that calibration fits."""
    random = np.random.default_rng(count)
    kinds = list(TRUE_TEMPERATURES)
    with path.open("w") as file:
        header = {"format": "fulmen-reads", "version": 1, "model": "simulated", "made_from": {}, "count": count}
        print(json.dumps(header), file=file)
        for index in range(count):
            print(
                json.dumps(draw_read(random, kinds[index % 3], index // 3) | {"fingerprint": f"{index:016x}"}),
                file=file,
            )


def measure(*arguments: object) -> tuple[float, float]:
    """Runs a fulmen command, and returns its time in seconds and its peak memory in MiB."""
    started = time.perf_counter()
    process = subprocess.Popen([FULMEN, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for size in (100_000, 1_000_000):
            reads = Path(scratch) / "reads.jsonl"
            write_reads(reads, size)
            seconds, memory = np.median([measure("calibrate", "--reads", reads) for _ in range(3)], axis=0)
            print(f"{size:>9,} reads: {seconds:.2f} s, {memory:.0f} MiB", flush=True)
