"""A rank's host as a chain of moments: launches, synchronising calls and the bounds of steps.

Recorded launch times hold the old waiting, so they are never replayed. What is kept is the time
from each moment to the next, less what the host spent blocked.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, Rows
from overlaptrace.analysis.graph.edges import NONE, Mask
from overlaptrace.model.spans import Ints, Spans
from overlaptrace.model.trace import Schema, conform
from overlaptrace.support.lookup import numbers_of, positions

SYNC_KINDS = ("event_sync", "stream_sync", "device_sync")
# A thread that runs beside the others this often does not take turns with them.
_PARALLEL_SHARE = 0.1
_SHORTEST_BLOCKING_COPY_NS = 20_000
# The profiler also prepares the record of the work on the device, which costs as much as two.
_EVENTS_OF_AN_ENQUEUE = 3


class Phase(IntEnum):
    """What a moment is. Moments with one timestamp stand in this order."""

    STEP_END = 0
    STEP_START = 1
    CALL = 2
    RETURN = 3


_SCHEMA: Schema = {
    "time_ns": pl.Int64,
    "call_ns": pl.Int64,
    "phase": pl.UInt8,
    "thread": pl.Int64,
    "name": pl.String,
    "op": pl.String,
    # The row that is launched or whose blocking launch returns, the sync call, or the step.
    "row": pl.Int64,
    "sync": pl.Int64,
    "step_at": pl.Int64,
}


@dataclass(frozen=True, eq=False)
class Host:
    moments: pl.DataFrame
    """In order of time."""
    before: Ints
    """The moment that each one follows."""
    on_chain: Mask
    """False on a thread beside the main ones, which keeps their pace and never holds them."""
    enqueue_of: Ints
    """For each row, the moment of its launch."""
    syncs: pl.DataFrame

    @property
    def times(self) -> Ints:
        return self.moments["time_ns"].to_numpy()

    def find(self, phase: Phase, column: str) -> tuple[Ints, Ints]:
        """The moments of a phase that have a value in `column`, and those values."""
        values = numbers_of(self.moments[column])
        at = np.flatnonzero((self.moments["phase"].to_numpy() == phase) & (values != NONE))
        return at, values[at]


def host_of(rows: Rows, steps: pl.DataFrame) -> Host:
    syncs = rows.calls.filter(pl.col("kind").is_in(SYNC_KINDS))
    enqueues, leaders = _enqueues(rows)
    marked = steps.with_row_index("step_at").filter("marked").with_columns(name=pl.lit("step"))
    if enqueues.is_empty():
        marked, syncs = marked.clear(), syncs.clear()
    calls = syncs.with_row_index("sync").with_columns(call_ns="start_ns")
    parts = [
        (marked.with_columns(call_ns="start_ns"), "start_ns", Phase.STEP_START),
        (marked.with_columns(call_ns="end_ns"), "end_ns", Phase.STEP_END),
        (enqueues, "time_ns", Phase.CALL),
        (enqueues.filter("blocks"), "return_ns", Phase.RETURN),
        (calls, "start_ns", Phase.CALL),
        (calls, "end_ns", Phase.RETURN),
    ]
    moments = pl.concat(_moments(*part) for part in parts).sort(
        "time_ns", "call_ns", "phase", "row", maintain_order=True
    )
    on_chain = _takes_turns(moments)
    host = Host(moments, _before(moments, on_chain), on_chain, np.full(len(rows), NONE), syncs)
    at, enqueued = host.find(Phase.CALL, "row")
    host.enqueue_of[enqueued] = at
    host.enqueue_of[:] = host.enqueue_of[leaders]
    # A row whose launch is missing follows the last moment before the call that its id points to.
    lost = np.flatnonzero((host.enqueue_of == NONE) & (rows.issued != BEFORE_THE_CAPTURE))
    host.enqueue_of[lost] = np.searchsorted(host.times, rows.issued[lost], side="right") - 1
    return host


def event_counts(rows: Rows, host: Host) -> NDArray[np.float32]:
    """How many events the profiler recorded in the gap before each moment."""
    calls = rows.calls.sort("start_ns")
    if rows.on_cpu or calls.is_empty():  # There each op is a moment.
        return np.ones(len(host.before), np.float32)
    own = np.where(calls["kind"] == "launch", _EVENTS_OF_AN_ENQUEUE, 1)
    zero, ended = calls["start_ns"][0], np.cumsum(calls["events"].fill_null(1).to_numpy() - 1 + own)
    times = np.maximum.accumulate(calls.select("start_ns", "end_ns").to_numpy().ravel() - zero)
    so_far = np.interp(host.times - zero, times, np.stack([ended - own, ended], axis=1).ravel())
    return np.asarray(so_far - so_far[host.before], np.float32)


def _moments(frame: pl.DataFrame, time: str, phase: Phase) -> pl.DataFrame:
    return conform(frame.with_columns(time_ns=time), _SCHEMA, phase=phase.value)


def _enqueues(rows: Rows) -> tuple[pl.DataFrame, Ints]:
    """One line for each launch, and for each row the first row of its launch."""
    ids, by_start = rows.frame["correlation"], np.argsort(rows.start, kind="stable")
    first = positions(ids.gather(by_start), ids)
    leaders = np.where(first == NONE, np.arange(len(rows)), by_start[first])
    calls = rows.calls.filter(kind="launch")
    found = pl.Series(positions(calls["correlation"], ids)).replace(NONE, None)
    call = calls.select(call_end="end_ns", call_name="name", op="op")
    call = call.select(pl.all().gather(found)) if calls.height else call.clear(len(rows))
    start, end, call_end = pl.col("start_ns"), pl.col("end_ns"), pl.col("call_end")
    name, enqueue = pl.col("name"), pl.col("launch_ns")
    # A copy to or from pageable memory blocks even if its call is named Async.
    outlasts = (call_end >= start) & (call_end - enqueue >= _SHORTEST_BLOCKING_COPY_NS)
    always = name.str.contains("-> Pageable", literal=True) | ~pl.col("call_name").str.contains(
        "Async|Graph"
    )
    is_host_copy = (pl.col("kind") == "copy") & name.str.contains("(?i)memcpy|copy")
    is_host_copy &= ~name.str.contains("DtoD|PtoP|Device -> Device")
    blocks_copy = is_host_copy & (
        (always & (call_end >= start - rows.tolerances.skew_ns))
        | (outlasts & ~name.str.contains("Pinned"))
    )
    blocks = pl.col("inline") | blocks_copy.fill_null(False)
    # With nothing to wait for, the time until such a copy starts is the host's own staging.
    is_staged = pl.col("idle") & ~pl.col("inline")
    enqueues = (
        rows.frame.select(
            *("start_ns", "end_ns", "launch_ns", "thread", "name", "kind", "inline", "posted")
        )
        .hstack(call)
        .with_columns(row=np.arange(len(rows)), idle=_device_was_idle(rows))
        .filter(pl.Series(leaders == np.arange(len(rows))) & enqueue.is_not_null())
        .select(
            "row",
            "thread",
            "name",
            "op",
            call_ns=enqueue,
            blocks=blocks | pl.col("posted"),
            # The kernels of a graph begin while its launch call is still running.
            time_ns=pl.when((blocks & ~is_staged) | call_end.is_null())
            .then(enqueue)
            .otherwise(pl.max_horizontal(enqueue, pl.min_horizontal(call_end, start))),
            return_ns=pl.when(pl.col("inline") | pl.col("posted")).then(end).otherwise(call_end),
        )
    )
    return enqueues, leaders


def _device_was_idle(rows: Rows) -> Mask:
    """For each row, whether no other row ended between its launch and its start."""
    ends = np.sort(rows.end)
    return np.searchsorted(ends, rows.issued) >= np.searchsorted(ends, rows.start, side="right")


def _takes_turns(moments: pl.DataFrame) -> Mask:
    """Which moments stand on the one chain that the main and autograd threads share."""
    threads = numbers_of(moments["thread"])
    numbers, counts = np.unique(threads[threads != NONE], return_counts=True)
    on_chain = np.ones(moments.height, bool)
    if len(numbers) < 2:
        return on_chain
    times, began = moments["time_ns"].to_numpy(), moments["call_ns"].to_numpy()
    returns = moments["phase"].to_numpy() == Phase.RETURN
    accepted = threads == numbers[counts.argmax()]
    for thread in numbers[np.argsort(-counts, kind="stable")[1:]]:
        own = np.flatnonzero(threads == thread)
        blocked = Spans.union_of(began[accepted & returns], times[accepted & returns])
        is_inside = blocked.covered(times[own] - 1, times[own] + 1) == 2
        others = times[accepted]
        holds_others = returns[own] & (
            np.searchsorted(others, times[own]) > np.searchsorted(others, began[own], side="right")
        )
        beside = is_inside | holds_others
        on_chain[own] = ~beside & (beside.mean() <= _PARALLEL_SHARE)
        accepted[own] = on_chain[own]
    return on_chain


def _before(moments: pl.DataFrame, on_chain: Mask) -> Ints:
    at = np.arange(moments.height)
    on_the_chain = np.append(NONE, np.maximum.accumulate(np.where(on_chain, at, NONE)))[:-1]
    if on_chain.all():
        return on_the_chain
    own = moments.select(pl.int_range(pl.len()).shift(fill_value=NONE).over("thread")).to_series()
    return np.where(on_chain, on_the_chain, np.maximum(on_the_chain, own.to_numpy()))
