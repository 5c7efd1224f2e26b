"""Compare Fulmen's GGUF mixes and importance matrix with llama.cpp's, and have each program run the other's files.

usage: check_llama_quantize.py LLAMA_CPP_BIN [MODEL ...]

Without a model, it checks a wide tiny checkpoint of each architecture.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
from check_llama_server import EXACT_FLAGS, portable_request
from gguf import GGUFReader, dequantize
from make_tiny import make_tiny
from peers import ARCHITECTURES, MIXES, ROOT, Gaps, fulmen, llama_quantize, numbers, post, server

# Fulmen's error on any tensor may be at most this multiple of llama-quantize's.
ERROR_LIMIT = 1.01
ROWS = ROOT / "calibration/sample/test.jsonl"


def tensors(path: Path) -> dict[str, Any]:
    """Returns the tensors of a GGUF file by name."""
    return {tensor.name: tensor for tensor in GGUFReader(path).tensors}


def dequantized_values(tensor: Any) -> Any:
    """Dequantizes a GGUF tensor with gguf-py."""
    return dequantize(tensor.data, tensor.tensor_type)


def export(model: Path | str, target: str, out: Path, *flags: object) -> Path:
    """Runs `fulmen export`, validates the manifest against its schema, and returns the exported file's path."""
    manifest = fulmen("export", "--model", model, "--to", target, "--out", out, "--overwrite", *flags)
    jsonschema.validate(
        json.loads((out / "manifest.json").read_text()), json.loads((ROOT / "export/manifest.schema.json").read_text())
    )
    return out / str(manifest["artifacts"][0]["path"])


def error_ratios(source: Path, ours: Path, theirs: Path, importance: Path | None) -> tuple[float, float]:
    """Returns Fulmen's squared quantization error divided by llama-quantize's, overall and for the worst tensor.

    Errors are weighted by the importance matrix if one is given. Both files must give each tensor the same type.
    """
    exact = tensors(source)
    files = [tensors(ours), tensors(theirs)]
    importance_tensors = tensors(importance) if importance else {}
    assert files[0].keys() == files[1].keys()
    errors = []
    for name, tensor in exact.items():
        assert files[0][name].tensor_type == files[1][name].tensor_type, name
        weights = (
            importance_tensors[f"{name}.in_sum2"].data / importance_tensors[f"{name}.counts"].data
            if f"{name}.counts" in importance_tensors
            else 1
        )
        errors.append(
            [
                np.sum((dequantized_values(file[name]) - dequantized_values(tensor)) ** 2 * weights, dtype=float)
                for file in files
            ]
        )
    table = np.array([pair for pair in errors if any(pair)])
    return table[:, 0].sum() / table[:, 1].sum(), (table[:, 0] / table[:, 1]).max()


def check_decoding(file: Path, scratch: Path) -> None:
    """Checks that Fulmen's F32 copy of a quantized file holds exactly the values that gguf-py decodes."""
    decoded = tensors(export(file, "F32", scratch / "decoded", "--no-self-check"))
    for name, tensor in tensors(file).items():
        assert np.array_equal(dequantized_values(tensor), decoded[name].data), name


def check_importance(gaps: Gaps, name: str, binaries: Path, source: Path, scratch: Path) -> None:
    """Compares the importance matrices that Fulmen and llama-imatrix collect from one prompt.

    The last layer is left out, because Fulmen runs it on the last token only.
    """
    row = json.loads(ROWS.read_text().splitlines()[0])
    question = next(iter(row["questions"]))
    row |= {key: {question: row[key][question]} for key in ("questions", "labels")}
    (scratch / "row.jsonl").write_text(json.dumps(row))
    [read] = fulmen("decide", "--model", source, "-", body=row | {"debug": True})["debug"][question]
    # llama-imatrix needs at least two chunks of text, and adds the BOS token to each chunk itself.
    (scratch / "prompt.txt").write_text(read["prompt"].removeprefix("<bos>") * 3)
    theirs = scratch / "theirs.imatrix.gguf"
    length = len(read["token_ids"])
    command = [binaries / "llama-imatrix", "-m", source, "-f", scratch / "prompt.txt", "-o", theirs, "--chunks", 1]
    command += [
        "-c",
        length,
        "-b",
        length,
        "-ub",
        length,
        "--parse-special",
        "--no-ppl",
        "--no-escape",
        *EXACT_FLAGS[:6],
    ]
    subprocess.run([str(part) for part in command], check=True, capture_output=True)

    ours = export(source, "Q4_K_M", scratch / "one", "--calibration-data", scratch / "row.jsonl").with_name(
        "imatrix.gguf"
    )
    got = tensors(ours)
    want = tensors(theirs)
    assert got.keys() == {key for key in want if key.endswith((".in_sum2", ".counts"))}
    last = max(int(key.split(".")[1]) for key in got)
    keys = [key for key in got if not key.startswith(f"blk.{last}.")]
    relative = [float(np.abs(got[key].data.ravel() / want[key].data.ravel() - 1).max()) for key in keys]
    gaps.add(f"{name}: importance matrix, relative to llama-imatrix", relative, [0.0] * len(keys), 2e-2)
    export(source, "IQ3_XXS", scratch / "one", "--imatrix", theirs)


def served_probabilities(binaries: Path, file: Path) -> list[float]:
    """Returns the probabilities that llama-server gives for the test request with this file."""
    with server(binaries / "llama-server", "-m", file, *EXACT_FLAGS) as url:
        return numbers(post(url, portable_request()))


def check_model(gaps: Gaps, name: str, model: Path | str, binaries: Path, scratch: Path) -> None:
    """Quantizes a model to every mix with both programs, and compares the errors and the answers."""
    source = export(model, "F32", scratch / "source")
    check_importance(gaps, name, binaries, source, scratch)
    imatrix = export(model, "Q4_K_M", scratch / "collected", "--calibration-data", ROWS).with_name("imatrix.gguf")
    for mix in MIXES:
        # The IQ3 mixes need an importance matrix. The others are checked with and without one.
        for importance in (imatrix,) if "IQ3" in mix else (None, imatrix):
            ours = export(model, mix, scratch / "ours", *(["--imatrix", importance] if importance else []))
            theirs = scratch / "theirs.gguf"
            llama_quantize(binaries, source, theirs, mix, importance)
            overall, worst = error_ratios(source, ours, theirs, importance)
            weighted = "weighted" if importance else "unweighted"
            print(f"{name} {mix}: {weighted} error {overall:.3f} of theirs; worst tensor {worst:.3f}", flush=True)
            gaps.failed |= not worst <= ERROR_LIMIT
        for maker, file in (("llama-quantize's", theirs), ("our", ours)):
            check_decoding(file, scratch)
            flags = ("--as-llama-server", "--device", "cpu-exact")
            answer = numbers(fulmen("decide", "--model", file, *flags, "-", body=portable_request()))
            # llama.cpp rounds activations for quantized weights, so only the F32 copy can agree closely.
            drift = max(abs(a - b) for a, b in zip(served_probabilities(binaries, file), answer, strict=True))
            print(f"{name} {mix}: llama-server answers from {maker} file, within {drift:.3f} of Fulmen", flush=True)
        [decoded] = (scratch / "decoded").glob("*.gguf")
        gaps.add(f"{name} {mix}, dequantized, in llama-server", served_probabilities(binaries, decoded), answer, 5e-3)


def main() -> None:
    binaries = Path(sys.argv[1])
    models = sys.argv[2:]
    gaps = Gaps()
    for name in models or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            model = name if models else Path(scratch) / "model"
            if isinstance(model, Path):
                make_tiny(name, 11, model, wide=True)
            check_model(gaps, name, model, binaries, Path(scratch))
    gaps.finish()


if __name__ == "__main__":
    main()
