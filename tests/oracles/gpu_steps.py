"""The steps of check_gpu.py, which runs each in a process of its own. A step prints its part of the report."""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peers import FIXTURES, FULMEN, Gaps, fulmen, label_logits, load_transformers, post, server, two_way_logits
from prompts import Prompt, render
from whole_models import PUBLISHED_SIZES, Requests, write_model, write_short_contract

# A slice is a few layers of a model at its published widths, with the tiny vocabulary.
SLICE_LAYERS = {"qwen3_5": 8, "gemma4": 6}
EXACT_LIMIT = 1e-3
# Fulmen's error in bf16 may be this many times PyTorch's own.
BF16_FACTOR = 2
# The tiny tokenizers give about one token for a character, so a whole prompt is then about 650 tokens.
RECORD_CHARACTERS = 400
# This is past a sliding window and past one pass.
LONG_RECORD_CHARACTERS = 2200
FP8_MAX = 448
# Parts of the names of the fused kernels that use shared memory.
RACECHECK_KERNELS = ("flash_attention", "prepare_heads", "add_and_norm", "gated_", "delta_")
LORA_TARGETS = r".*language_model.*proj(_qkv|_z|_a|_b)?"
# Below this share of a gradient's size, a wrong sign is rounding however exact PyTorch happens to be.
WRONG_SIGN_FLOOR = 1e-3


@dataclass
class LatencyGoal:
    """The median time of one question through HTTP on an H100, as H2O has published it for its vLLM."""

    tokens: int
    mode: str
    milliseconds: float


LATENCY_GOALS = {
    "4B": [LatencyGoal(125, "two-way", 14.8), LatencyGoal(512, "two-way", 20.6), LatencyGoal(2160, "two-way", 52)],
    # The 50 ms lie between H2O's medians for two benchmarks, whose prompts have about 650 tokens.
    "31B": [LatencyGoal(650, "two-way", 50), LatencyGoal(8000, "two-way", 1200)],
}
# H2O's requests a second for the 4B, with this many clients and tokens.
THROUGHPUT_GOAL = 339
THROUGHPUT_CLIENTS = 32
SHORT_PROMPT_TOKENS = 125
# How many times as fast as PyTorch with PEFT a LoRA step should be.
LORA_GOAL = 1.5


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
        from make_tiny import VOCAB, make_tiny

        folder = self.folder / architecture
        if not folder.exists():
            layers = SLICE_LAYERS[architecture]
            text = PUBLISHED_SIZES[architecture].copy()
            text.update(vocab_size=VOCAB, num_hidden_layers=layers, layer_types=text["layer_types"][:layers])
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
    # The sanitizer knows only the driver's allocations, so each buffer must be one.
    os.environ["FULMEN_NO_MEMORY_CACHING"] = "1"
    memcheck = ["memcheck"]
    racecheck = ["racecheck"]
    # Races are looked for in our own kernels only, and `cuda-exact` has no others.
    racecheck_fused = racecheck + [word for name in RACECHECK_KERNELS for word in ("--kernel-name", f"kns={name}")]
    runs: list[tuple[list[str], list[Any], str]] = [
        (memcheck, decide, check.device),
        (memcheck, [*decide, "--weights", "fp8"], check.device),
        (memcheck, train, check.device),
        (racecheck_fused, decide, check.device),
        (racecheck_fused, train, check.device),
        (racecheck, decide, check.exact_device),
        (racecheck, train, check.exact_device),
    ]
    failures = 0
    for tool, arguments, device in runs:
        prefix = [] if check.emulate else [sanitizer, "--tool", *tool, "--error-exitcode", 9, "--print-limit", 5]
        command = [*prefix, FULMEN, *arguments, "--model", FIXTURES / architecture, "--text-only", "--device", device]
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=False)
        checker = "the emulator's own checks" if check.emulate else tool[0]
        weights = " with FP8 weights" if "fp8" in arguments else ""
        print(f"{arguments[0]}{weights} on {device}, under {checker}: exit status {done.returncode}")
        for line in done.stdout.splitlines():
            if line.startswith("========="):
                print(line)
        failures += done.returncode != 0
    sys.exit(failures > 0)


def dequantize_fp8(source: Path, out: Path) -> list[str]:
    """Writes an f32 copy of an FP8 folder, which transformers loads without further packages.

    Returns the names of the linear layers that had FP8 weights.
    """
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
    return [name.removesuffix(".weight") for name in scales]


def round_input_to_fp8(_: Any, inputs: tuple[Any]) -> Any:
    """A hook that rounds a linear layer's input to FP8 with a scale for each token, as vLLM does."""
    import torch

    [values] = inputs
    scales = (values.float().abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (values / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return (codes.float() * scales).to(values.dtype)


@dataclass
class Comparison:
    """Fulmen reads the weights in `ours`, and transformers reads the same weights from `theirs`."""

    name: str
    ours: Path
    theirs: Path
    flags: list[str]
    # The linear layers whose inputs are rounded to FP8.
    rounded_layers: list[str]


def compare_logits(check: Check, gaps: Gaps, comparison: Comparison, bodies: list[dict[str, Any]]) -> None:
    def transformers_logits(dtype: str) -> list[float]:
        model = load_transformers(comparison.theirs, dtype).to(check.torch_device)
        for layer in comparison.rounded_layers:
            model.get_submodule(layer).register_forward_pre_hook(round_input_to_fp8)
        logits: list[float] = []
        for body in bodies:
            read = two_way_logits if body["attention_mode"] == "two-way" else label_logits
            for prompt in render(comparison.ours, body).values():
                logits += read(model, prompt.token_ids, prompt.label_ids).tolist()
        return logits

    def fulmen_logits(device: str) -> list[float]:
        arguments = ["decide", "-", "--model", comparison.ours, "--device", device, "--text-only", "--context", 4096]
        logits: list[float] = []
        for body in bodies:
            for [read] in fulmen(*arguments, *comparison.flags, body=body | {"debug": True})["debug"].values():
                logits += read["logits"]
        return logits

    want = transformers_logits("float32")
    pytorch_gap = max(abs(a - b) for a, b in zip(transformers_logits("bfloat16"), want, strict=True))
    limit = BF16_FACTOR * pytorch_gap
    # Even an error in f32 tips some activations to the next FP8 code.
    exact_limit = limit if comparison.rounded_layers else EXACT_LIMIT
    gaps.add(f"{comparison.name}, in f32", fulmen_logits(check.exact_device), want, exact_limit)
    title = f"{comparison.name}, on tensor cores (PyTorch: {pytorch_gap:.1e})"
    gaps.add(title, fulmen_logits(check.device), want, limit)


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
    compare_logits(check, gaps, Comparison("bf16 weights", model, model, [], []), bodies)
    with tempfile.TemporaryDirectory(dir=check.folder) as scratch:
        release = Path(scratch) / "release"
        fulmen("export", "--model", model, "--to", "FP8", "--out", release, "--no-self-check", "--device", "cpu")
        fp8 = release / "FP8"
        dequantized = Path(scratch) / "dequantized"
        fp8_layers = dequantize_fp8(fp8, dequantized)
        for comparison in (
            Comparison("FP8 weights", fp8, dequantized, ["--activations", "bf16"], []),
            Comparison("FP8 weights and activations", fp8, dequantized, ["--activations", "fp8"], fp8_layers),
        ):
            compare_logits(check, gaps, comparison, bodies)
    torch.set_grad_enabled(True)
    compare_gradients(check, gaps, architecture)
    gaps.finish()


def peft_gradients(check: Check, adapter: Path, model: Path, prompts: list[Prompt], dtype: str) -> dict[str, Any]:
    """The gradient of the mean loss, by the names in the adapter's file."""
    from peft import PeftModel

    base = load_transformers(model, dtype).to(check.torch_device)
    adapted = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    for prompt in prompts:
        loss = -batch_logits(base, [prompt]).log_softmax(1)[0, 0]
        (loss / len(prompts)).backward()
    trained = [(name, parameter) for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    return {name.replace(".default", ""): parameter.grad.float().cpu() for name, parameter in trained}


def wrong_sign_shares(got: dict[str, Any], want: dict[str, Any]) -> dict[str, float]:
    """For each kind of LoRA matrix, the share of the gradient's size that lies where `got` has another sign."""
    wrong: dict[str, float] = defaultdict(float)
    total: dict[str, float] = defaultdict(float)
    for name, gradient in want.items():
        kind = ".".join(name.split(".")[-3:-1])
        wrong[kind] += gradient.abs()[got[name].sign() != gradient.sign()].sum().item()
        total[kind] += gradient.abs().sum().item()
    return {kind: wrong[kind] / total[kind] for kind in total}


def compare_gradients(check: Check, gaps: Gaps, architecture: str) -> None:
    """Compares one LoRA step with PEFT's gradient in f32.

    AdamW's first step moves each weight against its gradient's sign, so the trained adapter shows those signs. The
    share that has the wrong sign grows with the square of the error.
    """
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file

    torch.manual_seed(0)
    model = check.model(architecture)
    data, rows = check.rows(f"gradients-{architecture}", 3, 40 if check.tiny else RECORD_CHARACTERS)
    adapter = data.with_suffix(".start")
    # With the usual B of zeros, A would get no gradient.
    config = LoraConfig(r=16, lora_alpha=4, target_modules=LORA_TARGETS, init_lora_weights=False)
    get_peft_model(load_transformers(model, "bfloat16"), config).save_pretrained(adapter)
    out = data.with_suffix("")
    fulmen("train", "--model", adapter, "--data", data, "--out", out, "--device", check.device, "--text-only")
    [step] = training_steps(out)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, out))

    prompts = [render(model, row)["q0"] for row in rows]
    want = peft_gradients(check, adapter, model, prompts, "float32")
    in_bf16 = peft_gradients(check, adapter, model, prompts, "bfloat16")
    norm = torch.cat([gradient.flatten() for gradient in want.values()]).norm().item()
    pytorch_error = torch.cat([(in_bf16[name] - want[name]).flatten() for name in want]).norm().item() / norm

    title = f"the gradient's norm, relative (PyTorch's gradient: {pytorch_error:.1e})"
    gaps.add(title, [step["gradient_norm"] / norm], [1], BF16_FACTOR * pytorch_error)
    pytorch_shares = wrong_sign_shares(in_bf16, want)
    for kind, share in wrong_sign_shares({name: before[name] - after[name] for name in want}, want).items():
        limit = max(BF16_FACTOR**2 * pytorch_shares[kind], WRONG_SIGN_FLOOR)
        gaps.add(f"wrong signs in {kind} (PyTorch: {pytorch_shares[kind]:.1e})", [share], [0], limit)


def training_steps(folder: Path) -> list[dict[str, Any]]:
    events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "step"]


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
        if sizes := re.match(r"cuBLASLt .*?(\d+)x(\d+)x(\d+)", name):
            rows, columns, depth = map(int, sizes.groups())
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
    flags = ["--device", check.device, "--batch", batch, "--lessons", 0, "--text-only"]
    fulmen("train", "--model", folder, "--data", data, "--out", out, *flags)
    ours = [1000 * step["seconds"] for step in training_steps(out)]

    get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=LORA_TARGETS))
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


def time_latency(check: Check, url: str, requests: Requests, goal: LatencyGoal) -> None:
    tokens = min(goal.tokens, 2 * SHORT_PROMPT_TOKENS) if check.tiny else goal.tokens
    bodies = [requests.of_length(tokens, goal.mode) for _ in range(1 + check.rounds)]
    # The first request is a warm-up, and shows that the server reads as asked.
    response = post(url, bodies[0])
    assert response["usage"]["processed_input_tokens"] == tokens, response
    assert response["attention_mode"] == {"one-way": "causal", "two-way": "bidirectional"}[goal.mode], response
    times = [milliseconds(partial(post, url, body)) for body in bodies[1:]]
    print(
        f"{tokens} tokens, {goal.mode}: median {statistics.median(times):.1f} ms, "
        f"from {min(times):.1f} to {max(times):.1f}; H2O: {goal.milliseconds} ms"
    )


def time_throughput(check: Check, url: str, requests: Requests) -> None:
    count = 4 if check.tiny else 8 * THROUGHPUT_CLIENTS * check.rounds
    bodies = [requests.of_length(SHORT_PROMPT_TOKENS, "two-way") for _ in range(count)]
    with ThreadPoolExecutor(THROUGHPUT_CLIENTS) as clients:
        elapsed = milliseconds(lambda: list(clients.map(partial(post, url), bodies)))
    print(
        f"{SHORT_PROMPT_TOKENS} tokens from {THROUGHPUT_CLIENTS} clients: "
        f"{1000 * count / elapsed:.0f} requests a second; H2O: {THROUGHPUT_GOAL}"
    )


def serving_goals(check: Check, name: str) -> None:
    """Times the whole 4B in bf16, or the whole 31B in FP8. They take 7 GB and 30 GB of disk while the step runs."""
    with tempfile.TemporaryDirectory(dir=check.folder) as scratch:
        model = Path(scratch) / name
        write_model(name, model, is_fp8=name == "31B", is_tiny=check.tiny)
        contract = write_short_contract(name, Path(scratch) / "contract.toml")
        flags = ["--contract", contract, "--device", check.device, "--text-only", "--selector", "none", "--quiet"]
        with server(FULMEN, "serve", "--model", model, *flags, "--context", 300 if check.tiny else 16384) as url:
            requests = Requests(url)
            for goal in LATENCY_GOALS[name]:
                time_latency(check, url, requests, goal)
            if name == "4B":
                time_throughput(check, url, requests)


def training_goal(check: Check, name: str) -> None:
    """Times a LoRA step of the whole model. PyTorch draws weights of its own, which is quicker than loading them."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with tempfile.TemporaryDirectory(dir=check.folder) as scratch:
        folder = Path(scratch) / name
        write_model(name, folder, is_fp8=False, is_tiny=check.tiny)
        with torch.device(check.torch_device):
            config = AutoConfig.from_pretrained(folder)
            model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        race_lora(check, folder, model)
    print(f"The goal is {LORA_GOAL} times as fast.")


def main() -> None:
    steps: list[Callable[..., None]] = [doctor, sanitize, parity, time_kernels, race, serving_goals, training_goal]
    by_name = {step.__name__: step for step in steps}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("step", choices=by_name)
    cli.add_argument("model", nargs="*", help="an architecture, or 4B or 31B for a goal")
    cli.add_argument("--folder", type=Path, required=True)
    cli.add_argument("--device", required=True)
    cli.add_argument("--rounds", type=int, required=True)
    cli.add_argument("--tiny", action="store_true")
    cli.add_argument("--emulate", action="store_true")
    args = cli.parse_args()
    check = Check(folder=args.folder, device=args.device, rounds=args.rounds, tiny=args.tiny, emulate=args.emulate)
    by_name[args.step](check, *args.model)


if __name__ == "__main__":
    main()
