"""Compare Fulmen's logits in each weight format with transformers on the same weights, decoded by gguf-py or PyTorch.

usage: check_formats.py [DEVICE]

DEVICE is one that multiplies in f32, and by default cuda-exact. FULMEN_BINARY names another binary, such as a script
that runs it under tests/cuda_emulator/run.sh.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFReader, dequantize
from make_tiny import make_tiny
from peers import ARCHITECTURES, MIXES, ROOT, Gaps, fulmen, label_logits, load_transformers
from safetensors.torch import load_file, save_file
from transformers import CompressedTensorsConfig

LIMIT = 1e-3
GGUF_FORMATS = ("F32", "F16", "BF16", "Q8_0", *MIXES)
FP8_FORMATS = ("FP8", "FP8_BLOCK")
BODY = {"state": "It came late.", "questions": {"q": {"criteria": {"a": None, "b": None, "c": None}}}, "debug": True}


def export(model: Path, target: str, out: Path, *flags: object) -> Path:
    arguments = ["--to", target, "--out", out, "--overwrite", "--no-self-check", "--device", "cpu", *flags]
    return out / str(fulmen("export", "--model", model, *arguments)["artifacts"][0]["path"])


class Layout:
    """Where each value of a GGUF file's matrices lies in the checkpoint, whose rows and heads have another order.

    It is read off an export whose matrices hold their values' own numbers. check_llama_server.py holds that export's
    order to llama.cpp's converter.
    """

    def __init__(self, source: Path, scratch: Path) -> None:
        self.tensors = load_file(source / "model.safetensors")
        self.matrices = [name for name, tensor in self.tensors.items() if tensor.dim() == 2 and not is_visual(name)]
        self.sizes = [self.tensors[name].numel() for name in self.matrices]
        assert sum(self.sizes) < 2**24, "f32 holds each number exactly"
        numbered = shutil.copytree(source, scratch / "numbered")
        save_file(self.with_matrices(torch.arange(sum(self.sizes)).float()), numbered / "model.safetensors")
        tensors = GGUFReader(export(numbered, "F32", scratch / "numbered-gguf", "--text-only")).tensors
        self.places = {
            tensor.name: tensor.data.astype(np.int64).ravel()
            for tensor in tensors
            if len(tensor.shape) == 2 and "conv1d" not in tensor.name
        }
        assert np.array_equal(np.sort(np.concatenate(list(self.places.values()))), np.arange(sum(self.sizes)))

    def with_matrices(self, values: Any) -> dict[str, Any]:
        parts = zip(self.matrices, values.split(self.sizes), strict=True)
        return self.tensors | {name: part.reshape(self.tensors[name].shape).clone() for name, part in parts}

    def decode(self, file: Path) -> tuple[dict[str, Any], set[str]]:
        """The checkpoint's tensors with the file's matrices, and the types of those."""
        values = np.zeros(sum(self.sizes), np.float32)
        matrices = [tensor for tensor in GGUFReader(file).tensors if tensor.name in self.places]
        for tensor in matrices:
            values[self.places[tensor.name]] = dequantize(tensor.data, tensor.tensor_type).ravel()
        return self.with_matrices(torch.from_numpy(values)), {tensor.tensor_type.name for tensor in matrices}


def is_visual(name: str) -> bool:
    return "visual" in name or "vision" in name


def compare(gaps: Gaps, name: str, ours: Path, device: str, theirs: Any) -> None:
    [read] = fulmen("decide", "-", "--model", ours, "--device", device, "--text-only", body=BODY)["debug"]["q"]
    gaps.add(name, read["logits"], label_logits(theirs, read["token_ids"], read["label_ids"]).tolist(), LIMIT)


def main() -> None:
    torch.set_grad_enabled(False)
    device = sys.argv[1] if sys.argv[1:] else "cuda-exact"
    gaps = Gaps()
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            source = scratch / "model"
            make_tiny(architecture, 11, source, wide=True)
            layout = Layout(source, scratch)
            decoded = shutil.copytree(source, scratch / "decoded")
            # The I-quants need an importance matrix, and so some rows.
            rows = scratch / "rows.jsonl"
            rows.write_text("".join((ROOT / "calibration/sample/test.jsonl").read_text().splitlines(True)[:4]))
            for target in GGUF_FORMATS:
                flags = ["--data", rows] if "IQ" in target else []
                file = export(source, target, scratch / target, "--text-only", *flags)
                tensors, types = layout.decode(file)
                save_file(tensors, decoded / "model.safetensors", metadata={"format": "pt"})
                name = f"{architecture} {target}: {' '.join(sorted(types))}"
                compare(gaps, name, file, device, load_transformers(decoded))
            for target in FP8_FORMATS:
                release = export(source, target, scratch / target)
                theirs = load_transformers(release, quantization_config=CompressedTensorsConfig(dequantize=True))
                compare(gaps, f"{architecture} {target}", release, device, theirs)
    gaps.finish()


if __name__ == "__main__":
    main()
