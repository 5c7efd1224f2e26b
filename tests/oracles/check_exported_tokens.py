"""Export a model with each kind of tokenizer, and have transformers tokenize its prompt as the model card says.

vLLM passes the folder that `--tokenizer` names, or else the model's folder, to the same `AutoTokenizer`.

usage: check_exported_tokens.py
"""

import sys
import tempfile
from pathlib import Path

from make_tokens import CASES, REQUEST, Case, tokens_of, write_model
from peers import fulmen
from transformers import AutoTokenizer


def is_tokenized_alike(case: Case, scratch: Path) -> bool:
    model, trained_with = write_model(case, scratch)
    release = scratch / "release"
    path = fulmen("export", "--model", model, "--to", "safetensors", "--out", release)["artifacts"][0]["path"]
    read = fulmen("decide", "-", "--model", release, body=REQUEST)["debug"]["team"][0]
    if f"--tokenizer {path}/tokenizer" in (release / "README.md").read_text():
        path += "/tokenizer"
    want = tokens_of(trained_with)
    return {key: read[key] for key in want} == tokens_of(AutoTokenizer.from_pretrained(release / path)) == want


def main() -> None:
    failed = False
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            is_alike = is_tokenized_alike(case, Path(scratch))
        print(f"{name:<40} {'ok' if is_alike else 'FAILED'}", flush=True)
        failed |= not is_alike
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
