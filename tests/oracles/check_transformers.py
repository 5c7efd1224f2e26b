"""Compare Fulmen's label logits with transformers and PEFT, on new tiny checkpoints and on SmolLM2.

usage: check_transformers.py [SEED ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from make_tiny import make_tiny
from peers import ARCHITECTURES, SMOLLM, Gaps, fulmen, label_logits, load_transformers, request, two_way_logits
from peft import PeftModel
from prompts import render

LOGIT_TOLERANCE = 1e-3


def compare(gaps: Gaps, name: str, base: Path, ours: Path, theirs: Any, two_way: bool = False) -> None:
    """Checks that Fulmen's prompts, tokens and label logits match the reference.

    `base` is the checkpoint whose tokenizer builds the reference prompts, `ours` is the path that Fulmen loads, and
    `theirs` is the PyTorch model.
    """
    mode = "two-way" if two_way else "one-way"
    reference_logits = two_way_logits if two_way else label_logits
    reads = fulmen("decide", "--model", ours, "-", body=request() | {"debug": True, "attention_mode": mode})["debug"]
    prompts = render(base, request())
    got = []
    want = []
    for question, prompt in prompts.items():
        [read] = reads[question]
        assert (read["prompt"], read["token_ids"]) == (prompt.prompt, prompt.token_ids), question
        got += read["logits"]
        want += reference_logits(theirs, prompt.token_ids, prompt.label_ids).tolist()
    shortest = min(len(prompt.token_ids) for prompt in prompts.values())
    gaps.add(f"{name} ({shortest}+ tokens)", got, want, LOGIT_TOLERANCE)


def check_other_layouts(gaps: Gaps, architecture: str, folder: Path, scratch: Path) -> None:
    """Compares a checkpoint that transformers has saved, and each training method's output, unmerged and merged."""
    resaved = scratch / "resaved"
    load_transformers(folder).half().save_pretrained(resaved, max_shard_size="100KB")
    (resaved / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    compare(gaps, f"{architecture} in f16 shards", folder, resaved, load_transformers(resaved))

    rows = scratch / "rows.jsonl"
    adapter = scratch / "adapter"
    release = scratch / "release"
    rows.write_text(json.dumps(request() | {"labels": {"team": "billing", "late": False, "urgency": 2}}))
    fulmen("train", "--model", folder, "--data", rows, "--out", adapter, "--epochs", 3)
    adapted = PeftModel.from_pretrained(load_transformers(folder), adapter)
    compare(gaps, f"{architecture}, our adapter in PEFT", folder, adapter, adapted)
    fulmen("export", "--model", adapter, "--to", "safetensors", "--out", release)
    merged = load_transformers(release / "safetensors")
    compare(gaps, f"{architecture}, our merge in transformers", folder, adapter, merged)
    for method in ("label-rows", "full"):
        out = scratch / method
        fulmen("train", "--model", folder, "--data", rows, "--out", out, "--method", method, "--epochs", 3)
        theirs = (
            load_transformers(out) if method == "full" else PeftModel.from_pretrained(load_transformers(folder), out)
        )
        compare(gaps, f"{architecture}, our {method} in theirs", folder, out, theirs)
    fulmen("export", "--model", scratch / "label-rows", "--to", "safetensors", "--out", release, "--overwrite")
    merged = load_transformers(release / "safetensors")
    compare(gaps, f"{architecture}, our untied head in transformers", folder, scratch / "label-rows", merged)


def main() -> None:
    torch.set_grad_enabled(False)
    gaps = Gaps()
    seeds = [int(seed) for seed in sys.argv[1:]] or [11, 12, 13]
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "model"
            for seed in seeds:
                make_tiny(architecture, seed, folder, wide=seed == seeds[0])
                model = load_transformers(folder)
                compare(gaps, f"{architecture} seed {seed}", folder, folder, model)
                if architecture != "llama":
                    compare(gaps, f"{architecture} seed {seed}, two-way", folder, folder, model, two_way=True)
            check_other_layouts(gaps, architecture, folder, Path(scratch))
            if architecture == "llama":
                config = json.loads((folder / "config.json").read_text())
                config["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
                config["rope_scaling"] |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
                (folder / "config.json").write_text(json.dumps(config))
                compare(gaps, "llama with llama3 rotary scaling", folder, folder, load_transformers(folder))
    smollm = Path(snapshot_download(SMOLLM, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))
    compare(gaps, "SmolLM2-135M-Instruct", smollm, smollm, load_transformers(smollm))
    gaps.finish()


if __name__ == "__main__":
    main()
