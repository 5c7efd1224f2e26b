"""Write tests/fixtures/<architecture>/sightings.json, which holds transformers' results for images and generation.

The results are label logits for prompts with images, a generated bounding box, and the analyses that the model writes
before it answers in reasoning mode.
"""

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

# The tokens that open an image, stand for each of its embeddings, and close it.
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
# Each model's JSON key for a box, the order of its coordinates, and the order of the image's sides in its prompt.
BOX_FORMATS = {
    "qwen3_5": ("bbox_2d", "x1, y1, x2, y2", "width and height"),
    "gemma4": ("box_2d", "y1, x1, y2, x2", "height and width"),
}
TIGHTNESS_QUESTION = (
    "Does the red box drawn on the image tightly contain the block, with the whole of it inside and little else?"
)
ANALYSIS_TOKENS = 48
# The tiny Gemma tokenizer's control tokens have the ids from 0 to this one.
LAST_GEMMA_CONTROL = 15


class ReferenceModel:
    """Runs one tiny checkpoint in transformers, with the prompts that Fulmen is expected to build."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.folder = FIXTURES / architecture
        self.model = load_transformers(self.folder)
        self.tokenizer = load_tokenizer(self.folder)[1]
        self.system = SYSTEM_31B if architecture == "gemma4" else SYSTEM_4B

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def inputs(self, prompt: str, images: list[Any], budget: int) -> dict[str, Any]:
        """Returns the model's inputs for a prompt, with the images at the start of the user's turn.

        `budget` is the most tokens for one image, and only Gemma uses it.
        """
        processor = AutoImageProcessor.from_pretrained(self.folder)
        before, image_token, after = MARKERS[self.architecture]
        if self.architecture == "gemma4":
            inputs = dict(processor(images, max_soft_tokens=budget, return_tensors="pt"))
            counts = [int(count) for count in inputs.pop("num_soft_tokens_per_image")]
        else:
            inputs = dict(processor(images, return_tensors="pt"))
            counts = [int(grid.prod()) // 4 for grid in inputs["image_grid_thw"]]
        image_text = "".join(before + image_token * count + after for count in counts)
        ids = torch.tensor([self.encode(prompt.replace("user\n", "user\n" + image_text, 1))])
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == self.tokenizer.token_to_id(image_token)).long()}

    def with_two_way_masks(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Adds the attention masks and positions for two-way (bidirectional) reading.

        Full-attention layers see every token. Sliding-window layers stay causal, except within an image.
        """
        is_image = inputs["mm_token_type_ids"]
        steps = torch.arange(is_image.shape[1])
        distance = (steps[:, None] - steps)[None, None]
        masks = {"full_attention": torch.zeros(distance.shape), "linear_attention": None}
        if self.architecture == "qwen3_5":
            positions = self.model.model.get_rope_index(inputs["input_ids"], is_image, inputs["image_grid_thw"])[0]
        else:
            positions = steps[None]
            blocks = (1 - is_image[0]).cumsum(0)
            same_image = (blocks[:, None] == blocks) & (is_image.T * is_image > 0)
            visible = ((distance >= 0) | same_image) & (distance < self.model.config.text_config.sliding_window)
            masks["sliding_attention"] = torch.where(visible, 0, torch.finfo(torch.float32).min)
        return inputs | {"attention_mask": masks, "position_ids": positions}

    def read(self, state: Any, questions: Any, images: list[Any], budget: int, two_way: bool = False) -> Any:
        """Returns the token count and the label logits of each question about a record with images."""
        reads = {}
        for name, prompt in render(self.folder, {"state": state, "questions": questions}).items():
            inputs = self.inputs(prompt.prompt, images, budget)
            logits = self.model(**(self.with_two_way_masks(inputs) if two_way else inputs), use_cache=False).logits
            reads[name] = {"tokens": inputs["input_ids"].shape[1], "logits": logits[0, -1, prompt.label_ids].tolist()}
        return reads

    def chat(self, system: str, turn: str) -> str:
        """Wraps a system prompt and a user's turn in the model's chat format."""
        if self.architecture == "gemma4":
            opening = f"<bos><|turn>system\n{system}<turn|>\n<|turn>user\n"
            return f"{opening}{turn}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
        thought = "<think>\n\n</think>\n\n" if self.architecture == "qwen3_5" else ""
        opening = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
        return f"{opening}{turn}<|im_end|>\n<|im_start|>assistant\n{thought}"

    def box(self, image: Any) -> Any:
        """Generates a bounding box by constrained greedy decoding, and asks the presence and tightness questions.

        The box's confidence is the product of the probabilities of each coordinate's first digit.
        """
        key, numbers, sides = BOX_FORMATS[self.architecture]
        turn = (
            "the block in `photo`\n\nFind it in the image and return exactly one bounding box. Reply with JSON only, "
        )
        turn += f'no explanation.\nFormat: {{"{key}": [{numbers}]}} where the coordinates are integers from 0 to 1000, '
        inputs = self.inputs(self.chat(BOX_SYSTEM, turn + f"relative to the image {sides}."), [image], 70)
        start = inputs["input_ids"].shape[1]
        end = self.model.config.text_config.eos_token_id
        box_pattern = regex.compile(rf'\{{"{key}": \[' + ", ".join([r"(1000|[1-9]\d{0,2}|0)"] * 4) + r"\]\}")
        vocabulary = self.tokenizer.get_vocab(with_added_tokens=False).items()
        texts = {
            token_id: self.tokenizer.decode([token_id]) for token, token_id in vocabulary if not token.startswith("<")
        }

        def allowed(_: int, ids: Any) -> list[int]:
            """Returns the tokens that keep the output a prefix of a valid box, or else the end token."""
            so_far = self.tokenizer.decode(ids[start:].tolist())
            return [
                token_id for token_id, text in texts.items() if box_pattern.fullmatch(so_far + text, partial=True)
            ] or [end]

        settings = {"max_new_tokens": 60, "output_scores": True, "return_dict_in_generate": True, "eos_token_id": end}
        result = self.model.generate(**inputs, do_sample=False, prefix_allowed_tokens_fn=allowed, **settings)
        ids = result.sequences[0, start:-1].tolist()
        confidence = 1.0
        for step, token_id in enumerate(ids):
            if texts[token_id] in string.digits and texts[ids[step - 1]] in "[ ":
                confidence *= float(result.scores[step][0].softmax(0)[token_id])
        edges = [number / 1000 for number in json.loads(self.tokenizer.decode(ids))[key]]
        xs, ys = (edges[::2], edges[1::2]) if key == "bbox_2d" else (edges[1::2], edges[::2])
        edges = [min(xs), min(ys), max(xs), max(ys)]
        drawn = image.copy()
        corners = [int(edge * side) for edge, side in zip(edges, image.size * 2, strict=True)]
        ImageDraw.Draw(drawn).rectangle(corners, outline=(255, 0, 0), width=2)

        def check(instructions: str, checked_image: Any) -> Any:
            question = {"type": "noul", "instructions": instructions, "criteria": {"true": "yes", "false": "no"}}
            return self.read({"image": "[image 1]"}, {"q": question}, [checked_image], 70)["q"]

        checks = [check("Is the block visible in the image?", image), check(TIGHTNESS_QUESTION, drawn)]
        return {"tokens": start, "generated_ids": ids, "edges": edges, "sureness": confidence, "checks": checks}

    def reason(self, state: str) -> Any:
        """Generates an analysis for each question, and reads the label logits with that analysis in the prompt."""
        contract = (ROOT / "configs/contracts/h2o-lightning-4b.toml").read_text()
        wording = tomllib.loads(contract)["reasoning"]
        analyses = {}
        stops = self.encode("<turn|><eos>" if self.architecture == "gemma4" else "<|im_end|><|endoftext|>")
        before, after = self.chat(self.system, "\0").split("\0")
        for name, first in render(self.folder, {"state": state, "questions": QUESTIONS}).items():
            turn = first.prompt.removeprefix(before).split(after)[0]
            ids = torch.tensor([self.encode(self.chat(wording["system"], turn + wording["request"]))])
            settings = {"do_sample": False, "max_new_tokens": ANALYSIS_TOKENS, "eos_token_id": stops}
            generated = self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :]
            generated = [token_id for token_id in generated.tolist() if token_id not in stops]
            # Byte tokens are decoded by hand, because `tokenizers` drops the valid part of a run that has bad UTF-8.
            token_texts = [
                self.tokenizer.id_to_token(token_id) or "" for token_id in generated if token_id > LAST_GEMMA_CONTROL
            ]
            if self.architecture == "gemma4":
                parts = [
                    bytes.fromhex(t[3:5]) if t.startswith("<0x") else t.replace("▁", " ").encode() for t in token_texts
                ]
                text = b"".join(parts).decode(errors="replace")
            else:
                text = self.tokenizer.decode(generated)
            text = text.strip(" \t\n\r\x0b\x0c")
            lead, closing = wording["around_analysis"]
            second = self.encode(first.prompt.replace(turn, turn + lead + text + closing))
            logits = label_logits(self.model, second, first.label_ids).tolist()
            analyses[name] = {"generated_ids": generated, "analysis": text, "tokens": len(second), "logits": logits}
        return analyses


def reference_results(architecture: str) -> Any:
    """Returns the contents of one architecture's file."""
    reference = ReferenceModel(architecture)
    results = {"questions": QUESTIONS, "reasoned": reference.reason("The parcel is a green block.")}
    if architecture in MARKERS:
        wide = Image.open(FIXTURES / "images/wide.png")
        tall = Image.open(FIXTURES / "images/tall.png")
        for mode, two_way in (("causal", False), ("bidirectional", True)):
            results[f"one/{mode}"] = reference.read({"photo": "[image 1]"}, QUESTIONS, [wide], 70, two_way)
            results[f"three/{mode}"] = reference.read(
                ["[image 2]", "[image 3]"], QUESTIONS, [tall, wide, tall], 70, two_way
            )
        results["box"] = reference.box(tall)
    if architecture == "gemma4":
        results |= {str(size): reference.read({"photo": "[image 1]"}, QUESTIONS, [wide], size) for size in (560, 1120)}
    return results


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for family in ARCHITECTURES:
        (FIXTURES / family / "sightings.json").write_text(
            json.dumps(reference_results(family), separators=(",", ":")) + "\n"
        )
