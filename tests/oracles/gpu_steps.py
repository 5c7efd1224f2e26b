"""The steps of check_gpu.py, which runs each in a process of its own. A step prints its part of the report."""

import argparse
import json
import os
import random
import shutil
import statistics
import string
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peers import FIXTURES, FULMEN, Gaps, fulmen, label_logits, load_transformers, post, server, two_way_logits
from prompts import Prompt, render

# A few layers of each model, at the published widths.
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
EXACT_LIMIT = 1e-3
# Fulmen's error in bf16 may be this many times PyTorch's own.
BF16_FACTOR = 2
# The tiny tokenizers give about one token for a character, so a whole prompt is then about 650 tokens.
RECORD_CHARACTERS = 400
# This is past a sliding window and past one pass.
LONG_RECORD_CHARACTERS = 2200


@dataclass
class Check:
    """The settings of one run of the check."""

    folder: Path
    device: str
    rounds: int
    tiny: bool
    emulate: bool

    @property
    def exact_device(self) -> str:
        kind, colon, index = self.device.partition(":")
        return f"{kind}-exact{colon}{index}"

    @property
    def torch_device(self) -> str:
        return "cpu" if self.emulate else self.device

    @property
    def step_questions(self) -> int:
        return 1 if self.tiny else 8

    @property
    def serving_flags(self) -> list[str]:
        """A server warms up on prompts up to its context, which on the emulator is slow."""
        return ["--device", self.device, "--text-only", "--context", "1000" if self.tiny else "4096"]

    def model(self, architecture: str) -> Path:
        """A checkpoint of random bf16 weights, which the first step that needs it makes."""
        from make_tiny import make_tiny

        folder = self.folder / architecture
        if not folder.exists():
            text = SLICES[architecture]
            tower = {"out_hidden_size": text["hidden_size"]} if architecture == "qwen3_5" else {}
            sizes = None if self.tiny else {"text_config": text, "vision_config": tower}
            make_tiny(architecture, 1, folder.with_suffix(".partial"), dtype="bfloat16", sizes=sizes)
            folder.with_suffix(".partial").rename(folder)
        return folder

    def rows(self, name: str, count: int, characters: int = RECORD_CHARACTERS) -> tuple[Path, list[dict[str, Any]]]:
        """A file of labelled rows with one question each, and those rows."""
        generator = random.Random(2)
        rows = [asking(generator, 1, characters) | {"labels": {"q0": "low"}} for _ in range(count)]
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path, rows


def asking(generator: random.Random, questions: int, characters: int = RECORD_CHARACTERS) -> dict[str, Any]:
    """A request whose record is new, so that no cache knows it."""
    state = "".join(generator.choices(string.ascii_lowercase + " " * 5, k=characters))
    criteria = dict.fromkeys(("low", "fair", "high"))
    return {
        "state": state,
        "questions": {f"q{at}": {"instructions": f"Rate part {at}.", "criteria": criteria} for at in range(questions)},
    }


def doctor(check: Check) -> None:
    command = [str(FULMEN), "doctor", "--device", check.device]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    print(done.stderr, file=sys.stderr)
    assert done.returncode == 0, "doctor failed"
    assert "was declined" not in done.stderr, "cuBLASLt declined a product"


def sanitize(check: Check, architecture: str) -> None:
    """Reads and trains a tiny model under each of the sanitizer's tools that can tell something here."""
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    assert sanitizer or check.emulate, "compute-sanitizer was not found; it is part of the CUDA toolkit"
    data, [row] = check.rows(f"sanitize-{architecture}", 1, characters=20)
    request = data.with_suffix(".json")
    request.write_text(json.dumps({"state": row["state"], "questions": row["questions"]}))
    decide = ["decide", request]
    train = ["train", "--data", data, "--out", data.with_suffix(""), "--overwrite"]
    # Races are looked for in our own kernels only, so those runs leave cuBLASLt out.
    runs = [
        ("memcheck", decide, check.device),
        ("memcheck", train, check.device),
        ("racecheck", decide, check.exact_device),
        ("racecheck", train, check.exact_device),
    ]
    failures = 0
    for tool, arguments, device in runs:
        prefix = [] if check.emulate else [sanitizer, "--tool", tool, "--error-exitcode", 9, "--print-limit", 5]
        command = [*prefix, FULMEN, *arguments, "--model", FIXTURES / architecture, "--text-only", "--device", device]
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=False)
        checker = "the emulator's own checks" if check.emulate else tool
        print(f"{arguments[0]} on {device}, under {checker}: exit status {done.returncode}")
        for line in done.stdout.splitlines():
            if line.startswith("========="):
                print(line)
        failures += done.returncode != 0
    sys.exit(failures > 0)


def dequantize_fp8(source: Path, out: Path) -> Path:
    """An f32 copy of an FP8 folder, made by PyTorch, which transformers loads without further packages."""
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    scales = {name.removesuffix("_scale"): tensors.pop(name) for name in list(tensors) if name.endswith("weight_scale")}
    assert scales, "the folder has no FP8 weights"
    for name, scale in scales.items():
        tensors[name] = tensors[name].float() * scale.float()
    config = json.loads((source / "config.json").read_text())
    del config["quantization_config"]
    out.mkdir()
    (out / "config.json").write_text(json.dumps(config))
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    return out


def compare_logits(check: Check, gaps: Gaps, name: str, ours: Path, theirs: Path, bodies: list[dict[str, Any]]) -> None:
    """Fulmen reads `ours` in f32 and in bf16, and transformers reads the same weights from `theirs`."""

    def transformers_logits(dtype: str) -> list[float]:
        model = load_transformers(theirs, dtype).to(check.torch_device)
        logits: list[float] = []
        for body in bodies:
            read = two_way_logits if body["attention_mode"] == "two-way" else label_logits
            for prompt in render(ours, body).values():
                logits += read(model, prompt.token_ids, prompt.label_ids).tolist()
        return logits

    def fulmen_logits(device: str) -> list[float]:
        logits: list[float] = []
        for body in bodies:
            arguments = ["decide", "-", "--model", ours, "--device", device, "--text-only", "--context", 4096]
            for [read] in fulmen(*arguments, body=body | {"debug": True})["debug"].values():
                logits += read["logits"]
        return logits

    want = transformers_logits("float32")
    pytorch_gap = max(abs(a - b) for a, b in zip(transformers_logits("bfloat16"), want, strict=True))
    gaps.add(f"{name} weights, multiplied in f32", fulmen_logits(check.exact_device), want, EXACT_LIMIT)
    title = f"{name} weights, multiplied in bf16 (PyTorch: {pytorch_gap:.1e})"
    gaps.add(title, fulmen_logits(check.device), want, BF16_FACTOR * pytorch_gap)


def parity(check: Check, architecture: str) -> None:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    # cuDNN would otherwise round the f32 convolution to TF32.
    torch.backends.cudnn.allow_tf32 = False
    print(f"The largest gaps to transformers {transformers.__version__} in f32, on torch {torch.__version__}:")
    model = check.model(architecture)
    generator = random.Random(0)
    bodies = [
        asking(generator, 3, 100 if check.tiny else LONG_RECORD_CHARACTERS) | {"attention_mode": "one-way"},
        asking(generator, 2, 100 if check.tiny else RECORD_CHARACTERS) | {"attention_mode": "two-way"},
    ]
    gaps = Gaps()
    compare_logits(check, gaps, "bf16", model, model, bodies)
    release = check.folder / f"{architecture}-release"
    fulmen("export", "--model", model, "--to", "FP8", "--out", release, "--no-self-check", "--device", "cpu")
    dequantized = dequantize_fp8(release / "FP8", check.folder / f"{architecture}-dequantized")
    compare_logits(check, gaps, "FP8", release / "FP8", dequantized, bodies)
    gaps.finish()


def print_kernel_times(title: str, lines: list[str]) -> None:
    """`lines` are those of FULMEN_KERNEL_TIMES: a name, a tab, and microseconds."""
    assert lines, "no launch was timed"
    by_kernel = defaultdict(list)
    for line in lines:
        name, microseconds = line.split("\t")
        by_kernel[name.split("<")[0].rpartition("::")[2]].append(float(microseconds))
    total = sum(map(sum, by_kernel.values()))
    print(f"{title}: {len(lines)} launches, {total / 1e3:.2f} ms in kernels")
    print(f"{'kernel':<36}{'launches':>9}{'median us':>12}{'total us':>12}{'TFLOP/s':>9}")
    for name, times in sorted(by_kernel.items(), key=lambda item: -sum(item[1])):
        median = statistics.median(times)
        rate = ""
        if name.startswith("cuBLASLt "):
            rows, columns, depth = map(int, name.split()[1].split("x"))
            rate = f"{2 * rows * columns * depth / median / 1e6:.2f}"
        print(f"{name:<36}{len(times):>9}{median:>12.1f}{sum(times):>12.0f}{rate:>9}")
    print()


def time_kernels(check: Check, architecture: str) -> None:
    model = check.model(architecture)
    log = check.folder / f"{architecture}-kernels.tsv"
    os.environ["FULMEN_KERNEL_TIMES"] = str(log)
    generator = random.Random(1)
    with server(FULMEN, "serve", "--model", model, *check.serving_flags) as url:
        post(url, asking(generator, 1))
        log.write_text("")
        tokens = post(url, asking(generator, 1))["usage"]["input_tokens"]
        print_kernel_times(f"One question of {tokens} tokens", log.read_text().splitlines())

    # A kernel's first launch includes its compilation, so only the last third of three steps counts.
    log.write_text("")
    data, _ = check.rows(f"kernels-{architecture}", 3)
    fulmen(
        "train", "--model", model, "--data", data, "--out", data.with_suffix(""), "--device", check.device, "--batch", 1
    )
    lines = log.read_text().splitlines()
    print_kernel_times("About one LoRA step of one question", lines[-len(lines) // 3 :])


def batch_logits(model: Any, prompts: list[Prompt]) -> Any:
    """One padded batch, and only the labels' rows of the head: the fastest plain use of transformers."""
    import torch

    lengths = [len(prompt.token_ids) for prompt in prompts]
    padded = [prompt.token_ids + [0] * (max(lengths) - len(prompt.token_ids)) for prompt in prompts]
    hidden = model.model.language_model(input_ids=torch.tensor(padded, device=model.device), use_cache=False)[0]
    last = hidden[range(len(prompts)), [length - 1 for length in lengths]]
    logits = (last @ model.lm_head.weight[prompts[0].label_ids].T).float()
    cap = getattr(model.config.text_config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def print_race(title: str, ours: list[float], theirs: list[float]) -> None:
    """The first round of each side is its warm-up."""
    own = statistics.median(ours[1:])
    other = statistics.median(theirs[1:])
    print(f"{title}: Fulmen {own:.1f} ms, PyTorch {other:.1f} ms, {other / own:.2f} times as fast")


def race_requests(check: Check, folder: Path, model: Any) -> None:
    import torch

    @torch.inference_mode()
    def answer(prompts: list[Prompt]) -> object:
        return batch_logits(model, prompts).tolist()

    generator = random.Random(1)
    with server(FULMEN, "serve", "--model", folder, *check.serving_flags) as url:
        for questions in (1, 6):
            ours, theirs = [], []
            for _ in range(1 + check.rounds):
                body = asking(generator, questions) | {"attention_mode": "one-way"}
                prompts = list(render(folder, body).values())
                ours.append(milliseconds(partial(post, url, body)))
                theirs.append(milliseconds(partial(answer, prompts)))
            print_race(f"{questions} question(s) of {len(prompts[0].token_ids)} tokens", ours, theirs)


def race_lora(check: Check, folder: Path, model: Any) -> None:
    import torch
    from peft import LoraConfig, get_peft_model

    batch = check.step_questions
    data, rows = check.rows(f"race-{folder.name}", (1 + check.rounds) * batch)
    out = data.with_suffix("")
    fulmen("train", "--model", folder, "--data", data, "--out", out, "--device", check.device, "--batch", batch)
    events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    ours = [1000 * event["seconds"] for event in events if event["event"] == "step"]

    get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=r".*language_model.*proj(_qkv|_z|_a|_b)?"))
    optimizer = torch.optim.AdamW([parameter for parameter in model.train().parameters() if parameter.requires_grad])

    def step(prompts: list[Prompt]) -> float:
        loss = -batch_logits(model, prompts).log_softmax(1)[:, 0].mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    prompts = [render(folder, row)["q0"] for row in rows]
    theirs = [milliseconds(partial(step, prompts[at : at + batch])) for at in range(0, len(rows), batch)]
    print_race(f"A LoRA step of {batch} question(s)", ours, theirs)


def race(check: Check, architecture: str) -> None:
    """Fulmen answers through HTTP, and transformers in this process, in bf16 with SDPA."""
    folder = check.model(architecture)
    model = load_transformers(folder, "bfloat16").to(check.torch_device)
    model.set_attn_implementation("sdpa")
    race_requests(check, folder, model)
    race_lora(check, folder, model)


def main() -> None:
    steps: list[Callable[..., None]] = [doctor, sanitize, parity, time_kernels, race]
    by_name = {step.__name__: step for step in steps}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("step", choices=by_name)
    cli.add_argument("architecture", nargs="*")
    cli.add_argument("--folder", type=Path, required=True)
    cli.add_argument("--device", required=True)
    cli.add_argument("--rounds", type=int, required=True)
    cli.add_argument("--tiny", action="store_true")
    cli.add_argument("--emulate", action="store_true")
    args = cli.parse_args()
    check = Check(folder=args.folder, device=args.device, rounds=args.rounds, tiny=args.tiny, emulate=args.emulate)
    by_name[args.step](check, *args.architecture)


if __name__ == "__main__":
    main()
