"""Record a compatibility fixture for a new version of the log of reads, or of the history of refits.

The fixture is a rotated log with a reload in it, and H2O's folder and a GGUF file that each have a refit to undo.

usage: make_refit_compatibility.py NAME
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from make_compatibility import EXACT, REQUEST, call, masked
from peers import FIXTURES, FULMEN, fulmen, server

SERVE = f"serve --model model.gguf --log-reads log.jsonl --orders 2 {EXACT}"
EVAL = "eval --reads log.jsonl log.jsonl.1 --labels labels.csv"
COMMANDS = [
    EVAL,
    f"{EVAL} --since 2025-01-01 --calibration calibration.json",
    "calibrate --undo h2o",
    "calibrate --undo model.gguf",
    f"decide request.json --model model.gguf {EXACT}",
]
CALIBRATION = {
    "format": "fulmen-calibration",
    "version": 1,
    "causal": {"choice": 2.5, "noul": 8.0, "score": 0.65, "noul_floor": 0.9},
}


def store_files(model: Path) -> None:
    """Fills the current folder with two refitted models and the log of one of them."""
    shutil.copy(model, "model.gguf")
    Path("h2o").mkdir()
    Path("h2o/serve_config.json").write_text('{"model": "m", "temperature": 0.80}\n')
    Path("calibration.json").write_text(json.dumps(CALIBRATION))
    Path("request.json").write_text(json.dumps(REQUEST))
    Path("labels.csv").write_text("id,team,late,mood\nfirst,other,yes,good\n")
    with server(FULMEN, *SERVE.split()) as url:
        call(url, "/v1/systemone", REQUEST)
        Path("log.jsonl").rename("log.jsonl.1")
        call(url, "/v1/systemone", REQUEST | {"kwargs": {"temperature": 2}})
        for target in ["h2o", "model.gguf"]:
            fulmen("calibrate", "--calibration", "calibration.json", "--apply", target)
        call(url, "/v1/calibration/reload", {})
        call(url, "/v1/systemone", REQUEST)


def main() -> None:
    out = FIXTURES / "compatibility" / sys.argv[1]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as scratch:
        os.environ["FULMEN_HOME"] = home
        release = Path(home) / "release"
        manifest = fulmen("export", "--model", FIXTURES / "llama", "--to", "Q4_K_M", "--out", release)
        os.chdir(scratch)
        store_files(release / str(manifest["artifacts"][0]["path"]))
        shutil.copytree(scratch, out)

        commands = [{"line": line, "result": masked(fulmen(*line.split()))} for line in COMMANDS]
        with server(FULMEN, *SERVE.split()) as url:
            calls = [{"route": "/v1/systemone", "body": REQUEST} | call(url, "/v1/systemone", REQUEST)]
    recorded = {"commands": commands, "server": SERVE, "calls": calls}
    (out / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
