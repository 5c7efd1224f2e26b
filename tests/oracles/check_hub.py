"""Checks that huggingface_hub reads Fulmen's cache rightly after each fault of the hub, and the reverse.

Both clients talk only to a stand-in for the hub on the loopback address.
"""

import hashlib
import json
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import WeakFileLock, disable_progress_bars
from peers import FIXTURES, FULMEN

REPOSITORY = "acme/tiny"
FOLDER = "models--acme--tiny"
GGUF = "Q8_0/tiny-Q8_0.gguf"
LOADED_BY_TRANSFORMERS = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
CHECKPOINT = [*LOADED_BY_TRANSFORMERS, "LICENSE", "README.md", "serve_config.json"]
FAULTS = ("401", "403", "404", "429", "500", "cut body", "wrong hash")
TARGETS = ("/revision/", "/tree/", "/config.json", "/serve_config.json", "/model.safetensors", GGUF)

Files = dict[str, bytes]


def first_commit() -> Files:
    files = {name: (FIXTURES / "llama" / name).read_bytes() for name in LOADED_BY_TRANSFORMERS}
    files[GGUF] = (FIXTURES / "llama-llama-cpp-Q8_0.gguf").read_bytes()
    files["serve_config.json"] = b'{"model": "tiny", "temperature": 0.7}'
    return files | {"LICENSE": b"The terms.", "README.md": b"The card."}


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf"))


def changed(files: Files, name: str) -> Files:
    content = bytearray(files[name])
    if is_weights(name):
        content[-4] ^= 1
    else:
        content += b"\n"
    return files | {name: bytes(content)}


def commit_hash(index: int) -> str:
    return f"{index + 1:040x}"


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def blob_name(name: str, content: bytes) -> str:
    return hashlib.sha256(content).hexdigest() if is_weights(name) else git_hash(content)


def tree_entry(name: str, content: bytes) -> dict[str, Any]:
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash(content)}
    if is_weights(name):
        entry["lfs"] = {"oid": blob_name(name, content), "size": len(content), "pointerSize": 130}
    return entry


class Hub(ThreadingHTTPServer):
    """The stand-in, with the folder in which its user keeps the cache."""

    def __init__(self, home: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.home = home
        self.cache = home / "hub"
        self.commits = [first_commit()]
        self.fault = ""
        self.target = ""
        self.downloads: list[str] = []

    def start_fulmen(self, model: str, **variables: str) -> subprocess.Popen[str]:
        environment = {"HF_HOME": str(self.home), "FULMEN_HOME": str(self.home), "HF_ENDPOINT": self.url}
        command = [str(FULMEN), "inspect", model, "--json"]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=environment | variables, stdout=pipe, stderr=pipe, text=True)

    def fulmen(self, model: str = REPOSITORY, **variables: str) -> Path | None:
        """The model that Fulmen opens, or None if it gives one error."""
        process = self.start_fulmen(model, **variables)
        report, messages = process.communicate()
        if process.returncode == 0:
            return Path(json.loads(report)["path"])
        assert process.returncode == 1 and messages.count("error: ") == 1, messages
        return None

    def python(self, names: list[str], cache: Path | None = None, offline: bool = False) -> Path:
        folder = snapshot_download(
            REPOSITORY,
            allow_patterns=names,
            cache_dir=cache or self.cache,
            endpoint=self.url,
            token=False,
            local_files_only=offline,
        )
        return Path(str(folder))

    def assert_holds(self, folder: Path, names: list[str]) -> None:
        files = self.commits[int(folder.name, 16) - 1]
        for name in names:
            assert (folder / name).read_bytes() == files[name], name


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        route, revision, *rest = self.path.split("?")[0].split(f"/{REPOSITORY}/")[1].split("/")
        index = len(hub.commits) - 1 if revision == "main" else int(revision, 16) - 1
        files = hub.commits[index]
        status = 200
        headers = {"X-Repo-Commit": commit_hash(index)}
        if route == "revision":
            body = json.dumps({"id": REPOSITORY, "sha": commit_hash(index)}).encode()
        elif route == "tree":
            body = json.dumps([tree_entry(name, content) for name, content in files.items()]).encode()
        else:
            name = "/".join(rest)
            body = files[name]
            headers["ETag"] = f'"{blob_name(name, body)}"'
            if self.command == "GET":
                hub.downloads.append(name)

        fault = hub.fault if hub.target in self.path else ""
        if fault.isdigit():
            status = int(fault)
            body = b'{"error": "this is not the file"}'
        elif fault == "wrong hash":
            body = bytes([body[0] ^ 1]) + body[1:]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut body" else body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def running_hub() -> Iterator[Hub]:
    with tempfile.TemporaryDirectory() as home, Hub(Path(home).resolve()) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def assert_python_reads_rightly(hub: Hub, names: list[str]) -> Path | None:
    """Python's client finds each file right or absent. Returns the snapshot if it calls it whole."""
    if not hub.cache.exists():
        return None
    assert not scan_cache_dir(hub.cache).warnings
    for index, files in enumerate(hub.commits):
        for name, content in files.items():
            path = try_to_load_from_cache(REPOSITORY, name, cache_dir=hub.cache, revision=commit_hash(index))
            assert path is None or Path(str(path)).read_bytes() == content, name
    try:
        folder = hub.python(names, offline=True)
    except LocalEntryNotFoundError:
        return None
    hub.assert_holds(folder, names)
    return folder


def check_fault(fault: str, target: str, is_update: bool) -> None:
    """The fault meets an empty cache, or else an update that changes the file in question."""
    names = [GGUF] if target == GGUF else CHECKPOINT
    model = f"{REPOSITORY}:Q8_0" if target == GGUF else REPOSITORY
    with running_hub() as hub:
        earlier = None
        if is_update:
            assert hub.fulmen(model)
            earlier = hub.python(names, offline=True)
            name = "README.md" if target.endswith("/") else target.removeprefix("/")
            hub.commits.append(changed(hub.commits[0], name))
        hub.fault = fault
        hub.target = target
        opened = hub.fulmen(model)
        assert opened is None or (earlier and opened.is_relative_to(earlier)), opened
        assert assert_python_reads_rightly(hub, names) == earlier

        # Each client then finishes the work, in its own copy of the cache.
        hub.fault = ""
        latest = commit_hash(len(hub.commits) - 1)
        if hub.cache.exists():
            copy = shutil.copytree(hub.cache, hub.home / "copy", symlinks=True)
            folder = hub.python(names, cache=copy)
            assert folder.name == latest
            hub.assert_holds(folder, names)
        assert latest in str(hub.fulmen(model))
        hub.downloads.clear()
        assert assert_python_reads_rightly(hub, names) == hub.python(names) == hub.cache / FOLDER / "snapshots" / latest
        assert not hub.downloads


def check_new_commits() -> None:
    with running_hub() as hub:
        assert hub.fulmen()
        for name in CHECKPOINT:
            hub.commits.append(changed(hub.commits[-1], name))
            opened = hub.fulmen()
            assert opened and opened.name == commit_hash(len(hub.commits) - 1)
            assert assert_python_reads_rightly(hub, CHECKPOINT) == opened


def check_same_layout() -> None:
    with running_hub() as hub:
        assert hub.fulmen() and hub.fulmen(f"{REPOSITORY}:Q8_0")
        theirs = hub.python(["*"], cache=hub.home / "python").parents[1]
        ours = hub.cache / FOLDER
        paths = sorted(path.relative_to(theirs) for path in theirs.rglob("*"))
        assert paths == sorted(path.relative_to(ours) for path in ours.rglob("*"))
        for path in paths:
            if (theirs / path).is_symlink():
                assert (theirs / path).readlink() == (ours / path).readlink(), path
            elif path.parent.name == "trees":
                assert json.loads((theirs / path).read_text()) == json.loads((ours / path).read_text())
            elif (theirs / path).is_file():
                assert (theirs / path).read_bytes() == (ours / path).read_bytes(), path


def check_pythons_caches() -> None:
    with running_hub() as hub:
        for name in LOADED_BY_TRANSFORMERS:
            hf_hub_download(REPOSITORY, name, cache_dir=hub.cache, endpoint=hub.url, token=False)
        assert hub.fulmen(HF_HUB_OFFLINE="1") is None
        hub.python([*LOADED_BY_TRANSFORMERS, "README.md", "LICENSE"])
        assert hub.fulmen(HF_HUB_OFFLINE="1") is None
        folder = hub.python(["*"])
        hub.downloads.clear()
        assert hub.fulmen(HF_HUB_OFFLINE="1") == hub.fulmen() == folder
        assert not hub.downloads


def check_pythons_lock() -> None:
    with running_hub() as hub:
        locks = hub.cache / ".locks" / FOLDER
        locks.mkdir(parents=True)
        with WeakFileLock(locks / f"{git_hash(hub.commits[0]['config.json'])}.lock"):
            process = hub.start_fulmen(REPOSITORY)
            assert process.stderr and "waiting for another download" in process.stderr.readline()
            assert not hub.downloads
        process.communicate()
        assert process.returncode == 0


def main() -> None:
    disable_progress_bars()
    for check in (check_new_commits, check_same_layout, check_pythons_caches, check_pythons_lock):
        check()
        print(f"{check.__name__}: passed")
    cases = [(fault, target, is_update) for fault in FAULTS for target in TARGETS for is_update in (False, True)]
    # Fulmen mostly sleeps between its attempts.
    with ThreadPoolExecutor(8) as threads:
        for case, future in [(case, threads.submit(check_fault, *case)) for case in cases]:
            if error := future.exception():
                raise AssertionError(case) from error
    print(f"{len(cases)} faults: passed")


if __name__ == "__main__":
    main()
