"""Starts the ranks of one launch, watches them, and leaves none of them running."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from overlaptrace.profiling.signals import deferred_interrupts
from overlaptrace.profiling.workloads import failures
from overlaptrace.profiling.workloads.orders import Order, lifeline
from overlaptrace.profiling.workloads.processes import RankProcess

_POLL_S = 0.1
# Long enough for the rank that failed first to be seen too, and for stacks to be written.
_SETTLE_S = 0.5
_CULPRIT_S = 10


class Observer(Protocol):
    def launching(self, variant: str, launch: int) -> None: ...

    def progress(self, phase: str, steps_done: int) -> None: ...

    def output(self, rank: int, line: str) -> None: ...


def launch(
    orders: Sequence[Order], timeout_s: float, observer: Observer, check: Callable[[], None]
) -> None:
    """Returns when every rank has finished. `check` is called meanwhile, and may raise."""
    with ExitStack() as stack:
        stopped = stack.enter_context(deferred_interrupts())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="overlaptrace-")))
        os.mkfifo(lifeline(scratch))
        stack.callback(os.close, os.open(lifeline(scratch), os.O_RDWR))
        ranks: list[RankProcess] = []
        stack.callback(_end, ranks)
        for order in orders:
            ranks.append(RankProcess(order, scratch))
        last_progress = time.monotonic()
        while not stopped.is_set():
            if _look(ranks, observer):
                last_progress = time.monotonic()
            if any(rank.failed for rank in ranks):
                _await_the_culprit(ranks, observer)
                raise failures.crash(ranks)
            if all(rank.exit_code is not None for rank in ranks):
                return
            if time.monotonic() - last_progress > timeout_s:
                for rank in ranks:
                    rank.ask_for_stacks()
                _settle(ranks, observer)
                raise failures.hang(ranks, timeout_s)
            check()
            time.sleep(_POLL_S)


def _look(ranks: Sequence[RankProcess], observer: Observer) -> bool:
    moved = [rank.refresh() for rank in ranks]
    for rank in ranks:
        for line in rank.new_output():
            observer.output(rank.rank, line)
    statuses = [rank.status for rank in ranks if rank.status is not None]
    if any(moved):
        slowest = min(statuses, key=lambda status: (status.steps_done, status.time_ns))
        observer.progress(slowest.phase, slowest.steps_done)
    return any(moved)


def _settle(ranks: Sequence[RankProcess], observer: Observer) -> None:
    time.sleep(_SETTLE_S)
    _look(ranks, observer)


def _await_the_culprit(ranks: Sequence[RankProcess], observer: Observer) -> None:
    """Under nsys a rank's death shows seconds later than its peers' errors."""
    deadline = time.monotonic() + _CULPRIT_S
    _settle(ranks, observer)
    while failures.culprit_is_unknown(ranks) and time.monotonic() < deadline:
        _settle(ranks, observer)


def _end(ranks: Sequence[RankProcess]) -> None:
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.reap()
