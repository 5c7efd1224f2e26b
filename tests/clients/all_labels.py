"""Makes a tiny model that takes 255 options. The stored tiny models have label tokens for only 28."""

import json
import random
import shutil
import struct
import tomllib
from pathlib import Path

from conftest import ROOT

VOCABULARY_SIZE = 1024
TENSORS_BY_TOKEN = ("lm_head.weight", "model.embed_tokens.weight")


def byte_level_spelling(text: str) -> str:
    """The text as a byte-level vocabulary spells it, with a printable character for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in text.encode())


def add_label_tokens(path: Path) -> None:
    contract = tomllib.loads((ROOT / "configs/contracts/h2o-lightning-4b.toml").read_text())
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for label in contract["labels"]:
        vocabulary.setdefault(byte_level_spelling(contract["label_prefix"] + label), len(vocabulary))
    # A word that is in the vocabulary is then one token, although no merge leads to it.
    tokenizer["model"]["ignore_merges"] = True
    path.write_text(json.dumps(tokenizer))


def add_token_rows(path: Path) -> None:
    """Fills up the BF16 tensors that have a row for each token, with values drawn from their own."""
    content = path.read_bytes()
    (header_length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + header_length])
    header.pop("__metadata__")
    old_data = content[8 + header_length :]
    data = bytearray()
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        values = [old_data[offset : offset + 2] for offset in range(start, end, 2)]
        if name in TENSORS_BY_TOKEN:
            rows, columns = tensor["shape"]
            values += random.Random(name).choices(values, k=(VOCABULARY_SIZE - rows) * columns)
            tensor["shape"] = [VOCABULARY_SIZE, columns]
        tensor["data_offsets"] = [len(data), len(data) + 2 * len(values)]
        data += b"".join(values)
    header_text = json.dumps(header).encode()
    # Spaces after the header keep the tensors aligned.
    header_text += b" " * (-len(header_text) % 8)
    path.write_bytes(struct.pack("<Q", len(header_text)) + header_text + data)


def make_model(folder: Path) -> Path:
    """Writes a copy of the tiny Llama model that has a token for each label of its contract."""
    shutil.copytree(ROOT / "tests/fixtures/llama", folder, ignore=shutil.ignore_patterns("adapter"))
    add_label_tokens(folder / "tokenizer.json")
    add_token_rows(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY_SIZE}))
    return folder
