"""The work of each device of a batch, with the sets of time that every analysis starts from.

A timeline is one rank's work on one device. A batch's timelines are laid end to end on one axis,
so that one set of times, and one search in it, serves them all. Arrays and `Spans` are on that
axis. Frames keep each rank's own clock, and for the first timeline the two are the same.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.overlap.device_steps import device_steps
from overlaptrace.model.job import R, Reducer
from overlaptrace.model.spans import Spans, one_after_another
from overlaptrace.model.trace import BUS_FACTOR, Trace, owners_of, ranks_of, split_ranks
from overlaptrace.support.arrays import Ints, lines_in, runs
from overlaptrace.support.errors import InputError
from overlaptrace.support.lookup import encode_as, numbers_in, numbers_of, take
from overlaptrace.support.text import shorten
from overlaptrace.tables.rows.kernel_names import short_name

DEVICE = ("launch", "rank", "device")
NAME_WIDTH = 160
# Keeps the sets of neighbouring timelines from touching.
_MARGIN_NS = 2


@dataclass(frozen=True, eq=False)
class Timelines:
    trace: Trace
    devices: pl.DataFrame
    """For each timeline: `launch`, `rank`, `device`, `sm_count`, and its rank's `owner`."""
    rows: pl.DataFrame
    """The intervals, by timeline."""
    host_steps: pl.DataFrame
    """Each `timeline`'s copy of its rank's steps, in order of time."""
    _whole: Self | None = None

    @classmethod
    def of(cls, trace: Trace, devices: pl.DataFrame) -> Self:
        steps = devices.select("launch", "rank", timeline=pl.int_range(pl.len()))
        steps = steps.join(trace.steps, on=["launch", "rank"]).sort("timeline", "start_ns", "step")
        rows, timelines = trace.intervals.rechunk(), _timelines_of(trace.intervals, devices)
        if (np.diff(timelines, prepend=0) < 0).any():
            rows = take(rows, timelines.argsort(kind="stable")[(timelines < 0).sum() :])
        whole = cls(trace, devices, rows, steps)
        if trace.step_kind is None:
            return whole
        rows, steps = rows.filter(whole._counts), steps.filter(whole._is_of_the_kind)
        return replace(whole, rows=rows, host_steps=steps, _whole=whole)

    def __len__(self) -> int:
        return self.devices.height

    @property
    def whole(self) -> Self:
        """With a server's steps of every kind, and not only those of the trace's `step_kind`."""
        return self._whole or self

    def of_whole(self, values: pl.Series) -> pl.Series:
        """From a value for each of the `comm_rows` of `whole`, those for these timelines'."""
        whole = self._whole
        return values.filter(whole._counts[whole.comm_lines]) if whole else values

    @cached_property
    def _is_of_the_kind(self) -> NDArray[np.bool_]:
        return self.host_steps["kind"].eq_missing(self.trace.step_kind).to_numpy()

    @cached_property
    def _counts(self) -> NDArray[np.bool_]:
        """Which rows are of the trace's kind of step. With no other kind, all of a timeline's."""
        has_others = np.logical_or.reduceat(~self._is_of_the_kind, self.first_steps[:-1])
        is_theirs = np.append(self._is_of_the_kind, False)[self.row_steps]
        return np.asarray(is_theirs | ~has_others[self.row_timelines])

    @cached_property
    def _extents(self) -> tuple[Ints, Ints]:
        """The earliest and the latest time of each timeline's rank."""
        ranks, limits = ranks_of(self.trace), np.iinfo(np.int64)
        firsts, lasts = np.full(ranks.height, limits.max), np.full(ranks.height, limits.min)
        for table in (self.trace.steps, self.trace.intervals, self.trace.ranges):
            owners = owners_of(table, ranks)
            np.minimum.at(firsts, owners, table["start_ns"].to_numpy())
            np.maximum.at(lasts, owners, table["end_ns"].to_numpy())
        own = self.devices["owner"].to_numpy()
        return firsts[own] - _MARGIN_NS, lasts[own] + _MARGIN_NS

    @property
    def fit_on_the_axis(self) -> bool:
        firsts, lasts = (each.tolist() for each in self._extents)
        return bool(abs(firsts[0]) + sum(lasts) - sum(firsts) < np.iinfo(np.int64).max)

    @cached_property
    def offsets(self) -> Ints:
        """For each timeline, what puts its times on the axis."""
        firsts, lasts = self._extents
        return np.append(0, lasts[:-1] - firsts[1:]).cumsum()

    def on_the_axis(self, table: pl.DataFrame) -> pl.DataFrame:
        """Each `timeline`'s copy of its `owner`'s lines, with `start_ns` and `end_ns` moved."""
        own = self.devices.select("owner", timeline=pl.int_range(pl.len()))
        table = own.join(table.cast({"owner": pl.Int64}), on="owner", maintain_order="left_right")
        at = table["timeline"].to_numpy()
        firsts, lasts = (each[at] for each in self._extents)
        return table.with_columns(
            pl.Series(key, table[key].to_numpy().clip(firsts, lasts) + self.offsets[at])
            for key in ("start_ns", "end_ns")
        )

    def lengths(self, spans: Spans) -> Ints:
        """For each timeline, how much of a set of times lies in it."""
        return spans.covered(*(each + self.offsets for each in self._extents))

    @cached_property
    def row_timelines(self) -> Ints:
        return _timelines_of(self.rows, self.devices)

    @cached_property
    def row_steps(self) -> Ints:
        """For each row, the position of its step in `steps`, or -1."""
        steps, numbers = numbers_in(self.host_steps, "timeline", "step"), self.rows["step"]
        found = lines_in(steps, [self.row_timelines, numbers_of(numbers)])
        return np.where(numbers.is_null().to_numpy(), -1, found)

    @cached_property
    def starts(self) -> Ints:
        return self._placed("start_ns")

    @cached_property
    def ends(self) -> Ints:
        return self._placed("end_ns")

    def _placed(self, column: str) -> Ints:
        return np.asarray(self.rows[column].to_numpy() + self.offsets[self.row_timelines])

    @cached_property
    def is_compute(self) -> NDArray[np.bool_]:
        return (self.rows["kind"] == "compute").to_numpy()

    @cached_property
    def kernels(self) -> tuple[list[str], Ints]:
        """The kernels' short names in order, and which of them each row has."""
        return encode_as(self.rows["name"], _shown_name)

    @cached_property
    def comm_lines(self) -> Ints:
        """The positions of `comm_rows` in `rows`."""
        at = np.flatnonzero(self.rows["kind"] == "comm")
        return at[np.lexsort((numbers_of(self.rows["stream"])[at], self.ends[at], self.starts[at]))]

    @cached_property
    def comm_rows(self) -> pl.DataFrame:
        """By timeline and start."""
        return take(self.rows, self.comm_lines)

    @cached_property
    def comm_timelines(self) -> Ints:
        return self.row_timelines[self.comm_lines]

    @cached_property
    def comm_steps(self) -> Ints:
        return self.row_steps[self.comm_lines]

    @cached_property
    def wire_bytes(self) -> NDArray[np.float64]:
        """For each of `comm_rows`, the bytes over the rank's link; NaN where they are unknown."""
        wire = pl.col("bytes") * BUS_FACTOR
        moved = pl.when(pl.col("role") != "wait").then(wire).otherwise(wire.fill_null(0))
        return self.comm_rows.select(moved).to_series().to_numpy()

    def spans(self, chosen: Ints | NDArray[np.bool_]) -> Spans:
        """Whenever one of these rows runs."""
        return Spans.union_of(self.starts[chosen], self.ends[chosen])

    @cached_property
    def comm(self) -> Spans:
        return self.spans(self.comm_lines)

    @cached_property
    def compute(self) -> Spans:
        return self.spans(self.is_compute)

    @cached_property
    def busy(self) -> Spans:
        return Spans.union_of(self.starts, self.ends)

    @cached_property
    def comm_turns(self) -> tuple[Ints, Ints]:
        """The starts and ends of `comm_rows`, each cut to begin when those before it have ended."""
        return one_after_another(self.starts[self.comm_lines], self.ends[self.comm_lines])

    @cached_property
    def exposed(self) -> pl.DataFrame:
        """The exposed stretches in order, each with its `row` in `comm_rows`.

        While several collectives run at once, the time goes to the one that began first, so that
        every exposed nanosecond is counted once.
        """
        row, starts, ends = self.compute.complement().clip(*self.comm_turns)
        offsets = self.offsets[self.comm_timelines[row]]
        return pl.DataFrame({"row": row, "start_ns": starts - offsets, "end_ns": ends - offsets})

    @cached_property
    def exposed_by_row(self) -> Ints:
        starts, ends = self.comm_turns
        return ends - starts - self.compute.covered(starts, ends)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """The `device_steps`. One of a kind begins and ends where it does among all steps."""
        if self._whole:
            return self._whole.steps.filter(self._whole._is_of_the_kind)
        return device_steps(self.host_steps, self.rows, self.row_timelines, self.row_steps)

    @cached_property
    def step_timelines(self) -> Ints:
        return self.host_steps["timeline"].to_numpy()

    @cached_property
    def first_steps(self) -> Ints:
        """Where each timeline's steps begin in `steps`, and where the last one's end."""
        return self.step_timelines.searchsorted(np.arange(len(self) + 1))

    @cached_property
    def windows(self) -> tuple[Ints, Ints]:
        """The starts and ends of the gap before each step, and then of each step."""
        offsets = np.tile(self.offsets[self.step_timelines], 2)
        starts, ends = (
            np.concatenate(numbers_in(self.steps, f"gap_{key}", key)) + offsets
            for key in ("start_ns", "end_ns")
        )
        return starts, ends

    @cached_property
    def stepped(self) -> Spans:
        """For each timeline, one stretch that holds all its `windows`."""
        starts, ends = (own.reshape(2, -1) for own in self.windows)
        return Spans(
            np.minimum.reduceat(starts.min(axis=0), self.first_steps[:-1]),
            np.maximum.reduceat(ends.max(axis=0), self.first_steps[:-1]),
        )


class Timeline(Timelines):
    """A single one, for drawing. All its times are on its rank's own clock."""

    @property
    def launch(self) -> int:
        return int(self.devices["launch"][0])

    @property
    def rank(self) -> int:
        return int(self.devices["rank"][0])

    @property
    def device(self) -> int | None:
        device: int | None = self.devices["device"][0]
        return device

    @property
    def tasks(self) -> pl.DataFrame:
        return self.trace.tasks


def timelines(trace: Trace) -> Iterator[Timeline]:
    """One for each device of a trace that holds a single rank of a single launch."""
    return (Timeline.of(trace, device) for device in _devices(trace).iter_slices(1))


def on_timelines(function: Callable[[Timelines], R]) -> Reducer[R]:
    """The reducer that applies `function` to the timelines of a batch."""
    return partial(_on_timelines, function)


def _on_timelines(function: Callable[[Timelines], R], batch: Trace) -> list[R]:
    together = Timelines.of(batch, _devices(batch))
    if together.fit_on_the_axis or len(together) == 1:
        return [function(together)]
    # Events with stray timestamps can make each trace decades long.
    if ranks_of(batch).height > 1:
        return [each for rank in split_ranks(batch) for each in _on_timelines(function, rank)]
    raise InputError(
        f"the events of rank {batch.steps['rank'][0]} lie decades apart, so some of their "
        "timestamps are damaged.",
        "Record it again.",
        code="damaged",
    )


def _devices(trace: Trace) -> pl.DataFrame:
    """Each rank's devices in order. A rank with no rows has one, which is null as on a CPU."""
    rows, rank = trace.intervals, ["launch", "rank"]
    firsts = runs(*numbers_in(rows, *DEVICE))
    works = np.logical_or.reduceat((rows["kind"] != "copy").to_numpy(), firsts)
    # A stray copy to another GPU does not make that GPU one of the rank's.
    claim = 2 * pl.col("device").is_not_null() + pl.col("works")
    used = rows.select(DEVICE)[firsts].lazy().with_columns(works=works)
    used = used.filter(claim == claim.max().over(rank)).select(DEVICE).unique()
    listed = trace.devices.lazy().select(*DEVICE, "sm_count").unique(DEVICE, keep="last")
    return (
        ranks_of(trace)
        .lazy()
        .with_columns(owner=pl.int_range(pl.len()))
        .join(used, on=rank, how="left")
        .join(listed, on=DEVICE, how="left", nulls_equal=True)
        .sort("owner", "device")
        .collect()
    )


def _timelines_of(rows: pl.DataFrame, devices: pl.DataFrame) -> Ints:
    """For each row its timeline, or -1. One with no device is on its rank's first."""
    found = lines_in(numbers_in(devices, *DEVICE), numbers_in(rows, *DEVICE))
    if not rows["device"].has_nulls():
        return found
    return np.where(rows["device"].is_null().to_numpy(), owners_of(rows, devices), found)


@lru_cache(maxsize=8192)
def _shown_name(kernel: str) -> str:
    return shorten(short_name(kernel), NAME_WIDTH)
