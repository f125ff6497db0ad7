"""The table of a job's calls, each with what runs around it."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.devices import IS_UPDATE, Devices
from overlaptrace.model.explanation import Cause
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import as_text, numbers_of, take

STEP = ("launch", "rank", "device", "step")
FEWEST_CALLS = 3
"""Fewer may be alike, or slow, by chance."""
_CALL = ("launch", "rank", "device", "call")
_BLOCKING_SHARE = 0.7
_EXPOSED = pl.col("exposed_ns")
_IS_BLOCKING = (_EXPOSED > 0) & _EXPOSED.ge(_BLOCKING_SHARE * pl.col("comm_ns"))


def calls_of(devices: Devices, stretches: pl.DataFrame) -> pl.DataFrame:
    """The calls that move data within steps, in order of start on each device.

    It has the columns of `Matching.calls`, and:

    row, start, end     its first row in the graph, and its times on the devices' axis
    line, wait_line     its lines in the ledger
    exposed_ns          as `stretches` assign it
    stall_ns            that, less its waiting for other ranks, which no reordering removes
    is_awaited          whether compute of its step waited for it
    is_blocking         whether nearly all of it is exposed
    position, gemms     how many kernels and GEMMs began before it; also `gemms_by_its_end`
    before_*, after_*   the GEMM right before and right after it: `name`, `start_ns`, `end_ns`,
                        and `free_ns`, its time with no communication beside it. Null if none.
    last_*, next_*      the last GEMM or update to begin before its end, and the next: `row`,
                        `step`, `phase`, and whether it `updates` the weights
    held_by, held_row   the kind of edge that let it start, and the row at its other end
    was_queued          whether that row is a transfer or copy that began while compute still ran
    """
    graph = devices.graph
    firsts = graph.first_rows(_CALL)
    # On a CPU the host computes, and so is late when it waits for a call.
    waiting = [Cause.SAME_STREAM.value, *[Cause.HOST_LATE.value] * graph.on_cpu]
    is_awaited = (pl.col("holds_next") & (pl.col("cause") != Cause.TAIL.value)) | pl.col(
        "cause"
    ).is_in(waiting)
    exposed = stretches.group_by(_CALL).agg(exposed_ns=DURATION.sum(), is_awaited=is_awaited.any())
    calls = (
        graph.matching.calls.filter(pl.col("step").is_not_null() & (pl.col("role") != "wait"))
        .drop("exposed_ns")
        .join(firsts, on=_CALL, nulls_equal=True)
        .join(exposed, on=_CALL, how="left", nulls_equal=True)
        .with_columns(_EXPOSED.fill_null(0))
    )
    offset = devices.offset[calls["row"].to_numpy()]
    calls = calls.with_columns(start=calls["start_ns"] + offset, end=calls["end_ns"] + offset)
    calls = calls.sort("start", "row")
    start, end = calls["start"].to_numpy(), calls["end"].to_numpy()
    ending, marks = np.maximum(end - devices.latency_ns, start), devices.gemms_and_updates
    own_time = pl.col("comm_ns") - pl.col("peer_wait_ns").fill_null(0)
    held = graph.start_causes.select(held_by="kind", held_row="source_row")[calls["row"]]
    ahead, line = numbers_of(held["held_row"]), pl.int_range(pl.len())
    computed_until = devices.end[devices.gemms.preceding(start)]
    is_transfer = np.append(~graph.where(IS_COMPUTE), False)
    return calls.with_columns(
        *_gemm_beside(devices, "before", devices.gemms.preceding((start + end) // 2), start, end),
        *_gemm_beside(devices, "after", devices.gemms.following((start + end) // 2), start, end),
        *_mark(devices, "last", marks.preceding(ending)),
        *_mark(devices, "next", marks.following(ending)),
        *held,
        was_queued=is_transfer[ahead]
        & (devices.start[ahead] < computed_until - devices.latency_ns),
        line=line,
        wait_line=line + pl.len(),
        stall_ns=pl.min_horizontal("exposed_ns", own_time),
        is_blocking=_IS_BLOCKING,
        position=devices.compute.count_before(start),
        gemms=devices.gemms.count_before(start),
        gemms_by_its_end=devices.gemms.count_before(ending),
    )


def _gemm_beside(devices: Devices, side: str, gemms: Ints, start: Ints, end: Ints) -> pl.DataFrame:
    """Casts, norms and memsets may stand between a collective and its GEMM."""
    gap = np.maximum(devices.start[gemms] - end, start - devices.end[gemms])
    length = devices.end[gemms] - devices.start[gemms]
    near = np.maximum(np.maximum(end - start, length) // 2, 3 * devices.latency_ns)
    gemms = np.where(gap <= near, gemms, -1)
    found = take(devices.graph.rows.select("name", "start_ns", "end_ns"), gemms)
    found = found.with_columns(free_ns=devices.free_time(gemms))
    return found.rename(lambda name: f"{side}_{name}")


def _mark(devices: Devices, side: str, rows: Ints) -> pl.DataFrame:
    known = devices.graph.rows.select("row", "step", "phase", updates=IS_UPDATE)
    return as_text(take(known, rows)).rename(lambda name: f"{side}_{name}")


def bursts_of(calls: pl.DataFrame) -> pl.DataFrame:
    """Like the calls, but one row for calls of one kind with no compute between them, such as
    data and its scales. `row` and `line` become lists of each one's, and `first_row` is added."""
    key = pl.struct("launch", "rank", "device", "stream", "collective", "group", "position")
    summed = ("exposed_ns", "stall_ns", "comm_ns")
    last = ("end_ns", "end", "after_name", "after_start_ns", "after_end_ns", "after_free_ns")
    return (
        calls.group_by(key.rle_id().alias("burst"), maintain_order=True)
        .agg(
            pl.exclude(*summed, *last, "bytes", "is_blocking", "row", "line").first(),
            pl.col(summed).sum(),
            pl.col(last).last(),
            pl.col("row", "line"),
            bytes=pl.when(pl.col("bytes").null_count() == 0).then(pl.col("bytes").sum()),
            first_row=pl.first("row"),
        )
        .with_columns(is_blocking=_IS_BLOCKING)
    )
