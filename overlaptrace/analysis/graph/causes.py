"""Gives each exposed stretch its cause: the edge that let compute start again."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.devices import Devices
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.model.explanation import Cause
from overlaptrace.model.trace import DURATION, IS_COMM
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import numbers_of, take

# Between a collective and the compute that needs it may stand copies and casts.
_MOST_HOPS = 8
_CALL = ("owner", "device", "call")


def with_causes(devices: Devices, stretches: pl.DataFrame) -> pl.DataFrame:
    """Takes `owner`, `device`, `call`, `start_ns` and `end_ns`. The result has those, and:

    row             the call's first row. Of several at once, the call is the one that held compute.
    cause
    next_row        the next row on a compute stream, or NONE
    holds_next      whether that row waited for this call
    is_gap          whether it is only the usual pause between two queued kernels
    """
    graph, latency = devices.graph, devices.latency_ns
    firsts = graph.first_rows(_CALL)
    stretches = stretches.join(firsts, on=_CALL, nulls_equal=True, maintain_order="left")
    rows = stretches["row"].to_numpy()
    start, end = (
        stretches[key].to_numpy() + devices.offset[rows] for key in ("start_ns", "end_ns")
    )
    following = devices.main_compute.following(end)
    waiter, awaited = _awaited(devices, following, start)
    enqueued = np.append(graph.rows["launch_ns"].fill_null(0).to_numpy(), 0) + devices.offset
    pieces = pl.DataFrame(
        {
            "row": rows,
            "start": start,
            "end": end,
            "next_row": following,
            "waiter": waiter,
            "awaited": awaited,
            "awaited_start": devices.start[awaited],
            "awaited_end": devices.end[awaited],
            "enqueued": enqueued[following],
        }
    )
    pieces = _cut(_cut(pieces, "awaited_start"), "awaited_end")
    pieces = _cut(pieces, "enqueued", margin_ns=latency).sort("start")
    is_awaited = (pl.col("start") >= pl.col("awaited_start")) & (
        pl.col("end") <= pl.col("awaited_end")
    )
    pieces = pieces.with_columns(
        row=pl.when(is_awaited).then("awaited").otherwise("row"), holds_next=is_awaited
    )
    return _with_cause(devices, pieces, latency)


def _awaited(devices: Devices, rows: Ints, since: Ints) -> tuple[Ints, Ints]:
    """Follows each row's start back through small work that also began `since` compute stopped.

    Returns the last row on the way, and the communication that it waited for, or NONE.
    """
    graph = devices.graph
    sources = np.append(numbers_of(graph.start_causes["source_row"]), NONE)
    is_comm = np.append(graph.where(IS_COMM), False)
    for _ in range(_MOST_HOPS):
        source = sources[rows]
        goes_on = (source != NONE) & ~is_comm[source] & (devices.start[source] >= since)
        rows = np.where(goes_on, source, rows)
    return rows, np.where(is_comm[sources[rows]], sources[rows], NONE)


def _cut(pieces: pl.DataFrame, at: str, margin_ns: int = 0) -> pl.DataFrame:
    inside = (pl.col("start") < pl.col(at)) & (pl.col(at) < pl.col("end") - margin_ns)
    both = pieces.filter(inside)
    return pl.concat(
        [pieces.filter(~inside), both.with_columns(end=at), both.with_columns(start=at)]
    )


def _with_cause(devices: Devices, pieces: pl.DataFrame, latency_ns: int) -> pl.DataFrame:
    graph = devices.graph
    rows, start, end = (pieces[key].to_numpy() for key in ("row", "start", "end"))
    own = graph.rows.select(*_CALL, "step")[rows]
    following = take(graph.rows.select("step", "launch_ns"), pieces["next_row"].to_numpy())
    edge = take(graph.start_causes.select("kind"), pieces["waiter"].to_numpy())["kind"]
    starts = graph.rows.select("owner", "device", "step", "kind", "start_ns")
    last_starts = starts.filter(kind="compute").group_by("owner", "device", "step")
    frame = pieces.hstack(own).with_columns(
        start_ns=start - devices.offset[rows],
        end_ns=end - devices.offset[rows],
        edge=edge,
        on_compute_stream=devices.on_compute_stream[rows],
        # Only a CPU task can have a gap inside: its thread is running Python between two ops.
        in_a_task=2 * devices.compute.spans.covered(start, end) > end - start,
        next_enqueue_ns=following["launch_ns"],
        # With no launch and so no step, the next kernel may well be this step's.
        next_is_unplaced=(pieces["next_row"] != NONE)
        & following["step"].is_null()
        & following["launch_ns"].is_null(),
    )
    frame = frame.join(
        last_starts.agg(last_start_ns=pl.col("start_ns").max()),
        on=["owner", "device", "step"],
        how="left",
        nulls_equal=True,
        maintain_order="left",
    )
    compute_left = (pl.col("last_start_ns") >= pl.col("end_ns")).fill_null(False)
    was_queued = pl.col("next_enqueue_ns") <= pl.col("start_ns")
    ordered = (
        (Cause.SAME_STREAM, pl.col("on_compute_stream")),
        (Cause.HOST_LATE, pl.col("in_a_task")),
        (Cause.TAIL, pl.col("step").is_not_null() & ~compute_left & ~pl.col("next_is_unplaced")),
        (Cause.HOST_LATE, ~was_queued),
        (Cause.STREAM_WAIT, was_queued & (pl.col("edge") == "wait")),
        (
            Cause.STREAM_WAIT,
            was_queued & (pl.col("edge") == "stream") & (pl.col("awaited") != NONE),
        ),
    )
    cause = pl.coalesce(
        *(pl.when(applies).then(pl.lit(name.value)) for name, applies in ordered),
        pl.lit(Cause.UNKNOWN.value),
    )
    is_gap = (pl.col("cause") == Cause.UNKNOWN.value) & was_queued & (latency_ns >= DURATION)
    return frame.with_columns(cause=cause.cast(pl.Categorical)).select(
        *(*_CALL, "start_ns", "end_ns", "row", "cause", "next_row", "holds_next"),
        is_gap=is_gap.fill_null(False),
    )
