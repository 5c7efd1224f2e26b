"""Check a GPU: its kernels, then parity and speed beside PyTorch, on random slices at the 4B's and the 31B's widths.

It downloads nothing, and needs a release build with `--features cuda`. It fails if Fulmen's logits are further from
PyTorch's in f32 than PyTorch's own in bf16, or if serving misses its targets. `--device cpu` tries the script itself.
"""

import argparse
import json
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from make_tiny import make_tiny
from peers import FULMEN, Gaps, fulmen, load_transformers, post, server
from peft import LoraConfig, get_peft_model
from prompts import Prompt, render

SLICES: dict[str, dict[str, Any]] = {
    "qwen3_5": {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma4": {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 1024,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
}
# How many times as fast as transformers, by the number of questions.
TARGETS = {1: 1.5, 6: 3.0}
RECORD_CHARACTERS = 300
STEP_QUESTIONS = 8
EXACT_LIMIT = 1e-3


def asking(generator: random.Random, questions: int) -> dict[str, Any]:
    """A request whose record is new, so that no cache knows it."""
    state = "".join(generator.choices(string.ascii_lowercase + " " * 5, k=RECORD_CHARACTERS))
    criteria = dict.fromkeys(("low", "fair", "high"))
    return {
        "state": state,
        "questions": {f"q{at}": {"instructions": f"Rate part {at}.", "criteria": criteria} for at in range(questions)},
    }


def their_logits(model: Any, prompts: list[Prompt]) -> Any:
    """One padded batch, and only the labels' rows of the head: the fastest plain use of transformers."""
    lengths = [len(prompt.token_ids) for prompt in prompts]
    padded = [prompt.token_ids + [0] * (max(lengths) - len(prompt.token_ids)) for prompt in prompts]
    hidden = model.model.language_model(input_ids=torch.tensor(padded, device=model.device), use_cache=False)[0]
    last = hidden[range(len(prompts)), [length - 1 for length in lengths]]
    logits = (last @ model.lm_head.weight[prompts[0].label_ids].T).float()
    cap = getattr(model.config.text_config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


@torch.inference_mode()
def their_answer(model: Any, prompts: list[Prompt]) -> list[float]:
    return list(their_logits(model, prompts).flatten().tolist())


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def check_parity(gaps: Gaps, folder: Path, device: str, model: Any) -> None:
    """It leaves `model` in bf16."""
    body = asking(random.Random(0), 6)
    prompts = list(render(folder, body).values())
    want = their_answer(model, prompts)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    their_gap = max(abs(a - b) for a, b in zip(their_answer(model, prompts), want, strict=True))
    kind, colon, index = device.partition(":")
    for name, limit in ((f"{kind}-exact{colon}{index}", EXACT_LIMIT), (device, their_gap)):
        reads = fulmen("decide", "-", "--model", folder, "--device", name, body=body | {"debug": True})["debug"]
        got = [logit for [read] in reads.values() for logit in read["logits"]]
        gaps.add(f"{folder.name} on {name}, against transformers in f32", got, want, limit)


def race_serving(gaps: Gaps, folder: Path, device: str, model: Any, rounds: int) -> None:
    generator = random.Random(1)
    with server(FULMEN, "serve", "--model", folder, "--device", device, "--text-only") as url:
        for questions, target in TARGETS.items():
            turns = []
            for body in [asking(generator, questions) for _ in range(1 + rounds)]:
                prompts = list(render(folder, body).values())
                turns.append((timed(partial(post, url, body)), timed(partial(their_answer, model, prompts))))
            ours, theirs = (statistics.median(side) for side in zip(*turns[1:], strict=True))
            gaps.failed |= theirs / ours < target
            print(
                f"{folder.name}, {questions} question(s): Fulmen {ours:.1f} ms, transformers {theirs:.1f} ms, "
                f"{theirs / ours:.2f} times as fast (target {target})",
                flush=True,
            )


def race_training(folder: Path, device: str, model: Any, rounds: int) -> None:
    generator, data, out = random.Random(2), folder.parent / "rows.jsonl", folder.parent / f"{folder.name}-adapter"
    rows = [asking(generator, 1) | {"labels": {"q0": "low"}} for _ in range((1 + rounds) * STEP_QUESTIONS)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    fulmen("train", "--model", folder, "--data", data, "--out", out, "--device", device, "--batch", STEP_QUESTIONS)
    events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    ours = [1000 * event["seconds"] for event in events if event["event"] == "step"]

    get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=r".*language_model.*proj(_qkv|_z|_a|_b)?"))
    optimizer = torch.optim.AdamW([parameter for parameter in model.train().parameters() if parameter.requires_grad])

    def step(prompts: list[Prompt]) -> float:
        loss = -their_logits(model, prompts).log_softmax(1)[:, 0].mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    prompts = [render(folder, row)["q0"] for row in rows]
    theirs = [timed(partial(step, prompts[at:][:STEP_QUESTIONS])) for at in range(0, len(rows), STEP_QUESTIONS)]
    own, other = statistics.median(ours[1:]), statistics.median(theirs[1:])
    print(f"{folder.name}, a LoRA step: Fulmen {own:.0f} ms, PEFT {other:.0f} ms, {other / own:.2f} times as fast")


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--device", default="cuda")
    cli.add_argument("--rounds", type=int, default=9)
    cli.add_argument("--tiny", action="store_true", help="at the tests' widths, which makes the times meaningless")
    args, gaps = cli.parse_args(), Gaps()
    for found in fulmen("doctor", "--device", args.device)["machine"]:
        print(f"{found['name']}: {found['found']}")
    for architecture, text in SLICES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / architecture
            tower = {"out_hidden_size": text["hidden_size"]} if architecture == "qwen3_5" else {}
            sizes = None if args.tiny else {"text_config": text, "vision_config": tower}
            make_tiny(architecture, 1, folder, dtype="bfloat16", sizes=sizes)
            model = load_transformers(folder).to(args.device)
            model.set_attn_implementation("sdpa")
            check_parity(gaps, folder, args.device, model)
            race_serving(gaps, folder, args.device, model, args.rounds)
            race_training(folder, args.device, model, args.rounds)
    gaps.finish()


if __name__ == "__main__":
    main()
