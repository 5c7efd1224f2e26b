"""Write tests/fixtures/images, which holds image files of many kinds and the reference results for them.

The results are the pixels that Pillow decodes, and the sizes and resized pixels from transformers' image processors.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers import FIXTURES
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as tv
from transformers.image_transforms import convert_to_rgb
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

FOLDER = FIXTURES / "images"
EXIF_ORIENTATION = 0x0112
SIZES = [(1, 1), (48, 80), (112, 240), (480, 640), (1000, 1049), (3024, 4032), (20, 3900), (9000, 14), (15, 9000)]


def painting(height: int, width: int, seed: int, noise: int = 0) -> Image.Image:
    """Returns a test image of smooth waves of colour, with one sharp-edged block."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x * rng.uniform(2, 6) / width + y * rng.uniform(2, 6) / height + phase) for phase in range(3)]
    pixels = 128 + 100 * np.stack(waves, axis=-1) + rng.integers(-noise, noise + 1, (height, width, 3))
    pixels[height // 4 : height // 2, width // 3 : width // 2] = 255 if noise else 200
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def save_variants() -> list[str]:
    """Saves one image in many formats, colour modes and EXIF orientations, and returns the file names."""
    colour = painting(18, 26, 0)
    alpha = colour.copy()
    alpha.putalpha(painting(18, 26, 1).convert("L"))
    variants: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "colour.png": (colour, {}),
        "grey.png": (colour.convert("L"), {}),
        "one-bit.png": (colour.convert("1"), {}),
        "palette.png": (colour.quantize(16), {"transparency": 3}),
        "alpha.png": (alpha, {}),
        "grey-alpha.png": (alpha.convert("LA"), {}),
        "sixteen-bit.png": (Image.fromarray(np.array(colour.convert("L")).astype(np.uint16) * 257), {}),
        "baseline.jpg": (colour, {"quality": 90}),
        "progressive.jpg": (colour, {"progressive": True, "subsampling": 0}),
        "grey.jpg": (colour.convert("L"), {}),
        "cmyk.jpg": (colour.convert("CMYK"), {}),
        "lossy.webp": (colour, {}),
        "alpha.webp": (alpha, {"lossless": True}),
        "animated.webp": (colour, {"lossless": True, "save_all": True, "append_images": [ImageOps.invert(colour)]}),
        "animated.gif": (colour, {"save_all": True, "append_images": [ImageOps.invert(colour)]}),
    }
    for orientation, extension in ((3, "jpg"), (5, "webp"), (6, "jpg"), (8, "png")):
        exif = Image.Exif()
        exif[EXIF_ORIENTATION] = orientation
        variants[f"turned-{orientation}.{extension}"] = (colour, {"exif": exif, "lossless": True})
    for name, (image, settings) in variants.items():
        image.save(FOLDER / name, **settings)
    return list(variants)


def upright_rgb(path: Path) -> Any:
    """Decodes an image to an RGB array, with its EXIF orientation applied."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":  # Pillow would clip these values instead of scaling them.
        image = Image.fromarray((np.array(image) // 257).astype(np.uint8))
    return convert_to_rgb(image, return_numpy=True)


def token_grid(size: tuple[int, int], rule: str, tokens: int) -> list[int] | None:
    """Returns an image's height and width in tokens under a token budget, or None if the processor refuses it.

    The rule `fill` is Gemma 4's, and the rule `area` is Qwen's.
    """
    if rule == "fill":
        return [side // 48 for side in get_aspect_ratio_preserving_size(*size, 16, 9 * tokens, 3)]
    try:
        return [side // 32 for side in smart_resize(*size, 32, 65536, 1024 * tokens)]
    except ValueError:
        return None


def resized_hash(name: str, size: list[int]) -> str:
    """Returns the SHA-256 of an image's pixels after torchvision's antialiased bicubic resize."""
    pixels = torch.from_numpy(upright_rgb(FOLDER / name)).permute(2, 0, 1).contiguous()
    result = tv.resize(pixels, size, tv.InterpolationMode.BICUBIC, antialias=True)
    return hashlib.sha256(result.permute(1, 2, 0).contiguous().numpy().tobytes()).hexdigest()


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    painting(45, 110, 2, noise=30).save(FOLDER / "wide.png")
    painting(130, 61, 3, noise=2).save(FOLDER / "tall.png")
    decoded = {name: upright_rgb(FOLDER / name) for name in save_variants()}
    budgets = [("area", 1024), ("area", 1600), ("fill", 70), ("fill", 560), ("fill", 1120)]
    reference = {
        "decoded": {name: {"size": rgb.shape[:2], "rgb": rgb.tobytes().hex()} for name, rgb in decoded.items()},
        "grids": [[size, *budget, token_grid(size, *budget)] for size in SIZES for budget in budgets],
        "resized": [[size, resized_hash("wide.png", size)] for size in ([9, 22], [18, 44], [90, 220], [450, 1100])],
    }
    (FOLDER / "reference.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
