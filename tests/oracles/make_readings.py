"""Write tests/fixtures/<architecture>/readings.json: transformers' logits for two-way and second reads."""

import copy
import json
import string
from typing import Any

import torch
from peers import FIXTURES, label_logits, load_transformers, request, two_way_logits
from prompts import as_text, render
from tokenizers import Tokenizer

AGAIN = "\n\nRead the same input again before answering:\n"


def plain_request() -> Any:
    """It has a long array and over ten options, which the header layout treats apart, and nothing to escape."""
    teams = {name: None if at % 2 else f"team {at}" for at, name in enumerate("abcdefghijk")}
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
    if isinstance(value, dict):
        return {key: numbered(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [numbered(item) for item in value]
    rows = [{"_index": at} | (item if isinstance(item, dict) else {"value": item}) for at, item in enumerate(items)]
    return rows if len(items) >= 8 else items


def header_pieces(body: Any, name: str) -> list[str]:
    """The 31B's re-read of one question, in the pieces that are tokenized apart."""

    def asked(question: Any) -> str:
        return as_text(question.get("instructions", "Which answer fits the context?"), ensure_ascii=False)

    question = body["questions"][name]
    criteria = question["criteria"]
    if question.get("type") == "noul":
        criteria = {"no": criteria.get("false"), "yes": criteria.get("true")}
    options = [f"{key}: {text}" if text else key for key, text in criteria.items()]
    lines = [["\n(", label, f") {option}"] for label, option in zip(string.ascii_uppercase, options, strict=False)]
    flat = [piece for line in lines for piece in line]
    asking = [f"\n\nQuestion: {asked(question)}\nOptions:", *(flat if len(options) > 10 else ["".join(flat)])]
    bullets = "".join(f"- {asked(other)}\n" for other in body["questions"].values())
    listing = f"Questions that will be asked about the context:\n{bullets}\n"
    context = "Context:\n" + json.dumps(numbered(body["state"]), ensure_ascii=False)
    tail = "<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    return ["<bos><|turn>user\n", listing, context, *asking, AGAIN + listing + context, *asking, tail, "Answer: ("]


def write_readings(architecture: str) -> None:
    folder, body = FIXTURES / architecture, plain_request()
    model, tokenizer = load_transformers(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(*pieces: str) -> list[int]:
        return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False).ids]

    def read(token_ids: list[int], label_ids: list[int], how: Any = two_way_logits) -> dict[str, Any]:
        return {"tokens": len(token_ids), "logits": how(model, token_ids, label_ids).tolist()}

    firsts, backwards = render(folder, body), copy.deepcopy(body)
    for name in ("team", "many"):
        backwards["questions"][name]["criteria"] = dict(reversed(body["questions"][name]["criteria"].items()))
    rereads = {}
    for name, first in firsts.items():
        if architecture == "gemma4" and name != "mood":
            labels = encode(*string.ascii_uppercase[: len(first.label_ids) // 2])
            rereads[name] = read(encode(*header_pieces(body, name)), labels)
        elif architecture == "qwen3_5" and name != "late":
            turn = first.prompt.split("<|im_start|>user\n")[1].split("<|im_end|>")[0]
            rereads[name] = read(encode(first.prompt.replace(turn, turn + AGAIN + turn)), first.label_ids)
    readings = {
        "two_way": {name: read(p.token_ids, p.label_ids) for name, p in render(folder, request()).items()},
        "request": body,
        "first": {name: read(p.token_ids, p.label_ids) for name, p in firsts.items()},
        "reread": rereads,
        "reversed_one_way": {
            n: read(p.token_ids, p.label_ids, label_logits) for n, p in render(folder, backwards).items()
        },
    }
    (folder / "readings.json").write_text(json.dumps(readings, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for family in ("qwen3_5", "gemma4"):
        write_readings(family)
