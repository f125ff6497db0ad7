"""One rank's work as the graph sees it: rows in stream order, with ways to look them up."""

from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import CPU, GPU, NONE, Mask, Tolerances
from overlaptrace.analysis.graph.program import IS_QUEUED
from overlaptrace.analysis.ranks.calls import IS_PIECE, call_numbers
from overlaptrace.model.spans import Ints, Spans, innermost
from overlaptrace.model.trace import (
    DURATION,
    INTERVALS,
    IS_COMM,
    IS_COMPUTE,
    IS_POINT_TO_POINT,
    Trace,
)
from overlaptrace.parsers.host_ranges import surrounding
from overlaptrace.support.grouping import grouped
from overlaptrace.support.lookup import numbers_of, take

_DROPPED = ("launch", "rank", "seq", "peer")
COLUMNS = (*(name for name in INTERVALS if name not in _DROPPED), "call")
BEFORE_THE_CAPTURE = np.iinfo(np.int64).min // 2


@dataclass(frozen=True, eq=False)
class Rows:
    """`frame` is sorted by `lane`, which numbers the streams of all devices, and then by start.

    On a CPU a task is one row, and so is a gloo send or receive (`posted`), from its posting to
    the return of its wait. An op that the host ran itself is `inline`. Neither stands in a queue.
    """

    frame: pl.DataFrame
    calls: pl.DataFrame
    on_cpu: bool

    def __len__(self) -> int:
        return self.frame.height

    def numbers(self, column: str) -> Ints:
        return numbers_of(self.frame[column])

    def where(self, condition: pl.Expr) -> Mask:
        return self.frame.with_columns(chosen=condition.fill_null(False))["chosen"].to_numpy()

    @property
    def tolerances(self) -> Tolerances:
        return CPU if self.on_cpu else GPU

    @cached_property
    def start(self) -> Ints:
        return self.numbers("start_ns")

    @cached_property
    def end(self) -> Ints:
        return self.numbers("end_ns")

    @cached_property
    def lane(self) -> Ints:
        return self.numbers("lane")

    @cached_property
    def step(self) -> Ints:
        return self.numbers("step")

    @cached_property
    def is_comm(self) -> Mask:
        return self.where(IS_COMM)

    @cached_property
    def queued(self) -> Mask:
        return self.where(IS_QUEUED)

    @cached_property
    def lanes(self) -> list[slice]:
        bounds = np.searchsorted(self.lane, np.arange(self.lane.max(initial=NONE) + 2)).tolist()
        return list(map(slice, bounds[:-1], bounds[1:]))

    @cached_property
    def streams(self) -> list[slice]:
        """The lanes that can be told to wait for each other, which gloo's workers cannot."""
        has_id = self.where(pl.col("correlation").is_not_null()) | (not self.on_cpu)
        return [lane for lane in self.lanes if self.queued[lane.start] and has_id[lane.start]]

    @cached_property
    def previous(self) -> Ints:
        """The row before each on its stream."""
        follows = np.diff(self.lane, prepend=NONE) == 0
        return np.where(follows & self.queued, np.arange(len(self)) - 1, NONE)

    @cached_property
    def issued(self) -> Ints:
        """When each row was launched, never before the row ahead of it.

        Where the launch is missing, the row's id places it among the calls that were recorded.
        """
        times = self.frame["launch_ns"].fill_null(BEFORE_THE_CAPTURE).to_numpy().copy()
        missing = np.flatnonzero(times == BEFORE_THE_CAPTURE)
        if len(missing) == len(self):
            return self.start
        if len(missing):
            known = self.calls.drop_nulls("correlation").sort("correlation")
            after = np.searchsorted(known["correlation"], self.numbers("correlation")[missing])
            placed = np.append(BEFORE_THE_CAPTURE, known["start_ns"])[after]
            times[missing] = np.where(placed <= self.start[missing], placed, BEFORE_THE_CAPTURE)
        for lane in self.lanes:
            np.maximum.accumulate(times[lane], out=times[lane])
        return times

    @cached_property
    def enqueue_order(self) -> Ints:
        return np.lexsort((self.start, self.numbers("correlation"), self.issued))

    @cached_property
    def order(self) -> Ints:
        """Each row's place among the rank's launches. It rises along every stream."""
        places = np.argsort(self.enqueue_order)
        return places[np.lexsort((places, self.lane))]

    def communicators(self) -> tuple[Ints, Ints]:
        """For each row its NCCL communicator, and the call before it there; or NONE.

        NCCL runs a communicator's collectives one at a time, by waits that no profiler records.
        Sends have a communicator for each pair, and a group whose calls do overlap has several.
        """
        numbers, ahead = np.full((2, len(self)), NONE)
        is_nccl = pl.col("name").str.starts_with("nccl") & ~IS_POINT_TO_POINT
        at = np.flatnonzero(self.is_comm & self.where(is_nccl & pl.col("group").is_not_null()))
        at = at[np.argsort(self.order[at])]
        keys = zip(self.numbers("device")[at], self.frame["group"].gather(at), strict=True)
        for number, own in enumerate(grouped(zip(keys, at, strict=True), itemgetter(0)).values()):
            calls = np.array([row for _, row in own])
            if (self.end[calls[:-1]] <= self.start[calls[1:]] + self.tolerances.late_ns).all():
                numbers[calls], ahead[calls[1:]] = number, calls[:-1]
        return numbers, ahead

    def enqueued_in(self, ranges: pl.DataFrame, name: str) -> Mask:
        """For each row, whether it was launched in a range whose name holds this text."""
        spans = Spans.of_rows(ranges.filter(pl.col("name").str.contains(name, literal=True)))
        return spans.covered(self.issued, self.issued + 1) > 0

    def last_issued(self, lane: slice, times: Ints) -> Ints:
        """For each time, the last row that had been launched on `lane`."""
        return _last(self.issued, lane, times)

    def last_ended(self, lane: slice, times: Ints) -> Ints:
        return _last(self.end, lane, times)


def _last(values: Ints, lane: slice, times: Ints) -> Ints:
    count = np.searchsorted(values[lane], times, side="right")
    return np.where(count > 0, lane.start + count - 1, NONE)


def rows_of(trace: Trace) -> Rows:
    rows = _with_calls(trace.intervals)
    on_cpu = rows["device"].null_count() == rows.height
    rows = _cpu_rows(rows, trace) if on_cpu else rows.with_columns(inline=False, posted=False)
    stream = ["device", "stream", "inline", "posted"]
    rows = rows.sort(*stream, "start_ns", "end_ns", maintain_order=True)
    # A collective that runs inside another kernel of its stream was on a stream of its own.
    is_inside = IS_COMM & (pl.col("start_ns") < pl.col("end_ns").cum_max().shift().over(stream))
    if (inside := rows.select((is_inside & ~pl.col("posted")).fill_null(False)).to_series()).any():
        stream.append("inside")
        rows = rows.with_columns(inside=inside).sort(stream, maintain_order=True)
    changes = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in stream)
    lane = (changes | (pl.int_range(pl.len()) == 0)).cum_sum().cast(pl.Int64) - 1
    rows = rows.with_columns(lane=lane).drop("inside", strict=False).rechunk()
    return Rows(rows, _without_nccls_waits(trace), on_cpu)


def _without_nccls_waits(trace: Trace) -> pl.DataFrame:
    """NCCL's own waits only keep a communicator's calls in order, which is known without them."""
    calls = trace.calls
    ranges = trace.ranges.filter(pl.col("name").str.starts_with("nccl"))
    is_nccls = (calls["kind"] == "wait").to_numpy().copy()
    waits = calls.filter(is_nccls)
    if waits.is_empty() or ranges.is_empty():
        return calls
    is_nccls[is_nccls] = surrounding(ranges, waits["thread"], waits["start_ns"]) != NONE
    return calls.filter(~is_nccls)


def _with_calls(intervals: pl.DataFrame) -> pl.DataFrame:
    """Adds the number that matching knows each communication row's call by."""
    comm = intervals.with_row_index("at").filter(IS_COMM)
    numbers = np.full(intervals.height, NONE)
    for own in comm.sort("start_ns", "end_ns", "stream", maintain_order=True).partition_by(
        "device"
    ):
        numbers[own["at"].to_numpy()] = call_numbers(own).to_numpy()
    return intervals.with_columns(call=pl.Series(numbers).replace(NONE, None)).select(COLUMNS)


def _cpu_rows(rows: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    in_task = IS_COMPUTE & pl.col("correlation").is_not_null()
    posted = (
        rows.filter(IS_PIECE)
        .group_by("call", maintain_order=True)
        .agg(pl.exclude("end_ns", "bytes").first(), pl.col("end_ns", "bytes").max())
        .with_columns(start_ns=pl.coalesce("launch_ns", "start_ns"))
    )
    others = rows.filter(~in_task & ~IS_PIECE)
    on_worker = pl.col("name").str.starts_with("gloo:")
    runs_at_once = (pl.col("launch_ns") == pl.col("start_ns")) & (
        pl.col("stream") == pl.col("thread").fill_null(pl.col("stream"))
    )
    parts = [
        _tasks(rows.filter(in_task), trace).with_columns(posted=False),
        posted.select(COLUMNS).with_columns(posted=True),
        others.with_columns(posted=False),
    ]
    inline = (runs_at_once & ~on_worker).fill_null(False)
    return pl.concat([part.with_columns(inline=inline) for part in parts])


def _tasks(ops: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    """A row for each enqueued task, from its own start to its own end, even if it ran no op."""
    merged = ops.group_by("correlation").agg(
        pl.exclude("start_ns", "end_ns", "name", "category").first(),
        pl.col("start_ns").min(),
        pl.col("end_ns").max(),
        pl.col("name", "category").get(DURATION.arg_max()),
    )
    own = ("name", "stream", "start_ns", "end_ns")
    tasks = trace.tasks.select("correlation", *own).drop_nulls("correlation").unique("correlation")
    enqueues = trace.calls.filter(kind="launch").select(
        "correlation", "thread", launch_ns="start_ns"
    )
    rows = (
        merged.join(tasks, on="correlation", how="full", coalesce=True, suffix="_task")
        .join(enqueues.unique("correlation"), on="correlation", how="left", suffix="_task")
        .with_columns(pl.coalesce(f"{key}_task", key).alias(key) for key in (*own, "launch_ns"))
        .with_columns(pl.coalesce("thread", "thread_task"), kind=pl.lit("compute"))
        .drop_nulls(["stream", "start_ns"])
        .sort("correlation")
    )
    steps, enqueued = trace.steps, rows["launch_ns"].fill_null(BEFORE_THE_CAPTURE).to_numpy()
    found = innermost(steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy(), enqueued)
    return rows.with_columns(pl.coalesce("step", take(steps, found)["step"])).select(COLUMNS)
