"""One rank's work on one device, with the sets of time that every analysis starts from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import Ints, Spans, one_after_another
from overlaptrace.model.trace import BUS_FACTOR, IS_COMM, Trace
from overlaptrace.tables.kernel_names import short_name

_short_name = lru_cache(maxsize=8192)(short_name)
_FEW_ROWS = 2000


def encode(column: pl.Series) -> tuple[list[Any], Ints]:
    """A text column's distinct values, null among them, and the position of each row's value."""
    if len(column) <= _FEW_ROWS:  # Faster than polars, which counts with thousands of small ranks.
        found: dict[object, int] = {}
        codes = [found.setdefault(value, len(found)) for value in column.to_list()]
        return list(found), np.array(codes, np.int64)
    values = column.unique().drop_nulls().sort()
    physical = column.cast(pl.Enum(values)).to_physical().cast(pl.Int64).fill_null(len(values))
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
    waits: pl.DataFrame
    tasks: pl.DataFrame
    sm_count: int | None
    ranges: pl.DataFrame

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
    def step_positions(self) -> Ints:
        """For each row, the position of its step in `steps`, or -1."""
        return self._positions(self.rows["step"])

    @cached_property
    def comm_step_positions(self) -> Ints:
        return self._positions(self.comm_rows["step"])

    def _positions(self, numbers: pl.Series) -> Ints:
        known = self.steps["step"].to_numpy()
        order = np.argsort(known)
        wanted = (numbers.fill_null(known.min() - 1) if numbers.has_nulls() else numbers).to_numpy()
        return np.append(order, -1)[np.searchsorted(known[order], wanted, "right") - 1]

    @cached_property
    def kernels(self) -> tuple[list[tuple[str, str | None]], Ints]:
        """The short name and category of each distinct name, and which of them each row has."""
        names, codes = encode(self.rows["name"])
        examples = np.zeros(len(names), np.int64)
        examples[codes] = np.arange(len(codes))
        categories = self.rows["category"].gather(examples).to_list()
        return [(_short_name(n or ""), c) for n, c in zip(names, categories, strict=True)], codes

    @cached_property
    def wire_bytes(self) -> NDArray[np.float64]:
        """For each of `comm_rows`, the bytes over the rank's link; NaN where they are unknown."""
        wire = pl.col("bytes") * BUS_FACTOR
        moved = pl.when(pl.col("role") != "wait").then(wire).otherwise(wire.fill_null(0))
        return self.comm_rows.select(moved).to_series().to_numpy()

    @cached_property
    def comm_rows(self) -> pl.DataFrame:
        return self.rows.filter(IS_COMM).sort("start_ns", "end_ns", "stream", maintain_order=True)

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
        if len(set(self.host_steps["capture"].to_list())) > 1:
            capture_of = dict(self.host_steps.select("step", "capture").iter_rows())
            follows[1:] &= np.diff([capture_of[number] for number in numbers]) == 0
        gap_starts, gap_ends, known = starts.copy(), starts.copy(), np.flatnonzero(follows)
        if len(known):
            median = known[np.argsort(starts[known] - ends[known - 1])[(len(known) - 1) // 2]]
            gap_starts[:], gap_ends[:] = ends[median - 1], starts[median]
            gap_starts[known], gap_ends[known] = ends[known - 1], starts[known]
        return Windows(np.append(gap_starts, starts), np.append(gap_ends, ends), follows)

    @cached_property
    def exposed(self) -> pl.DataFrame:
        """The exposed stretches in order, each with its `row` in `comm_rows`.

        While several collectives run at once, the time goes to the one that began first, so that
        every exposed nanosecond is counted once.
        """
        rows = self.comm_rows
        turns = one_after_another(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy())
        row, starts, ends = self.compute.complement().clip(*turns)
        return pl.DataFrame({"row": row, "start_ns": starts, "end_ns": ends})

    @cached_property
    def exposed_by_row(self) -> Ints:
        totals = np.zeros(self.comm_rows.height, np.int64)
        lengths = self.exposed["end_ns"] - self.exposed["start_ns"]
        np.add.at(totals, self.exposed["row"].to_numpy(), lengths.to_numpy())
        return totals

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Each step as the device lived it: `start_ns` to `end_ns`, and the range's `host_ns`."""
        last_rows = self.rows.group_by("step").agg(last_ns=pl.col("end_ns").max())
        steps = self.host_steps.join(last_rows, on="step", how="left").sort("start_ns", "step")
        captures = [steps] if steps["capture"].n_unique() == 1 else steps.partition_by("capture")
        return pl.concat(map(self._lived, captures))

    def _lived(self, steps: pl.DataFrame) -> pl.DataFrame:
        earlier_work = self._end_of_work_before(steps)
        ends = pl.max_horizontal("end_ns", "last_ns", pl.lit(earlier_work, pl.Int64)).cum_max()
        return steps.select(
            "step",
            start_ns=pl.max_horizontal("start_ns", ends.shift(fill_value=earlier_work)),
            end_ns=ends,
            host_ns=pl.when("marked").then(pl.col("end_ns") - pl.col("start_ns")),
        )

    def _end_of_work_before(self, steps: pl.DataFrame) -> int:
        first_start: int = steps["start_ns"][0]
        if not self.rows["step"].has_nulls():
            return first_start
        outside = self.rows.filter(pl.col("step").is_null())
        is_theirs = pl.col("step").is_in(steps["step"].implode())
        stepped = self.rows.select(pl.col("correlation").filter(is_theirs).min())
        # Work launched before the capture has no launch time, but its id still shows its order.
        earlier = pl.coalesce(
            pl.col("launch_ns") < first_start,
            pl.col("correlation") < pl.lit(stepped.item(), pl.Int64),
            pl.col("start_ns") < first_start,
        )
        return int(np.max(outside.filter(earlier)["end_ns"].to_numpy(), initial=first_start))


def timelines(trace: Trace) -> Iterator[Timeline]:
    """One for each device of a trace that holds a single rank of a single launch."""
    launch, rank = trace.steps["launch"][0], trace.steps["rank"][0]
    every = trace.intervals["device"]
    # A stray copy to another GPU does not make that GPU one of the rank's.
    working = every.filter(trace.intervals["kind"] != "copy")
    devices = (every if working.is_empty() else working).unique().sort().to_list() or [None]
    for device in devices:
        on_device = pl.col("device").eq_missing(device)
        yield Timeline(
            launch,
            rank,
            device,
            trace.intervals.filter(on_device) if every.n_unique() > 1 else trace.intervals,
            trace.steps,
            trace.waits.filter(on_device),
            trace.tasks,
            trace.devices.filter(on_device)["sm_count"].first(),  # type: ignore[arg-type]
            trace.ranges,
        )
