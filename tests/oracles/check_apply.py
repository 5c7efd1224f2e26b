"""Check that llama-server uses the temperatures that `fulmen calibrate --apply` writes into a GGUF file.

The script also checks that `fulmen read --endpoint` undoes the temperatures that llama-server has applied.

usage: check_apply.py LLAMA_SERVER
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from check_llama_server import EXACT_FLAGS, portable_request
from gguf import GGUFReader
from peers import FIXTURES, Gaps, fulmen, numbers, post, server
from scipy.special import softmax

# A band sets the temperature for questions of one type whose number of options is in a range.
BANDS = [
    {"type": "choice", "options": [3, 5], "temperature": 0.2},
    {"type": "noul", "options": [1, 2], "temperature": 5},
]


def raw_contents(file: Path) -> tuple[dict[str, bytes], list[bytes]]:
    """Returns the raw bytes of each metadata key and of each tensor, as gguf-py reads them."""
    reader = GGUFReader(file)
    keys = {name: b"".join(part.tobytes() for part in field.parts) for name, field in reader.fields.items()}
    return keys, [tensor.data.tobytes() for tensor in reader.tensors]


def write_rows(path: Path) -> None:
    """Writes a dataset of six labelled rows."""
    body = portable_request()
    labels = {"team": "other", "late": False, "plain": True, "urgency": 0}
    path.write_text(
        "".join(json.dumps(body | {"state": f"row {index}", "labels": labels}) + "\n" for index in range(6))
    )


def stored_probabilities(path: Path) -> list[float]:
    """Returns every probability in a file of stored logits, at temperature 1."""
    return [p for line in path.read_text().splitlines()[1:] for p in softmax(json.loads(line)["logits"])]


def check(gaps: Gaps, llama_server: str, scratch: Path) -> None:
    """Exports a file, refits its temperatures in place, and compares both programs' answers before and after."""
    causal: dict[str, Any] = {"choice": 0.75, "noul": 0.8, "score": 0.65, "bands": BANDS}
    shipped = scratch / "shipped.json"
    release = scratch / "release"
    rows = scratch / "rows.jsonl"
    shipped.write_text(json.dumps({"format": "fulmen-calibration", "version": 1, "causal": causal}))
    manifest = fulmen(
        "export", "--model", FIXTURES / "qwen3_5", "--calibration", shipped, "--to", "F32", "--out", release
    )
    file = release / manifest["artifacts"][0]["path"]
    body = portable_request()
    write_rows(rows)
    with server(llama_server, "-m", file, *EXACT_FLAGS) as url:
        before = post(url, body)
        fulmen("read", "--endpoint", url, "--applied", file, "--data", rows, "--out", scratch / "theirs")
    fulmen("read", "--model", file, "--data", rows, "--out", scratch / "ours")
    theirs = stored_probabilities(scratch / "theirs")
    ours = stored_probabilities(scratch / "ours")
    gaps.add("reads through llama-server, at temperature 1", theirs, ours, 1e-3)

    # Applying a fit may change only the temperature keys, and removes the old bands.
    old_keys, old_tensors = raw_contents(file)
    fits = fulmen("calibrate", "--reads", FIXTURES / "reads.jsonl", "--always-refit", "--apply", file)["fits"]
    keys, tensors = raw_contents(file)
    changed = {name for name in old_keys | keys if old_keys.get(name) != keys.get(name)}
    assert tensors == old_tensors and all(".temperature." in name or name == "GGUF.kv_count" for name in changed)
    assert len(keys) == len(old_keys) - len(BANDS) and fulmen("verify", release)["ok"]

    with server(llama_server, "-m", file, *EXACT_FLAGS) as url:
        after = post(url, body)
    answered = fulmen("decide", "--model", file, "--as-llama-server", "-", body=body | {"debug": True})
    fitted = {fit["type"]: fit["temperature"] for fit in fits}
    for name, [read] in answered["debug"].items():
        assert abs(read["temperature"] - fitted[body["questions"][name].get("type", "choice")]) < 1e-6
    gaps.add("llama-server after --apply", numbers(after), numbers(answered), 1e-4)
    largest_change = max(abs(old - new) for old, new in zip(numbers(before), numbers(after), strict=True))
    print(f"its probabilities moved by up to {largest_change:.3f}")
    assert largest_change > 0.05


if __name__ == "__main__":
    all_gaps = Gaps()
    with tempfile.TemporaryDirectory() as folder:
        check(all_gaps, sys.argv[1], Path(folder))
    all_gaps.finish()
