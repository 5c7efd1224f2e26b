"""Record a compatibility fixture for a new version of Fulmen's own GGUF keys.

The fixture is one exported file that needs all of those keys, and the answers that it must keep giving.

usage: make_gguf_compatibility.py NAME
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from make_compatibility import EXACT, REQUEST, call, masked
from peers import FIXTURES, FULMEN, fulmen, server

DECIDE = f"decide request.json --model model.gguf {EXACT}"
COMMANDS = [DECIDE, f"{DECIDE} --attention-mode one-way", f"{DECIDE} --as-llama-server"]
SERVE = f"serve --model model.gguf {EXACT}"
CALIBRATION = {
    "format": "fulmen-calibration",
    "version": 1,
    "causal": {"choice": 2.5, "noul": 8.0, "score": 0.65, "noul_floor": 0.9},
    "bidirectional": {"choice": 1.5, "noul": 6.0, "score": 3.0, "noul_floor": 0.95},
}


def export_model(scratch: Path) -> Path:
    """Exports a Gemma that is read two-way and in both orders, and returns the file's path."""
    source = scratch / "tiny"
    shutil.copytree(FIXTURES / "gemma4", source, ignore=shutil.ignore_patterns("adapter"))
    calibration = scratch / "calibration.json"
    calibration.write_text(json.dumps(CALIBRATION))
    fulmen("calibrate", "--calibration", calibration, "--apply", source)
    decision = source / "decision.json"
    settings = {"attention_mode": "bidirectional", "profile": {"orders": 2}}
    decision.write_text(json.dumps(json.loads(decision.read_text()) | settings))
    release = scratch / "release"
    manifest = fulmen("export", "--model", source, "--text-only", "--to", "Q4_K_M", "--out", release)
    return release / str(manifest["artifacts"][0]["path"])


def main() -> None:
    out = FIXTURES / "compatibility" / sys.argv[1]
    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FULMEN_HOME"] = str(Path(scratch) / "home")
        shutil.copy(export_model(Path(scratch)), out / "model.gguf")
        os.chdir(out)
        Path("request.json").write_text(json.dumps(REQUEST))
        commands = [{"line": line, "result": masked(fulmen(*line.split()))} for line in COMMANDS]
        with server(FULMEN, *SERVE.split()) as url:
            calls = [{"route": "/v1/systemone", "body": REQUEST} | call(url, "/v1/systemone", REQUEST)]
    recorded = {"commands": commands, "server": SERVE, "calls": calls}
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
