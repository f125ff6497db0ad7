"""A batch's tables as the graph reads them. Each is sorted by `owner`, which numbers the ranks."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.threads import with_cpu_rows
from overlaptrace.analysis.graph.edges import NONE, Mask
from overlaptrace.analysis.overlap.timeline import Timelines
from overlaptrace.analysis.ranks.calls import call_numbers
from overlaptrace.model.spans import innermost, running_max
from overlaptrace.model.trace import IS_COMM, Trace, owners_of
from overlaptrace.support.arrays import Ints, changes
from overlaptrace.support.lookup import numbers_in, take

_DROPPED = ("launch", "rank", "seq", "peer", "part_of")
_STREAM = ("owner", "device", "stream", "inline", "posted")


@dataclass(frozen=True, eq=False)
class Tables:
    ranks: pl.DataFrame
    """`launch`, `rank`, `on_cpu`, and the `sm_count` of its first device."""
    rows: pl.DataFrame
    """A rank's are sorted by `lane`, which numbers the streams of its devices, and then by start.

    On a CPU a task is one row, and so is a gloo send or receive (`posted`), from its posting to
    the return of its wait. An op that the host ran itself is `inline`. Neither stands in a queue.
    """
    calls: pl.DataFrame
    steps: pl.DataFrame
    """In order of time."""
    waits: pl.DataFrame
    """In order of id."""
    ranges: pl.DataFrame
    groups: pl.DataFrame

    def on_cpu(self, table: pl.DataFrame) -> pl.Series:
        """For each line of one of these tables."""
        return self.ranks["on_cpu"].gather(table["owner"])


def tables_of(timelines: Timelines) -> Tables:
    trace = timelines.trace
    ranks = timelines.devices.unique("owner", keep="first", maintain_order=True).select(
        "launch", "rank", "sm_count", on_cpu=pl.col("device").is_null()
    )

    def owned(table: pl.DataFrame) -> pl.DataFrame:
        return table.with_columns(owner=owners_of(table, ranks).astype(np.int32))

    steps, ranges = owned(trace.steps).sort("owner", "start_ns", "step"), owned(trace.ranges)
    rows, calls = owned(_with_calls(trace)).drop(_DROPPED), owned(trace.calls)
    rows = rows.with_columns(inline=False, posted=False)
    if ranks["on_cpu"].any():
        on_cpu = ranks["on_cpu"].arg_true()
        rows = with_cpu_rows(rows, owned(trace.tasks), calls, steps, on_cpu)
    return Tables(
        ranks,
        _in_lanes(rows),
        _without_nccls_waits(calls, ranges),
        steps,
        owned(trace.waits).sort("owner", "correlation", maintain_order=True),
        ranges,
        owned(trace.groups),
    )


def _with_calls(trace: Trace) -> pl.DataFrame:
    """Adds the number that matching knows each communication row's call by."""
    comm = trace.intervals.with_row_index("at").filter(IS_COMM)
    comm = comm.sort("start_ns", "end_ns", "stream", maintain_order=True)
    numbers = pl.Series(dtype=pl.Int32).clear(trace.intervals.height)
    return trace.intervals.with_columns(call=numbers.scatter(comm["at"], call_numbers(comm)))


def _in_lanes(rows: pl.DataFrame) -> pl.DataFrame:
    keys = numbers_in(rows, *_STREAM)
    starts, ends = numbers_in(rows, "start_ns", "end_ns")
    order = np.lexsort((ends, starts, *reversed(keys)))
    begins = changes(*(key[order] for key in keys))
    streams = begins.cumsum()
    # A collective that runs inside another kernel of its stream was on a stream of its own.
    inside = rows.select(IS_COMM & ~pl.col("posted")).to_series().to_numpy()[order] & ~begins
    inside &= starts[order] < np.roll(running_max(streams, ends[order]), 1)
    lanes = 2 * streams + inside
    apart = lanes.argsort(kind="stable")
    if (np.diff(order[apart]) < 0).any():
        rows = take(rows, order[apart])
    lanes, owners = changes(lanes[apart]).cumsum(), rows["owner"].to_numpy()
    return rows.with_columns(lane=lanes - lanes[owners.searchsorted(owners)])


def _without_nccls_waits(calls: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """NCCL's own waits only keep a communicator's calls in order, which is known without them."""
    is_nccls = (calls["kind"] == "wait").to_numpy().copy()
    waits = calls.select("owner", "thread", "start_ns").filter(is_nccls)
    ranges = ranges.filter(pl.col("name").str.starts_with("nccl"))
    is_nccls[is_nccls] = lie_in(ranges, waits, waits["start_ns"].to_numpy(), "owner", "thread")
    return calls.filter(~is_nccls) if is_nccls.any() else calls


def lie_in(ranges: pl.DataFrame, table: pl.DataFrame, times: Ints, *keys: str) -> Mask:
    """For each line of a table, whether its time lies in a range that has the same keys."""
    by = list(zip(numbers_in(ranges, *keys), numbers_in(table, *keys), strict=True))
    starts, ends = numbers_in(ranges, "start_ns", "end_ns")
    return np.asarray(innermost(starts, ends, times, by) != NONE)
