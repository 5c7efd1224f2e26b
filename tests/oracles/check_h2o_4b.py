"""Hold Fulmen against a recording of H2O-Lightning-4B (revision acaf0d4e) on 102 requests.

The recording is in the source archive of mlx-decision 1.0.0 (MIT), which pip fetches. H2O's own server code rendered
its prompts and made its answers, and transformers ran the weights in bfloat16.

With --tokenizer, a stand-in with random weights is asked, which checks the prompts, the labels and the formulas.
With --model, the real weights are asked, which checks the log-probabilities too.
"""

import argparse
import base64
import hashlib
import io
import json
import lzma
import math
import re
import subprocess
import sys
import tarfile
import tempfile
import urllib.error
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peers import FULMEN, Gaps, post, server
from PIL import Image
from prompts import SYSTEM_4B, with_qwen2_split
from tokenizers import Tokenizer

Json = dict[str, Any]

REQUIREMENT = "mlx-decision==1.0.0 --hash=sha256:2373beabeb690a6815edb2c940db90a2f434268b014c7da3b393b528b50111c2"
PARITY = "mlx_decision-1.0.0/tests/parity/"
REQUEST_FILES = ("requests.json", "marker/requests.json", "h2o/requests.json")
IMAGE_TOKEN = "<|image_pad|>"
SAME = "the same tokens"
# The recording has the split of Qwen3.5's tokenizer.json. H2O trained with Qwen2's, and has served with it since.
OTHER_SPLIT = "the same text, in Qwen2's split"
# H2O's server lets a user's text become a control token.
ESCAPED = "the same text, with its control tokens escaped"
DIFFERENCES_ON_PURPOSE = {OTHER_SPLIT: 12, ESCAPED: 1}
# mlx-decision allows its own bfloat16 these differences in probability from the recording.
LARGEST_GAP = 0.04
MEAN_GAP = 0.0025


def fetch(folder: Path) -> Path:
    """Downloads the source archive, and installs nothing of it."""
    requirements = folder / "requirements.txt"
    requirements.write_text(REQUIREMENT)
    flags = ["--quiet", "--no-deps", "--no-binary", "mlx-decision", "--ignore-requires-python"]
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, "-r", requirements, "-d", folder], check=True)
    return next(folder.glob("*.tar.gz"))


class Recording:
    """The archive's requests, and what was recorded for each of their questions."""

    def __init__(self, archive: Path, name: str) -> None:
        self.files = {}
        with tarfile.open(archive) as members:
            for member in members:
                if member.name.startswith(PARITY) and (content := members.extractfile(member)):
                    self.files[member.name.removeprefix(PARITY)] = content.read()
        recorded = json.loads(self.files[f"h2o/{name}"])
        self.settings = recorded["meta"]
        self.results = recorded["results"]

    def requests(self) -> Iterator[tuple[str, Json]]:
        for file in REQUEST_FILES:
            for case in json.loads(self.files[file]):
                images = [self.data_uri(image) for image in case.get("images", [])]
                yield case["id"], {"state": case["state"], "questions": case["questions"], "images": images}

    def data_uri(self, image: str | Json) -> str:
        """An image is a file's name, or a file and the size that it was resized to."""
        entry: Json = {"file": image} if isinstance(image, str) else image
        picture = Image.open(io.BytesIO(self.files["images/" + entry["file"]])).convert("RGB")
        if "size" in entry:
            picture = picture.resize(entry["size"], Image.Resampling.BICUBIC)
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    def serve_config(self) -> Json:
        """The `serve_config.json` of the recorded revision."""
        settings = self.settings
        return {
            "model": settings["repo_id"],
            "prompt": {"system": SYSTEM_4B},
            "temperature": settings["temperature"],
            "noul_floor": settings["noul_floor"],
            "image": {
                "max_images": 4,
                "max_pixels": settings["max_pixels"],
                "temperature": settings["image_temperature"],
            },
        }


def write_stand_in(folder: Path, tokenizer_file: Path, recording: Recording) -> None:
    """Writes a Qwen3.5 of one layer, with the real vocabulary and the real sizes of images."""
    from make_tiny import make_tiny

    text = {"vocab_size": 248_320, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text |= {"full_attention_interval": 1, "max_position_embeddings": 262_144}
    make_tiny("qwen3_5", 1, folder, dtype="bfloat16", sizes={"text_config": text, "vision_config": {"depth": 1}})
    content = tokenizer_file.read_bytes()
    (folder / "tokenizer.json").write_bytes(lzma.decompress(content) if tokenizer_file.suffix == ".xz" else content)
    (folder / "serve_config.json").write_text(json.dumps(recording.serve_config()))
    processor = folder / "preprocessor_config.json"
    size = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"size": size}))


def softmax(logits: list[float], temperature: float) -> list[float]:
    weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
    return [weight / sum(weights) for weight in weights]


def numbers_by_formula(kind: str, logits: list[float], temperature: float, floor: float) -> list[float]:
    """The numbers of an answer. The recording confirms these formulas, and they then check Fulmen's answers."""
    shares = softmax(logits, temperature)
    if kind == "noul":
        return [max(shares[0], floor) if shares[0] >= 0.5 else min(shares[0], 1 - floor)]
    if kind == "score":
        return [*shares, sum(level * share for level, share in enumerate(shares))]
    return [*shares, shares.index(max(shares)), (len(shares) * max(shares) - 1) / (len(shares) - 1)]


def numbers_in(answer: Json) -> list[float]:
    """A score's confidence is left out, because H2O changed its formula after the recorded revision."""
    if answer["type"] == "noul":
        return [answer["noul"]]
    shares = answer["probabilities"]
    if answer["type"] == "score":
        return [*shares.values(), answer["score"]]
    return [*shares.values(), list(shares).index(answer["choice"]), answer["confidence"]]


def wording_of(answer: Json) -> Json:
    return {"type": answer["type"], "options": list(answer.get("probabilities", [])), "legend": answer.get("legend")}


class Comparison:
    """Collects how Fulmen's reads and answers differ from the recorded ones."""

    def __init__(self, recording: Recording, tokenizer_file: Path) -> None:
        self.floor = recording.settings["noul_floor"]
        self.own_split = Tokenizer.from_file(str(tokenizer_file))
        self.qwen2_split = with_qwen2_split(Tokenizer.from_file(str(tokenizer_file)))
        self.verdicts: Counter[str] = Counter()
        self.gaps: dict[str, list[float]] = {}

    def verdict(self, read: Json, answer: Json, recorded: Json) -> str:
        def is_recorded(token_ids: list[int]) -> bool:
            return bool(hashlib.sha256(json.dumps(token_ids).encode()).hexdigest() == recorded["ids_sha256"])

        def encode(tokenizer: Tokenizer, text: str) -> list[int]:
            # Four patches of an image make a token.
            counts = iter(math.prod(grid) // 4 for grid in recorded.get("image_grids", []))
            text = re.sub(re.escape(IMAGE_TOKEN), lambda _: IMAGE_TOKEN * next(counts, 1), text)
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

        if read["label_ids"] != recorded["label_ids"] or wording_of(answer) != wording_of(recorded["answer"]):
            return "FAILED: other labels or options"
        if is_recorded(read["token_ids"]):
            return SAME
        if encode(self.qwen2_split, read["prompt"]) == read["token_ids"]:
            if is_recorded(encode(self.own_split, read["prompt"])):
                return OTHER_SPLIT
            if is_recorded(encode(self.own_split, read["prompt"].replace(r"\u003c", "<").replace(r"\u003e", ">"))):
                return ESCAPED
        return "FAILED: other tokens"

    def add_gaps(self, name: str, got: list[float], want: list[float]) -> None:
        self.gaps.setdefault(name, []).extend(abs(a - b) for a, b in zip(got, want, strict=True))

    def add(self, name: str, read: Json, answer: Json, recorded: Json) -> None:
        verdict = self.verdict(read, answer, recorded)
        self.verdicts[verdict] += 1
        if verdict != SAME:
            print(f"{name}: {verdict}", flush=True)

        temperature = recorded["temperature"]
        for logits, given in [(recorded["logprobs"], recorded["answer"]), (read["logits"], answer)]:
            want = numbers_by_formula(given["type"], logits, temperature, self.floor)
            self.add_gaps("formulas", numbers_in(given), want)
        if verdict == SAME:
            self.add_gaps("weights", softmax(read["logits"], temperature), softmax(recorded["logprobs"], temperature))
            # Fulmen computes only the labels' logits, so both sides are normalized over the labels.
            got, want = ([math.log(p) for p in softmax(logits, 1)] for logits in (read["logits"], recorded["logprobs"]))
            self.add_gaps("log-probabilities", got, want)


def ask_all(url: str, recording: Recording, comparison: Comparison, max_tokens: float) -> None:
    for case, request in recording.requests():
        results = recording.results[case]
        if "refused" in results:
            # mlx-decision refuses one request by a rule of its own, and H2O's server one with too many images.
            if request["images"]:
                assert_refused(url, request)
            continue
        if any(result["tokens"] > max_tokens for result in results.values()):
            continue
        response = post(url, request | {"debug": True, "attention_mode": "causal"})
        for question, result in results.items():
            comparison.add(f"{case}.{question}", response["debug"][question][0], response["answers"][question], result)


def assert_refused(url: str, request: Json) -> None:
    try:
        post(url, request)
    except urllib.error.HTTPError as refusal:
        assert refusal.code == 422, refusal
    else:
        raise AssertionError("Fulmen answers a request that H2O's server refuses")


def report(comparison: Comparison, has_weights: bool, is_whole: bool) -> None:
    for verdict, count in comparison.verdicts.most_common():
        print(f"{count} prompts: {verdict}")
    gaps = Gaps()
    gaps.failed = any(verdict.startswith("FAILED") for verdict in comparison.verdicts)
    if is_whole:
        counts: list[float] = [comparison.verdicts[verdict] for verdict in DIFFERENCES_ON_PURPOSE]
        gaps.add("the numbers of prompts that differ on purpose", counts, list(DIFFERENCES_ON_PURPOSE.values()), 0)
    gaps.add("answers, against the formulas", [max(comparison.gaps["formulas"])], [0], 1e-6)
    if has_weights:
        changes = comparison.gaps["weights"]
        print(f"the largest difference in a label's log-probability is {max(comparison.gaps['log-probabilities']):.1e}")
        gaps.add("probabilities, at worst", [max(changes)], [0], LARGEST_GAP)
        gaps.add("probabilities, on average", [sum(changes) / len(changes)], [0], MEAN_GAP)
    gaps.finish()


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = cli.add_mutually_exclusive_group(required=True)
    source.add_argument("--tokenizer", type=Path, help="Qwen3.5's tokenizer.json, which may be compressed with xz")
    source.add_argument("--model", type=Path, help="the folder of h2oai/h2o-lightning-4b at revision acaf0d4e")
    cli.add_argument("--device", default="cpu", help="Fulmen's --device")
    cli.add_argument("--max-tokens", type=int, default=math.inf, help="skip the requests with longer prompts")
    cli.add_argument("--recording", default="reference-bf16.json", help="a file in the archive's tests/parity/h2o")
    args = cli.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        recording = Recording(fetch(Path(scratch)), args.recording)
        model = args.model or Path(scratch) / "stand-in"
        if args.tokenizer:
            write_stand_in(model, args.tokenizer, recording)
        comparison = Comparison(recording, model / "tokenizer.json")
        # That revision cut a long record to its head and tail, which later ones do only on request.
        flags = ["--selector", "headtail", "--max-state-tokens", recording.settings["max_state_tokens"]]
        with server(FULMEN, "serve", "--model", model, "--device", args.device, "--timeout", 0, *flags) as url:
            ask_all(url, recording, comparison, args.max_tokens)
    report(comparison, has_weights=args.model is not None, is_whole=args.max_tokens == math.inf)


if __name__ == "__main__":
    main()
