"""A `map` over local processes.

multiprocessing does not fit: forking is unsafe once polars has started its threads, and spawning
imports the caller's script again, which a plain `overlaptrace.analyze(...)` call would not survive.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from overlaptrace.support.errors import InputError

_I = TypeVar("_I")
_R = TypeVar("_R")

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; import overlaptrace.tables.worker as w; w.serve()"
# Results wait for their turn, so work may run only this far ahead of it.
_AHEAD_PER_PROCESS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_processes(
    jobs: int,
    function: Callable[[_I], _R],
    items: Sequence[_I],
    meanwhile: Callable[[], None] = lambda: None,
) -> Iterator[_R]:
    """Results in order. The processes end with the iterator, however that ends.

    `meanwhile` runs here once the first items are under way.
    """
    workers: list[subprocess.Popen[bytes]] = []
    own = threading.local()

    def call(item: _I) -> _R:
        if not hasattr(own, "worker"):
            own.worker = _start_worker()
            workers.append(own.worker)
        result: _R = _ask(own.worker, function, item)
        return result

    threads = ThreadPoolExecutor(min(jobs, len(items)))
    submitted = (threads.submit(call, item) for item in items)
    try:
        pending = deque(islice(submitted, _AHEAD_PER_PROCESS * jobs))
        meanwhile()
        while pending:
            pending.extend(islice(submitted, 1))
            yield pending.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(workers):
            worker.kill()
        threads.shutdown()
        for worker in workers:
            worker.kill()
            worker.communicate()


def _start_worker() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-S", "-P", "-c", _SERVE, *sys.path, _package_root()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def _package_root() -> str:
    """Not always on `sys.path`: an editable install finds the package through a hook."""
    return str(Path(__file__).parents[2])


def _ask(worker: "subprocess.Popen[bytes]", function: Callable[[Any], Any], item: object) -> Any:
    assert worker.stdin is not None
    assert worker.stdout is not None
    try:
        pickle.dump((function, item), worker.stdin)
        worker.stdin.flush()
        succeeded, value = pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        raise InputError(
            f"a process that was reading traces ended with code {worker.wait()}. If memory ran "
            "out, lower --jobs."
        ) from None
    if not succeeded:
        raise value
    return value
