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
from check_llama_server import EXACT_FLAGS, numbers, portable_request
from gguf import GGUFReader, dequantize
from make_tiny import make_tiny
from peers import ARCHITECTURES, MIXES, ROOT, Gaps, fulmen, llama_quantize, post, server

ERROR_LIMIT = 1.01
ROWS = ROOT / "calibration/sample/test.jsonl"


def tensors(path: Path) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in GGUFReader(path).tensors}


def values(tensor: Any) -> Any:
    return dequantize(tensor.data, tensor.tensor_type)


def export(model: Path | str, target: str, out: Path, *flags: object) -> Path:
    manifest = fulmen("export", "--model", model, "--to", target, "--out", out, "--overwrite", *flags)
    jsonschema.validate(
        json.loads((out / "manifest.json").read_text()), json.loads((ROOT / "export/manifest.schema.json").read_text())
    )
    return out / str(manifest["artifacts"][0]["path"])


def error_ratios(source: Path, ours: Path, theirs: Path, importance: Path | None) -> tuple[float, float]:
    """Our summed squared error over theirs: for the file, and for its worst tensor. The types must be the same."""
    exact, files = tensors(source), [tensors(ours), tensors(theirs)]
    sums = tensors(importance) if importance else {}
    assert files[0].keys() == files[1].keys()
    errors = []
    for name, tensor in exact.items():
        assert files[0][name].tensor_type == files[1][name].tensor_type, name
        weights = sums[f"{name}.in_sum2"].data / sums[f"{name}.counts"].data if f"{name}.counts" in sums else 1
        errors.append([np.sum((values(file[name]) - values(tensor)) ** 2 * weights, dtype=float) for file in files])
    table = np.array([pair for pair in errors if any(pair)])
    return table[:, 0].sum() / table[:, 1].sum(), (table[:, 0] / table[:, 1]).max()


def check_decoding(file: Path, scratch: Path) -> None:
    """Fulmen's F32 copy of a file holds exactly what gguf-py decodes from it."""
    decoded = tensors(export(file, "F32", scratch / "decoded", "--no-self-check"))
    for name, tensor in tensors(file).items():
        assert np.array_equal(values(tensor), decoded[name].data), name


def check_importance(gaps: Gaps, name: str, binaries: Path, source: Path, scratch: Path) -> None:
    """Both programs read one prompt. Fulmen's last layer sees only the last token, so it is left out."""
    row = json.loads(ROWS.read_text().splitlines()[0])
    question = next(iter(row["questions"]))
    row |= {key: {question: row[key][question]} for key in ("questions", "labels")}
    (scratch / "row.jsonl").write_text(json.dumps(row))
    [read] = fulmen("decide", "--model", source, "-", body=row | {"debug": True})["debug"][question]
    # It wants two chunks of text, and puts any BOS token at the start of each by itself.
    (scratch / "prompt.txt").write_text(read["prompt"].removeprefix("<bos>") * 3)
    theirs, length = scratch / "theirs.imatrix.gguf", len(read["token_ids"])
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
    got, want = tensors(ours), tensors(theirs)
    assert got.keys() == {key for key in want if key.endswith((".in_sum2", ".counts"))}
    last = max(int(key.split(".")[1]) for key in got)
    keys = [key for key in got if not key.startswith(f"blk.{last}.")]
    relative = [float(np.abs(got[key].data.ravel() / want[key].data.ravel() - 1).max()) for key in keys]
    gaps.add(f"{name}: importance matrix, relative to llama-imatrix", relative, [0.0] * len(keys), 2e-2)
    export(source, "IQ3_XXS", scratch / "one", "--imatrix", theirs)


def served(binaries: Path, file: Path) -> list[float]:
    with server(binaries / "llama-server", "-m", file, *EXACT_FLAGS) as url:
        return numbers(post(url, portable_request()))


def check_model(gaps: Gaps, name: str, model: Path | str, binaries: Path, scratch: Path) -> None:
    source = export(model, "F32", scratch / "source")
    check_importance(gaps, name, binaries, source, scratch)
    collected = export(model, "Q4_K_M", scratch / "collected", "--calibration-data", ROWS).with_name("imatrix.gguf")
    for mix in MIXES:
        for importance in (collected,) if "IQ3" in mix else (None, collected):
            ours = export(model, mix, scratch / "ours", *(["--imatrix", importance] if importance else []))
            theirs = scratch / "theirs.gguf"
            llama_quantize(binaries, source, theirs, mix, importance)
            whole, worst = error_ratios(source, ours, theirs, importance)
            weighted = "weighted" if importance else "unweighted"
            print(f"{name} {mix}: {weighted} error {whole:.3f} of theirs; worst tensor {worst:.3f}", flush=True)
            gaps.failed |= not worst <= ERROR_LIMIT
        for maker, file in (("llama-quantize's", theirs), ("our", ours)):
            check_decoding(file, scratch)
            answer = numbers(fulmen("decide", "--model", file, "--device", "cpu-exact", "-", body=portable_request()))
            # llama.cpp rounds activations for quantized weights, so only the F32 copy can agree closely.
            drift = max(abs(a - b) for a, b in zip(served(binaries, file), answer, strict=True))
            print(f"{name} {mix}: llama-server answers from {maker} file, within {drift:.3f} of Fulmen", flush=True)
        [decoded] = (scratch / "decoded").glob("*.gguf")
        gaps.add(f"{name} {mix}, dequantized, in llama-server", served(binaries, decoded), answer, 5e-3)


def main() -> None:
    binaries, models, gaps = Path(sys.argv[1]), sys.argv[2:], Gaps()
    for name in models or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            model = name if models else Path(scratch) / "model"
            if isinstance(model, Path):
                make_tiny(name, 11, model, wide=True)
            check_model(gaps, name, model, binaries, Path(scratch))
    gaps.finish()


if __name__ == "__main__":
    main()
