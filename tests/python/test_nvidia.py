"""What the package tells the engine about NVIDIA's wheels. `devices::cuda` tests what the engine does with it."""

import os
import sys

import pytest

from fulmen._nvidia import use_installed_wheels

VARIABLE = "FULMEN_NVIDIA_WHEELS"


def environment_after(import_path, environment):
    """Returns the environment that the call leaves behind, when it starts from `environment`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", import_path)
        patch.setattr(os, "environ", dict(environment))
        use_installed_wheels()
        return os.environ


def with_wheels(site_packages):
    (site_packages / "nvidia").mkdir(parents=True)
    return str(site_packages)


def test_every_folder_of_wheels_is_listed_in_the_order_of_imports_and_nothing_else_changes(tmp_path):
    import_path = [with_wheels(tmp_path / "venv"), str(tmp_path / "absent"), with_wheels(tmp_path / "system")]
    before = {"CUDA_PATH": "/opt/toolkit", "LD_LIBRARY_PATH": "/opt/lib"}
    listed = f"{tmp_path}/venv/nvidia:{tmp_path}/system/nvidia"
    assert environment_after(import_path, before) == {**before, VARIABLE: listed}


def test_without_wheels_nothing_is_set(tmp_path):
    (tmp_path / "nvidia").write_text("a file of that name")
    assert environment_after([str(tmp_path)], {}) == {}


@pytest.mark.parametrize("own", ["/elsewhere/nvidia", ""])
def test_the_users_own_list_wins(tmp_path, own):
    assert environment_after([with_wheels(tmp_path)], {VARIABLE: own}) == {VARIABLE: own}


def test_nothing_is_taken_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(with_wheels(tmp_path))
    assert environment_after(["", "."], {}) == {}


def test_entries_that_the_list_cannot_hold_are_left_out(tmp_path):
    assert environment_after([None, with_wheels(tmp_path / "a:b")], {}) == {}
