"""Tells the engine where this Python environment keeps NVIDIA's wheels."""

import os
import sys

# The engine reads this when it first looks for a GPU. No other library knows the name.
WHEELS_VARIABLE = "FULMEN_NVIDIA_WHEELS"


def use_installed_wheels() -> None:
    """Lists the `nvidia` folders of the import path for the engine, unless the user has listed others.

    This loads no library. The engine chooses among the folders, because only it knows the driver's version. By itself
    it would ask the `python3` on the PATH, which is another Python under pipx or in a notebook's kernel.
    """
    if WHEELS_VARIABLE in os.environ:
        return
    folders = []
    for entry in sys.path:
        # A relative entry depends on the current folder, which may hold anything. An entry with the list's separator
        # would be read as two other folders.
        if not isinstance(entry, str) or not os.path.isabs(entry) or os.pathsep in entry:
            continue
        folder = os.path.join(entry, "nvidia")
        if os.path.isdir(folder):
            folders.append(folder)
    if folders:
        os.environ[WHEELS_VARIABLE] = os.pathsep.join(folders)
