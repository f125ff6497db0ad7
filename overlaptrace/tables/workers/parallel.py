"""A `map` over local processes.

A process that has one thread, as a command has at its start, forks them at almost no cost. Any
other would not be safe to fork. There loky starts them afresh, which unlike multiprocessing's spawn
needs no guard in the user's script.
"""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from itertools import islice
from typing import Self, TypeVar

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count, process_executor

from overlaptrace.support.errors import InputError

_I = TypeVar("_I")
_R = TypeVar("_R")

# Results wait for their turn, so work may run only this far ahead of it.
_AHEAD_PER_PROCESS = 2
_ENVIRONMENT = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": ""}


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
    """`jobs` processes, which start with the first work and end with `with`."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._started: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.stop()
        if isinstance(error, BrokenProcessPool):
            raise InputError(
                "a process that was reading traces ended unexpectedly.",
                "If memory ran out, lower --jobs.",
                code="worker_failed",
            ) from None

    @property
    def _executor(self) -> ProcessPoolExecutor:
        if self._started is None:
            is_alone = psutil.Process().num_threads() == 1 and "polars" not in sys.modules
            context = multiprocessing.get_context("fork") if is_alone and psutil.LINUX else None
            self._started = ProcessPoolExecutor(
                self._jobs, context=context, initializer=_begin, initargs=(os.getpid(),)
            )
        return self._started

    def stop(self, *, wait: bool = True) -> None:
        """Ends the processes, which frees their memory. More work starts new ones."""
        if self._started is not None:
            self._started.shutdown(wait, kill_workers=True)
            self._started = None

    def start(self, module: str) -> None:
        """Starts the processes ahead of the first `map`, and has them import what they need."""
        for _ in range(self._jobs):
            self._executor.submit(_import, module)

    def map(self, function: Callable[[_I], _R], items: Iterable[_I]) -> Iterator[_R]:
        """Results in order. Only a few are made before they are asked for."""
        futures = (self._executor.submit(function, item) for item in items)
        pending = deque[Future[_R]](islice(futures, _AHEAD_PER_PROCESS * self._jobs))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    def map_at_once(self, function: Callable[[_I], _R], items: Iterable[_I]) -> Iterable[_R]:
        """Results in order. All of the work has been handed out when this returns."""
        return self._executor.map(function, items)  # type: ignore[no-any-return]


def _import(module: str) -> None:
    import_module(module)


def _begin(parent: int) -> None:
    """Sets up a worker, which leaves Ctrl-C to its parent, and ends if that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    gc.freeze()  # A collection would make a fork copy all of its parent's objects.
    os.environ.update(_ENVIRONMENT)
    # A large trace is no leak. loky would replace the process, and has read its variable by now.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
