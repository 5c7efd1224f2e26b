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

# The side of the square tile that shares one scale in each format. None means one scale for each row.
TILE_SIDES = {"FP8": None, "FP8_BLOCK": 128}
FP8_MAX = 448


def load_dequantized(folder: Path) -> Any:
    """Loads an FP8 checkpoint with transformers, which converts the weights back to floats."""
    return load_transformers(folder, quantization_config=CompressedTensorsConfig(dequantize=True))


def check_codes(source: Path, folder: Path, tile_side: int | None) -> int:
    """Checks the exported tensors bit for bit, and returns how many are FP8.

    Each tensor must equal PyTorch's own quantization of the source tensor, or the source tensor itself.
    """
    original = load_file(source / "model.safetensors")
    exported = load_file(folder / "model.safetensors")
    for name, weight in original.items():
        scale = exported.pop(f"{name}_scale", None)
        if scale is None:
            assert torch.equal(exported[name], weight), name
            continue
        rows, columns = weight.shape
        height = tile_side or 1
        width = tile_side or columns
        tiles = weight.reshape(rows // height, height, columns // width, width)
        assert torch.equal(scale, tiles.abs().amax((1, 3)) / FP8_MAX), name
        codes = (
            (tiles / scale[:, None, :, None]).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).reshape(rows, columns)
        )
        assert torch.equal(exported[name].view(torch.uint8), codes.view(torch.uint8)), name
    assert exported.keys() == original.keys()
    return sum(tensor.dtype == torch.float8_e4m3fn for tensor in exported.values())


def main() -> None:
    torch.set_grad_enabled(False)
    gaps = Gaps()
    schema = json.loads((ROOT / "export/manifest.schema.json").read_text())
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch) / "model"
            release = Path(scratch) / "release"
            make_tiny(architecture, 11, source, wide=True)
            fulmen("export", "--model", source, "--to", ",".join(TILE_SIDES), "--out", release)
            jsonschema.validate(json.loads((release / "manifest.json").read_text()), schema)
            for target, tile_side in TILE_SIDES.items():
                folder = release / target
                count = check_codes(source, folder, tile_side)
                compare(
                    gaps, f"{architecture}: our {target}, {count} matrices", source, folder, load_dequantized(folder)
                )
            for python in sys.argv[1:]:
                for scheme in ("FP8_DYNAMIC", "FP8_BLOCK"):
                    folder = Path(scratch) / scheme
                    script = Path(__file__).with_name("run_llm_compressor.py")
                    subprocess.run([python, script, source, scheme, folder], check=True, capture_output=True)
                    compare(
                        gaps, f"{architecture}: llm-compressor's {scheme}", source, folder, load_dequantized(folder)
                    )
    gaps.finish()


if __name__ == "__main__":
    main()
