"""Train a LoRA on SmolLM2 in Q8_0, export it to Q8_0, and check that the export keeps the fine-tune.

The export must give 98% of the adapter's answers, and keep 90% of its update to the weights as gguf-py reads them. To
show that training mattered, the base must give fewer than 90% of those answers. It takes about three minutes on two
cores.

usage: check_merge.py TRAIN_ROWS.jsonl TEST_ROWS.jsonl [TRAIN_QUESTIONS [TEST_QUESTIONS]]
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy
from peers import SMOLLM, fulmen

TRAIN_QUESTIONS = 400
TEST_QUESTIONS = 300


def sample_rows(source: Path, question_count: int, out: Path) -> Path:
    lines = source.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    with out.open("w") as file:
        while lines and question_count > 0:
            line = lines.pop()
            file.write(line)
            question_count -= len(json.loads(line)["questions"])
    return out


def export(model: object, target: str, out: Path) -> Path:
    manifest = fulmen("export", "--model", model, "--to", target, "--out", out, "--no-self-check")
    return out / str(manifest["artifacts"][0]["path"])


def kept_share(base: Path, exact: Path, exported: Path) -> float:
    """The projection of the exported file's change from the base on the exact update."""
    files = [{tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors} for path in (base, exact, exported)]
    dot_product = 0.0
    squared_norm = 0.0
    for name in files[0]:
        if name.startswith("blk."):
            start, merged, rounded = (gguf.dequantize(file[name].data, file[name].tensor_type) for file in files)
            update = (merged - start).astype(numpy.float64)
            dot_product += float(numpy.sum((rounded - start) * update))
            squared_norm += float(numpy.sum(update * update))
    return dot_product / squared_norm


def label_logits(model: Path, rows: Path, out: Path) -> list[Any]:
    fulmen("read", "--model", model, "--data", rows, "--out", out)
    reads = map(json.loads, out.read_text().splitlines()[1:])
    return [numpy.array(read["logits"]) for read in reads if "logits" in read]


def same_answers(got: list[Any], want: list[Any]) -> float:
    return float(numpy.mean([a.argmax() == b.argmax() for a, b in zip(got, want, strict=True)]))


def logit_distance(got: list[Any], want: list[Any]) -> float:
    """The root mean square difference, apart from the shift of a question's logits, which changes no answer."""
    return float(numpy.sqrt(numpy.mean([numpy.var(a - b) for a, b in zip(got, want, strict=True)])))


def main() -> None:
    train_questions = int(sys.argv[3]) if len(sys.argv) > 3 else TRAIN_QUESTIONS
    test_questions = int(sys.argv[4]) if len(sys.argv) > 4 else TEST_QUESTIONS
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        train = sample_rows(Path(sys.argv[1]), train_questions, scratch / "train.jsonl")
        test = sample_rows(Path(sys.argv[2]), test_questions, scratch / "test.jsonl")
        base = export(SMOLLM, "Q8_0", scratch / "base")
        adapter = scratch / "adapter"
        fulmen("train", "--model", base, "--data", train, "--out", adapter)
        exported = export(adapter, "Q8_0", scratch / "release")
        kept = kept_share(base, export(adapter, "F32", scratch / "exact"), exported)
        print(f"the export keeps {kept:.1%} of the update", flush=True)

        want = label_logits(adapter, test, scratch / "adapter.jsonl")
        same = {}
        for name, model in (("export", exported), ("base", base)):
            got = label_logits(model, test, scratch / f"{name}.jsonl")
            same[name] = same_answers(got, want)
            distance = logit_distance(got, want)
            print(f"the {name} gives {same[name]:.1%} of {len(want)} answers; its logits are {distance:.3f} away")
    sys.exit(int(not (kept >= 0.9 and same["export"] >= 0.98 and same["base"] < 0.9)))


if __name__ == "__main__":
    main()
