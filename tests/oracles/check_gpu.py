"""Check an NVIDIA GPU within eight minutes, and write one report.

It runs `doctor`, compute-sanitizer on tiny models, and parity with transformers at the 4B's and the 31B's widths. It
then times each kernel, and requests and a LoRA step beside PyTorch. A step that fails or runs out of time does not
stop the others. The exit status is 1 if any did. Nothing is downloaded.

`--goals` instead makes the whole 4B and 31B with random weights, and times them beside H2O's figures for an H100.

`--emulate` tries all of these steps without a GPU: on tiny models, with Fulmen under tests/cuda_emulator and PyTorch
on the CPU. Its times mean nothing.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from peers import FULMEN, ROOT

ARCHITECTURES = ("qwen3_5", "gemma4")
# The part of the time by which the untimed steps must have ended, so that a hang there leaves time for the others.
UNTIMED_SHARE = 0.55
# Starting, removing the models and writing the report take this long at most.
RESERVED_SECONDS = 10
MINUTES = 8
EMULATED_MINUTES = 40


@dataclass
class Step:
    """One function of gpu_steps.py, in a process of its own so that nothing in it can end the check."""

    title: str
    arguments: tuple[str, ...]
    outcome: str = "not run"
    seconds: float = 0.0
    printed: str = ""

    def run(self, command: list[str], environment: dict[str, str], deadline: float) -> None:
        started = time.monotonic()
        with tempfile.TemporaryFile("w+") as results, tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [*command, *self.arguments], stdout=results, stderr=log, env=environment, start_new_session=True
            )
            try:
                self.outcome = "passed" if process.wait(max(deadline - started, 0)) == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                self.outcome = "FAILED: out of time"
            finally:
                # A server that the step has left behind would hold the GPU's memory.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            results.seek(0)
            log.seek(0)
            self.printed = results.read()
            if self.outcome != "passed":
                self.printed += f"\nThe end of its log:\n{log.read()[-3000:]}"
        self.seconds = time.monotonic() - started
        print(f"{self.title}: {self.outcome} after {self.seconds:.0f} s", flush=True)


def write_report(path: Path, steps: list[Step], is_emulated: bool, seconds: float) -> None:
    passed = sum(step.outcome == "passed" for step in steps)
    lines = ["# GPU check", "", f"{passed} of {len(steps)} steps passed, in {seconds:.0f} s.", ""]
    if is_emulated:
        lines += ["This ran on the CUDA emulator with tiny models, so its times say nothing about a GPU.", ""]
    lines += ["| Step | Outcome | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {step.title} | {step.outcome} | {step.seconds:.0f} |" for step in steps]
    for step in steps:
        lines += ["", f"## {step.title}", "", "```text", step.printed.rstrip(), "```"]
    path.write_text("\n".join(lines) + "\n")


def under_the_emulator(binary: Path, folder: Path) -> Path:
    """A program that runs `binary` on the emulator. PyTorch must not see the stand-in libraries."""
    wrapper = folder / "fulmen"
    command = shlex.join([str(ROOT / "tests/cuda_emulator/run.sh"), str(binary)])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def untimed_steps() -> list[Step]:
    steps = [Step("doctor", ("doctor",))]
    steps += [Step(f"{name}: parity with transformers", ("parity", name)) for name in ARCHITECTURES]
    return steps + [Step(f"{name}: compute-sanitizer", ("sanitize", name)) for name in ARCHITECTURES]


def timed_steps() -> list[Step]:
    steps = [Step(f"{name}: each kernel's time", ("time_kernels", name)) for name in ARCHITECTURES]
    return steps + [Step(f"{name}: requests and LoRA beside PyTorch", ("race", name)) for name in ARCHITECTURES]


def goal_steps() -> list[Step]:
    return [
        Step("The whole 4B in bf16: requests", ("serving_goals", "4B")),
        Step("The whole 31B in FP8: requests", ("serving_goals", "31B")),
        Step("The whole 4B: LoRA beside PyTorch", ("training_goal", "4B")),
    ]


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    cli.add_argument("--binary", type=Path, default=FULMEN, help="a build with `--features cuda`")
    cli.add_argument("--device", default="cuda", help="cuda or cuda:N")
    cli.add_argument("--rounds", type=int, default=5, help="how often each request and step is timed")
    cli.add_argument("--minutes", type=float, help=f"the time limit: {MINUTES}, or {EMULATED_MINUTES} if emulated")
    cli.add_argument("--goals", action="store_true", help="only time whole models, which needs 40 GB of disk")
    cli.add_argument("--tiny", action="store_true", help="at the tests' widths, which makes the times meaningless")
    cli.add_argument("--emulate", action="store_true", help="without a GPU; it implies --tiny")
    args = cli.parse_args()
    if not args.binary.is_file():
        cli.error(f"{args.binary} does not exist; run `cargo build --release --features cuda`")

    untimed = [] if args.goals else untimed_steps()
    timed = [] if args.goals else timed_steps()
    if args.goals or args.emulate:
        timed += goal_steps()
    steps = untimed + timed

    started = time.monotonic()
    allowed = 60 * (args.minutes or (EMULATED_MINUTES if args.emulate else MINUTES)) - RESERVED_SECONDS

    def report() -> None:
        write_report(args.report, steps, args.emulate, time.monotonic() - started)

    # A path that cannot be written shows now, and not after eight minutes.
    report()
    with tempfile.TemporaryDirectory() as folder:
        binary = under_the_emulator(args.binary.resolve(), Path(folder)) if args.emulate else args.binary.resolve()
        environment = os.environ | {"FULMEN_BINARY": str(binary), "HF_HUB_OFFLINE": "1", "VERBOSE": "1"}
        if args.emulate:
            # The steps share a few cores, on which PyTorch's threads would spend their time waiting for each other.
            environment["OMP_NUM_THREADS"] = "1"
        command = [sys.executable, "-u", str(Path(__file__).with_name("gpu_steps.py")), "--folder", folder]
        command += ["--device", args.device, "--rounds", str(args.rounds)]
        command += ["--tiny"] * (args.tiny or args.emulate) + ["--emulate"] * args.emulate

        with ThreadPoolExecutor(len(steps)) as pool:
            list(pool.map(lambda step: step.run(command, environment, started + UNTIMED_SHARE * allowed), untimed))
        report()
        # These have the machine to themselves. Each may take twice its share of the time that is left.
        for done, step in enumerate(timed):
            left = started + allowed - time.monotonic()
            step.run(command, environment, time.monotonic() + min(left, 2 * left / (len(timed) - done)))
            report()
    print(f"The report is in {args.report}.")
    sys.exit(any(step.outcome != "passed" for step in steps))


if __name__ == "__main__":
    main()
