"""The tests run against the installed wheel, each in a folder of its own, and without a network."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import MODEL, QUESTIONS

import fulmen


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        for variable in ["FULMEN_HOME", "HF_HOME", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"]:
            patch.setenv(variable, str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("questions.json").write_text(json.dumps(QUESTIONS))


@pytest.fixture(scope="session")
def model(environment: None) -> fulmen.Model:
    return fulmen.Model(MODEL)
