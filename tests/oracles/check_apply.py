"""Refit through llama-server, apply the result to its GGUF file, and have it answer with the new temperatures.

usage: check_apply.py LLAMA_SERVER
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from check_llama_server import EXACT_FLAGS, numbers, portable_request
from gguf import GGUFReader
from peers import FIXTURES, Gaps, fulmen, post, server
from scipy.special import softmax

BANDS = [
    {"type": "choice", "options": [3, 5], "temperature": 0.2},
    {"type": "noul", "options": [1, 2], "temperature": 5},
]


def contents(file: Path) -> tuple[dict[str, bytes], list[bytes]]:
    """Each key's and each tensor's bytes, as gguf-py finds them."""
    reader = GGUFReader(file)
    keys = {name: b"".join(part.tobytes() for part in field.parts) for name, field in reader.fields.items()}
    return keys, [tensor.data.tobytes() for tensor in reader.tensors]


def write_rows(path: Path) -> None:
    body = portable_request()
    labels = {"team": "other", "late": False, "plain": True, "urgency": 0}
    path.write_text("".join(json.dumps(body | {"state": f"row {at}", "labels": labels}) + "\n" for at in range(6)))


def stored_probabilities(path: Path) -> list[float]:
    return [p for line in path.read_text().splitlines()[1:] for p in softmax(json.loads(line)["logits"])]


def check(gaps: Gaps, llama_server: str, scratch: Path) -> None:
    causal: dict[str, Any] = {"choice": 0.75, "noul": 0.8, "score": 0.65, "bands": BANDS}
    shipped, release, rows = scratch / "shipped.json", scratch / "release", scratch / "rows.jsonl"
    shipped.write_text(json.dumps({"format": "fulmen-calibration", "version": 1, "causal": causal}))
    manifest = fulmen(
        "export", "--model", FIXTURES / "qwen3_5", "--calibration", shipped, "--to", "F32", "--out", release
    )
    file, body = release / manifest["artifacts"][0]["path"], portable_request()
    write_rows(rows)
    with server(llama_server, "-m", file, *EXACT_FLAGS) as url:
        before = post(url, body)
        fulmen("read", "--endpoint", url, "--applied", file, "--data", rows, "--out", scratch / "theirs")
    fulmen("read", "--model", file, "--data", rows, "--out", scratch / "ours")
    theirs, ours = (stored_probabilities(scratch / name) for name in ("theirs", "ours"))
    gaps.add("reads through llama-server, at temperature 1", theirs, ours, 1e-3)

    old_keys, old_tensors = contents(file)
    fits = fulmen("calibrate", "--reads", FIXTURES / "reads.jsonl", "--always-refit", "--apply", file)["fits"]
    keys, tensors = contents(file)
    changed = {name for name in old_keys | keys if old_keys.get(name) != keys.get(name)}
    assert tensors == old_tensors and all(".temperature." in name or name == "GGUF.kv_count" for name in changed)
    assert len(keys) == len(old_keys) - len(BANDS) and fulmen("verify", release)["ok"]

    with server(llama_server, "-m", file, *EXACT_FLAGS) as url:
        after = post(url, body)
    answered = fulmen("decide", "--model", file, "-", body=body | {"debug": True})
    fitted = {fit["type"]: fit["temperature"] for fit in fits}
    for name, [read] in answered["debug"].items():
        assert abs(read["temperature"] - fitted[body["questions"][name].get("type", "choice")]) < 1e-6
    gaps.add("llama-server after --apply", numbers(after), numbers(answered), 1e-4)
    moved = max(abs(old - new) for old, new in zip(numbers(before), numbers(after), strict=True))
    print(f"its probabilities moved by up to {moved:.3f}")
    assert moved > 0.05


if __name__ == "__main__":
    found = Gaps()
    with tempfile.TemporaryDirectory() as folder:
        check(found, sys.argv[1], Path(folder))
    found.finish()
