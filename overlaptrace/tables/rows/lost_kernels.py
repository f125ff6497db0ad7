"""Accounts for kernels that the host enqueued and the trace does not hold."""

import re

import numpy as np
import polars as pl

from overlaptrace.model.trace import IS_COMM
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import NAME, surrounding
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.support.text import count_of, percent
from overlaptrace.tables.batch import RawBatch, correlated, of_process, processes_in

# A few kernels are always still queued when a capture ends.
_LOST_SHARE_WORTH_A_WARNING = 0.01
_LOST_SHARE_THAT_SPOILS_FIGURES = 0.05
_KERNEL_LAUNCH = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
_COLLECTIVE_RANGE = r"^(nccl:|comm:|emulated:|nccl[A-Z])"


def warn_of_lost_kernels(batch: RawBatch, rows: pl.DataFrame) -> None:
    lost = _kernel_enqueues(batch.calls.filter(correlated(batch.work, batch.calls) < 0))
    for process in sorted({*processes_in(lost)} & {*processes_in(rows)}):
        own = of_process(rows, process), of_process(lost, process)
        batch.warnings[process] += _lost_kernel_warnings(batch[process], *own)


def _kernel_enqueues(calls: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in calls["name"].unique() if _KERNEL_LAUNCH.search(name)]
    return calls.filter(NAME.is_in(names)) if names else calls.clear()


def _lost_kernel_warnings(
    process: RawProcess, rows: pl.DataFrame, lost: pl.DataFrame
) -> list[TraceWarning]:
    enqueues = _kernel_enqueues(process.calls)
    # A launch after the last recorded kernel began was merely outrun by the end of the capture.
    graphs = lost.filter(
        NAME.str.contains("GraphLaunch") & (pl.col("start_ns") < process.work["start_ns"].max())
    )
    if any(warning.code == Code.OPAQUE_GRAPHS for warning in process.warnings):
        lost = lost.filter(~NAME.str.contains("GraphLaunch"))
    elif not graphs.is_empty():
        message = (
            f"the kernels of {count_of(graphs.height, 'CUDA graph launch')} were not recorded, so "
            "the figures leave them out. Record with a newer CUDA driver, or under nsys with "
            "--cuda-graph-trace=node."
        )
        return [TraceWarning(Code.OPAQUE_GRAPHS, message)]
    warnings = _lost_collective_warnings(process, rows, lost)
    if lost.height <= _LOST_SHARE_WORTH_A_WARNING * enqueues.height:
        return warnings
    message = (
        f"{lost.height:,} of {enqueues.height:,} kernel launches have no kernel in the trace, so "
        "the figures miss that work. The capture ended before they ran, the profiler's buffer "
        "overflowed, or they were captured into a graph. Synchronise before the capture ends, "
        "or record fewer steps."
    )
    warnings.append(TraceWarning(Code.LAUNCHES_WITHOUT_KERNELS, message))
    if lost.height > _LOST_SHARE_THAT_SPOILS_FIGURES * enqueues.height:
        share = percent(100 * lost.height / enqueues.height, decimals=0)
        message = f"with {share} of the kernels missing, the figures cannot be compared."
        warnings.append(TraceWarning(Code.KERNELS_MISSING, message))
    return warnings


def _lost_collective_warnings(
    process: RawProcess, rows: pl.DataFrame, lost: pl.DataFrame
) -> list[TraceWarning]:
    """Collectives are few among all kernels, so their loss is counted apart."""
    places = process.ranges.filter(NAME.str.contains(_COLLECTIVE_RANGE)), process.messages
    found = [surrounding(each, lost["thread"], lost["start_ns"]) >= 0 for each in places]
    times = lost["start_ns"].to_numpy()[found[0] | found[1]]
    recorded = rows.filter(IS_COMM)["launch_ns"]
    enqueued = len(times) + len(recorded)
    # Those after the last recorded one may only have been outrun by the end of the capture.
    earlier = np.sum(times < np.max(recorded.drop_nulls().to_numpy(), initial=0))
    if (
        earlier <= _LOST_SHARE_WORTH_A_WARNING * enqueued
        and len(times) <= _LOST_SHARE_THAT_SPOILS_FIGURES * enqueued
    ):
        return []
    message = (
        f"{len(times):,} of {enqueued:,} collectives were launched and have no kernel in the "
        "trace, so communication is understated. Synchronise before the capture ends, or record "
        "fewer steps."
    )
    return [TraceWarning(Code.KERNELS_MISSING, message)]
