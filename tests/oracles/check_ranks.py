"""Check training on several ranks where the tests cannot: across a network, and for speed.

It needs a build with the `mpi` feature. `network` must run as root, and needs iproute2. It makes two network
namespaces that are joined only to each other, with a rank in each.

usage: check_ranks.py network
       check_ranks.py speed [BATCH [QUESTIONS]]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from peers import FIXTURES, FULMEN, ROOT, SMOLLM, Gaps
from safetensors.numpy import load_file

ROWS = ROOT / "calibration/sample/train.jsonl"
MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none"]
ADDRESSES = ("10.77.0.1", "10.77.0.2")
NAMESPACE_PREFIX = f"fulmen-{os.getpid()}-"
# Open MPI calls this in place of ssh. A name of its own makes the namespace count as another machine.
AGENT = f"""#!/bin/sh
host=$1
shift
exec ip netns exec "{NAMESPACE_PREFIX}$host" unshare --uts sh -c "hostname second; $*"
"""
LEAST_EFFICIENCY = 0.85


def training(model: object, out: Path, *flags: object) -> list[str]:
    return [*map(str, [FULMEN, "train", "--model", model, "--data", ROWS, "--out", out, "--json", *flags])]


def run(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def weights(folder: Path) -> list[float]:
    tensors = load_file(folder / "adapter_model.safetensors")
    return list(np.concatenate([tensors[name].ravel() for name in sorted(tensors)]))


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def two_namespaces() -> Iterator[list[str]]:
    names = [NAMESPACE_PREFIX + address for address in ADDRESSES]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            # A rank that was cut off from its launcher could outlive it.
            left = subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True, check=False).stdout
            subprocess.run(["kill", "-KILL", *left.split()], capture_output=True, check=False)
            ip("netns", "delete", name)


def count_ranks(namespaces: list[str]) -> int:
    ids = [id_ for name in namespaces for id_ in subprocess.check_output(["ip", "netns", "pids", name]).split()]
    return sum(os.path.realpath(f"/proc/{id_.decode()}/exe") == str(FULMEN.resolve()) for id_ in ids)


def check_network(scratch: Path) -> None:
    model = FIXTURES / "llama"
    flags = ("--max-questions", 240, "--checkpoint-seconds", 0)
    run(training(model, scratch / "one", *flags))
    agent = scratch / "agent"
    agent.write_text(AGENT)
    agent.chmod(0o755)
    gaps = Gaps()
    with two_namespaces() as (first, second):
        launcher = ["ip", "netns", "exec", first, *MPIRUN, "--host", ",".join(ADDRESSES)]
        launcher += ["--mca", "plm_rsh_agent", str(agent), "--mca", "btl", "self,tcp"]
        run(launcher + training(model, scratch / "two", *flags))
        gaps.add("two namespaces against one process", weights(scratch / "two"), weights(scratch / "one"), 1e-4)

        job = subprocess.Popen(launcher + training(model, scratch / "cut", *flags), stderr=subprocess.PIPE, text=True)
        while not (scratch / "cut.training/state.json").exists():
            assert job.poll() is None, "the job ended before its first checkpoint"
            time.sleep(0.001)
        ip("-n", second, "link", "set", "wire", "down")
        cut_at = time.monotonic()
        # `mpirun` itself goes on waiting for its helper on the other machine, so the ranks are watched.
        while count_ranks([first, second]) and time.monotonic() < cut_at + 90:
            time.sleep(0.1)
        gaps.add("seconds from cutting the wire to the ranks' end", [time.monotonic() - cut_at], [0], 60)
    assert "has been silent" in job.communicate()[1]
    assert run(training(model, scratch / "cut", *flags))["resumed_at"] > 0
    gaps.add("resumed by one process", weights(scratch / "cut"), weights(scratch / "one"), 1e-4)
    gaps.finish()


def check_speed(scratch: Path, batch: int = 32, questions: int = 192) -> None:
    os.environ["RAYON_NUM_THREADS"] = "1"
    flags = ("--batch", batch, "--max-questions", questions, "--lessons", 0, "--device", "cpu")
    one = run(training(SMOLLM, scratch / "one", *flags))["questions_per_second"]
    two = run([*MPIRUN, "--oversubscribe", "-n", "2", *training(SMOLLM, scratch / "two", *flags)])
    efficiency = two["questions_per_second"] / (2 * one)
    print(f"one rank: {one:.2f} questions/s; two: {two['questions_per_second']:.2f}, {efficiency:.0%} of twice that")
    differences = np.abs(np.subtract(weights(scratch / "two"), weights(scratch / "one")))
    print(f"the adapters differ by at most {differences.max():.1e}, and by {differences.mean():.1e} on average")
    sys.exit(int(efficiency < LEAST_EFFICIENCY))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FULMEN_HOME"] = f"{scratch}/home"
        if sys.argv[1] == "network":
            check_network(Path(scratch))
        else:
            check_speed(Path(scratch), *map(int, sys.argv[2:]))


if __name__ == "__main__":
    main()
