"""Write tests/fixtures/codecs/, the reference results for Fulmen's quantizers.

They come from ggml, gguf-py, llama-quantize and PyTorch.

usage: make_codecs.py LLAMA_CPP_BIN
"""

import ctypes
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from check_llama_quantize import ROWS, export, tensors
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from make_tiny import make_tiny
from peers import ARCHITECTURES, FIXTURES, MIXES, llama_quantize
from safetensors.numpy import save_file

OUT = FIXTURES / "codecs"
TYPES = ["Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "IQ4_NL", "IQ3_S", "IQ3_XXS", "IQ2_S"]
TYPES += ["Q4_1", "Q4_0", "IQ4_XS", "Q3_K", "Q2_K"]


def ggml_error(ggml: ctypes.CDLL, kind: GGMLQuantizationType, values: Any, importance: Any) -> float:
    """Quantizes a matrix with ggml and returns the squared error, weighted by `importance` if it is given."""
    rows, columns = values.shape
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    packed = np.zeros((rows, columns // block_values * block_bytes), np.uint8)
    source_pointer, target_pointer, importance_pointer = (
        ctypes.c_void_p(None if array is None else array.ctypes.data) for array in (values, packed, importance)
    )
    ggml.ggml_quantize_chunk(
        int(kind), source_pointer, target_pointer, *map(ctypes.c_int64, (0, rows, columns)), importance_pointer
    )
    return float(np.sum((dequantize(packed, kind) - values) ** 2 * (1 if importance is None else importance)))


def decoded_hash(kind: GGMLQuantizationType) -> str:
    """Returns the SHA-256 of the values that gguf-py decodes from 512 blocks of pseudo-random bytes.

    That many blocks reach every codebook entry. NaNs, infinities and negative zeros are hashed as zero.
    """
    digests = (hashlib.sha256(str(index).encode()).digest() for index in range(16 * GGML_QUANT_SIZES[kind][1]))
    with np.errstate(invalid="ignore"):
        values = dequantize(np.frombuffer(b"".join(digests), np.uint8), kind)
    return hashlib.sha256((np.nan_to_num(values, nan=0, posinf=0, neginf=0) + 0).astype("<f4").tobytes()).hexdigest()


def write_numbers(binaries: Path) -> None:
    """Writes a random matrix with ggml's errors on it, and PyTorch's FP8 codes for the hardest inputs."""
    random = np.random.default_rng(3)
    values = (0.02 * np.concatenate([random.normal(size=(12, 1024)), random.standard_t(4, (4, 1024))])).astype("f4")
    importance = np.exp(random.normal(size=1024)).astype("f4")
    # The FP8 inputs are every representable value, the midpoints between them, and the midpoints' neighbours.
    decoded = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (decoded[:126] + decoded[1:127]) / 2
    near_ties = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([1e-40, 460.0])])
    inputs = torch.cat([decoded, near_ties, -near_ties])
    codes = inputs.to(torch.float8_e4m3fn).view(torch.uint8).float()
    arrays = {"values": values, "importance": importance, "fp8_inputs": inputs.numpy(), "fp8_codes": codes.numpy()}
    save_file(arrays, OUT / "numbers.safetensors")

    ggml = ctypes.CDLL(str(binaries / "libggml-base.so"))
    results = {}
    for kind in (GGMLQuantizationType[name] for name in TYPES):
        errors = [ggml_error(ggml, kind, values, weights) for weights in (None, importance)]
        results[kind.name] = {"decoded_sha256": decoded_hash(kind), "errors": errors}
    (OUT / "ggml.json").write_text(json.dumps(results, indent=1) + "\n")


def write_types(binaries: Path) -> None:
    """Writes the type that llama-quantize gives each matrix in each mix, in the order of the tensor names.

    The narrow models have rows that do not fit a K-quant block, so they show the fallback types.
    """
    models: dict[str, Any] = {}
    for architecture in ARCHITECTURES:
        for wide in (True, False):
            with tempfile.TemporaryDirectory() as name:
                scratch = Path(name)
                folder = Path(name) / "model"
                make_tiny(architecture, 1, folder, wide)
                source = export(folder, "F32", scratch / "source")
                theirs = scratch / "theirs.gguf"
                importance = export(folder, "Q4_K_M", scratch / "ours", "--data", ROWS).with_name("imatrix.gguf")
                types = {}
                for mix in MIXES:
                    llama_quantize(binaries, source, theirs, mix, importance)
                    names = (tensor.tensor_type.name for _, tensor in sorted(tensors(theirs).items()))
                    types[mix] = " ".join(name for name in names if name != "F32")
                models[architecture + "-wide" * wide] = types
                if wide:
                    (OUT / f"{architecture}-wide.config.json").write_text((folder / "config.json").read_text())
    (OUT / "types.json").write_text(json.dumps(models, indent=1) + "\n")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    write_numbers(Path(sys.argv[1]))
    write_types(Path(sys.argv[1]))
