"""Write tests/fixtures/gguf/, which holds kinds of GGUF file that llama.cpp writes and Fulmen only reads.

usage: make_gguf_files.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from make_tiny import CONFIGS, llama_config, make_tiny
from peers import ARCHITECTURES, FIXTURES, convert_with_llama_cpp, label_logits
from transformers import AutoModelForCausalLM

OUT = FIXTURES / "gguf"
BLOCK_TYPES_FILE = "block-types.gguf"
ONE_SMALL_LAYER = {"num_hidden_layers": 1, "intermediate_size": 256, "tie_word_embeddings": True}
# The other matrices, and the embedding, are in Q2_K.
TENSOR_TYPES = ("attn_k=q4_1", "attn_v=q4_0", "attn_output=iq4_xs", "ffn_down=q3_k")


def fused_hashes(source: Path, architecture: str, scratch: Path) -> dict[str, str]:
    """Returns the SHA-256 of each `attn_qkv` tensor that the converter writes with `--fuse-qkv`."""
    file = scratch / f"{architecture}-fused.gguf"
    convert_with_llama_cpp(source, FIXTURES / architecture, file, "q8_0", "--fuse-qkv")
    # The converter needs its own version of this package, so that one must be imported first.
    from gguf import GGUFReader

    fused = [tensor for tensor in GGUFReader(file).tensors if tensor.name.endswith(".attn_qkv.weight")]
    return {tensor.name: hashlib.sha256(tensor.data.tobytes()).hexdigest() for tensor in fused}


def write_block_types(source: Path, binaries: Path, scratch: Path) -> None:
    """Writes a Llama with the tiny tokenizer, whose matrices llama-quantize has put into five block types."""
    with patch.dict(CONFIGS, llama=lambda token_id, wide: llama_config(token_id, wide) | ONE_SMALL_LAYER):
        make_tiny("llama", 1, scratch / "block-types", wide=True)
    convert_with_llama_cpp(source, scratch / "block-types", scratch / "f32.gguf", "f32")
    flags = ["--token-embedding-type", "q2_k", *(flag for rule in TENSOR_TYPES for flag in ("--tensor-type", rule))]
    files = [scratch / "f32.gguf", OUT / BLOCK_TYPES_FILE]
    subprocess.run([binaries / "llama-quantize", *flags, *files, "Q2_K"], check=True, capture_output=True)


def block_types_logits(dtype: str = "float32") -> list[float]:
    """Returns the label logits of the fixture request. transformers dequantizes the file with gguf-py."""
    model = AutoModelForCausalLM.from_pretrained(OUT, gguf_file=BLOCK_TYPES_FILE, dtype=dtype).eval()
    prompts = json.loads((FIXTURES / "llama/reference.json").read_text())["questions"].values()
    return torch.cat([label_logits(model, prompt["token_ids"], prompt["label_ids"]) for prompt in prompts]).tolist()


def write_parts(binaries: Path) -> None:
    """Splits the tiny Llama's file into a first part without tensors, and two more."""
    (OUT / "parts").mkdir()
    flags = ["--split-max-tensors", "16", "--no-tensor-first-split"]
    files = [FIXTURES / "llama-llama-cpp-Q8_0.gguf", OUT / "parts/llama"]
    subprocess.run([binaries / "llama-gguf-split", *flags, *files], check=True, capture_output=True)


def main() -> None:
    torch.set_grad_enabled(False)
    source, binaries = map(Path, sys.argv[1:])
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    with tempfile.TemporaryDirectory() as name:
        fused = {architecture: fused_hashes(source, architecture, Path(name)) for architecture in ARCHITECTURES}
        write_block_types(source, binaries, Path(name))
    write_parts(binaries)
    reference = {"fused_sha256": fused, "block_types_logits": block_types_logits()}
    (OUT / "reference.json").write_text(json.dumps(reference, indent=1) + "\n")


if __name__ == "__main__":
    main()
