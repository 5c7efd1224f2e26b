"""Write tests/fixtures/training: PyTorch's gradients, and its logits after a few steps of each method.

usage: make_training.py
"""

from pathlib import Path
from typing import Any

import torch
from make_fixtures import TARGETS
from peers import ARCHITECTURES, FIXTURES, label_logits, load_transformers, request, two_way_logits
from peft import PeftModel
from prompts import render
from safetensors.torch import save_file

# A count sketch keeps a fixture small, and the length of any difference about the same.
BUCKETS = 31
# The settings of `each_method_takes_pytorchs_steps`. The weights are by question, over their mean.
RATE, FACTORS, WEIGHT_DECAY, CLIP, SMOOTHING = 1e-4, (1, 1, 2 / 3, 1 / 3), 20.0, 0.5, 0.1
WEIGHTS = {"team": 2.0, "late": 2 / 3, "plain": 2 / 3, "urgency": 2 / 3}


def sketch(gradient: Any) -> Any:
    places = torch.arange(gradient.numel())
    signs = 1 - 2 * ((places * places // 7 * 2654435761 >> 15) & 1)
    return torch.zeros(BUCKETS).index_add(0, places % BUCKETS, gradient.flatten() * signs)


def short_name(name: str) -> str:
    for part in ("base_model.model.", "language_model.", "model.", ".default"):
        name = name.replace(part, "")
    return name


def loss_of(model: Any, prompts: Any, read: Any, is_plain: bool = True) -> Any:
    losses = []
    for name, prompt in prompts.items():
        by_option = read(model, prompt.token_ids, prompt.label_ids).reshape(len(TARGETS[name]), -1).logsumexp(1)
        weight, smoothing = (1, 0.0) if is_plain else (WEIGHTS[name], SMOOTHING)
        target = torch.tensor(TARGETS[name])
        losses.append(weight * torch.nn.functional.cross_entropy(by_option, target, label_smoothing=smoothing))
    return torch.stack(losses).mean()


def load(folder: Path, method: str) -> Any:
    model = load_transformers(folder)
    return model if method == "full" else PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)


def gradients(model: Any, prompts: Any, read: Any) -> dict[str, Any]:
    loss = loss_of(model, prompts, read)
    loss.backward()
    found = {"loss": loss.detach().reshape(1)}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            is_table = short_name(name) in ("embed_tokens.weight", "lm_head.weight")
            # Fulmen keeps only the rows of a table that have a gradient.
            found[short_name(name)] = sketch(parameter.grad[parameter.grad.any(1)] if is_table else parameter.grad)
    return found


def trained_logits(folder: Path, method: str, prompts: Any) -> Any:
    model = load(folder, method) if method != "label-rows" else load_transformers(folder).requires_grad_(False)
    if method == "label-rows":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    # A table decays towards its start, and other matrices towards zero.
    tables = {name: value.detach().clone() for name, value in trained.items() if "embed_tokens" in name}
    tables |= {name: value.detach().clone() for name, value in trained.items() if "lm_head" in name}
    matrices = [value for value in trained.values() if value.dim() == 2]
    vectors = [value for value in trained.values() if value.dim() != 2]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors}], weight_decay=0
    )
    for factor in FACTORS:
        for group in optimizer.param_groups:
            group["lr"] = RATE * factor
        optimizer.zero_grad()
        loss_of(model, prompts, label_logits, is_plain=False).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), CLIP)
        optimizer.step()
        for name, start in tables.items():
            trained[name].data += RATE * factor * WEIGHT_DECAY * start
    return torch.cat([label_logits(model, prompt.token_ids, prompt.label_ids) for prompt in prompts.values()]).detach()


def main() -> None:
    for architecture in ARCHITECTURES:
        folder = FIXTURES / architecture
        prompts = render(folder, request())
        results: dict[str, Any] = {}
        modes = {"causal": label_logits} | ({} if architecture == "llama" else {"bidirectional": two_way_logits})
        for method in ("lora", "full"):
            for mode, read in modes.items():
                found = gradients(load(folder, method), prompts, read)
                results |= {f"{method}/{mode}/{name}": values for name, values in found.items()}
        for method in ("lora", "full", "label-rows"):
            results[f"{method}/logits"] = trained_logits(folder, method, prompts)
        save_file(results, FIXTURES / f"training/{architecture}.safetensors")


if __name__ == "__main__":
    main()
