"""Time the host's side of a forward pass on CUDA, without a GPU.

It serves the 4B or the 31B with zero weights on the emulator, which only counts the launches. What the server then
spends on reading a request is the host's time. A real driver adds its own cost to each launch.
"""

import argparse
import os
import re
import statistics
import tempfile
import urllib.request
from pathlib import Path

from peers import FULMEN, ROOT, post, server
from whole_models import ARCHITECTURE_OF, Requests, write_model, write_short_contract

PROMPT_TOKENS = (650, 125)
UNTIMED_ROUNDS = 3


def reading_seconds(url: str) -> float:
    """The time that the server has spent in forward passes. It leaves out HTTP, tokenizing and the queue."""
    with urllib.request.urlopen(url.replace("/v1/systemone", "/metrics"), timeout=60) as response:
        metrics = response.read().decode()
    found = re.search(r'^fulmen_stage_seconds_sum\{stage="reading"\} (\S+)$', metrics, re.MULTILINE)
    assert found, "/metrics has no time for the stage `reading`"
    return float(found[1])


def time_pass(url: str, requests: Requests, tokens: int, mode: str) -> float:
    """The milliseconds of one request's pass."""
    before = reading_seconds(url)
    usage = post(url, requests.of_length(tokens, mode))["usage"]
    assert usage["input_tokens"] == tokens, usage
    return 1000 * (reading_seconds(url) - before)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("model", choices=ARCHITECTURE_OF)
    cli.add_argument("--fp8", action="store_true", help="with FP8 weights instead of bf16")
    cli.add_argument("--binary", type=Path, default=FULMEN, help="an optimized build with `--features cuda`")
    cli.add_argument("--rounds", type=int, default=50, help="how often each request is timed; default: %(default)s")
    args = cli.parse_args()
    if not args.binary.is_file():
        cli.error(f"{args.binary} does not exist; run `cargo build --release --features cuda`")
    if args.rounds < 2:
        cli.error("a spread needs --rounds of at least 2")

    os.environ["CUDA_EMULATOR_MODE"] = "count"
    # Writing a line for each launch would be timed too.
    os.environ.pop("CUDA_EMULATOR_LOG", None)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / args.model
        write_model(args.model, model, is_fp8=args.fp8, is_sparse=True)
        contract = write_short_contract(args.model, Path(scratch) / "contract.toml")
        command = [ROOT / "tests/cuda_emulator/run.sh", args.binary.resolve(), "serve", "--model", model]
        command += ["--contract", contract, "--device", "cuda", "--text-only", "--context", 4096, "--quiet"]
        with server(*command) as url:
            requests = Requests(url)
            print(f"The {args.model} in {'FP8' if args.fp8 else 'bf16'}, over {args.rounds} requests of one question:")
            for tokens in PROMPT_TOKENS:
                for mode in ("one-way", "two-way"):
                    times = [time_pass(url, requests, tokens, mode) for _ in range(UNTIMED_ROUNDS + args.rounds)]
                    low, median, high = statistics.quantiles(times[UNTIMED_ROUNDS:], n=4)
                    print(f"{tokens} tokens, {mode}: median {median:.2f} ms, quartiles {low:.2f} to {high:.2f} ms")


if __name__ == "__main__":
    main()
