"""Write tests/fixtures/<architecture>/readings.json, which holds transformers' logits for the extra read modes.

A read is one prompt's label logits. The modes are two-way (bidirectional) attention, the re-read of an unsure answer
with a longer prompt, and a read with the options in reverse order.
"""

import copy
import json
import string
from typing import Any

import torch
from peers import FIXTURES, label_logits, load_transformers, request, two_way_logits
from prompts import as_text, render
from tokenizers import Tokenizer

REREAD_SEPARATOR = "\n\nRead the same input again before answering:\n"


def plain_request() -> Any:
    """Returns a request with no text to escape.

    It has a long array and a question with over ten options, because the `header` re-read layout treats both specially.
    """
    teams = {name: None if index % 2 else f"team {index}" for index, name in enumerate("abcdefghijk")}
    return {
        "state": {"note": "Café is late.", "scans": [{"at": "Lyon"}, *range(7)]},
        "questions": {
            "team": {"instructions": "Which team?", "criteria": {"billing": "payments", "shipping": None, "other": ""}},
            "many": {"instructions": {"pick": "one"}, "criteria": teams},
            "late": {"type": "noul", "criteria": {"true": "it is late"}},
            "mood": {"type": "score", "instructions": "How calm?", "criteria": ["upset", "calm"]},
        },
    }


def numbered(value: Any) -> Any:
    """Adds an `_index` key to the items of every array of eight or more, as the `header` layout does."""
    if isinstance(value, dict):
        return {key: numbered(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [numbered(item) for item in value]
    rows = [
        {"_index": index} | (item if isinstance(item, dict) else {"value": item}) for index, item in enumerate(items)
    ]
    return rows if len(items) >= 8 else items


def header_pieces(body: Any, name: str) -> list[str]:
    """Returns the 31B model's re-read prompt for one question, in the pieces that are tokenized separately."""

    def instructions_of(question: Any) -> str:
        return as_text(question.get("instructions", "Which answer fits the context?"), ensure_ascii=False)

    question = body["questions"][name]
    criteria = question["criteria"]
    if question.get("type") == "noul":
        criteria = {"no": criteria.get("false"), "yes": criteria.get("true")}
    options = [f"{key}: {text}" if text else key for key, text in criteria.items()]
    lines = [["\n(", label, f") {option}"] for label, option in zip(string.ascii_uppercase, options, strict=False)]
    flat = [piece for line in lines for piece in line]
    question_pieces = [
        f"\n\nQuestion: {instructions_of(question)}\nOptions:",
        *(flat if len(options) > 10 else ["".join(flat)]),
    ]
    bullets = "".join(f"- {instructions_of(other)}\n" for other in body["questions"].values())
    listing = f"Questions that will be asked about the context:\n{bullets}\n"
    context = "Context:\n" + json.dumps(numbered(body["state"]), ensure_ascii=False)
    tail = "<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    return [
        "<bos><|turn>user\n",
        listing,
        context,
        *question_pieces,
        REREAD_SEPARATOR + listing + context,
        *question_pieces,
        tail,
        "Answer: (",
    ]


def write_readings(architecture: str) -> None:
    """Writes one architecture's file. Gemma re-reads in the `header` layout, and Qwen in the `twice` layout."""
    folder = FIXTURES / architecture
    body = plain_request()
    model = load_transformers(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(*pieces: str) -> list[int]:
        return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False).ids]

    def read(token_ids: list[int], label_ids: list[int], logits_of: Any = two_way_logits) -> dict[str, Any]:
        return {"tokens": len(token_ids), "logits": logits_of(model, token_ids, label_ids).tolist()}

    first_prompts = render(folder, body)
    reversed_body = copy.deepcopy(body)
    for name in ("team", "many"):
        reversed_body["questions"][name]["criteria"] = dict(reversed(body["questions"][name]["criteria"].items()))
    rereads = {}
    for name, first in first_prompts.items():
        if architecture == "gemma4" and name != "mood":
            labels = encode(*string.ascii_uppercase[: len(first.label_ids) // 2])
            rereads[name] = read(encode(*header_pieces(body, name)), labels)
        elif architecture == "qwen3_5" and name != "late":
            turn = first.prompt.split("<|im_start|>user\n")[1].split("<|im_end|>")[0]
            rereads[name] = read(encode(first.prompt.replace(turn, turn + REREAD_SEPARATOR + turn)), first.label_ids)
    readings = {
        "two_way": {
            name: read(prompt.token_ids, prompt.label_ids) for name, prompt in render(folder, request()).items()
        },
        "request": body,
        "first": {name: read(prompt.token_ids, prompt.label_ids) for name, prompt in first_prompts.items()},
        "reread": rereads,
        "reversed_one_way": {
            question_id: read(prompt.token_ids, prompt.label_ids, label_logits)
            for question_id, prompt in render(folder, reversed_body).items()
        },
    }
    (folder / "readings.json").write_text(json.dumps(readings, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for family in ("qwen3_5", "gemma4"):
        write_readings(family)
