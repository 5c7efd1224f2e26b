"""Time Fulmen and llama-server in turns on a slice of the 4B, in each block type that Fulmen only reads.

usage: race_block_types.py LLAMA_SERVER [--rounds N] [--tiny]

Each request is one question about a new record of 300 tokens. llama-server gets Fulmen's tokens through /completion,
which every build has, without the first tokens that all requests share and that Fulmen has cached. The exit status is 1
if Fulmen is slower in any type. With --tiny the model is too small for its times to mean anything.
"""

import argparse
import os
import sys
import tempfile
import time
from os.path import commonprefix
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFWriter
from peers import FIXTURES, FULMEN, fulmen, post, server
from whole_models import PUBLISHED_SIZES, Requests, write_model

TYPES = ("Q4_0", "Q4_1", "IQ4_XS", "Q3_K", "Q2_K")
RECORD_TOKENS = 300
SLICE = {"vocab_size": 512, "num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
TINY = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
TINY |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def export_slice(scratch: Path, is_tiny: bool) -> Path:
    with patch.dict(PUBLISHED_SIZES["qwen3_5"], SLICE | (TINY if is_tiny else {})):
        write_model("4B", scratch / "slice", is_fp8=False)
    flags = ["--to", "Q8_0", "--out", scratch / "release", "--text-only", "--no-self-check", "--stock"]
    fulmen("export", "--model", scratch / "slice", *flags)
    # llama-server refuses /completion for a file with decision keys.
    return next((scratch / "release").glob("*stock-*.gguf"))


def write_with_type(source: Path, kind: GGMLQuantizationType, out: Path) -> None:
    """Copies a Q8_0 file with every matrix in `kind`.

    The blocks repeat those that llama-quantize made of a fixture's random weights. Quantizing the whole slice would
    take minutes, and neither program's speed depends on the values.
    """
    samples = GGUFReader(FIXTURES / "gguf/block-types.gguf").tensors
    blocks = next(tensor.data for tensor in samples if tensor.tensor_type == kind)
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    reader = GGUFReader(source)
    writer = GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", "general.file_type"):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if tensor.tensor_type == GGMLQuantizationType.Q8_0:
            columns, rows = map(int, tensor.shape)
            data = np.resize(blocks, (rows, columns // block_values * block_bytes))
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def timed(url: str, body: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    response = post(url, body)
    return time.perf_counter() - start, response


def token_ids(response: Any) -> list[int]:
    return list(response["debug"]["q"][0]["token_ids"])


def completion(tokens: list[int]) -> dict[str, Any]:
    # A random model may choose a byte that is no UTF-8, which llama-server fails on, so the bias chooses a letter.
    return {"prompt": tokens, "n_predict": 1, "cache_prompt": False, "logit_bias": [["A", 1000]]}


def race(llama_server: Path, file: Path, round_count: int) -> list[tuple[float, float]]:
    """Returns Fulmen's and llama-server's seconds in each round."""
    threads = len(os.sched_getaffinity(0))
    with (
        server(FULMEN, "serve", "--model", file, "--device", "cpu", "--text-only") as our_url,
        server(llama_server, "-m", file, "-t", threads, "-c", 8192) as their_url,
    ):
        their_url = their_url.replace("/v1/systemone", "/completion")
        requests = Requests(our_url)
        first_prompt = token_ids(post(our_url, requests.with_record(1, "one-way") | {"debug": True}))
        post(their_url, completion(first_prompt[:32]))
        rounds = []
        for _ in range(round_count):
            ours, response = timed(our_url, requests.with_record(RECORD_TOKENS, "one-way") | {"debug": True})
            prompt = token_ids(response)
            new_tokens = prompt[len(commonprefix([first_prompt, prompt])) :]
            theirs, _ = timed(their_url, completion(new_tokens))
            rounds.append((ours, theirs))
        return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    is_slower = False
    with tempfile.TemporaryDirectory() as name:
        source = export_slice(Path(name), arguments.tiny)
        for type_name in TYPES:
            file = Path(name) / f"{type_name}.gguf"
            write_with_type(source, GGMLQuantizationType[type_name], file)
            rounds = race(arguments.llama_server, file, arguments.rounds)
            file.unlink()
            ours, theirs = (median(times) for times in zip(*rounds, strict=True))
            ratios = [their_time / our_time for our_time, their_time in rounds]
            speed_up = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{type_name:<8} {ours:5.2f} s against {theirs:5.2f} s: {speed_up} times as fast", flush=True)
            is_slower |= median(ratios) < 1
    sys.exit(int(is_slower))


if __name__ == "__main__":
    main()
