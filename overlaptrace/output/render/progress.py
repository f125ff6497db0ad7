"""A progress bar for reading traces: only on a terminal, and only once it takes a while."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from overlaptrace.support.progress import listener

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.4


class _Bar:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._progress: Progress | None = None

    def __call__(self, done: int, total: int) -> None:
        if done >= total:
            self.close()
        elif time.monotonic() - self._began > _QUIET_SECONDS:
            progress = self._progress or self._open()
            progress.update(progress.task_ids[0], completed=done, total=total, refresh=True)

    def _open(self) -> "Progress":
        from rich.progress import Progress

        from overlaptrace.output.render.terminal import console

        # No refresh thread: the process may still fork workers.
        self._progress = Progress(console=console(stderr=True), transient=True, auto_refresh=False)
        self._progress.add_task("Reading traces")
        self._progress.start()
        return self._progress

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None


@contextmanager
def show_reading_progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    bar = _Bar()
    token = listener.set(bar)
    try:
        yield
    finally:
        listener.reset(token)
        bar.close()
