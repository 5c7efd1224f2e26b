"""Write tests/fixtures/training, which holds PyTorch's gradients and its logits after a few steps of each method.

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

# Gradients are stored as count sketches, which are small and roughly preserve the norm of a difference.
SKETCH_BUCKETS = 31
# These settings match the Rust test `each_method_takes_pytorchs_steps`.
LEARNING_RATE = 1e-4
LEARNING_RATE_FACTORS = (1, 1, 2 / 3, 1 / 3)
WEIGHT_DECAY = 20.0
MAX_GRAD_NORM = 0.5
LABEL_SMOOTHING = 0.1
# Each question's weight in the loss, divided by the mean weight.
QUESTION_WEIGHTS = {"team": 2.0, "late": 2 / 3, "plain": 2 / 3, "urgency": 2 / 3}


def sketch(gradient: Any) -> Any:
    """Compresses a gradient with a count sketch: each element is added to a bucket with a pseudo-random sign."""
    indices = torch.arange(gradient.numel())
    signs = 1 - 2 * ((indices * indices // 7 * 2654435761 >> 15) & 1)
    return torch.zeros(SKETCH_BUCKETS).index_add(0, indices % SKETCH_BUCKETS, gradient.flatten() * signs)


def short_name(name: str) -> str:
    """Removes the prefixes and suffixes that transformers and PEFT add to a parameter's name."""
    for part in ("base_model.model.", "language_model.", "model.", ".default"):
        name = name.replace(part, "")
    return name


def loss_of(model: Any, prompts: Any, read: Any, is_plain: bool = True) -> Any:
    """Returns the mean cross-entropy over the questions.

    `read` computes a prompt's label logits. Unless `is_plain` is set, the loss uses question weights and label
    smoothing.
    """
    losses = []
    for name, prompt in prompts.items():
        by_option = read(model, prompt.token_ids, prompt.label_ids).reshape(len(TARGETS[name]), -1).logsumexp(1)
        weight = 1 if is_plain else QUESTION_WEIGHTS[name]
        smoothing = 0.0 if is_plain else LABEL_SMOOTHING
        target = torch.tensor(TARGETS[name])
        losses.append(weight * torch.nn.functional.cross_entropy(by_option, target, label_smoothing=smoothing))
    return torch.stack(losses).mean()


def load(folder: Path, method: str) -> Any:
    """Loads the checkpoint for full fine-tuning, or with its trainable LoRA adapter."""
    model = load_transformers(folder)
    return model if method == "full" else PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)


def gradients(model: Any, prompts: Any, read: Any) -> dict[str, Any]:
    """Returns the loss and a sketch of each parameter's gradient."""
    loss = loss_of(model, prompts, read)
    loss.backward()
    sketches = {"loss": loss.detach().reshape(1)}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            is_table = short_name(name) in ("embed_tokens.weight", "lm_head.weight")
            # Fulmen keeps only the rows of an embedding table that have a gradient.
            sketches[short_name(name)] = sketch(parameter.grad[parameter.grad.any(1)] if is_table else parameter.grad)
    return sketches


def trained_logits(folder: Path, method: str, prompts: Any) -> Any:
    """Takes one AdamW step for each learning rate factor, and returns the label logits afterwards."""
    model = load(folder, method) if method != "label-rows" else load_transformers(folder).requires_grad_(False)
    if method == "label-rows":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    # The embedding table and the LM head decay towards their initial values, and other matrices towards zero.
    initial_tables = {name: value.detach().clone() for name, value in trained.items() if "embed_tokens" in name}
    initial_tables |= {name: value.detach().clone() for name, value in trained.items() if "lm_head" in name}
    matrices = [value for value in trained.values() if value.dim() == 2]
    vectors = [value for value in trained.values() if value.dim() != 2]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors}], weight_decay=0
    )
    for factor in LEARNING_RATE_FACTORS:
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * factor
        optimizer.zero_grad()
        loss_of(model, prompts, label_logits, is_plain=False).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), MAX_GRAD_NORM)
        optimizer.step()
        for name, start in initial_tables.items():
            trained[name].data += LEARNING_RATE * factor * WEIGHT_DECAY * start
    return torch.cat([label_logits(model, prompt.token_ids, prompt.label_ids) for prompt in prompts.values()]).detach()


def main() -> None:
    for architecture in ARCHITECTURES:
        folder = FIXTURES / architecture
        prompts = render(folder, request())
        results: dict[str, Any] = {}
        modes = {"causal": label_logits} | ({} if architecture == "llama" else {"bidirectional": two_way_logits})
        for method in ("lora", "full"):
            for mode, read in modes.items():
                sketches = gradients(load(folder, method), prompts, read)
                results |= {f"{method}/{mode}/{name}": values for name, values in sketches.items()}
        for method in ("lora", "full", "label-rows"):
            results[f"{method}/logits"] = trained_logits(folder, method, prompts)
        save_file(results, FIXTURES / f"training/{architecture}.safetensors")


if __name__ == "__main__":
    main()
