"""Time one image decision in Fulmen and in llama-server, with a tower of the published size on a tiny text model.

usage: race_towers.py LLAMA_SERVER {qwen3_5,gemma4} [ROUNDS]

Each round has a new image, so that neither server finds it in a cache.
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

TOWERS = {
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
    llama_server, architecture, rounds = sys.argv[1], sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 3
    with tempfile.TemporaryDirectory() as scratch:
        folder, release, photo = (Path(scratch) / name for name in ("model", "release", "photo.png"))
        make_tiny.make_tiny(architecture, 0, folder, dtype="bfloat16", sizes={"vision_config": TOWERS[architecture]})
        (folder / make_tiny.IMAGE_SETTINGS[architecture][0]).unlink()
        fulmen("export", "--model", folder, "--to", "F16", "--out", release)
        file, tower = release / "model-F16.gguf", release / "mmproj-model-F16.gguf"
        flags = ("-c", 4096, "-np", 1, "-t", os.cpu_count(), "--no-warmup", *GEMMA_FLAGS * (architecture == "gemma4"))
        with (
            server(FULMEN, "serve", "--model", file) as ours,
            server(llama_server, "-m", file, "--mmproj", tower, *flags, "-fa", "on") as flash,
            server(llama_server, "-m", file, "--mmproj", tower, *flags, "-fa", "off") as plain,
        ):
            urls = {"Fulmen": ours, "llama-server -fa on": flash, "llama-server -fa off": plain}
            seconds: dict[str, list[float]] = {name: [] for name in urls}
            for seed in range(rounds):
                painting(1200, 1600, seed).save(photo)
                body, counts = asking(photo) | {"questions": {"q": {"type": "noul", "instructions": "?"}}}, set()
                for name, url in urls.items():
                    started = time.perf_counter()
                    counts.add(post(url, body)["usage"]["input_tokens"])
                    seconds[name].append(time.perf_counter() - started)
                assert len(counts) == 1, counts
    for name, own in seconds.items():
        ratio = statistics.median(own) / statistics.median(seconds["Fulmen"])
        print(
            f"{name:<22} {statistics.median(own):.1f} s ({min(own):.1f} to {max(own):.1f}), {ratio:.2f} times Fulmen's"
        )


if __name__ == "__main__":
    main()
