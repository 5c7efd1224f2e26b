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
    random, kinds = np.random.default_rng(count), list(TRUE_TEMPERATURES)
    with path.open("w") as file:
        header = {"format": "fulmen-reads", "version": 1, "model": "simulated", "made_from": {}, "count": count}
        print(json.dumps(header), file=file)
        for at in range(count):
            print(json.dumps(draw_read(random, kinds[at % 3], at // 3) | {"fingerprint": f"{at:016x}"}), file=file)


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds and MiB."""
    started = time.perf_counter()
    process = subprocess.Popen([FULMEN, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for size in (100_000, 1_000_000):
            write_reads(reads := Path(scratch) / "reads.jsonl", size)
            seconds, memory = np.median([measure("calibrate", "--reads", reads) for _ in range(3)], axis=0)
            print(f"{size:>9,} reads: {seconds:.2f} s, {memory:.0f} MiB", flush=True)
