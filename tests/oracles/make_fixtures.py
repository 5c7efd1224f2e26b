"""Write tests/fixtures/<architecture>/, which holds a tiny checkpoint and the reference results for it.

The results come from transformers, PEFT and llama.cpp's converter.

usage: make_fixtures.py LLAMA_CPP_SOURCE
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from make_tiny import make_tiny
from peers import ARCHITECTURES, FIXTURES, convert_with_llama_cpp, label_logits, load_transformers, request
from peft import LoraConfig, get_peft_model
from prompts import Prompt, render
from safetensors.torch import save_file

# The target distribution over each question's options.
TARGETS = {"team": [0.7, 0.1, 0.2, 0.0], "late": [1.0, 0.0], "plain": [0.0, 1.0], "urgency": [0.0, 0.25, 0.75]}
# This pattern matches the linear layers of the language model, and none of the vision encoder's.
TEXT_LINEARS = r"model\.(language_model\.)?layers\.\d+\.\w+\.(\w+_proj|in_proj_\w+)"


def logits_of(model: Any, prompts: dict[str, Prompt]) -> dict[str, Any]:
    """Returns the label logits of each question's prompt."""
    return {name: label_logits(model, prompt.token_ids, prompt.label_ids) for name, prompt in prompts.items()}


def write_adapter(model: Any, folder: Path) -> Any:
    """Saves a random LoRA adapter, and returns the adapted model.

    PEFT starts the B matrices at zero, which would hide bugs, so they are drawn at random too. The adapter names its
    base model by a path relative to its own folder.
    """
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=3, target_modules=TEXT_LINEARS)
    adapted = get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.peft_config["default"].base_model_name_or_path = ".."
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    return adapted


def write_fixture(architecture: str, llama_cpp: Path) -> None:
    """Writes one architecture's checkpoint, adapter, logits, loss, gradients and converted GGUF files."""
    folder = FIXTURES / architecture
    make_tiny(architecture, 1, folder, dtype="bfloat16")
    prompts = render(folder, request())
    model = load_transformers(folder)
    base_logits = logits_of(model, prompts)
    adapted = write_adapter(model, folder / "adapter")
    adapter_logits = logits_of(adapted, prompts)

    losses = []
    for name, logits in adapter_logits.items():
        # An option may have several label tokens, whose probabilities are summed.
        by_option = logits.reshape(len(TARGETS[name]), -1).logsumexp(1)
        losses.append(torch.nn.functional.cross_entropy(by_option, torch.tensor(TARGETS[name])))
    loss = torch.stack(losses).mean()
    loss.backward()
    trained = [(name, parameter) for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    gradients = {name.replace(".default", ""): parameter.grad for name, parameter in trained}
    save_file(gradients, folder / "adapter/gradients.safetensors")

    questions = {
        name: asdict(prompt)
        | {"logits": base_logits[name].tolist(), "adapter_logits": adapter_logits[name].tolist()}
        | {"target": TARGETS[name]}
        for name, prompt in prompts.items()
    }
    reference = {"adapter_loss": loss.item(), "questions": questions}
    (folder / "reference.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")
    convert_with_llama_cpp(llama_cpp, folder, FIXTURES / f"{architecture}-llama-cpp-Q8_0.gguf", "q8_0")
    if architecture != "llama":
        mmproj = FIXTURES / f"images/mmproj-{architecture}-llama-cpp.gguf"
        convert_with_llama_cpp(llama_cpp, folder, mmproj, "bf16", mmproj=True)


if __name__ == "__main__":
    llama_cpp_source = Path(sys.argv[1])
    for name in ARCHITECTURES:
        write_fixture(name, llama_cpp_source)
