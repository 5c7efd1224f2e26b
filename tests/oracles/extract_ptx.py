"""Write the PTX of each kernel in CubeCL's cache to a file of its own, for the tests that run ptxas.

usage: extract_ptx.py DATABASE FOLDER

CUBECL_CUDA_DUMP_PTX cannot do this, because it gives some kernels the same file name.
"""

import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

# An entry is a CBOR map. This is its key "ptx", whose value is an array of characters.
PTX_KEY = b"\x63ptx"


def read_number(entry: bytes, start: int) -> tuple[int, int]:
    """Returns the number in the CBOR header at `start`, and where the header ends."""
    size_code = entry[start] & 31
    if size_code < 24:
        return size_code, start + 1
    end = start + 1 + 2 ** (size_code - 24)
    return int.from_bytes(entry[start + 1 : end], "big"), end


def ptx_of(entry: bytes) -> bytes:
    length, position = read_number(entry, entry.index(PTX_KEY) + len(PTX_KEY))
    text = bytearray()
    for _ in range(length):
        character, position = read_number(entry, position)
        text.append(character)
    return bytes(text).rstrip(b"\0")


def main() -> None:
    database, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    # SQLite folds the write-ahead log into a database that it opens, so it gets a copy.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for file in database.parent.glob(f"{database.name}*"):
            shutil.copy(file, scratch)
        with closing(sqlite3.connect(Path(scratch) / database.name)) as connection:
            entries = [entry for (entry,) in connection.execute("SELECT value FROM entries") if PTX_KEY in entry]
    for index, entry in enumerate(entries):
        (folder / f"{index}.ptx").write_bytes(ptx_of(entry))


if __name__ == "__main__":
    main()
