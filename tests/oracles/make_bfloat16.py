"""Write tests/fixtures/bfloat16.json, which holds how far PyTorch in bf16 is from PyTorch in f32.

The CUDA tests accept twice these errors from `--device cuda`. For logits, an error is the largest difference. For
gradients, it is the relative error in the L2 norm, over the parameters that differ only in their layer.
"""

import json
import re
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from shutil import copytree
from typing import Any

import torch
from make_gguf_files import block_types_logits
from make_sightings import QUESTIONS, ReferenceModel
from make_training import loss_of, short_name
from peers import ARCHITECTURES, FIXTURES, ROOT, label_logits, load_transformers, request, two_way_logits
from peft import PeftModel
from PIL import Image
from prompts import render
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

DTYPES = ("float32", "bfloat16")
# These match `large_heads_model` in the CUDA tests.
LARGE_HEADS: dict[str, dict[str, Any]] = {
    "qwen3_5": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "full_attention_interval": 2,
        "num_attention_heads": 4,
        "head_dim": 256,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "gemma4": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 70,
    },
}


def reads_of(architecture: str) -> dict[str, Any]:
    """The function that gives a prompt's label logits, for each of the architecture's attention modes."""
    return {"causal": label_logits} | ({} if architecture == "llama" else {"bidirectional": two_way_logits})


def load(folder: Path, dtype: str, method: str = "full") -> Any:
    model = load_transformers(folder, dtype)
    return model if method == "full" else PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)


def logit_error(logits_in: Callable[[str], list[float]]) -> float:
    exact, rounded = map(logits_in, DTYPES)
    return max(abs(a - b) for a, b in zip(exact, rounded, strict=True))


@torch.no_grad()
def text_error(folder: Path, body: Any, read: Any = label_logits, method: str = "full") -> float:
    def logits_in(dtype: str) -> list[float]:
        model = load(folder, dtype, method)
        prompts = render(folder, body).values()
        return [logit for prompt in prompts for logit in read(model, prompt.token_ids, prompt.label_ids).tolist()]

    return logit_error(logits_in)


@torch.no_grad()
def image_error(architecture: str, is_two_way: bool) -> float:
    reference = ReferenceModel(architecture)
    image = Image.open(FIXTURES / "images/wide.png")

    def logits_in(dtype: str) -> list[float]:
        reference.model = load(reference.folder, dtype)
        reads = reference.read({"photo": "[image 1]"}, QUESTIONS, [image], 70, is_two_way)
        return [logit for read in reads.values() for logit in read["logits"]]

    return logit_error(logits_in)


def sized_request(tokens: int, question_count: int) -> Any:
    """The tests' `sized_request`, with the seed 0."""
    criteria = {"a": None, "b": None}
    questions = {f"q{index}": {"instructions": "~" * index, "criteria": criteria} for index in range(question_count)}
    return {"state": "0" + "#" * tokens, "questions": questions}


def wide_model(architecture: str, text_sizes: dict[str, Any], dtype: Any, scratch: Path) -> Path:
    """A model like the tests' `well_conditioned_model`: the same config, and weights from the same distributions."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    copytree(FIXTURES / architecture, folder, dirs_exist_ok=True)
    config = json.loads((FIXTURES / f"codecs/{architecture}-wide.config.json").read_text())
    config.get("text_config", config).update(text_sizes)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(1)
    auto = AutoModelForCausalLM if architecture == "llama" else AutoModelForImageTextToText
    model = auto.from_config(AutoConfig.from_pretrained(folder))
    for name, tensor in model.state_dict().items():
        bound = (1.5 / tensor.shape[-1]) ** 0.5
        tensor.uniform_(*((0.3, 0.9) if tensor.dim() == 1 else (-bound, bound)))
        if architecture == "gemma4" and "q_norm" in name:
            tensor /= 4
    model.to(dtype).save_pretrained(folder)
    return folder


def gradient_errors(folder: Path, method: str, read: Any) -> dict[str, float]:
    def gradients_in(dtype: str) -> dict[str, Any]:
        model = load(folder, dtype, method)
        loss_of(model, render(folder, request()), lambda *prompt: read(*prompt).float()).backward()
        by_kind = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                by_kind[re.sub(r"^layers\.\d+\.", "", short_name(name))].append(parameter.grad.flatten().float())
        return {kind: torch.cat(parts) for kind, parts in by_kind.items()}

    exact, rounded = map(gradients_in, DTYPES)
    return {kind: float((rounded[kind] - want).norm() / want.norm()) for kind, want in exact.items()}


@torch.no_grad()
def near_ties(architecture: str, margin: float) -> dict[str, list[list[int]]]:
    """For each token of the analyses in sightings.json, the tokens whose f32 logits are within `margin` of its own."""
    reference = ReferenceModel(architecture)
    wording = tomllib.loads((ROOT / "configs/contracts/h2o-lightning-4b.toml").read_text())["reasoning"]
    analyses = json.loads((reference.folder / "sightings.json").read_text())["reasoned"]
    before, after = reference.chat(reference.system, "\0").split("\0")
    ties = {}
    body = {"state": "The parcel is a green block.", "questions": QUESTIONS}
    for name, first in render(reference.folder, body).items():
        turn = first.prompt.removeprefix(before).split(after)[0]
        prompt = reference.encode(reference.chat(wording["system"], turn + wording["request"]))
        generated = analyses[name]["generated_ids"]
        logits = reference.model(input_ids=torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1]
        assert logits.argmax(1).tolist() == generated
        ties[name] = [(step >= step.max() - margin).nonzero().flatten().tolist() for step in logits]
    return ties


def errors_of(architecture: str, scratch: Path) -> dict[str, Any]:
    folder = FIXTURES / architecture
    errors: dict[str, Any] = {
        "adapter": text_error(folder, request(), method="lora"),
        "several_passes": text_error(folder, sized_request(2150, 3)),
        # The tests quantize this model, and bf16 cannot hold quantized weights exactly either.
        "wide": text_error(wide_model(architecture, {}, torch.float32, scratch), request()),
    }
    for mode, read in reads_of(architecture).items():
        errors[mode] = text_error(folder, request(), read)
        for method in ("lora", "full"):
            errors[f"gradients/{method}/{mode}"] = gradient_errors(folder, method, read)
        if architecture != "llama":
            errors[f"image/{mode}"] = image_error(architecture, mode == "bidirectional")
            large_heads = wide_model(architecture, LARGE_HEADS[architecture], torch.bfloat16, scratch)
            errors[f"large_heads/{mode}"] = text_error(large_heads, request(), read)
    if architecture == "llama":
        errors["block_types"] = logit_error(block_types_logits)
    if architecture == "qwen3_5":
        errors["near_ties"] = near_ties(architecture, 2 * errors["causal"])
    return errors


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        errors = {architecture: errors_of(architecture, Path(scratch)) for architecture in ARCHITECTURES}
    rounded = json.loads(json.dumps(errors), parse_float=lambda text: float(f"{float(text):.3g}"))
    (FIXTURES / "bfloat16.json").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
