"""Write tests/fixtures/w8a8/, which holds what transformers computes with FP8 weights and FP8 activations (W8A8).

compressed-tensors rounds the activations, as the config of Fulmen's FP8 export declares. Each architecture's file has
the label logits of the fixture request, and the input and output of every FP8 layer for a few tokens. The tiny models
are narrower than a block of 128, so `block.safetensors` has a single layer in the scheme FP8_BLOCK.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from peers import ARCHITECTURES, FIXTURES, fulmen, label_logits, load_transformers, request
from prompts import render
from safetensors.torch import save_file

OUT = FIXTURES / "w8a8"
FP8_MAX = 448
BLOCK = 128
# The positions in the last prompt whose activations are stored.
POSITIONS = [0, 200, -1]


def record_fp8_layers(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Has each forward pass put the unrounded input and the output of every FP8 layer into `tensors`."""
    for name, module in model.named_modules():
        if getattr(module, "quantization_scheme", None) is None:
            continue
        text_name = re.sub(r"^.*?(?=layers\.)", "", name)

        def record(_: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor, name: str = text_name) -> None:
            tensors[f"{name}.input"] = inputs[0][0, POSITIONS].clone()
            tensors[f"{name}.output"] = output[0, POSITIONS].clone()

        module.register_forward_hook(record)


def write_model(architecture: str) -> None:
    source = FIXTURES / architecture
    tensors: dict[str, torch.Tensor] = {}
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch) / "release"
        fulmen("export", "--model", source, "--to", "FP8", "--out", release, "--no-self-check")
        model = load_transformers(release / "FP8")
        record_fp8_layers(model, tensors)
        prompts = render(source, request()).values()
        tensors["logits"] = torch.cat([label_logits(model, prompt.token_ids, prompt.label_ids) for prompt in prompts])
    save_file(tensors, OUT / f"{architecture}.safetensors")


def write_block_layer() -> None:
    """Writes one layer of 2 by 2 blocks. The halves of its input differ in size, so they need a scale each."""
    torch.manual_seed(0)
    width = 2 * BLOCK
    codes = (torch.randn(width, width) * 100).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1e-3, 2e-3], [3e-3, 4e-3]])
    inputs = torch.randn(len(POSITIONS), width)
    inputs[:, BLOCK:] *= 0.3

    layer = torch.nn.Linear(width, width, bias=False)
    model = torch.nn.Sequential(layer)
    scheme = preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    layer.weight.copy_(codes.float() * scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1))
    layer.get_parameter("weight_scale").copy_(scales)
    tensors = {"codes": codes, "scales": scales, "input": inputs, "output": model(inputs)}
    save_file(tensors, OUT / "block.safetensors")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    OUT.mkdir(exist_ok=True)
    write_block_layer()
    for name in ARCHITECTURES:
        write_model(name)
