"""A `map` over local processes.

loky starts them afresh without running the caller's script again. Forking is unsafe once polars
has started its threads, and multiprocessing's spawn would need a guard in every user's script.
"""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import Self, TypeVar

from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from overlaptrace.support.errors import InputError

_I = TypeVar("_I")
_R = TypeVar("_R")

# Results wait for their turn, so work may run only this far ahead of it.
_AHEAD_PER_PROCESS = 8
_QUEUED_PER_PROCESS = 4
# A thread takes results from a pipe 64 kB at a time, and waits this long for the GIL after each.
_SWITCH_SECONDS = 0.0002
_ENVIRONMENT = {
    "POLARS_MAX_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A large trace is no leak, and loky would replace the process with a warning.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
    "PYTHONFAULTHANDLER": "",
}


def usable_cores() -> int:
    """Within this process's affinity, and its container's CPU quota."""
    return int(cpu_count())


def map_in_threads(jobs: int, function: Callable[[_I], _R], items: Sequence[_I]) -> Iterator[_R]:
    """For a few large items, on which polars and numpy work outside the GIL."""
    for first in range(0, len(items), jobs):
        with ThreadPoolExecutor(jobs) as threads:
            batch = items[first : first + jobs]
            yield from (threads.map if len(batch) > 1 else map)(function, batch)


class ProcessPool:
    """This process and `jobs - 1` others, which start by the first `map` and end with `with`."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._executor: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)

    def start(self, module: str) -> None:
        """Starts the others ahead of the first `map`, and has them import what they will need."""
        for _ in range(self.jobs - 1):
            self._started().submit(_import, module)

    def _started(self) -> ProcessPoolExecutor:
        self._executor = self._executor or ProcessPoolExecutor(
            self.jobs - 1, initializer=_follow_parent, initargs=(os.getpid(),), env=_ENVIRONMENT
        )
        return self._executor

    def map(self, function: Callable[[_I], _R], items: Sequence[_I]) -> Iterator[_R]:
        """Results in order. While the next one is not ready, this process takes an item itself."""
        others, executor = self.jobs - 1, self._started()
        most_submitted = max(1, min(_QUEUED_PER_PROCESS * others, len(items) * others // self.jobs))
        waiting, pending = deque(items), deque[Future[_R]]()
        usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while waiting or pending:
                has_room = bool(waiting) and len(pending) < _AHEAD_PER_PROCESS * self.jobs
                if has_room and sum(not each.done() for each in pending) < most_submitted:
                    pending.append(executor.submit(function, waiting.popleft()))
                elif has_room and not pending[0].done():
                    pending.append(here := Future[_R]())
                    try:
                        here.set_result(function(waiting.popleft()))
                    except InputError as error:  # An earlier item's error comes first.
                        here.set_exception(error)
                else:
                    yield pending.popleft().result()
        except BrokenProcessPool:
            raise InputError(
                "a process that was reading traces ended unexpectedly.",
                "If memory ran out, lower --jobs.",
                code="worker_failed",
            ) from None
        finally:
            sys.setswitchinterval(usual_interval)


def _import(module: str) -> None:
    import_module(module)


def _follow_parent(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends this process if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
