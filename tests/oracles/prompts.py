"""Reference prompts for H2O-Lightning-4B and H2O-Lightning-31B.

They are written directly in Python and share nothing with the templates in configs/contracts, so each checks the other.
"""

import json
import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

SYSTEM_4B = (
    "You are a decision engine. You read a record and answer one question about it by choosing "
    "exactly one option. Reply with a single letter."
)
SYSTEM_31B = (
    "You are a calibration engine. You never answer in prose. You are given a state, a question and a "
    "numbered set of options, and you choose exactly one option. You reply with that option's LETTER and "
    "nothing else — a single character, no words, no punctuation, no explanation."
)
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEFAULT_INSTRUCTIONS = "Answer the question below."


@dataclass
class Prompt:
    """One question's prompt text, its tokens, and the label tokens whose logits answer it."""

    prompt: str
    token_ids: list[int]
    label_ids: list[int]


def as_text(value: Any, **style: Any) -> str:
    """Returns a string unchanged, and any other value as JSON in the given style."""
    return value if isinstance(value, str) else json.dumps(value, **style)


def options_of(question: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns each option's name and description. A noul is a yes/no question."""
    criteria = question.get("criteria") or {}
    match question.get("type", "choice"):
        case "noul":
            pairs = [
                ("true", criteria.get("true", criteria.get("yes")) or "the statement holds"),
                ("false", criteria.get("false", criteria.get("no")) or "it does not"),
            ]
        case "score":
            pairs = [(str(index), level) for index, level in enumerate(criteria)]
        case _:
            pairs = [(name, name if text is None else text) for name, text in criteria.items()]
    return [(name, as_text(text, ensure_ascii=False)) for name, text in pairs]


def user_turn_4b(state: Any, question: dict[str, Any]) -> str:
    record = as_text(state, separators=(",", ":"), ensure_ascii=False)
    instructions = as_text(question.get("instructions", ""), indent=1).lstrip() or DEFAULT_INSTRUCTIONS
    labelled = zip(string.ascii_uppercase, options_of(question), strict=False)
    lines = "\n".join(f"{label}) {name}: {text}" for label, (name, text) in labelled)
    return f"record: {record}\nquestion: {instructions}\noptions:\n{lines}".strip()


def user_turn_31b(state: Any, question: dict[str, Any]) -> str:
    record = as_text(state, indent=1, ensure_ascii=False).rstrip()
    instructions = as_text(question.get("instructions", ""), ensure_ascii=False).rstrip()
    labelled = zip(string.ascii_uppercase, options_of(question), strict=False)
    lines = "\n".join(f"{label}. {text or name}" for label, (name, text) in labelled)
    closing = "Answer with the letter of exactly one option, and nothing else:"
    return f"{record}\n\n{instructions or DEFAULT_INSTRUCTIONS}\n\nOptions:\n{lines}\n\n{closing}".strip()


def with_qwen2_split(tokenizer: Tokenizer) -> Tokenizer:
    """Gives a Qwen3.5 tokenizer the word split that H2O-Lightning-4B was trained with."""
    split = pre_tokenizers.Split(Regex(QWEN2_SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return tokenizer


def load_tokenizer(folder: Path) -> tuple[str, Tokenizer]:
    """Returns the architecture of the model in `folder`, and the tokenizer that the model was trained with."""
    architecture = json.loads((folder / "config.json").read_text())["model_type"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if architecture == "qwen3_5" and (folder / "serve_config.json").exists():
        tokenizer = with_qwen2_split(tokenizer)
    return architecture, tokenizer


def render(folder: Path, request: dict[str, Any]) -> dict[str, Prompt]:
    """Returns the prompt of each question for the base model in `folder`."""
    architecture, tokenizer = load_tokenizer(folder)
    added = sorted((token.content for token in tokenizer.get_added_tokens_decoder().values()), key=len)
    controls = re.compile("|".join(re.escape(spelling) for spelling in reversed(added)))

    def escape(text: str) -> str:
        """Escapes the angle brackets of control tokens, so that a user's text cannot be tokenized as one."""
        return controls.sub(lambda match: match[0].replace("<", "\\u003c").replace(">", "\\u003e"), text)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    prompts = {}
    for name, question in request["questions"].items():
        letters = string.ascii_uppercase[: len(options_of(question))]
        if architecture == "gemma4":
            user = escape(user_turn_31b(request["state"], question))
            text = f"<bos><|turn>system\n{SYSTEM_31B}<turn|>\n<|turn>user\n{user}<turn|>\n"
            text += "<|turn>model\n<|channel>thought\n<channel|>"
            spellings = [spelling for letter in letters for spelling in (letter, f"<0x{ord(letter):02X}>")]
            label_ids = [tokenizer.token_to_id(spelling) for spelling in spellings]
        else:
            user = escape(user_turn_4b(request["state"], question))
            thought = "<think>\n\n</think>\n\n" if architecture == "qwen3_5" else ""
            text = f"<|im_start|>system\n{SYSTEM_4B}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n"
            text += f"<|im_start|>assistant\n{thought}Answer:"
            label_ids = [token for letter in letters for token in encode(" " + letter)]
        prompts[name] = Prompt(text, encode(text), label_ids)
    return prompts
