"""Write tests/fixtures/bfloat16.json, which holds the label logits that transformers computes in bf16.

Their distance from the f32 logits shows how much error to accept from `--device cuda`.
"""

import json

import torch
from peers import ARCHITECTURES, FIXTURES, label_logits, load_transformers, request
from prompts import render


def logits_in_bfloat16(architecture: str) -> list[float]:
    folder = FIXTURES / architecture
    model = load_transformers(folder, "bfloat16")
    logits: list[float] = []
    for prompt in render(folder, request()).values():
        logits += label_logits(model, prompt.token_ids, prompt.label_ids).tolist()
    return logits


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    by_architecture = {architecture: logits_in_bfloat16(architecture) for architecture in ARCHITECTURES}
    (FIXTURES / "bfloat16.json").write_text(json.dumps(by_architecture) + "\n")
