"""Time `fulmen export` and llama-quantize alternately on one BF16 GGUF file, on all cores.

usage: race_llama_quantize.py LLAMA_CPP_BIN BF16_FILE IMATRIX

Fulmen's time includes hashing both files and flushing its output to the disk, which llama-quantize does not do.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from peers import MIXES, fulmen, llama_quantize


def main() -> None:
    binaries, source, importance = map(Path, sys.argv[1:])
    for mix in ("Q8_0", *MIXES):
        # Each mix runs without and with the importance matrix, except that IQ3 needs one and Q8_0 uses none.
        for imatrix in (None,) * ("IQ3" not in mix) + (importance,) * (mix != "Q8_0"):
            rounds = []
            for _ in range(1 if imatrix else 3):
                with tempfile.TemporaryDirectory() as scratch:
                    flags = ["--out", scratch, "--no-self-check", *(["--imatrix", imatrix] if imatrix else [])]
                    start = time.perf_counter()
                    fulmen("export", "--model", source, "--to", mix, *flags)
                    middle = time.perf_counter()
                    llama_quantize(binaries, source, Path(scratch) / "theirs.gguf", mix, imatrix)
                    rounds.append((middle - start, time.perf_counter() - middle))
            ours, theirs = (median(times) for times in zip(*rounds, strict=True))
            name = mix + (" with importance" if imatrix else "")
            print(f"{name:<32} {ours:6.1f} s against {theirs:6.1f} s: {theirs / ours:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
