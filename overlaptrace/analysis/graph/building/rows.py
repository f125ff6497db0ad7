"""One rank's work as the graph sees it: rows in stream order, with ways to look them up."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from operator import itemgetter

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.graph.building.lines import Lines, by_rank
from overlaptrace.analysis.graph.building.tables import Tables
from overlaptrace.analysis.graph.edges import CPU, GPU, NONE, Basis, Mask, Tolerances
from overlaptrace.analysis.graph.program import IS_QUEUED
from overlaptrace.model.trace import IS_COMM, IS_POINT_TO_POINT
from overlaptrace.support.arrays import Ints, changes, run_bounds
from overlaptrace.support.grouping import grouped

Found = tuple[Ints, Ints, Basis]
"""Awaited rows, the rows or moments that wait for them, and how that is known."""

BEFORE_THE_CAPTURE = np.iinfo(np.int64).min // 2
HAS_ID = pl.col("correlation").is_not_null()
IS_ENQUEUE = pl.col("kind") == "launch"
IS_NO_COPY = pl.col("kind") != "copy"
_ENQUEUED = pl.col("launch_ns").fill_null(BEFORE_THE_CAPTURE)
_HAS_COMMUNICATOR = (
    IS_COMM
    & pl.col("name").str.contains("^(nccl|emulated)")
    & ~IS_POINT_TO_POINT
    & pl.col("group").is_not_null()
)


class Rows:
    """A rank's lines of `Tables.rows`, with those of its `calls`."""

    def __init__(self, lines: Lines, calls: Lines, on_cpu: bool) -> None:
        self.numbers, self.where = lines.numbers, lines.where
        self.calls, self.on_cpu = calls, on_cpu
        self.start, self.end = lines.numbers("start_ns"), lines.numbers("end_ns")
        self.lane, self.step = lines.numbers("lane"), lines.numbers("step")
        self.is_comm, self.queued = lines.where(IS_COMM), lines.where(IS_QUEUED)

    def __len__(self) -> int:
        return len(self.start)

    @property
    def tolerances(self) -> Tolerances:
        return CPU if self.on_cpu else GPU

    @cached_property
    def lanes(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(run_bounds(self.lane))]

    @cached_property
    def streams(self) -> list[slice]:
        """The lanes that can be told to wait for each other, which gloo's workers cannot."""
        is_stream = self.queued & self.where(HAS_ID) if self.on_cpu else self.queued
        return [lane for lane in self.lanes if is_stream[lane.start]]

    @cached_property
    def previous(self) -> Ints:
        """The row before each on its stream."""
        return np.where(self.queued & ~changes(self.lane), np.arange(-1, len(self) - 1), NONE)

    @cached_property
    def issued(self) -> Ints:
        """When each row was enqueued, never before the row ahead of it.

        Where its call is missing, the row's id places it among the calls that were recorded.
        """
        times = self.numbers(_ENQUEUED).copy()
        (missing,) = (times == BEFORE_THE_CAPTURE).nonzero()
        if len(missing) == len(self):
            return self.start
        if len(missing):
            known, ids = self._calls_by_id(self.calls.where(HAS_ID))
            after = ids.searchsorted(self.numbers("correlation")[missing])
            placed = np.append(BEFORE_THE_CAPTURE, self.calls.numbers("start_ns")[known])[after]
            times[missing] = np.where(placed <= self.start[missing], placed, BEFORE_THE_CAPTURE)
        for lane in self.lanes:
            np.maximum.accumulate(times[lane], out=times[lane])
        return times

    def enqueue_calls(self) -> Ints:
        """For each row, the call that enqueued it, or NONE."""
        known, ids = self._calls_by_id(self.calls.where(IS_ENQUEUE) & self.calls.where(HAS_ID))
        if not len(known):
            return np.full(len(self), NONE)
        wanted = self.numbers("correlation")
        at = np.minimum(ids.searchsorted(wanted), len(known) - 1)
        return np.where((ids[at] == wanted) & self.where(HAS_ID), known[at], NONE)

    def _calls_by_id(self, chosen: Mask) -> tuple[Ints, Ints]:
        ids = self.calls.numbers("correlation")[chosen]
        order = ids.argsort(kind="stable")
        return chosen.nonzero()[0][order], ids[order]

    @cached_property
    def leaders(self) -> Ints:
        """For each row, the first to start of those that one call enqueued, as a CUDA graph's."""
        ids = self.numbers("correlation")
        order = np.lexsort((self.start, ids))
        return np.where(
            self.where(HAS_ID), order[ids[order].searchsorted(ids)], np.arange(len(ids))
        )

    @cached_property
    def enqueue_order(self) -> Ints:
        return np.lexsort((self.start, self.numbers("correlation"), self.issued))

    @cached_property
    def enqueue_places(self) -> Ints:
        """Each row's position in `enqueue_order`."""
        return self.enqueue_order.argsort()

    @cached_property
    def order(self) -> Ints:
        """The same, but made to rise along every stream."""
        places = self.enqueue_places
        return places[np.lexsort((places, self.lane))]

    def communicators(self) -> tuple[Ints, Ints]:
        """For each row its NCCL communicator, and the call before it there; or NONE.

        NCCL runs a communicator's collectives one at a time, by waits that no profiler records,
        and so does its stand-in under `--emulate`. Sends have a communicator for each pair, and a
        group whose calls do overlap has several.
        """
        numbers, ahead = np.full((2, len(self)), NONE)
        (at,) = self.where(_HAS_COMMUNICATOR).nonzero()
        at = at[self.order[at].argsort()]
        keys = zip(self.numbers("device")[at], self.numbers("group")[at], strict=True)
        for number, own in enumerate(grouped(zip(keys, at, strict=True), itemgetter(0)).values()):
            calls = np.array([row for _, row in own])
            if (self.end[calls[:-1]] <= self.start[calls[1:]] + self.tolerances.late_ns).all():
                numbers[calls], ahead[calls[1:]] = number, calls[:-1]
        return numbers, ahead

    def last_issued(self, lane: slice, times: Ints) -> Ints:
        """For each time, the last row that had been enqueued on `lane`."""
        return _last(self.issued, lane, times)

    def last_ended(self, lane: slice, times: Ints) -> Ints:
        return _last(self.end, lane, times)


def _last(values: Ints, lane: slice, times: Ints) -> Ints:
    count = values[lane].searchsorted(times, "right")
    return np.where(count, count + (lane.start - 1), NONE)


def joined(found: Sequence[Found]) -> tuple[Ints, Ints, NDArray[np.uint8]]:
    """All the waits, with a basis for each."""
    awaited, waiting, bases = zip(*found, strict=True)
    basis = np.array(bases, np.uint8).repeat(list(map(len, awaited)))
    return np.concatenate(awaited), np.concatenate(waiting), basis


def rows_of(tables: Tables) -> list[Rows]:
    rows, calls = (by_rank(table, tables.ranks.height) for table in (tables.rows, tables.calls))
    return list(map(Rows, rows, calls, tables.ranks["on_cpu"]))
