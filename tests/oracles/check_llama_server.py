"""Serve Fulmen's GGUF files with llama-server, and load llama.cpp's own with Fulmen.

usage: check_llama_server.py LLAMA_CPP_SOURCE LLAMA_SERVER
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from make_tiny import make_tiny
from peers import ARCHITECTURES, FIXTURES, SMOLLM, Gaps, convert_with_llama_cpp, fulmen, numbers, post, request, server

# These flags keep llama-server in f32: an f32 KV cache and no flash attention, with one slot of 4,096 tokens.
EXACT_FLAGS = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "4096", "-np", "1")


def portable_request() -> Any:
    """Returns the test request without the parts that llama-server would turn into a different prompt."""
    # llama-server rounds integers of more than 64 bits, and does not normalize text to NFC.
    body = request()
    body["state"]["account"] = 2**64 - 1
    body["state"]["note"] = body["state"]["note"].replace("e\u0301", "é")
    return body


def logits(model: Path) -> list[float]:
    """Returns Fulmen's label logits for every question of the test request."""
    reads = fulmen("decide", "--model", model, "-", body=request() | {"debug": True})["debug"]
    return [logit for [read] in reads.values() for logit in read["logits"]]


def check_served(gaps: Gaps, name: str, model: Path | str, llama_server: str, scratch: Path) -> None:
    """Exports a calibrated F32 file, and compares llama-server's answers from it with Fulmen's."""
    calibration = scratch / "calibration.json"
    release = scratch / "release"
    fulmen("calibrate", "--reads", FIXTURES / "reads.jsonl", "--out", calibration)
    manifest = fulmen("export", "--model", model, "--calibration", calibration, "--to", "F32", "--out", release)
    file = release / manifest["artifacts"][0]["path"]
    body = portable_request()
    ours = fulmen("decide", "--model", file, "--as-llama-server", "-", body=body | {"debug": True})
    with server(llama_server, "-m", file, *EXACT_FLAGS) as url:
        theirs = post(url, body)
    assert theirs["usage"]["input_tokens"] == sum(len(read["token_ids"]) for [read] in ours["debug"].values())
    gaps.add(
        f"{name}: our F32 file in llama-server", numbers(theirs), numbers(ours), 5e-3 if name == "gemma4" else 2e-3
    )


def main() -> None:
    source = Path(sys.argv[1])
    llama_server = sys.argv[2]
    gaps = Gaps()
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "model"
            converted = Path(scratch) / "converted.gguf"
            make_tiny(architecture, 11, folder)
            check_served(gaps, architecture, folder, llama_server, Path(scratch))
            for precision in ("f32", "bf16"):
                convert_with_llama_cpp(source, folder, converted, precision)
                gaps.add(f"{architecture}: their {precision} file in Fulmen", logits(converted), logits(folder), 1e-3)
    with tempfile.TemporaryDirectory() as scratch:
        check_served(gaps, "SmolLM2-135M-Instruct", SMOLLM, llama_server, Path(scratch))
    gaps.finish()


if __name__ == "__main__":
    main()
