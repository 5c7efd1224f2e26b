"""Running transformers, llama.cpp and Fulmen from the oracle scripts."""

import json
import os
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
FULMEN = Path(os.environ.get("FULMEN_BINARY", ROOT / "target/release/fulmen"))
ARCHITECTURES = ("qwen3_5", "gemma4", "llama")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXES = ("Q5_K_M", "Q4_K_M", "IQ3_XXS", "mixed-IQ3_XXS")
# From the model card of H2O-Lightning-4B's GGUF files.
MIXED_TYPES = ("ssm_alpha=q8_0", "ssm_beta=q8_0", "attn_gate=q6_k", "ssm_out=q6_k", "attn_output=q6_k")


def request() -> Any:
    return json.loads((FIXTURES / "request.json").read_text())


def numbers(response: Any) -> list[float]:
    """Returns every probability and confidence in a response, as one flat list."""
    values = []
    for answer in response["answers"].values():
        values += [answer["noul"]] if "noul" in answer else [*answer["probabilities"].values(), answer["confidence"]]
    return values


def load_transformers(folder: Path, dtype: str = "float32", **settings: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_llama = json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    auto = AutoModelForCausalLM if is_llama else AutoModelForImageTextToText
    model, report = auto.from_pretrained(
        folder, dtype=getattr(torch, dtype), attn_implementation="eager", output_loading_info=True, **settings
    )
    assert not any(report.values()), report
    return model.eval()


def label_logits(model: Any, token_ids: list[int], label_ids: list[int]) -> Any:
    import torch

    return model(input_ids=torch.tensor([token_ids], device=model.device), use_cache=False).logits[0, -1, label_ids]


def two_way_logits(model: Any, token_ids: list[int], label_ids: list[int]) -> Any:
    """With the full-attention layers' mask opened. Sliding and recurrent layers stay causal."""
    import torch

    steps = torch.arange(len(token_ids), device=model.device)
    behind = (steps[:, None] - steps)[None, None]
    masks = {"full_attention": torch.zeros_like(behind, dtype=model.dtype), "linear_attention": None}
    if window := getattr(model.config.text_config, "sliding_window", None):
        is_hidden = (behind < 0) | (behind >= window)
        masks["sliding_attention"] = torch.zeros_like(behind, dtype=model.dtype).masked_fill(
            is_hidden, torch.finfo(model.dtype).min
        )
    inputs = {
        "input_ids": torch.tensor([token_ids], device=model.device),
        "position_ids": steps[None],
        "attention_mask": masks,
    }
    return model(**inputs, use_cache=False).logits[0, -1, label_ids]


def convert_with_llama_cpp(
    source: Path, folder: Path, out: Path, precision: str, *flags: str, mmproj: bool = False
) -> None:
    """Runs the converter in llama.cpp's `source` folder, which does not know tiny vocabularies."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion import llama, qwen

    qwen.Qwen3_5TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    llama.LlamaModel.get_vocab_base_pre = lambda *_: "smollm"
    llama.LlamaModel._set_vocab_sentencepiece = llama.LlamaModel._set_vocab_gpt2
    sys.argv = ["convert_hf_to_gguf.py", str(folder), "--outfile", str(out), "--outtype", precision, *flags]
    if mmproj:
        sys.argv.append("--mmproj")
    elif "qwen3_5" in (folder / "config.json").read_text():
        sys.argv.append("--no-mtp")
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def llama_quantize(binaries: Path, source: Path, out: Path, mix: str, importance: Path | None) -> None:
    flags = ["--imatrix", str(importance)] if importance else []
    if mix.startswith("mixed-"):
        flags += [flag for rule in MIXED_TYPES for flag in ("--tensor-type", rule)]
    arguments = [source, out, mix.removeprefix("mixed-"), os.cpu_count()]
    subprocess.run([binaries / "llama-quantize", *flags, *map(str, arguments)], check=True, capture_output=True)


def fulmen(*arguments: object, body: Any = None) -> Any:
    """Runs a command with `--json` and returns what it prints."""
    command = [str(FULMEN), *map(str, arguments), "--json"]
    done = subprocess.run(command, input=json.dumps(body), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def post(url: str, body: Any) -> Any:
    sent = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(sent, timeout=600) as response:
        return json.load(response)


@contextmanager
def server(*command: object) -> Iterator[str]:
    with server_process(*command) as (url, _):
        yield url


@contextmanager
def server_process(*command: object) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Starts Fulmen or llama-server on a free loopback port, and yields its decision route."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = None if os.environ.get("VERBOSE") else subprocess.DEVNULL
    process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
    try:
        for _ in range(12000):
            assert process.poll() is None, f"{command[0]} stopped; set VERBOSE=1 to see why"
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1/systemone", process
    finally:
        process.kill()
        process.wait()


class Gaps:
    """Prints each measured gap beside its limit, and exits non-zero at the end if any was over."""

    def __init__(self) -> None:
        self.failed = False

    def add(self, name: str, got: list[float], want: list[float], limit: float) -> None:
        gaps = [abs(a - b) for a, b in zip(got, want, strict=True)]
        within = all(gap <= limit for gap in gaps)
        self.failed |= not within
        print(f"{name:<64} {max(gaps):.1e} (limit {limit:.1e}) {'ok' if within else 'FAILED'}", flush=True)

    def finish(self) -> None:
        sys.exit(int(self.failed))
