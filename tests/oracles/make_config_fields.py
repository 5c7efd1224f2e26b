"""Write tests/fixtures/config-fields.jsonl, which holds what each field of a config does in transformers.

The script changes every field of the config classes and image processors in turn, and also leaves out each key of the
tiny models. It fails if it has no change for a field, so a new version of transformers cannot add one unseen.

Each model has one line with `model` and its unchanged `logits`, followed by a line for each case:

- `file`, `key` (a JSON pointer) and `value` give the change. Without `value`, the key is left out.
- `prompt` is `text` or `image`.
- `logits` is a list, `same` if they do not move, or `fails` if transformers cannot run the model.
- `may_refuse` marks a change that Fulmen need not run.
- `gguf_keys` holds the `rope.scaling` keys that llama.cpp's converter writes.

usage: make_config_fields.py LLAMA_CPP_SOURCE
"""

import copy
import dataclasses
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from make_sightings import MARKERS
from peers import FIXTURES, convert_with_llama_cpp, load_transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

Json = dict[str, Any]

# This is the whole prompt, after any image. It is longer than the tiny Gemma's sliding window.
RECORD = "The parcel came a week late, and the box was open. Which team should answer? Answer:"
LABELS = "ABCD"
IMAGE_TOKENS = 70
UNIFIED = "gemma4_unified"
# The file of each model's image processor, and where its keys are in that file.
PROCESSORS = {"qwen3_5": ("preprocessor_config.json", ""), "gemma4": ("processor_config.json", "/image_processor")}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Every architecture must run these.
ROPES: list[Json] = [
    LINEAR,
    YARN,
    {"rope_type": "default"},
    {"rope_type": "yarn", "factor": 2.0},
    YARN | {"factor": None},
    YARN | {"attention_factor": 1.5},
    YARN | {"beta_fast": 4.0, "beta_slow": 2.0},
    YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
]
# Only some architectures run these, or none.
RARE_ROPES: list[Json] = [
    LLAMA3,
    YARN | {"truncate": False},
    YARN | {"partial_rotary_factor": 0.5},
    {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    {"partial_rotary_factor": 0.5},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    YARN | {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [3.0] * 8},
    {"rope_type": "default", "mrope_section": [6, 1, 1]},
]
# The indices in RARE_ROPES of those that each architecture must run.
RARE_ROPES_RUN = {"llama": {0, 1, 3}, "qwen3_5": {1, 2, 3, 4, 8}, "gemma4": {5}}

# The new values of the fields for which `changed_values` cannot derive any from the old one.
VALUES: dict[str, list[Any]] = {
    "architectures": [["RenamedForCausalLM"]],
    "attention_dropout": [0.5],
    "audio_config": [None],
    "bos_token_id": [3],
    "crop_size": [{"height": 32, "width": 32}],
    "data_format": ["channels_last"],
    "device": ["cpu"],
    "disable_grouping": [True],
    "do_center_crop": [True],
    "do_pad": [True],
    "dtype": ["float16"],
    "eos_token_id": [[3, 4]],
    "final_logit_softcapping": [None, 1.5],
    "hidden_act": ["relu"],
    "hidden_activation": ["relu"],
    "id2label": [{"0": "no", "1": "yes"}],
    "image_mean": [[0.1, 0.2, 0.3]],
    "image_seq_length": [70],
    "image_std": [[0.7, 0.8, 0.9]],
    "input_data_format": ["channels_first"],
    "label2id": [{"no": 0, "yes": 1}],
    "max_pixels": [8192],
    "max_soft_tokens": [140],
    "min_pixels": [65536],
    "moe_intermediate_size": [32],
    "num_experts": [4],
    "pad_size": [{"height": 512, "width": 512}],
    "pad_token_id": [3],
    "problem_type": ["regression"],
    "resample": [2],
    "return_tensors": ["pt"],
    "rms_norm_eps": [0.1],
    "size": [{"shortest_edge": 1024, "longest_edge": 8192}],
    "top_k_experts": [2],
    "transformers_version": ["4.0.0"],
    "use_bidirectional_attention": ["all", None],
}
# The fields that transformers may run with another value, and Fulmen need not.
REFUSABLE = {
    "do_center_crop",
    "do_convert_rgb",
    "do_pad",
    "do_rescale",
    "do_resize",
    "hidden_act",
    "hidden_activation",
    "merge_size",
    "num_kv_shared_layers",
    "resample",
    "rescale_factor",
    "use_bidirectional_attention",
}
# Without one of these, transformers builds a model of the published size, only to find that the tensors differ.
NEVER_OMITTED = {
    "depth",
    "hidden_size",
    "hidden_size_per_layer_input",
    "intermediate_size",
    "model_type",
    "num_hidden_layers",
    "vocab_size",
}
# Keys that are no fields, but that transformers or other engines act on.
EXTRA_TEXT_KEYS: list[tuple[str, Any]] = [
    ("is_causal", False),
    ("is_causal", None),
    ("rope_scaling", YARN),
    ("partial_rotary_factor", 0.5),
    ("original_max_position_embeddings", 64),
    ("per_layer_config", {"0": {"rms_norm_eps": 0.1}}),
]


def changed_values(field: str, value: Any) -> list[Any]:
    if field in VALUES:
        return VALUES[field]
    if field == "layer_types":
        return [value[::-1], value[:-1] + value[:1]]
    if isinstance(value, bool):
        return [not value]
    assert isinstance(value, int | float), f"add {field} to VALUES"
    return [2 * value or 1]


def case(key: str, value: Any, prompt: str = "text", may_refuse: bool = False, file: str = "config.json") -> Json:
    return {"file": file, "key": key, "value": value, "prompt": prompt, "may_refuse": may_refuse}


def field_cases(fields: Json, parent: str, prompt: str, file: str = "config.json") -> Iterator[Json]:
    for field, old in fields.items():
        for value in changed_values(field, old):
            yield case(f"{parent}/{field}", value, prompt, field in REFUSABLE, file)


def fields_of(config: Any) -> Json:
    """The values of a config's fields, but for those that have cases of their own."""
    names = {field.name for field in dataclasses.fields(config)} - {"text_config", "vision_config", "rope_parameters"}
    return {name: vars(config)[name] for name in sorted(names)}


def omissions(keys: Json, parent: str, prompt: str, file: str = "config.json") -> Iterator[Json]:
    """A case for each key that is left out, which shows whether Fulmen has transformers' default."""
    for name, value in keys.items():
        if name in NEVER_OMITTED:
            continue
        yield {"file": file, "key": f"{parent}/{name}", "prompt": prompt, "may_refuse": True}
        if name.startswith("rope_") or name.endswith("_attention"):
            yield from omissions(value if isinstance(value, dict) else {}, f"{parent}/{name}", prompt, file)


def rope_cases(model: str, text: str, keys: Json) -> Iterator[Json]:
    tried = ROPES + RARE_ROPES
    assert set(RopeParameters.__annotations__) <= {"rope_theta"}.union(*tried)
    assert set(ROPE_INIT_FUNCTIONS) <= {rope.get("rope_type") for rope in tried}
    pointer = f"{text}/rope_parameters"
    base = {"rope_theta": 300.0}
    if model == "gemma4":
        for rope in (LINEAR, YARN):
            yield case(f"{pointer}/sliding_attention", base | rope)
        pointer += "/full_attention"
    elif model == "qwen3_5":
        base["mrope_section"] = keys["rope_parameters"]["mrope_section"]
        yield case(pointer, base | YARN, "image")
        yield case(f"{text}/rope_scaling", keys["rope_parameters"] | YARN)
    else:
        yield case("/rope_scaling", {"type": "linear", "factor": 2.0})
    for rope in ROPES:
        yield case(pointer, base | rope) | {"converts": model != "gemma4" and rope in (LINEAR, YARN)}
    for index, rope in enumerate(RARE_ROPES):
        prompt = "image" if model == "qwen3_5" and "mrope_section" in rope else "text"
        yield case(pointer, base | rope, prompt, index not in RARE_ROPES_RUN[model])


def all_cases(model: str, folder: Path) -> Iterator[Json]:
    config = AutoConfig.from_pretrained(folder)
    keys = json.loads((folder / "config.json").read_text())
    text = "" if model == "llama" else "/text_config"
    text_keys = keys.get("text_config", keys)
    yield from field_cases(fields_of(config), "", "text")
    if text:
        yield from field_cases(fields_of(config.text_config), text, "text")
    for name, value in EXTRA_TEXT_KEYS:
        yield case(f"{text}/{name}", value, may_refuse=True)
    if model == UNIFIED:
        return
    yield from rope_cases(model, text, text_keys)
    yield from omissions(text_keys, text, "text")
    if model == "llama":
        return

    yield from field_cases(fields_of(config.vision_config), "/vision_config", "image")
    yield case("/vision_config/rope_parameters", {"rope_type": "axial", "rope_theta": 7.0}, "image")
    yield case("/vision_config/rms_norm_eps", 0.5, "image", may_refuse=True)
    yield case(f"{text}/use_bidirectional_attention", None, "image", may_refuse=True)
    yield from omissions(keys["vision_config"], "/vision_config", "image")

    file, parent = PROCESSORS[model]
    processor = AutoImageProcessor.from_pretrained(folder)
    fields = {name: getattr(processor, name, None) for name in sorted(processor.valid_kwargs.__annotations__)}
    yield from field_cases(fields, parent, "image", file)
    processor_keys = json.loads((folder / file).read_text())
    yield from omissions(processor_keys.get("image_processor", processor_keys), parent, "image", file)


def label_logits(model: str, folder: Path, prompt: str) -> list[float]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    inputs: Json = {}
    text = RECORD
    if prompt == "image":
        image = Image.open(FIXTURES / "images/wide.png")
        processor = AutoImageProcessor.from_pretrained(folder)
        if model == "gemma4":
            inputs = dict(processor([image], max_soft_tokens=IMAGE_TOKENS, return_tensors="pt"))
            count = int(inputs.pop("num_soft_tokens_per_image")[0])
        else:
            inputs = dict(processor([image], return_tensors="pt"))
            count = int(inputs["image_grid_thw"].prod()) // 4
        before, image_token, after = MARKERS[model]
        text = before + image_token * count + after + text
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False).ids])
    if prompt == "image":
        inputs["mm_token_type_ids"] = (ids == tokenizer.token_to_id(image_token)).long()
    output = load_transformers(folder)(input_ids=ids, use_cache=False, return_dict=True, **inputs)
    logits = output.logits[0, -1, [tokenizer.token_to_id(label) for label in LABELS]]
    return [round(logit, 6) for logit in logits.tolist()]


def apply_change(config: Json, change: Json) -> Json:
    config = copy.deepcopy(config)
    *parents, name = change["key"].split("/")[1:]
    section = config
    for parent in parents:
        section = section[parent]
    if "value" in change:
        section[name] = change["value"]
    else:
        del section[name]
    return config


def converted_scaling_keys(llama_cpp: Path, folder: Path) -> Json:
    out = folder.with_suffix(".gguf")
    convert_with_llama_cpp(llama_cpp, folder, out, "f32")
    # The converter needs its own version of this package, which it has now imported.
    from gguf import GGUFReader

    fields = GGUFReader(out).fields
    return {name: field.contents() for name, field in fields.items() if ".rope.scaling." in name}


def write_unified(folder: Path) -> Json:
    """Makes the tiny Gemma 4 in `folder` one of the 12B's kind. Returns its config and its other tensors' shapes."""
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    del text_config["model_type"]
    config = transformers.Gemma4UnifiedConfig(
        text_config=text_config,
        vision_config={"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        audio_config={"audio_embed_dim": 8},
    )
    text_tensors = {name: t for name, t in load_file(folder / "model.safetensors").items() if "language_model" in name}
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    others = {name: t for name, t in load_file(folder / "model.safetensors").items() if name not in text_tensors}
    save_file(others | text_tensors, folder / "new.safetensors", metadata={"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    shapes = {name: list(tensor.shape) for name, tensor in others.items()}
    return {"config": json.loads((folder / "config.json").read_text()), "other_tensors": shapes}


def lines_of(model: str, folder: Path, llama_cpp: Path) -> Iterator[Json]:
    shutil.copytree(FIXTURES / model.removesuffix("_unified"), folder, ignore=shutil.ignore_patterns("adapter"))
    header = write_unified(folder) if model == UNIFIED else {}
    prompts = ["text", "image"] if model in PROCESSORS else ["text"]
    unchanged = {prompt: label_logits(model, folder, prompt) for prompt in prompts}
    # This has every field with its default, as older versions of transformers save a config.
    whole_config = json.loads(AutoConfig.from_pretrained(folder).to_json_string(use_diff=False))
    whole_config.pop("_name_or_path")
    yield {"model": model, "record": RECORD, "logits": unchanged, "whole_config": whole_config} | header

    for change in list(all_cases(model, folder)):
        file = folder / change["file"]
        original = file.read_text()
        file.write_text(json.dumps(apply_change(json.loads(original), change)))
        try:
            logits = label_logits(model, folder, change["prompt"])
            change["logits"] = "same" if logits == unchanged[change["prompt"]] else logits
        except Exception:
            change["logits"] = "fails"
        if change.pop("converts", False):
            change["gguf_keys"] = converted_scaling_keys(llama_cpp, folder)
        file.write_text(original)
        yield change


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    llama_cpp_source = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, (FIXTURES / "config-fields.jsonl").open("w") as fixture:
        for name in ("llama", "qwen3_5", "gemma4", UNIFIED):
            for line in lines_of(name, Path(scratch) / name, llama_cpp_source):
                print(json.dumps(line, separators=(",", ":")), file=fixture, flush=True)
