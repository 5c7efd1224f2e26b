"""Load Fulmen's adapters through PEFT's auto classes, and compare their logits unmerged, merged and saved again.

usage: check_peft.py
"""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from make_adapters import REQUEST, edit_config, save_adapter, trained_cases
from peers import ARCHITECTURES, FIXTURES, Gaps, fulmen, label_logits, load_transformers
from peft import AutoPeftModel, AutoPeftModelForCausalLM, PeftModel

TOLERANCE = 1e-4
# PEFT's own adapters that Fulmen trains further, and so writes again.
CONTINUED = (
    "patterns",
    "patterns with rslora",
    "tied copies",
    "qwen3_5 copied head",
    "qwen3_5 head on changed weights",
)


def check(gaps: Gaps, name: str, base: str, *flags: object) -> None:
    """Trains an adapter with `flags`, and loads it in each way that the manual gives."""
    adapter = Path(name)
    fulmen("train", "--data", "rows.jsonl", "--out", adapter, "--epochs", 3, "--learning-rate", 0.01, *flags)
    response = fulmen("decide", "--model", adapter, "--device", "cpu-exact", "-", body=REQUEST | {"debug": True})
    [read] = response["debug"]["team"]

    def compare(how: str, model: Any) -> None:
        theirs = label_logits(model.eval(), read["token_ids"], read["label_ids"])
        gaps.add(f"{name}, {how}", read["logits"], theirs.tolist(), TOLERANCE)

    adapted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    compare("auto class", adapted)
    merged = adapted.merge_and_unload()
    compare("merged", merged)
    merged.save_pretrained(f"{name} merged")
    compare("merged and saved", load_transformers(Path(f"{name} merged")))

    config = json.loads((adapter / "adapter_config.json").read_text())
    if config["task_type"] is None:
        compare("AutoPeftModel", AutoPeftModel.from_pretrained(adapter, dtype=torch.float32))
    compare("on a loaded base", PeftModel.from_pretrained(load_transformers(Path(base)), adapter))


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    gaps = Gaps()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("rows.jsonl").write_text(json.dumps(REQUEST | {"labels": {"team": "billing"}}))
        for architecture in ARCHITECTURES:
            base = f"models/{architecture}"
            shutil.copytree(FIXTURES / architecture, base)
            for method in ("lora", "label-rows"):
                check(gaps, f"{architecture} {method}", base, "--model", base, "--method", method)
        for case in trained_cases():
            if case.name in CONTINUED:
                start = Path(f"{case.name} start")
                save_adapter(case, start)
                edit_config(case, start)
                base = f"models/{case.model}"
                check(gaps, case.name, base, "--model", start, "--base", base)
    gaps.finish()


if __name__ == "__main__":
    main()
