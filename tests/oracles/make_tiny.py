"""Write a tiny random-weight checkpoint in the layout of the published one.

    make_tiny.py {qwen3_5,gemma4,llama} SEED OUT [--wide] [--dtype float32|bfloat16]

OUT receives config.json (published key names), model.safetensors, a small tokenizer and, for
the two vision models, the image processor settings. transformers is asked only for tensor names
and shapes; every value comes from numpy, keyed by the seed and the tensor's name.

No tensor keeps a neutral default (0 or 1), because a neutral value hides the bug that skips or
misapplies it. --wide makes every text matrix row a multiple of 256, as K-quants require.
"""

import argparse
import json
import os
import string
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Json = dict[str, Any]

VOCAB = 512
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_SPECIAL_TOKENS = CHATML + ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_SPECIAL_TOKENS = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<mask>",
    "<|turn>",
    "<turn|>",
    "<|channel>",
    "<channel|>",
    "<|image>",
    "<|image|>",
    "<image|>",
    "<|audio>",
    "<|audio|>",
    "<audio|>",
    "<|video|>",
]


def merge_rules(space: str) -> list[tuple[str, str]]:
    """Returns a few BPE merges. They make ' A' to ' Z' single tokens, which option labels must be."""
    return [(space, c) for c in string.ascii_uppercase] + [
        (space, "t"),
        ("h", "e"),
        (space + "t", "he"),
        ("i", "n"),
        ("e", "r"),
        ("o", "n"),
    ]


def byte_level_tokenizer(arch: str) -> tuple[Tokenizer, Json]:
    """Returns a byte-level BPE tokenizer for Qwen or Llama, and its entries for tokenizer_config.json."""
    merges = merge_rules("\u0120")
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges))
    tokenizer.decoder = decoders.ByteLevel()
    if arch == "qwen3_5":
        tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated")
    else:
        split = pre_tokenizers.Digits(individual_digits=True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=arch == "llama")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.add_special_tokens(QWEN_SPECIAL_TOKENS if arch == "qwen3_5" else CHATML)
    if arch == "qwen3_5":
        tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ("<think>", "</think>")])
    return tokenizer, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}


def gemma_tokenizer() -> tuple[Tokenizer, Json]:
    """Returns a BPE tokenizer with byte fallback like Gemma's, and its entries for tokenizer_config.json."""
    merges = merge_rules("\u2581")
    pieces = GEMMA_SPECIAL_TOKENS + [f"<0x{b:02X}>" for b in range(256)] + ["\n", "\u2581"]
    pieces += [chr(c) for c in range(33, 127)] + [a + b for a, b in merges]
    pieces += [f"<unused{i}>" for i in range(VOCAB - len(pieces))]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(GEMMA_SPECIAL_TOKENS)
    token_roles = {f"{n}_token": f"<{n}>" for n in ("pad", "eos", "bos", "unk", "mask")}
    # llama.cpp's converter marks as control tokens only those named in tokenizer_config.json.
    return tokenizer, {**token_roles, "extra_special_tokens": GEMMA_SPECIAL_TOKENS[5:]}


def qwen_config(token_id: Callable[[str], int], wide: bool) -> Json:
    # There are three value heads to each of two key heads. With two to each, GGUF's reordering of the heads would be
    # its own inverse, and a test could not tell its two directions apart.
    hidden = 256 if wide else 64
    head_dim = 64
    linear_head_dim = 128 if wide else 16
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "image_token_id": token_id("<|image_pad|>"),
        "video_token_id": token_id("<|video_pad|>"),
        "vision_start_token_id": token_id("<|vision_start|>"),
        "vision_end_token_id": token_id("<|vision_end|>"),
        "text_config": {
            "model_type": "qwen3_5_text",
            "vocab_size": VOCAB,
            "hidden_size": hidden,
            "intermediate_size": 512 if wide else 96,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            # llama.cpp skips work in the last layer, so there are two full-attention layers.
            "num_hidden_layers": 8,
            "full_attention_interval": 4,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
            "num_attention_heads": 8 if wide else 4,
            "num_key_value_heads": 2,
            "head_dim": head_dim,
            "attention_bias": False,
            "attn_output_gate": True,
            "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": linear_head_dim,
            "linear_value_head_dim": linear_head_dim,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
            "eos_token_id": token_id("<|endoftext|>"),
            # The RoPE base is small, so that every pair of dimensions rotates noticeably within a short prompt.
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [3, 3, 2],
            },
        },
        "vision_config": {
            "model_type": "qwen3_5",
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "in_channels": 3,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 36,
            "out_hidden_size": hidden,
            "deepstack_visual_indexes": [],
        },
    }


def gemma_config(token_id: Callable[[str], int], wide: bool) -> Json:
    # Gemma scales its embeddings by sqrt(hidden). The root of 96 is not exact in bfloat16, so rounding shows.
    hidden = 256 if wide else 96
    head_dim = 64 if wide else 16
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        "audio_config": None,
        "eos_token_id": [token_id("<eos>"), token_id("<turn|>")],
        "boi_token_id": token_id("<|image>"),
        "eoi_token_id": token_id("<image|>"),
        "image_token_id": token_id("<|image|>"),
        "video_token_id": token_id("<|video|>"),
        "boa_token_id": token_id("<|audio>"),
        "eoa_token_index": token_id("<audio|>"),
        "audio_token_id": token_id("<|audio|>"),
        "text_config": {
            "model_type": "gemma4_text",
            "vocab_size": VOCAB,
            "hidden_size": hidden,
            "intermediate_size": 512 if wide else 128,
            "hidden_activation": "gelu_pytorch_tanh",
            # There are two full-attention layers. If only the last layer had full attention, bidirectional
            # attention would not change the last token's logits.
            "num_hidden_layers": 6,
            "layer_types": (["sliding_attention"] * 2 + ["full_attention"]) * 2,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "num_global_key_value_heads": 2,
            "head_dim": head_dim,
            "global_head_dim": 2 * head_dim,
            "attention_k_eq_v": True,
            "attention_bias": False,
            "sliding_window": 24,
            "rms_norm_eps": 1e-6,
            "final_logit_softcapping": 5.0,  # low enough to bend logits of this size
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": VOCAB,
            "num_kv_shared_layers": 0,
            "enable_moe_block": False,
            "use_double_wide_mlp": False,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "eos_token_id": 1,
            "bos_token_id": 2,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
        "vision_config": {
            "model_type": "gemma4_vision",
            "num_hidden_layers": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "hidden_activation": "gelu_pytorch_tanh",
            "patch_size": 16,
            "pooling_kernel_size": 3,
            "position_embedding_size": 256,
            "rms_norm_eps": 1e-6,
            "standardize": True,
            "use_clipped_linears": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        },
    }


def llama_config(token_id: Callable[[str], int], wide: bool) -> Json:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": 256 if wide else 64,
        "intermediate_size": 512 if wide else 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 100.0,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": token_id("<|im_start|>"),
        "eos_token_id": token_id("<|im_end|>"),
    }


CONFIGS = {"qwen3_5": qwen_config, "gemma4": gemma_config, "llama": llama_config}
# The file name and the contents of each vision model's image processor settings.
IMAGE_SETTINGS = {
    "qwen3_5": (
        "preprocessor_config.json",
        {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "processor_class": "Qwen3VLProcessor",
            "size": {"shortest_edge": 4096, "longest_edge": 65536},
            "patch_size": 16,
            "merge_size": 2,
            "temporal_patch_size": 2,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    ),
    "gemma4": (
        "processor_config.json",
        {
            "processor_class": "Gemma4Processor",
            "image_processor": {
                "image_processor_type": "Gemma4ImageProcessor",
                "max_soft_tokens": 70,
                "patch_size": 16,
                "pooling_kernel_size": 3,
                "resample": 3,
                "do_normalize": False,
                "do_rescale": True,
                "rescale_factor": 1 / 255,
                "image_mean": [0.0] * 3,
                "image_std": [1.0] * 3,
            },
        },
    ),
}


def draw(arch: str, seed: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Draws one tensor's random values, from a distribution that suits the tensor's role."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name.endswith("A_log"):  # slow decay, so that the state survives a 64-token chunk
        return np.log(rng.uniform(0.01, 0.5, shape))
    if name.endswith("dt_bias"):
        return rng.uniform(-3.0, 0.0, shape)
    if name.endswith(("layer_scalar", "std_scale")):
        return rng.uniform(0.5, 1.3, shape)
    if name.endswith("std_bias"):
        return rng.normal(0.0, 3.0, shape)
    if name.endswith("bias"):
        return rng.normal(0.0, 0.2, shape)
    if len(shape) == 1:
        gain = rng.uniform(0.5, 1.5, shape)
        if arch == "qwen3_5" and "language_model" in name and "linear_attn" not in name:
            return gain - 1.0  # stored as an offset from one
        if arch == "gemma4" and name.endswith(("q_norm.weight", "k_norm.weight")):
            return gain * shape[0] ** -0.2  # scores are unscaled; keep the softmax from saturating
        return gain
    if "pos_embed" in name or "position_embedding" in name:
        return rng.normal(0.0, 0.5, shape)
    spread = 2.0 if "embed_tokens" in name or "lm_head" in name else 1.0
    return rng.normal(0.0, spread / np.sqrt(np.prod(shape[1:])), shape)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def make_tiny(
    arch: str, seed: int, out: Path, wide: bool = False, dtype: str = "float32", sizes: Json | None = None
) -> int:
    """Writes the checkpoint to `out`, and returns its number of parameters.

    `sizes` overrides keys in sections of the config, as in `{"vision_config": {"depth": 24}}`.
    """
    out.mkdir(parents=True, exist_ok=True)
    tokenizer, token_roles = gemma_tokenizer() if arch == "gemma4" else byte_level_tokenizer(arch)
    tokenizer.save(str(out / "tokenizer.json"))
    write_json(out / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **token_roles})
    default_config = CONFIGS[arch](tokenizer.token_to_id, wide) | {"dtype": dtype}
    write_json(
        out / "config.json",
        default_config | {part: default_config[part] | keys for part, keys in (sizes or {}).items()},
    )
    if arch in IMAGE_SETTINGS:
        write_json(out / IMAGE_SETTINGS[arch][0], IMAGE_SETTINGS[arch][1])

    config = AutoConfig.from_pretrained(out)
    with torch.device("meta"):
        auto = AutoModelForCausalLM if arch == "llama" else AutoModelForImageTextToText
        shapes = {k: tuple(v.shape) for k, v in auto.from_config(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]

    def tensor(name: str) -> torch.Tensor:
        # Values pass through bfloat16, so both dtypes hold exactly the same model.
        return torch.from_numpy(draw(arch, seed, name, shapes[name])).bfloat16().to(getattr(torch, dtype))

    # At the real widths there are billions of values, and numpy releases the GIL while it draws them.
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        tensors = dict(zip(shapes, pool.map(tensor, shapes), strict=True))
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    return sum(t.numel() for t in tensors.values())


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("arch", choices=CONFIGS)
    cli.add_argument("seed", type=int)
    cli.add_argument("out", type=Path)
    cli.add_argument("--wide", action="store_true")
    cli.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = cli.parse_args()
    count = make_tiny(args.arch, args.seed, args.out, args.wide, args.dtype)
    print(f"{args.out}: {args.arch}, {count} parameters")
