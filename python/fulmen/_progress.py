"""Shows the native module's messages through `logging`, and its tasks as progress bars."""

import logging
from typing import Any

from . import _native

LOGGER = logging.getLogger("fulmen")

# A task that ends sooner than this gets no bar.
BAR_DELAY_SECONDS = 0.5


def forward_messages() -> None:
    """Logs the messages that have arrived since the last call."""
    for level, text in _native.take_messages():
        LOGGER.log(level, "%s", text)


class ProgressBars:
    """One bar for each running task."""

    def __init__(self) -> None:
        self._bars_by_task: dict[int, Any] = {}

    def update(self) -> None:
        tasks = _native.running_tasks()
        for ended in self._bars_by_task.keys() - {task.id for task in tasks}:
            self._bars_by_task.pop(ended).close()
        for task in tasks:
            if task.id not in self._bars_by_task:
                self._bars_by_task[task.id] = _open_bar(task)
            bar = self._bars_by_task[task.id]
            bar.set_postfix_str(task.note, refresh=False)
            bar.update(task.position - bar.n)

    def close(self) -> None:
        while self._bars_by_task:
            _, bar = self._bars_by_task.popitem()
            bar.close()


def _open_bar(task: _native.Task) -> Any:
    # The command imports this package too, and should not wait for tqdm.
    from tqdm.auto import tqdm

    return tqdm(
        desc=task.name,
        total=task.total,
        initial=task.position,
        unit="B" if task.counts_bytes else "it",
        unit_scale=task.counts_bytes,
        delay=BAR_DELAY_SECONDS,
        # The bar is also redrawn while the position stands still, and so its rate is the whole task's.
        miniters=0,
        smoothing=0,
        leave=False,
    )
