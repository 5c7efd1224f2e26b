"""Time one question about an image in Fulmen and in llama-server.

The model has a vision encoder of the published size and a tiny language model. Each round has a new image, so that
neither server finds it in a cache.

usage: race_towers.py LLAMA_SERVER {qwen3_5,gemma4} [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import make_tiny
from check_mmproj import GEMMA_FLAGS, asking
from make_images import painting
from peers import FULMEN, fulmen, post, server

VISION_CONFIGS = {
    "qwen3_5": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "num_position_embeddings": 2304,
    },
    "gemma4": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "position_embedding_size": 10240,
    },
}


def main() -> None:
    llama_server = sys.argv[1]
    architecture = sys.argv[2]
    rounds = int(sys.argv[3]) if sys.argv[3:] else 3
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        release = Path(scratch) / "release"
        photo = Path(scratch) / "photo.png"
        make_tiny.make_tiny(
            architecture, 0, folder, dtype="bfloat16", sizes={"vision_config": VISION_CONFIGS[architecture]}
        )
        # Removing the tiny model's image settings lifts their small limit on an image's size.
        (folder / make_tiny.IMAGE_SETTINGS[architecture][0]).unlink()
        fulmen("export", "--model", folder, "--to", "F16", "--out", release)
        file = release / "model-F16.gguf"
        mmproj = release / "mmproj-model-F16.gguf"
        flags = ("-c", 4096, "-np", 1, "-t", os.cpu_count(), "--no-warmup", *GEMMA_FLAGS * (architecture == "gemma4"))
        with (
            server(FULMEN, "serve", "--model", file) as ours,
            server(llama_server, "-m", file, "--mmproj", mmproj, *flags, "-fa", "on") as flash,
            server(llama_server, "-m", file, "--mmproj", mmproj, *flags, "-fa", "off") as plain,
        ):
            urls = {"Fulmen": ours, "llama-server -fa on": flash, "llama-server -fa off": plain}
            seconds: dict[str, list[float]] = {name: [] for name in urls}
            for seed in range(rounds):
                painting(1200, 1600, seed).save(photo)
                body = asking(photo) | {"questions": {"q": {"type": "noul", "instructions": "?"}}}
                token_counts = set()
                for name, url in urls.items():
                    started = time.perf_counter()
                    token_counts.add(post(url, body)["usage"]["input_tokens"])
                    seconds[name].append(time.perf_counter() - started)
                assert len(token_counts) == 1, token_counts
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds["Fulmen"])
        print(f"{name:<22} {median:.1f} s ({min(times):.1f} to {max(times):.1f}), {ratio:.2f} times Fulmen's")


if __name__ == "__main__":
    main()
