"""A rank's host as a chain of moments: enqueues, synchronising calls and the bounds of steps.

The recorded times of calls hold the old waiting, so they are never replayed. What is kept is the
time from each moment to the next, less what the host spent blocked.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.graph.building.lines import Columns, Lines, own_lines, stacked
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, IS_ENQUEUE, Rows
from overlaptrace.analysis.graph.building.tables import Tables
from overlaptrace.analysis.graph.edges import CPU, GPU, NONE, Mask
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import Schema, conform
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import numbers_in, take

SYNC_KINDS = ("event_sync", "stream_sync", "device_sync")
# A thread that runs beside the others this often does not take turns with them.
_PARALLEL_SHARE = 0.1
_SHORTEST_BLOCKING_COPY_NS = 20_000
# The profiler also prepares the record of the work on the device, which costs as much as two.
_EVENTS_OF_AN_ENQUEUE = 3
_OWN_EVENTS = pl.when(IS_ENQUEUE).then(_EVENTS_OF_AN_ENQUEUE).otherwise(1).cast(pl.Int64)
_EVENTS_BEFORE = pl.col("events").fill_null(1) - 1


class Phase(IntEnum):
    """What a moment is. Moments with one timestamp stand in this order."""

    STEP_END = 0
    STEP_START = 1
    CALL = 2
    RETURN = 3


_SCHEMA: Schema = {
    "owner": pl.Int32,
    "time_ns": pl.Int64,
    "call_ns": pl.Int64,
    "phase": pl.UInt8,
    "thread": pl.Int64,
    "name": pl.Categorical,
    "op": pl.Categorical,
    # Among its rank's: the row that is enqueued or whose call returns, the sync call, or the step.
    "row": pl.Int64,
    "sync": pl.Int64,
    "step_at": pl.Int64,
}


class Host:
    """A rank's lines of `moments_of`."""

    def __init__(self, rows: Rows, moments: Lines) -> None:
        self.numbers = moments.numbers
        self.times, self.phase = moments.numbers("time_ns"), moments.numbers("phase")
        self.returns: Mask = self.phase == Phase.RETURN.value
        self._found: dict[tuple[Phase, str], tuple[Ints, Ints]] = {}
        self.on_chain = self._takes_turns()
        """False on a thread beside the main ones, which keeps their pace and never holds them."""
        latest = np.maximum.accumulate(np.where(self.on_chain, np.arange(len(self)), NONE))
        self.before = np.append(NONE, latest)[:-1]
        """The moment that each one follows: the last on the chain."""
        self.enqueue_of = self._enqueues_of(rows)
        """For each row, the moment at which it was enqueued."""

    def __len__(self) -> int:
        return len(self.times)

    def find(self, phase: Phase, column: str) -> tuple[Ints, Ints]:
        """The moments of a phase that have a value in `column`, and those values."""
        if (phase, column) not in self._found:
            values = self.numbers(column)
            (at,) = ((self.phase == phase.value) & (values != NONE)).nonzero()
            self._found[phase, column] = at, values[at]
        return self._found[phase, column]

    def _takes_turns(self) -> Mask:
        """Which moments stand on the one chain that the main and autograd threads share."""
        threads = self.numbers("thread")
        numbers, counts = np.unique(threads[threads != NONE], return_counts=True)
        on_chain = np.ones(len(self), bool)
        if len(numbers) < 2:
            return on_chain
        times, began, returns = self.times, self.numbers("call_ns"), self.returns
        accepted = threads == numbers[counts.argmax()]
        for thread in numbers[(-counts).argsort(kind="stable")[1:]]:
            (own,) = (threads == thread).nonzero()
            blocked = Spans.union_of(began[accepted & returns], times[accepted & returns])
            is_inside = blocked.covered(times[own] - 1, times[own] + 1) == 2
            others = times[accepted]
            holds_others = returns[own] & (
                others.searchsorted(times[own]) > others.searchsorted(began[own], "right")
            )
            beside = is_inside | holds_others
            on_chain[own] = ~beside & (np.count_nonzero(beside) / len(own) <= _PARALLEL_SHARE)
            accepted[own] = on_chain[own]
        return on_chain

    def _enqueues_of(self, rows: Rows) -> Ints:
        found, (at, enqueued) = np.full(len(rows), NONE), self.find(Phase.CALL, "row")
        found[enqueued] = at
        found = found[rows.leaders]
        # A row whose call is missing follows the last moment before the call that its id points to.
        lost = (found == NONE) & (rows.issued != BEFORE_THE_CAPTURE)
        found[lost] = self.times.searchsorted(rows.issued[lost], "right") - 1
        return found


def moments_of(tables: Tables, ranks: Sequence[Rows]) -> pl.DataFrame:
    """The moments of a batch, by rank and time. A rank that enqueues nothing has none."""
    enqueues = _enqueues(tables, ranks)
    has_enqueues = pl.col("owner").is_in(enqueues["owner"].unique().implode())
    steps = tables.steps.with_columns(step_at=own_lines(tables.steps), name=pl.lit("step"))
    marked = steps.filter(has_enqueues, "marked")
    syncs = tables.calls.with_columns(sync=own_lines(tables.calls), call_ns="start_ns")
    syncs = syncs.filter(has_enqueues, pl.col("kind").is_in(SYNC_KINDS))
    parts = [
        (marked.with_columns(call_ns="start_ns"), "start_ns", Phase.STEP_START),
        (marked.with_columns(call_ns="end_ns"), "end_ns", Phase.STEP_END),
        (enqueues, "time_ns", Phase.CALL),
        (enqueues.filter("blocks"), "return_ns", Phase.RETURN),
        (syncs, "start_ns", Phase.CALL),
        (syncs, "end_ns", Phase.RETURN),
    ]
    moments = pl.concat(_moments(*part) for part in parts)
    keys = numbers_in(moments, "row", "phase", "call_ns", "time_ns", "owner")
    return take(moments, np.lexsort(keys))


def event_counts(rows: Rows, host: Host) -> NDArray[np.float32]:
    """How many events the profiler recorded in the gap before each moment."""
    calls = rows.calls
    if rows.on_cpu or not len(calls):  # There each op is a moment.
        return np.ones(len(host), np.float32)
    order = calls.numbers("start_ns").argsort(kind="stable")
    own, before = calls.numbers(_OWN_EVENTS)[order], calls.numbers(_EVENTS_BEFORE)[order]
    # Each call's start and then its end, with the count so far at each.
    times, counts = np.empty((2, 2 * len(calls)), np.int64)
    times[::2], times[1::2] = calls.numbers("start_ns")[order], calls.numbers("end_ns")[order]
    counts[::2], counts[1::2] = before, own
    zero = times[0]
    so_far = np.interp(host.times - zero, np.maximum.accumulate(times - zero), counts.cumsum())
    return np.asarray(so_far - so_far[host.before], np.float32)


def _moments(frame: pl.DataFrame, time: str, phase: Phase) -> pl.DataFrame:
    return conform(frame.with_columns(time_ns=time), _SCHEMA, phase=phase.value)


def _enqueues(tables: Tables, ranks: Sequence[Rows]) -> pl.DataFrame:
    """One line for each call that enqueued rows, with the first of them."""
    known = stacked([_about_enqueues(rows) for rows in ranks]).drop("owner")
    calls = tables.calls.select(call_end="end_ns", call_name="name", op="op")
    rows = tables.rows.with_columns(on_cpu=tables.on_cpu(tables.rows), row=own_lines(tables.rows))
    rows = rows.hstack(known.hstack(take(calls, known["call_at"].to_numpy())))
    start, end, call_end, enqueue = map(pl.col, ("start_ns", "end_ns", "call_end", "launch_ns"))
    blocks = pl.col("inline") | _is_blocking_copy(rows)
    # With nothing to wait for, the time until such a copy starts is the host's own staging.
    is_staged = pl.col("idle") & ~pl.col("inline")
    return rows.select(
        *("owner", "row", "thread"),
        pl.col("name", "op").cast(pl.Categorical),
        call_ns=enqueue,
        blocks=blocks | pl.col("posted"),
        # The kernels of a graph begin while its call is still running.
        time_ns=pl.when((blocks & ~is_staged) | call_end.is_null())
        .then(enqueue)
        .otherwise(pl.max_horizontal(enqueue, pl.min_horizontal(call_end, start))),
        return_ns=pl.when(pl.col("inline") | pl.col("posted")).then(end).otherwise(call_end),
    ).filter(known["leader"] == pl.col("row"), pl.col("call_ns").is_not_null())


def _is_blocking_copy(rows: pl.DataFrame) -> pl.Series:
    """A copy to or from pageable memory blocks even if its call is named Async."""
    name, start, call_end = map(pl.col, ("name", "start_ns", "call_end"))
    skew = pl.when("on_cpu").then(CPU.skew_ns).otherwise(GPU.skew_ns)
    is_of_the_host = name.str.contains("(?i)memcpy|copy")
    is_of_the_host &= ~name.str.contains("DtoD|PtoP|Device -> Device")
    always = name.str.contains("-> Pageable") | ~pl.col("call_name").str.contains("Async|Graph")
    outlasts = (call_end >= start) & (call_end - pl.col("launch_ns") >= _SHORTEST_BLOCKING_COPY_NS)
    blocks = (always & (call_end >= start - skew)) | (outlasts & ~name.str.contains("Pinned"))
    copies = rows.lazy().with_row_index("at").filter(kind="copy").filter(is_of_the_host & blocks)
    return pl.Series(np.zeros(rows.height, bool)).scatter(copies.select("at").collect()["at"], True)


def _about_enqueues(rows: Rows) -> Columns:
    """`idle` says of a row that no other ended between its enqueuing and its start."""
    calls, ends = rows.enqueue_calls(), np.sort(rows.end)
    return {
        "call_at": np.where(calls == NONE, NONE, rows.calls.first + calls),
        "leader": rows.leaders,
        "idle": ends.searchsorted(rows.issued) >= ends.searchsorted(rows.start, "right"),
    }
