"""A small kernel waits for a collective, and unrelated work is queued behind that kernel."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.order import Move
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.analysis.findings.payloads import Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_kernels
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind, Mask
from overlaptrace.model.explanation import Cause
from overlaptrace.model.trace import DURATION
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import take
from overlaptrace.support.text import duration, shorten
from overlaptrace.tables.rows.kernel_names import short_name

_SMALL_SHARE = 0.25
_MOST_SMALL_KERNELS = 6
_KERNELS_BEHIND = 48


def find(context: Context) -> Iterator[Pattern]:
    # All the work that follows a gather of weights needs them.
    graph, calls = context.graph, context.calls.filter(~carries(Payload.WEIGHTS))
    stalls = (
        context.stretches.filter("holds_next", cause=Cause.STREAM_WAIT.value)
        .join(calls.select("row", "line"), on="row")
        .group_by("next_row")
        .agg(
            pl.col("launch", "rank", "device", "name", "collective", "axis").last(),
            pl.col("start_ns").min(),
            pl.col("line").unique(),
            exposed_ns=DURATION.sum(),
        )
        .filter(pl.col("exposed_ns") > 2 * context.devices.latency_ns)
        .sort("next_row")
    )
    found = _with_unrelated_work(context, stalls) if stalls.height else stalls
    if found.is_empty():
        return
    # One reordering is one finding, so the kernel that holds up most is taken.
    found = found.with_columns(stall_ns=pl.min_horizontal("exposed_ns", "large_ns"))
    kinds = pl.struct(
        "small_name",
        "large_name",
        "collective",
        pl.col("^.*_label$").cast(pl.String).str.replace_all("[0-9]+", "#"),
        pl.col("large_row") - pl.col("next_row"),
    )
    found = found.filter(
        pl.col("stall_ns").sum().over(kinds) == pl.col("stall_ns").sum().over(kinds).max()
    )
    top = largest(found, "stall_ns")
    small = found.select(pl.int_ranges("next_row", "large_row")).to_series().explode()
    yield Pattern(
        code="small_kernel_blocks_queue",
        message=f"{shorten(short_name(top['small_name']), 50)} ({duration(top['small_ns'])}) waits "
        f"for {top['collective'] or 'a collective'} and holds up {duration(top['large_ns'])} of "
        "work queued behind it.",
        change=lambda: Move(
            selector_for_kernels(graph, small), selector_for_kernels(graph, found["large_row"])
        ),
        **of_calls(found, "name", "small_name", "large_name", end_ns="large_end_ns"),
    )


def _with_unrelated_work(context: Context, stalls: pl.DataFrame) -> pl.DataFrame:
    """The stalls behind whose first few kernels another chain of work was ready.

    Nearly every collective is followed by a small kernel and then a large one that needs it. Two
    things show that the large one does not: it has a wait of its own, which was satisfied before
    the stall; or it goes on with the pass, forward or backward, that the small one interrupted.
    """
    graph, devices, rows = context.graph, context.devices, context.graph.rows
    first, began = stalls["next_row"].to_numpy(), stalls["start_ns"].to_numpy()
    lane = np.append(graph.runs("lane"), NONE)
    phase = np.append((rows["phase"].to_physical() + 1).fill_null(0).to_numpy(), 0)
    enqueued = np.append(rows["launch_ns"].fill_null(np.iinfo(np.int64).max).to_numpy(), 0)
    ready = _recorded_ready_times(context)
    elapsed = np.append(0, np.cumsum(devices.end - devices.start))
    resumed = devices.start[first] - devices.offset[first]

    def is_queued(at: Ints) -> Mask:
        return np.asarray((lane[at] == lane[first]) & (enqueued[at] < resumed))

    large = np.full(len(first), NONE)
    for count in range(_MOST_SMALL_KERNELS, 0, -1):
        at = np.minimum(first + count, len(lane) - 1)
        has_own_wait = (ready[at] != NONE) & (ready[at] <= began)
        resumes_pass = (
            (phase[at] == phase[first - 1])
            & (phase[at] != phase[at - 1])
            & (np.minimum(phase[at], phase[at - 1]) > 0)
        )
        is_small = elapsed[at] - elapsed[first] <= stalls["exposed_ns"].to_numpy()
        is_unrelated = has_own_wait | (resumes_pass & (ready[at] == NONE))
        large = np.where(is_queued(at) & is_small & is_unrelated, at, large)
    stop, goes_on = large + 1, large != NONE
    for _ in range(_KERNELS_BEHIND):
        goes_on &= is_queued(stop) & (ready[stop] <= began) & (phase[stop] == phase[large])
        stop += goes_on
    return stalls.with_columns(
        large_row=large,
        small_ns=elapsed[large] - elapsed[first],
        large_ns=elapsed[stop] - elapsed[large],
        small_name=graph.rows["name"].gather(first),
        large_name=take(rows.select("name"), large)["name"],
        small_label=rows["label"].gather(first),
        large_label=take(rows.select("label"), large)["label"],
        large_end_ns=devices.end[large] - devices.offset[large],
    ).filter(pl.col("large_row") != NONE, pl.col("small_ns") <= _SMALL_SHARE * pl.col("large_ns"))


def _recorded_ready_times(context: Context) -> Ints:
    """For each row, when the last thing that it is recorded to wait for ended; else NONE."""
    waits = context.graph.waits.filter(kind=Kind.WAIT.value, basis=Basis.RECORDED.value)
    sources, devices = waits["source"].to_numpy(), context.devices
    ready = np.full(len(devices.end), NONE)
    np.maximum.at(ready, waits["row"].to_numpy(), (devices.end - devices.offset)[sources])
    return ready
