"""Load Fulmen's FP8 folders with transformers, and llm-compressor's with Fulmen.

usage: check_fp8.py [PYTHON_WITH_LLM_COMPRESSOR]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jsonschema
import torch
from check_transformers import compare
from make_tiny import make_tiny
from peers import ARCHITECTURES, ROOT, Gaps, fulmen, load_transformers
from safetensors.torch import load_file
from transformers import CompressedTensorsConfig

TILES = {"FP8": None, "FP8_BLOCK": 128}


def dequantized(folder: Path) -> Any:
    return load_transformers(folder, quantization_config=CompressedTensorsConfig(dequantize=True))


def check_codes(source: Path, folder: Path, side: int | None) -> int:
    """Each tensor is PyTorch's own quantization of the source's, or the source's. Returns how many are FP8."""
    theirs, ours = (load_file(path / "model.safetensors") for path in (source, folder))
    for name, weight in theirs.items():
        scale = ours.pop(f"{name}_scale", None)
        if scale is None:
            assert torch.equal(ours[name], weight), name
            continue
        rows, columns = weight.shape
        height, width = (side, side) if side else (1, columns)
        tiles = weight.reshape(rows // height, height, columns // width, width)
        assert torch.equal(scale, tiles.abs().amax((1, 3)) / 448), name
        codes = (tiles / scale[:, None, :, None]).clamp(-448, 448).to(torch.float8_e4m3fn).reshape(rows, columns)
        assert torch.equal(ours[name].view(torch.uint8), codes.view(torch.uint8)), name
    assert ours.keys() == theirs.keys()
    return sum(tensor.dtype == torch.float8_e4m3fn for tensor in ours.values())


def main() -> None:
    torch.set_grad_enabled(False)
    gaps = Gaps()
    schema = json.loads((ROOT / "export/manifest.schema.json").read_text())
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            source, release = Path(scratch) / "model", Path(scratch) / "release"
            make_tiny(architecture, 11, source, wide=True)
            fulmen("export", "--model", source, "--to", ",".join(TILES), "--out", release)
            jsonschema.validate(json.loads((release / "manifest.json").read_text()), schema)
            for target, side in TILES.items():
                folder = release / target
                count = check_codes(source, folder, side)
                compare(gaps, f"{architecture}: our {target}, {count} matrices", source, folder, dequantized(folder))
            for python in sys.argv[1:]:
                for scheme in ("FP8_DYNAMIC", "FP8_BLOCK"):
                    folder = Path(scratch) / scheme
                    script = Path(__file__).with_name("run_llm_compressor.py")
                    subprocess.run([python, script, source, scheme, folder], check=True, capture_output=True)
                    compare(gaps, f"{architecture}: llm-compressor's {scheme}", source, folder, dequantized(folder))
    gaps.finish()


if __name__ == "__main__":
    main()
