"""Write tests/fixtures/adapters/, which holds the effect in PEFT of every field of `LoraConfig`.

In each case, PEFT creates an adapter and saves it with random weights. Some cases then edit its config. The case
records the label logits that PEFT computes once it has loaded those files again, or the error that it raises.

To keep the fixture small, a case has only the keys in which its config differs from the plain one. A whole embedding
or head is recorded as a factor on the base model's matrix.

usage: make_adapters.py
"""

import copy
import dataclasses
import json
import tempfile
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peers import FIXTURES, label_logits, load_transformers
from peft import LoraConfig, PeftModel, get_peft_model
from prompts import render
from safetensors.torch import load_file, save_file

OUT = FIXTURES / "adapters"
REQUEST = {
    "state": "The parcel came a week late.",
    "questions": {"team": {"type": "choice", "criteria": {"billing": None, "shipping": None, "other": None}}},
}
PLAIN = {"r": 2, "lora_alpha": 3, "target_modules": ["o_proj", "down_proj"]}
ON_HEAD = {"target_modules": ["down_proj", "lm_head"]}
# The first key that matches wins, and a key must match whole components at the end of a name.
PATTERNS = {
    "rank_pattern": {r"layers\.1\.mlp\.down_proj": 3, "proj": 7, "down_proj": 1, "lm_head": 1},
    "alpha_pattern": {r"(?!.*mlp).*o_proj": 5.5, r"^model\..*layers.0.mlp.down_proj": 1, "^mlp.down_proj": 9},
}
LEFT_OUT = "is left out by target_modules, exclude_modules or layers_to_transform"


@dataclass
class Case:
    name: str
    # The options with which PEFT creates the adapter.
    options: dict[str, Any] = field(default_factory=dict)
    # Changes to the saved config.
    edits: dict[str, Any] = field(default_factory=dict)
    # A part of Fulmen's error, if Fulmen is meant to refuse the adapter.
    refusal: str | None = None
    model: str = "llama"
    save_embedding_layers: bool | str = "auto"
    # The factors on any embedding and head that are saved whole.
    embedding_factor: float = 1.0
    head_factor: float = 1.0


def edited(key: str, value: Any, refusal: str | None = None) -> Case:
    return Case(f"{key} = {json.dumps(value)}", edits={key: value}, refusal=refusal)


def unsupported(key: str, value: Any) -> Case:
    return edited(key, value, f"{key} is not supported")


def single_field_cases() -> list[Case]:
    plain_starts = [False, "gaussian", "Gaussian", "eva", "orthogonal", "mica", "nora"]
    other_starts = ["pissa", "pissa_niter_4", "olora", "OLoRA", "corda", "astra", "loftq", "lora_ga", "future"]
    return [
        *(edited("init_lora_weights", start) for start in plain_starts),
        *(edited("init_lora_weights", start, "init_lora_weights is") for start in other_starts),
        edited("peft_type", "LOHA", "peft_type is"),
        edited("task_type", "CAUSAL_LM"),
        edited("task_type", "SEQ_CLS", "task_type is"),
        edited("auto_mapping", None),
        edited("peft_version", "0.10.0"),
        edited("base_model_name_or_path", "acme/tiny"),
        edited("revision", "v1"),
        edited("inference_mode", False),
        edited("r", 3, "should be [3, "),
        edited("lora_alpha", 7),
        edited("use_rslora", True),
        edited("lora_dropout", 0.5),
        edited("fan_in_fan_out", True),
        edited("bias", "all"),
        edited("ensure_weight_tying", True),
        edited("rank_pattern", {"o_proj": 1}, "should be [1, "),
        edited("alpha_pattern", {"o_proj": 9}),
        edited("target_modules", ["down_proj"], LEFT_OUT),
        edited("target_modules", r"(?!.*q_proj).*\.down_proj", LEFT_OUT),
        edited("exclude_modules", ["o_proj"], LEFT_OUT),
        edited("layers_to_transform", 0, LEFT_OUT),
        edited("modules_to_save", ["norm"], "modules_to_save has norm"),
        edited("megatron_core", "other.core"),
        edited("qalora_group_size", 8),
        edited("loftq_config", {"loftq_bits": 2}),
        edited("eva_config", {"rho": 1.5}),
        edited("corda_config", {"corda_method": "kpm"}),
        edited("astra_config", {"verbose": True}),
        edited("lora_ga_config", {"stable_gamma": 4}),
        edited("runtime_config", {"ephemeral_gpu_offload": True}),
        unsupported("alora_invocation_tokens", [65]),
        unsupported("arrow_config", {"top_k": 1}),
        unsupported("kasa_config", {}),
        unsupported("layer_replication", [[0, 2], [1, 3]]),
        unsupported("lora_bias", True),
        unsupported("megatron_config", {"tensor_model_parallel_size": 2}),
        unsupported("monteclora_config", {"num_samples": 2}),
        unsupported("target_parameters", ["mlp.up_proj.weight"]),
        unsupported("trainable_token_indices", [65]),
        unsupported("use_bdlora", {"target_modules_bd_a": ["o_proj", "down_proj"], "nblocks": 2}),
        unsupported("use_dora", True),
        unsupported("use_qalora", True),
        unsupported("velora_config", {"num_groups": 2}),
    ]


def trained_cases() -> list[Case]:
    both = {"modules_to_save": ["embed_tokens", "lm_head"]}
    changed: dict[str, Any] = {"embedding_factor": 0.75, "head_factor": 1.25}
    cases = [
        Case("excluded by a list", {"exclude_modules": ["1.mlp.down_proj"]}),
        Case("excluded by a regex", {"exclude_modules": r".*\.[01]\.self_attn\..*"}),
        Case("some layers", {"layers_to_transform": [0, 2]}),
        Case("some layers by pattern", {"layers_to_transform": 1, "layers_pattern": "layers"}),
        Case(
            "a whole name in another layer",
            {"layers_to_transform": [0], "target_modules": ["o_proj", "model.layers.2.mlp.up_proj"]},
        ),
        Case("embedding lora", {"target_modules": ["embed_tokens"]}, refusal="is LoRA on the embedding"),
        Case(
            "biases of a tower",
            {"target_modules": ["linear_fc2"], "bias": "lora_only"},
            refusal="the option bias",
            model="qwen3_5",
        ),
        Case("head with tying", ON_HEAD, {"ensure_weight_tying": True}, "ensure_weight_tying cannot", "qwen3_5"),
        Case("tied copies", both | {"ensure_weight_tying": True}, model="qwen3_5", **changed),
        Case("head alone", ON_HEAD, model="qwen3_5", save_embedding_layers=False),
        Case("patterns", PATTERNS | {"target_modules": ["o_proj", "down_proj", "lm_head"]}),
        Case("patterns with rslora", PATTERNS | {"use_rslora": True}, model="qwen3_5"),
    ]
    # The tiny Qwen3.5 ties its head to its embedding, and the tiny Llama does not.
    for model in ("llama", "qwen3_5"):
        cases += [
            Case(f"{model} head", ON_HEAD, model=model),
            Case(f"{model} head on changed weights", ON_HEAD, model=model, **changed),
            Case(
                f"{model} head beside a copy", ON_HEAD | {"modules_to_save": ["embed_tokens"]}, model=model, **changed
            ),
            Case(f"{model} copied head", {"modules_to_save": ["lm_head"]}, model=model, **changed),
            Case(f"{model} copied embedding", {"modules_to_save": ["embed_tokens"]}, model=model, **changed),
            Case(f"{model} both copied", both, model=model, save_embedding_layers=True, **changed),
            Case(f"{model} both overwritten", model=model, save_embedding_layers=True, **changed),
        ]
    return cases


@cache
def base_model(name: str) -> Any:
    return load_transformers(FIXTURES / name)


def save_adapter(case: Case, folder: Path) -> tuple[dict[str, Any], dict[str, float]]:
    """Saves the case's adapter. Returns its small tensors, and the factor of each whole matrix."""
    torch.manual_seed(0)
    base = base_model(case.model)
    # PEFT changes the lists in its config, which cases share.
    options = copy.deepcopy(PLAIN | case.options)
    adapted = get_peft_model(copy.deepcopy(base), LoraConfig(**options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=case.save_embedding_layers)

    tensors = load_file(folder / "adapter_model.safetensors")
    embedding = base.get_input_embeddings().weight
    small = {}
    factors = {}
    for key, tensor in tensors.items():
        if tensor.shape != embedding.shape:
            small[key] = tensor.clone()
        elif "lm_head" in key:
            factors[key] = case.head_factor
            tensors[key] = base.get_output_embeddings().weight * case.head_factor
        else:
            factors[key] = case.embedding_factor
            tensors[key] = embedding * case.embedding_factor
    save_file(tensors, folder / "adapter_model.safetensors")
    return small, factors


def edit_config(case: Case, folder: Path) -> dict[str, Any]:
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text())
    config["base_model_name_or_path"] = None
    for key in ("target_modules", "exclude_modules", "modules_to_save"):
        # PEFT saves these from sets, in any order.
        if isinstance(config[key], list):
            config[key].sort()
    config |= case.edits
    path.write_text(json.dumps(config))
    return dict(config)


def result_in_peft(case: Case, folder: Path) -> dict[str, Any]:
    [prompt] = render(FIXTURES / case.model, REQUEST).values()
    try:
        adapted = PeftModel.from_pretrained(copy.deepcopy(base_model(case.model)), folder).eval()
        return {"logits": label_logits(adapted, prompt.token_ids, prompt.label_ids).tolist()}
    except Exception as error:
        if case.refusal is None:
            raise
        return {"error": type(error).__name__}


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    plain_config: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    # Cases that create the same adapter share its tensors.
    tensor_sets: dict[str, int] = {}
    records = []
    for case in [Case("plain"), *single_field_cases(), *trained_cases()]:
        with tempfile.TemporaryDirectory() as scratch:
            small, factors = save_adapter(case, Path(scratch))
            config = edit_config(case, Path(scratch))
            result = result_in_peft(case, Path(scratch))
        plain_config = plain_config or config
        content = repr([(key, tensor.tolist()) for key, tensor in small.items()])
        tensor_set = tensor_sets.setdefault(content, len(tensor_sets))
        tensors |= {f"{tensor_set}/{key}": tensor for key, tensor in small.items()}
        changes = {key: value for key, value in config.items() if (key, value) not in plain_config.items()}
        record = {"name": case.name, "model": case.model, "changes": changes, "tensors": tensor_set}
        records.append(record | {"factors": factors, "refusal": case.refusal} | result)

    OUT.mkdir(exist_ok=True)
    save_file(tensors, OUT / "tensors.safetensors")
    fields = [one.name for one in dataclasses.fields(LoraConfig)]
    header = {"fields": fields, "request": REQUEST, "plain": plain_config}
    (OUT / "cases.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [header, *records]))


if __name__ == "__main__":
    main()
