"""What every rule reads and reports."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import polars as pl

from overlaptrace.analysis.schedule import Schedule

_PAGE = 1024


class Wait(NamedTuple):
    correlation: int
    ready_ns: int | None


class Kernel(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    stream: int
    launch_ns: int | None
    correlation: int | None
    grid: int | None
    category: str
    is_gemm: bool
    is_optimiser: bool

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


class Call(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    stream: int
    step: int | None
    launch_ns: int | None
    correlation: int | None
    collective: str | None
    role: str
    bytes: int | None
    group_size: int | None
    exposed_ns: int

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


@dataclass(frozen=True)
class Hit:
    """One place where a rule applies."""

    at_stake_ns: int
    start_ns: int
    end_ns: int
    kernels: tuple[str, ...]
    facts: dict[str, str] = field(default_factory=dict)
    """What the finding's message says of this place, should it be the largest."""
    proven: bool = False


class Context:
    def __init__(self, schedule: Schedule, stretches: pl.DataFrame) -> None:
        self.schedule = schedule
        self.stretches = stretches
        self._page: list[Kernel] = []
        self._page_start = -2 * _PAGE

    @cached_property
    def calls(self) -> list[Call]:
        return list(map(Call._make, self.schedule.calls.select(Call._fields).iter_rows()))

    @cached_property
    def waits(self) -> defaultdict[int, list[Wait]]:
        """Each stream's recorded waits, in order."""
        waits = defaultdict[int, list[Wait]](list)
        for stream, *wait in self.schedule.waits.select("stream", *Wait._fields).iter_rows():
            waits[stream].append(Wait(*wait))
        return waits

    def waits_between(self, stream: int, first_id: int, last_id: int) -> list[Wait]:
        own, key = self.waits[stream], attrgetter("correlation")
        return own[bisect_right(own, first_id, key=key) : bisect_left(own, last_id, key=key)]

    def position_at(self, time_ns: int) -> int:
        """How many kernels start before a time."""
        return int(self.schedule.kernel_starts.searchsorted(time_ns))

    def kernels_from(self, time_ns: int, count: int) -> list[Kernel]:
        first = self.position_at(time_ns)
        return self._kernels(first, first + count)

    def kernels_before(self, time_ns: int, count: int) -> list[Kernel]:
        """Those that started before a time, latest first."""
        stop = self.position_at(time_ns)
        return self._kernels(max(0, stop - count), stop)[::-1]

    def _kernels(self, first: int, stop: int) -> list[Kernel]:
        """Rules move forward in time, so one page of a million kernels is enough to hold."""
        if not self._page_start <= first <= stop <= self._page_start + _PAGE:
            self._page_start = max(0, first - _PAGE // 8)
            rows = self.schedule.kernels.slice(self._page_start, _PAGE).select(Kernel._fields)
            self._page = list(map(Kernel._make, rows.iter_rows()))
        return self._page[first - self._page_start : stop - self._page_start]
