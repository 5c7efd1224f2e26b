"""Write tiny tokenizers of the kinds that real models have, and the tokens that transformers gives their prompts.

The tokenizers fit the tiny checkpoints' embeddings. Unlike those checkpoints' own, they show a wrong word split, a
missing BOS token and a lost label.

usage: make_tokens.py
"""

import json
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import transformers
from make_tiny import merge_rules
from peers import FIXTURES
from prompts import SYSTEM_4B, user_turn_4b
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

FOLDER = FIXTURES / "tokens"
QUESTION = {"instructions": "Which team?", "criteria": {"billing": None, "shipping": None, "other": None}}
REQUEST: dict[str, Any] = {"state": "order 12345: कुल राशि, กิน", "questions": {"team": QUESTION}, "debug": True}
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TURNS = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}{% endfor %}[assistant] "
MARKED_TURNS = TURNS.replace("{{ m.content }}", "{% generation %}{{ m.content }}{%- endgeneration %}")
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
QWEN_TEMPLATE = CHATML + "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
SERVE_CONFIG = json.dumps({"model": "acme/decider", "prompt": {"system": SYSTEM_4B}, "temperature": 1})
TEMPLATE = "chat_template.jinja"


@dataclass
class Case:
    """A tiny checkpoint with one of the tokenizers and some further files, and perhaps with its adapter."""

    weights: str
    tokenizer: str
    files: dict[str, str] = field(default_factory=dict)
    adapter_files: dict[str, str] | None = None
    # The class that the model was trained with, where `AutoTokenizer` would pick another.
    trained_with: str = "AutoTokenizer"
    # Whether the adapter's folder has the tokenizer too, as transformers saves it.
    saves_tokenizer: bool = False


QWEN_FILES = {TEMPLATE: QWEN_TEMPLATE}
H2O_FILES = QWEN_FILES | {"serve_config.json": SERVE_CONFIG}
BOS_FILES = {TEMPLATE: "{{ bos_token }}" + TURNS}
CASES = {
    "stock Qwen3.5": Case("qwen3_5", "qwen3_5", QWEN_FILES),
    "H2O's Qwen3.5": Case("qwen3_5", "qwen3_5", H2O_FILES, trained_with="Qwen2Tokenizer"),
    "an adapter on a stock Qwen3.5": Case("qwen3_5", "qwen3_5", QWEN_FILES, {}, saves_tokenizer=True),
    "an adapter with Qwen2's split": Case("qwen3_5", "qwen3_5", QWEN_FILES, {}, "Qwen2Tokenizer", True),
    "a Qwen3.5 adapter with a template": Case("qwen3_5", "qwen3_5", QWEN_FILES, {TEMPLATE: TURNS}),
    "Llama 3 without a template": Case("llama", "llama3"),
    "Llama 3 whose template has BOS": Case("llama", "llama3", BOS_FILES),
    "Llama 3 whose template lacks BOS": Case("llama", "llama3", {TEMPLATE: TURNS}),
    "a Llama adapter with a template": Case("llama", "llama3", BOS_FILES, {TEMPLATE: "Tuned. " + MARKED_TURNS}),
    "Llama 2": Case("llama", "llama2", BOS_FILES, trained_with="PreTrainedTokenizerFast"),
    "a Llama 2 adapter": Case("llama", "llama2", BOS_FILES, {}, saves_tokenizer=True),
}


def qwen_tokenizer() -> tuple[Tokenizer, dict[str, Any]]:
    """The tiny Qwen3.5's, with two merges that join a letter to its vowel mark: one in Hindi, and one in Thai."""
    file = json.loads((FIXTURES / "qwen3_5/tokenizer.json").read_text())
    model = file["model"]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for index, syllable in [(-1, "कु"), (-2, "กิ")]:
        # A letter and a mark have three bytes each.
        pair = list(to_bytes.pre_tokenize_str(syllable)[0][0][2:4])
        model["vocab"]["".join(pair)] = model["vocab"].pop("".join(model["merges"][index]))
        model["merges"][index] = pair
    # The published checkpoints name this class, although they do not have its split.
    return Tokenizer.from_str(json.dumps(file)), {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}


def with_bos(tokenizer: Tokenizer, bos: str, eos: str, class_name: str) -> tuple[Tokenizer, dict[str, Any]]:
    tokenizer.add_special_tokens([bos, eos])
    layout = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))])
    tokenizer.post_processor = processors.Sequence([layout]) if tokenizer.pre_tokenizer else layout
    return tokenizer, {"tokenizer_class": class_name, "bos_token": bos, "eos_token": eos}


def llama3_tokenizer() -> tuple[Tokenizer, dict[str, Any]]:
    """As in Llama 3, a word of the vocabulary is one token even if no merge leads to it. Here that is "record"."""
    merges = merge_rules("\u0120")
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges] + ["record"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return with_bos(tokenizer, "<|begin_of_text|>", "<|eot_id|>", "PreTrainedTokenizerFast")


def llama2_tokenizer() -> tuple[Tokenizer, dict[str, Any]]:
    merges = merge_rules("\u2581")
    pieces = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581"]
    pieces += [chr(code) for code in range(0x21, 0x7F)] + [a + b for a, b in merges]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    return with_bos(tokenizer, "<s>", "</s>", "LlamaTokenizer")


def write_model(case: Case, folder: Path) -> tuple[Path, Any]:
    """Writes the case's files. Returns the folder to ask, and the tokenizer that the model was trained with."""
    base = folder / "base"
    shutil.copytree(FIXTURES / case.weights, base, ignore=shutil.ignore_patterns("adapter"))
    shutil.copytree(FOLDER / case.tokenizer, base, dirs_exist_ok=True)
    for name, text in case.files.items():
        (base / name).write_text(text)
    tokenizer = getattr(transformers, case.trained_with).from_pretrained(base)
    if case.adapter_files is None:
        return base, tokenizer

    adapter = shutil.copytree(FIXTURES / case.weights / "adapter", base / "adapter")
    tokenizer.chat_template = case.adapter_files.get(TEMPLATE, tokenizer.chat_template)
    if case.saves_tokenizer:
        tokenizer.save_pretrained(adapter)
    for name, text in case.adapter_files.items():
        (adapter / name).write_text(text)
    return adapter, tokenizer


def tokens_of(tokenizer: Any) -> dict[str, Any]:
    """Returns the tokens of the request's prompt and labels. The tokenizer adds its BOS unless the template has it."""
    user = user_turn_4b(REQUEST["state"], QUESTION)
    text = f"{SYSTEM_4B}\n\n{user}\n\n"
    if tokenizer.chat_template:
        messages = [{"role": "system", "content": SYSTEM_4B}, {"role": "user", "content": user}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)

    def encode(ending: str) -> list[int]:
        return list(tokenizer.encode(text + ending, add_special_tokens=not has_bos))

    return {"token_ids": encode("Answer:"), "label_ids": [encode(f"Answer: {label}")[-1] for label in "ABC"]}


def record(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        model, tokenizer = write_model(case, Path(scratch))
        recorded = asdict(case) | tokens_of(tokenizer)
        # What `AutoTokenizer` makes of the checkpoint's own files, which an export has too.
        automatic = transformers.AutoTokenizer.from_pretrained(Path(scratch) / "base")
        automatic.chat_template = tokenizer.chat_template
        recorded["auto_tokenizer_agrees"] = tokens_of(automatic) == tokens_of(tokenizer)
        if case.saves_tokenizer:
            saved = json.loads((model / "tokenizer.json").read_text())
            recorded["saved_steps"] = {key: saved[key] for key in ("normalizer", "pre_tokenizer")}
    return recorded


def main() -> None:
    for name, make in {"qwen3_5": qwen_tokenizer, "llama3": llama3_tokenizer, "llama2": llama2_tokenizer}.items():
        tokenizer, config = make()
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        tokenizer.save(str(FOLDER / name / "tokenizer.json"), pretty=False)
        (FOLDER / name / "tokenizer_config.json").write_text(json.dumps(config) + "\n")
    reference = {"request": REQUEST, "cases": {name: record(case) for name, case in CASES.items()}}
    (FOLDER / "reference.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
