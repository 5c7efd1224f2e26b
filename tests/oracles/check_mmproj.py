"""Check that Fulmen and llama.cpp can use each other's vision encoder (mmproj) files.

llama-server answers questions about images from Fulmen's files, and Fulmen loads the mmproj file that llama.cpp's
converter writes.

usage: check_mmproj.py LLAMA_CPP_SOURCE LLAMA_SERVER
"""

import base64
import sys
import tempfile
from pathlib import Path
from typing import Any

from check_llama_server import EXACT_FLAGS
from make_images import painting
from make_sightings import QUESTIONS
from make_tiny import make_tiny
from peers import Gaps, convert_with_llama_cpp, fulmen, numbers, post, server

# llama-server takes Gemma's image token budget from a flag, and each image must fit into one batch.
GEMMA_FLAGS = ("--image-max-tokens", "560", "-ub", "1024")


def asking(*paths: Path) -> Any:
    """Returns a request that asks the test questions about the given PNG files."""
    images = ["data:image/png;base64," + base64.b64encode(path.read_bytes()).decode() for path in paths]
    return {"state": "A photo.", "images": images, "questions": QUESTIONS, "debug": True}


def main() -> None:
    source = Path(sys.argv[1])
    llama_server = sys.argv[2]
    gaps = Gaps()

    for architecture, flags in (("qwen3_5", ()), ("gemma4", GEMMA_FLAGS)):
        for target in ("F32", "F16"):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch) / "model"
                release = Path(scratch) / "release"
                their_mmproj = Path(scratch) / "theirs.gguf"
                make_tiny(architecture, 11, folder)
                # llama.cpp rounds the sides up where it enlarges an image, and Gemma's processor rounds them down.
                wide = Path(scratch) / "wide.png"
                tall = Path(scratch) / "tall.png"
                scale = 20 if flags else 1
                painting(45 * scale, 110 * scale, 0, noise=30).save(wide)
                painting(130 * scale, 61 * scale, 1, noise=30).save(tall)
                fulmen("export", "--model", folder, "--to", target, "--out", release)
                file = release / f"model-{target}.gguf"
                our_mmproj = release / f"mmproj-model-{target}.gguf"
                with server(llama_server, "-m", file, "--mmproj", our_mmproj, *EXACT_FLAGS, *flags) as url:
                    for body in (asking(wide), asking(tall, wide)):
                        ours = fulmen("decide", "--model", file, "--as-llama-server", "-", body=body)
                        served = post(url, body)
                        tokens = sum(len(read["token_ids"]) for [read] in ours["debug"].values())
                        assert served["usage"]["input_tokens"] == tokens, (served["usage"], tokens)
                        name = f"{architecture}: our {target} files in llama-server, {len(body['images'])} image(s)"
                        gaps.add(name, numbers(served), numbers(ours), 2e-2)
                convert_with_llama_cpp(source, folder, their_mmproj, target.lower(), mmproj=True)
                # The converter's file stores no limit on an image's area, so both runs get the same token limit.
                limit = ("--image-tokens", 4 if architecture == "qwen3_5" else 70)
                with_ours, with_theirs = (
                    numbers(fulmen("decide", "--model", file, "--mmproj", path, *limit, "-", body=asking(tall)))
                    for path in (our_mmproj, their_mmproj)
                )
                gaps.add(f"{architecture}: their {target} mmproj in Fulmen", with_theirs, with_ours, 1e-3)
    gaps.finish()


if __name__ == "__main__":
    main()
