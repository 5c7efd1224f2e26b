"""Write tests/fixtures/<architecture>/sightings.json: transformers' reads of images, its boxes and its analyses."""

import json
import string
import tomllib
from typing import Any

import regex
import torch
from peers import ARCHITECTURES, FIXTURES, ROOT, label_logits, load_transformers
from PIL import Image, ImageDraw
from prompts import SYSTEM_4B, SYSTEM_31B, load_tokenizer, render
from transformers import AutoImageProcessor

MARKERS = {
    "qwen3_5": ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    "gemma4": ("<|image>", "<|image|>", "<image|>"),
}
QUESTIONS = {
    "colour": {"instructions": "Which colour?", "criteria": {"red": None, "green": None, "blue": None}},
    "block": {"type": "noul", "instructions": "Is there a block?"},
}
BOX_SYSTEM = (
    "You are a vision grounding engine. You locate the target named in the request in the image and reply with its "
    "bounding box as JSON."
)
BOX_FORMATS = {
    "qwen3_5": ("bbox_2d", "x1, y1, x2, y2", "width and height"),
    "gemma4": ("box_2d", "y1, x1, y2, x2", "height and width"),
}
TIGHT = "Does the red box drawn on the image tightly contain the block, with the whole of it inside and little else?"
ANALYSIS_TOKENS = 48
LAST_GEMMA_CONTROL = 15


class Peer:
    def __init__(self, architecture: str) -> None:
        self.architecture, self.folder = architecture, FIXTURES / architecture
        self.model, self.tokenizer = load_transformers(self.folder), load_tokenizer(self.folder)[1]
        self.system = SYSTEM_31B if architecture == "gemma4" else SYSTEM_4B

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def inputs(self, prompt: str, images: list[Any], budget: int) -> dict[str, Any]:
        """The images open the user's turn. Only Gemma has a budget."""
        processor, (before, soft, after) = AutoImageProcessor.from_pretrained(self.folder), MARKERS[self.architecture]
        if self.architecture == "gemma4":
            inputs = dict(processor(images, max_soft_tokens=budget, return_tensors="pt"))
            counts = [int(count) for count in inputs.pop("num_soft_tokens_per_image")]
        else:
            inputs = dict(processor(images, return_tensors="pt"))
            counts = [int(grid.prod()) // 4 for grid in inputs["image_grid_thw"]]
        shown = "".join(before + soft * count + after for count in counts)
        ids = torch.tensor([self.encode(prompt.replace("user\n", "user\n" + shown, 1))])
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == self.tokenizer.token_to_id(soft)).long()}

    def opened(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Two-way: full layers see everything, and sliding ones keep their window and their image blocks."""
        kinds = inputs["mm_token_type_ids"]
        steps = torch.arange(kinds.shape[1])
        behind = (steps[:, None] - steps)[None, None]
        masks = {"full_attention": torch.zeros(behind.shape), "linear_attention": None}
        if self.architecture == "qwen3_5":
            positions = self.model.model.get_rope_index(inputs["input_ids"], kinds, inputs["image_grid_thw"])[0]
        else:
            positions, blocks = steps[None], (1 - kinds[0]).cumsum(0)
            together = (blocks[:, None] == blocks) & (kinds.T * kinds > 0)
            seen = ((behind >= 0) | together) & (behind < self.model.config.text_config.sliding_window)
            masks["sliding_attention"] = torch.where(seen, 0, torch.finfo(torch.float32).min)
        return inputs | {"attention_mask": masks, "position_ids": positions}

    def read(self, state: Any, questions: Any, images: list[Any], budget: int, two_way: bool = False) -> Any:
        reads = {}
        for name, prompt in render(self.folder, {"state": state, "questions": questions}).items():
            inputs = self.inputs(prompt.prompt, images, budget)
            logits = self.model(**(self.opened(inputs) if two_way else inputs), use_cache=False).logits
            reads[name] = {"tokens": inputs["input_ids"].shape[1], "logits": logits[0, -1, prompt.label_ids].tolist()}
        return reads

    def chat(self, system: str, turn: str) -> str:
        if self.architecture == "gemma4":
            opening = f"<bos><|turn>system\n{system}<turn|>\n<|turn>user\n"
            return f"{opening}{turn}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
        thought = "<think>\n\n</think>\n\n" if self.architecture == "qwen3_5" else ""
        opening = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
        return f"{opening}{turn}<|im_end|>\n<|im_start|>assistant\n{thought}"

    def box(self, image: Any) -> Any:
        key, numbers, sides = BOX_FORMATS[self.architecture]
        turn = (
            "the block in `photo`\n\nFind it in the image and return exactly one bounding box. Reply with JSON only, "
        )
        turn += f'no explanation.\nFormat: {{"{key}": [{numbers}]}} where the coordinates are integers from 0 to 1000, '
        inputs = self.inputs(self.chat(BOX_SYSTEM, turn + f"relative to the image {sides}."), [image], 70)
        start, end = inputs["input_ids"].shape[1], self.model.config.text_config.eos_token_id
        shape = regex.compile(rf'\{{"{key}": \[' + ", ".join([r"(1000|[1-9]\d{0,2}|0)"] * 4) + r"\]\}")
        vocabulary = self.tokenizer.get_vocab(with_added_tokens=False).items()
        texts = {id: self.tokenizer.decode([id]) for token, id in vocabulary if not token.startswith("<")}

        def allowed(_: int, ids: Any) -> list[int]:
            so_far = self.tokenizer.decode(ids[start:].tolist())
            return [id for id, text in texts.items() if shape.fullmatch(so_far + text, partial=True)] or [end]

        settings = {"max_new_tokens": 60, "output_scores": True, "return_dict_in_generate": True, "eos_token_id": end}
        result = self.model.generate(**inputs, do_sample=False, prefix_allowed_tokens_fn=allowed, **settings)
        ids, sureness = result.sequences[0, start:-1].tolist(), 1.0
        for at, id in enumerate(ids):
            if texts[id] in string.digits and texts[ids[at - 1]] in "[ ":
                sureness *= float(result.scores[at][0].softmax(0)[id])
        edges = [number / 1000 for number in json.loads(self.tokenizer.decode(ids))[key]]
        xs, ys = (edges[::2], edges[1::2]) if key == "bbox_2d" else (edges[1::2], edges[::2])
        edges, drawn = [min(xs), min(ys), max(xs), max(ys)], image.copy()
        corners = [int(edge * side) for edge, side in zip(edges, image.size * 2, strict=True)]
        ImageDraw.Draw(drawn).rectangle(corners, outline=(255, 0, 0), width=2)

        def check(instructions: str, shown: Any) -> Any:
            question = {"type": "noul", "instructions": instructions, "criteria": {"true": "yes", "false": "no"}}
            return self.read({"image": "[image 1]"}, {"q": question}, [shown], 70)["q"]

        checks = [check("Is the block visible in the image?", image), check(TIGHT, drawn)]
        return {"tokens": start, "generated_ids": ids, "edges": edges, "sureness": sureness, "checks": checks}

    def reason(self, state: str) -> Any:
        contract = (ROOT / "configs/contracts/h2o-lightning-4b.toml").read_text()
        wording, analyses = tomllib.loads(contract)["reasoning"], {}
        stops = self.encode("<turn|><eos>" if self.architecture == "gemma4" else "<|im_end|><|endoftext|>")
        before, after = self.chat(self.system, "\0").split("\0")
        for name, first in render(self.folder, {"state": state, "questions": QUESTIONS}).items():
            turn = first.prompt.removeprefix(before).split(after)[0]
            ids = torch.tensor([self.encode(self.chat(wording["system"], turn + wording["request"]))])
            settings = {"do_sample": False, "max_new_tokens": ANALYSIS_TOKENS, "eos_token_id": stops}
            written = self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :]
            written = [id for id in written.tolist() if id not in stops]
            # A run of byte tokens that is partly UTF-8 keeps that part, which `tokenizers` would not do.
            spelled = [self.tokenizer.id_to_token(id) or "" for id in written if id > LAST_GEMMA_CONTROL]
            if self.architecture == "gemma4":
                parts = [
                    bytes.fromhex(t[3:5]) if t.startswith("<0x") else t.replace("▁", " ").encode() for t in spelled
                ]
                text = b"".join(parts).decode(errors="replace")
            else:
                text = self.tokenizer.decode(written)
            text, (lead, closing) = text.strip(" \t\n\r\x0b\x0c"), wording["around_analysis"]
            second = self.encode(first.prompt.replace(turn, turn + lead + text + closing))
            logits = label_logits(self.model, second, first.label_ids).tolist()
            analyses[name] = {"generated_ids": written, "analysis": text, "tokens": len(second), "logits": logits}
        return analyses


def sightings(architecture: str) -> Any:
    peer = Peer(architecture)
    found = {"questions": QUESTIONS, "reasoned": peer.reason("The parcel is a green block.")}
    if architecture in MARKERS:
        wide, tall = (Image.open(FIXTURES / f"images/{name}.png") for name in ("wide", "tall"))
        for mode, two_way in (("causal", False), ("bidirectional", True)):
            found[f"one/{mode}"] = peer.read({"photo": "[image 1]"}, QUESTIONS, [wide], 70, two_way)
            found[f"three/{mode}"] = peer.read(["[image 2]", "[image 3]"], QUESTIONS, [tall, wide, tall], 70, two_way)
        found["box"] = peer.box(tall)
    if architecture == "gemma4":
        found |= {str(size): peer.read({"photo": "[image 1]"}, QUESTIONS, [wide], size) for size in (560, 1120)}
    return found


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for family in ARCHITECTURES:
        (FIXTURES / family / "sightings.json").write_text(json.dumps(sightings(family), separators=(",", ":")) + "\n")
