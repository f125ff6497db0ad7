"""One rank's work on one device, with the sets of time that every analysis starts from."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import Ints, Spans, one_after_another
from overlaptrace.model.trace import BUS_FACTOR, Trace
from overlaptrace.support.lookup import rows_where, values_at
from overlaptrace.tables.rows.kernel_names import short_name

_short_name = lru_cache(maxsize=8192)(short_name)
_FEW_ROWS = 2000
# On an idle device even a large CUDA graph starts sooner than this after its launch.
_QUEUED_NS = 1_000_000


def encode(column: pl.Series) -> tuple[list[Any], Ints]:
    """A text column's distinct values, null among them, and the position of each row's value."""
    if 0 < column.null_count() == len(column):
        return [None], np.zeros(len(column), np.int64)
    if len(column) <= _FEW_ROWS:  # Faster than polars, which counts with thousands of small ranks.
        found: dict[object, int] = {}
        codes = [found.setdefault(value, len(found)) for value in column.to_list()]
        return list(found), np.array(codes, np.int64)
    values = column.unique().drop_nulls().sort()
    physical = column.cast(pl.Enum(values)).to_physical().cast(pl.Int32).fill_null(len(values))
    return [*values.to_list(), *[None] * column.has_nulls()], physical.to_numpy()


class Windows(NamedTuple):
    """The gap before each step, and then each step: twice as many stretches as there are steps."""

    starts: Ints
    ends: Ints
    has_own_gap: NDArray[np.bool_]
    """For each step. One whose gap was not recorded borrows the stretch of the median gap."""


@dataclass(frozen=True, eq=False)
class Timeline:
    launch: int
    rank: int
    device: int | None
    rows: pl.DataFrame
    host_steps: pl.DataFrame
    tasks: pl.DataFrame
    sm_count: int | None
    ranges: pl.DataFrame

    @property
    def whole(self) -> "Timeline":
        """With the steps of every kind."""
        return self

    def of_whole(self, values: pl.Series) -> pl.Series:
        """From a value for each of the `comm_rows` of `whole`, those for this timeline's."""
        return values

    @cached_property
    def batches(self) -> list[tuple[str | None, int | None]]:
        """The kind and the batch of each of `steps`."""
        return self._ordered_steps.select("kind", "batch").rows()

    @cached_property
    def starts(self) -> Ints:
        return self.rows["start_ns"].to_numpy()

    @cached_property
    def ends(self) -> Ints:
        return self.rows["end_ns"].to_numpy()

    @cached_property
    def is_compute(self) -> NDArray[np.bool_]:
        return (self.rows["kind"] == "compute").to_numpy()

    @cached_property
    def _ordered_steps(self) -> pl.DataFrame:
        steps = self.host_steps
        is_ordered = (np.diff(steps["start_ns"].to_numpy()) > 0).all()
        return steps if is_ordered else steps.sort("start_ns", "step")

    @cached_property
    def step_positions(self) -> Ints:
        """For each row, the position of its step in `steps`, or -1."""
        return self._positions(self.rows["step"])

    @cached_property
    def comm_step_positions(self) -> Ints:
        return self._positions(self.comm_rows["step"])

    def _positions(self, numbers: pl.Series) -> Ints:
        known = self._ordered_steps["step"].to_numpy()
        order = np.argsort(known)
        wanted = (numbers.fill_null(known.min() - 1) if numbers.has_nulls() else numbers).to_numpy()
        return np.append(-1, order)[np.searchsorted(known[order], wanted, "right")]

    @cached_property
    def kernels(self) -> tuple[list[tuple[str, str | None]], Ints]:
        """The short name and category of each distinct name, and which of them each row has."""
        names, codes = encode(self.rows["name"])
        examples = np.zeros(len(names), np.int64)
        examples[codes] = np.arange(len(codes))
        categories = values_at(self.rows["category"], examples).to_list()
        return [(_short_name(n or ""), c) for n, c in zip(names, categories, strict=True)], codes

    @cached_property
    def wire_bytes(self) -> NDArray[np.float64]:
        """For each of `comm_rows`, the bytes over the rank's link; NaN where they are unknown."""
        wire = pl.col("bytes") * BUS_FACTOR
        moved = pl.when(pl.col("role") != "wait").then(wire).otherwise(wire.fill_null(0))
        return self.comm_rows.select(moved).to_series().to_numpy()

    @cached_property
    def comm_rows(self) -> pl.DataFrame:
        rows = rows_where(self.rows, self.rows["kind"] == "comm")
        if (np.diff(rows["start_ns"].to_numpy()) > 0).all():
            return rows
        return rows.sort("start_ns", "end_ns", "stream", maintain_order=True)

    @cached_property
    def comm(self) -> Spans:
        return Spans.of_rows(self.comm_rows)

    @cached_property
    def compute(self) -> Spans:
        return Spans.union_of(self.starts[self.is_compute], self.ends[self.is_compute])

    @cached_property
    def busy(self) -> Spans:
        """Whenever any row runs."""
        return Spans.union_of(self.starts, self.ends)

    @cached_property
    def windows(self) -> Windows:
        columns = "step", "start_ns", "end_ns"
        numbers, starts, ends = (self.steps[name].to_numpy() for name in columns)
        follows = np.append(False, np.diff(numbers) == 1)
        follows &= np.logical_not(self._begins_a_capture)
        gap_starts, gap_ends, known = starts.copy(), starts.copy(), np.flatnonzero(follows)
        if len(known):
            median = known[np.argsort(starts[known] - ends[known - 1])[(len(known) - 1) // 2]]
            gap_starts[:], gap_ends[:] = ends[median - 1], starts[median]
            gap_starts[known], gap_ends[known] = ends[known - 1], starts[known]
        return Windows(np.append(gap_starts, starts), np.append(gap_ends, ends), follows)

    @cached_property
    def comm_turns(self) -> tuple[Ints, Ints]:
        """The starts and ends of `comm_rows`, each cut to begin when those before it have ended."""
        rows = self.comm_rows
        return one_after_another(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy())

    @cached_property
    def exposed(self) -> pl.DataFrame:
        """The exposed stretches in order, each with its `row` in `comm_rows`.

        While several collectives run at once, the time goes to the one that began first, so that
        every exposed nanosecond is counted once.
        """
        row, starts, ends = self.compute.complement().clip(*self.comm_turns)
        return pl.DataFrame({"row": row, "start_ns": starts, "end_ns": ends})

    @cached_property
    def exposed_by_row(self) -> Ints:
        starts, ends = self.comm_turns
        return ends - starts - self.compute.covered(starts, ends)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Each step as the device lived it: `start_ns` to `end_ns`, and the range's `host_ns`."""
        steps = self._ordered_steps
        range_starts, range_ends = steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy()
        ends = np.append(range_ends, 0)  # The extra one takes the rows that are in no step.
        np.maximum.at(ends, self.step_positions, self.ends)
        starts, ends = range_starts.copy(), ends[:-1]
        for first, last in pairwise([*np.flatnonzero(self._begins_a_capture).tolist(), len(ends)]):
            earlier_work = self._end_of_work_before(first, last)
            if not first and (held := held_first_row(self.rows, steps)) is not None:
                earlier_work = max(earlier_work, int(self.starts[held]))
            reach = np.maximum.accumulate(np.append(earlier_work, ends[first:last]))
            starts[first:last] = np.maximum(starts[first:last], reach[:-1])
            ends[first:last] = reach[1:]
        lengths = zip((range_ends - range_starts).tolist(), steps["marked"].to_list(), strict=True)
        host_ns = [length if marked else None for length, marked in lengths]
        columns = pl.Series("start_ns", starts), pl.Series("end_ns", ends)
        return pl.DataFrame([steps["step"], *columns, pl.Series("host_ns", host_ns, pl.Int64)])

    @cached_property
    def _begins_a_capture(self) -> list[bool]:
        captures = self._ordered_steps["capture"].to_list()
        return [True, *(before != after for before, after in pairwise(captures))]

    def _end_of_work_before(self, first: int, last: int) -> int:
        """When the work ends that was launched before the capture with the steps in that range."""
        first_start: int = self._ordered_steps["start_ns"][first]
        outside = np.flatnonzero(self.step_positions < 0)
        if not len(outside):
            return first_start
        enqueues, ids = (
            values_at(self.rows[name], outside) for name in ("launch_ns", "correlation")
        )
        is_theirs = (self.step_positions >= first) & (self.step_positions < last)
        first_id = self.rows["correlation"].filter(is_theirs).min()
        # Work launched before the capture has no launch time, but its id still shows its order.
        earlier = self.starts[outside] < first_start
        for values, limit in ((ids, first_id), (enqueues, first_start)):
            if limit is not None:
                is_before = (values < limit).fill_null(False).to_numpy()
                earlier = np.where(values.is_null().to_numpy(), earlier, is_before)
        return int(np.max(self.ends[outside[earlier]], initial=first_start))


@dataclass(frozen=True, eq=False)
class _OfOneKind(Timeline):
    """The rows of some steps, each of which begins and ends where it does among all steps."""

    _whole: Timeline

    @property
    def whole(self) -> Timeline:
        return self._whole

    def of_whole(self, values: pl.Series) -> pl.Series:
        return values.filter(_in_steps(self._whole.comm_rows, self.host_steps))

    @cached_property
    def steps(self) -> pl.DataFrame:
        return self._whole.steps.filter(self._kept)

    @cached_property
    def windows(self) -> Windows:
        (starts, ends, has_own_gap), both = self._whole.windows, np.tile(self._kept, 2)
        return Windows(starts[both], ends[both], has_own_gap[self._kept])

    @cached_property
    def _kept(self) -> NDArray[np.bool_]:
        return _in_steps(self._whole.steps, self.host_steps).to_numpy()


def held_first_row(rows: pl.DataFrame, steps: pl.DataFrame) -> int | None:
    """A server's first row, if it queued behind a step from before the capture.

    A server launches a step while the one before it runs, so its first begins only with that row.
    """
    if steps["kind"][0] is None or (first := rows["start_ns"].arg_min()) is None:
        return None
    start, enqueued = rows["start_ns"][first], rows["launch_ns"][first]
    return first if enqueued is not None and start - enqueued > _QUEUED_NS else None


def _in_steps(table: pl.DataFrame, steps: pl.DataFrame) -> pl.Series:
    return table["step"].is_in(steps["step"].implode()).fill_null(False)


def timelines(trace: Trace) -> Iterator[Timeline]:
    """One for each device of a trace that holds a single rank of a single launch."""
    steps = trace.steps.filter(kind=trace.step_kind) if trace.step_kind else trace.steps
    for whole in _whole_timelines(trace):
        if steps.height == trace.steps.height:
            yield whole
        else:
            rows = whole.rows.filter(_in_steps(whole.rows, steps))
            own = {each.name: getattr(whole, each.name) for each in fields(whole)}
            yield replace(_OfOneKind(**own, _whole=whole), rows=rows, host_steps=steps)


def _whole_timelines(trace: Trace) -> Iterator[Timeline]:
    launch, rank = trace.steps["launch"][0], trace.steps["rank"][0]
    every = trace.intervals["device"]
    devices: list[Any] = sorted(every.unique()) if every.min() != every.max() else [every.min()]
    is_alone = len(devices) == 1
    if not is_alone:
        # A stray copy to another GPU does not make that GPU one of the rank's.
        working = every.filter(trace.intervals["kind"] != "copy")
        devices = working.unique().sort().to_list() or devices
    sm_counts = dict(zip(trace.devices["device"], trace.devices["sm_count"], strict=True))
    for device in devices:
        on_device = pl.col("device").eq_missing(device)
        yield Timeline(
            launch,
            rank,
            device,
            trace.intervals if is_alone else trace.intervals.filter(on_device),
            trace.steps,
            trace.tasks,
            sm_counts.get(device),
            trace.ranges,
        )
