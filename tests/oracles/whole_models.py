"""Write checkpoints with the published sizes of the 4B and the 31B, for timing. Only the standard library is needed.

A checkpoint has the text model and the tiny model's tokenizer, and no vision tower, so it needs `--text-only`.
"""

import json
import math
import random
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from peers import FIXTURES, ROOT, post

Shapes = dict[str, tuple[int, ...]]

ARCHITECTURE_OF = {"4B": "qwen3_5", "31B": "gemma4"}
PUBLISHED_SIZES: dict[str, dict[str, Any]] = {
    "qwen3_5": {
        "vocab_size": 248_320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262_144,
    },
    "gemma4": {
        "vocab_size": 262_144,
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_hidden_layers": 60,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    },
}
# Random values repeat with this period. It is a prime, so a matrix's rows differ from each other.
PERIOD = 1_000_003
WEIGHT_DEVIATION = 0.02
# This many values of the embedding table are random, which covers the tiny tokenizer's rows. The rest take no disk.
EMBEDDING_VALUES = 1 << 22
# The scale that gives the FP8 codes below about the same deviation as the other weights.
FP8_SCALE = 2**-11


def qwen_layer(text: dict[str, Any], layer_type: str) -> Shapes:
    hidden = text["hidden_size"]
    if layer_type == "full_attention":
        # `q_proj` also computes the output gate.
        shapes = attention_shapes(text, text["head_dim"], text["num_key_value_heads"])
        return shapes | {"self_attn.q_proj.weight": (2 * text["num_attention_heads"] * text["head_dim"], hidden)}
    heads = text["linear_num_value_heads"]
    value_width = heads * text["linear_value_head_dim"]
    qkv_width = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + value_width
    return {
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.conv1d.weight": (qkv_width, 1, text["linear_conv_kernel_dim"]),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.in_proj_qkv.weight": (qkv_width, hidden),
        "linear_attn.in_proj_z.weight": (value_width, hidden),
        "linear_attn.norm.weight": (text["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, value_width),
    }


def gemma_layer(text: dict[str, Any], layer_type: str) -> Shapes:
    if layer_type == "full_attention":
        shapes = attention_shapes(text, text["global_head_dim"], text["num_global_key_value_heads"])
        # These layers take their values from `k_proj`.
        del shapes["self_attn.v_proj.weight"]
    else:
        shapes = attention_shapes(text, text["head_dim"], text["num_key_value_heads"])
    return shapes | {
        "layer_scalar": (1,),
        "pre_feedforward_layernorm.weight": (text["hidden_size"],),
        "post_feedforward_layernorm.weight": (text["hidden_size"],),
    }


def attention_shapes(text: dict[str, Any], head_dim: int, kv_heads: int) -> Shapes:
    hidden = text["hidden_size"]
    query_width = text["num_attention_heads"] * head_dim
    return {
        "self_attn.q_proj.weight": (query_width, hidden),
        "self_attn.k_proj.weight": (kv_heads * head_dim, hidden),
        "self_attn.v_proj.weight": (kv_heads * head_dim, hidden),
        "self_attn.o_proj.weight": (hidden, query_width),
        "self_attn.q_norm.weight": (head_dim,),
        "self_attn.k_norm.weight": (head_dim,),
    }


def text_shapes(architecture: str, text: dict[str, Any]) -> Shapes:
    hidden = text["hidden_size"]
    intermediate = text["intermediate_size"]
    in_every_layer: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (intermediate, hidden),
        "mlp.up_proj.weight": (intermediate, hidden),
        "mlp.down_proj.weight": (hidden, intermediate),
    }
    layer_shapes = qwen_layer if architecture == "qwen3_5" else gemma_layer
    shapes: Shapes = {"embed_tokens.weight": (text["vocab_size"], hidden), "norm.weight": (hidden,)}
    for index, layer_type in enumerate(text["layer_types"]):
        layer = in_every_layer | layer_shapes(text, layer_type)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"model.language_model.{name}": shape for name, shape in shapes.items()}


@dataclass
class StoredTensor:
    """A tensor whose bytes repeat `pattern` for `written_bytes`, and are zero after that."""

    dtype: str
    shape: tuple[int, ...]
    pattern: bytes
    written_bytes: int | None = None

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype == "BF16" else 1)

    def write(self, file: BinaryIO) -> None:
        left = min(self.byte_count, self.written_bytes or self.byte_count)
        while left:
            left -= file.write(memoryview(self.pattern)[:left])


def bfloat16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def tensors_of(shapes: Shapes, is_fp8: bool) -> dict[str, StoredTensor]:
    generator = random.Random(0)
    weights = b"".join(bfloat16(generator.gauss(0, WEIGHT_DEVIATION)) for _ in range(PERIOD))
    # These are the codes from 4 to 120, with either sign.
    codes = bytes(generator.choices([sign | code for sign in (0, 0x80) for code in range(0x48, 0x70)], k=PERIOD))
    tensors = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            tensors[name] = StoredTensor("BF16", shape, bfloat16(0.5) * shape[0])
        elif "embed_tokens" in name:
            tensors[name] = StoredTensor("BF16", shape, weights, written_bytes=2 * EMBEDDING_VALUES)
        elif is_fp8 and name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            tensors[name] = StoredTensor("F8_E4M3", shape, codes)
            tensors[f"{name}_scale"] = StoredTensor("BF16", (shape[0], 1), bfloat16(FP8_SCALE) * shape[0])
        else:
            tensors[name] = StoredTensor("BF16", shape, weights)
    return tensors


def write_safetensors(path: Path, tensors: dict[str, StoredTensor], is_sparse: bool) -> None:
    entries = {}
    starts = {}
    end = 0
    for name, tensor in tensors.items():
        starts[name] = end
        end += tensor.byte_count
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [starts[name], end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        data_start = file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(data_start + end)
        if not is_sparse:
            for name, tensor in tensors.items():
                file.seek(data_start + starts[name])
                tensor.write(file)


def write_model(name: str, folder: Path, *, is_fp8: bool, is_sparse: bool = False, is_tiny: bool = False) -> None:
    """Writes the `4B` or the `31B` with random weights.

    With `is_sparse` the weights are zero, and take no room on disk. With `is_tiny` the sizes are the tiny model's.
    """
    architecture = ARCHITECTURE_OF[name]
    folder.mkdir()
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / architecture / file, folder)
    config = json.loads((FIXTURES / architecture / "config.json").read_text()) | {"dtype": "bfloat16"}
    if not is_tiny:
        config["text_config"] |= PUBLISHED_SIZES[architecture]
        if architecture == "qwen3_5":
            config["text_config"]["rope_parameters"]["mrope_section"] = [11, 11, 10]
    (folder / "config.json").write_text(json.dumps(config))
    shapes = text_shapes(architecture, config["text_config"])
    write_safetensors(folder / "model.safetensors", tensors_of(shapes, is_fp8), is_sparse)


def write_short_contract(name: str, path: Path) -> Path:
    """The model's contract, with a token for each word of its system prompt and its closing line.

    The tiny tokenizers give about one token for a character, so the real contract has no prompt of 125 tokens.
    """

    def shorten(line: re.Match[str]) -> str:
        return f'{line[1]} = "{"#" * len(line[2].split())}"'

    contract = (ROOT / f"configs/contracts/h2o-lightning-{name.lower()}.toml").read_text()
    path.write_text(re.sub(r'^(system|closing) = "(.*)"$', shorten, contract, flags=re.MULTILINE))
    return path


class Requests:
    """Makes requests with one question, whose records are all new to the server at `url`."""

    def __init__(self, url: str) -> None:
        self.generator = random.Random(0)
        self.frame_tokens = post(url, self.with_record(1, "one-way"))["usage"]["input_tokens"] - 1

    def with_record(self, record_tokens: int, mode: str) -> dict[str, Any]:
        # Each digit is one token.
        record = "".join(self.generator.choices("0123456789", k=record_tokens))
        question = {"instructions": "?", "criteria": {"a": None, "b": None}}
        return {"state": record, "questions": {"q": question}, "attention_mode": mode}

    def of_length(self, tokens: int, mode: str) -> dict[str, Any]:
        """A request whose whole prompt has this many tokens."""
        assert tokens > self.frame_tokens, f"a prompt has over {self.frame_tokens} tokens"
        return self.with_record(tokens - self.frame_tokens, mode)
