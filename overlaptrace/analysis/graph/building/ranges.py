"""The ranges that say what a rank's host was doing, and which of them are known stalls."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.rows import Rows
from overlaptrace.analysis.graph.edges import GPU
from overlaptrace.model.explanation import Activity
from overlaptrace.model.trace import DURATION, Trace
from overlaptrace.tables.training.marks import AUTOGRAD_NODE

_NAME = pl.col("name")
IS_ALLOCATION = _NAME.str.contains(
    r"^(cuda|cu|hip)(Malloc|Free|HostAlloc|Host(Malloc|Free)|Mem(Alloc|Free|Create|Release|Map|Unmap"
    r"|SetAccess))"
)
COMPILED_BACKWARD = "CompiledFunctionBackward"
SYNC_BATCH_NORM = ("SyncBatchNorm", f"{AUTOGRAD_NODE}SyncBatchNormBackward")
_PATTERNS = {
    Activity.GARBAGE_COLLECTION: r"(?i)^python.gc|garbage|^gc([._ ]collect)?$",
    # Saving a model, and not the recomputation of activations that has the same name.
    Activity.CHECKPOINT: (
        r"(?i)save.?(check|ckpt|model|state)|(checkpoint|ckpt|dcp|torch).?sav|^checkpoint$"
    ),
    # SGLang's `get_next_batch_to_run` schedules requests, and loads nothing.
    Activity.DATA_LOADING: (
        r"(?i)data.?load|(load|next|get|fetch).?(data|batch($|[^_]|_[^t]|_t[^o]))|batch.?generator"
    ),
}


def ranges_of(trace: Trace, rows: Rows) -> pl.DataFrame:
    """`start_ns`, `end_ns`, `name`, `library`, and the `activity` of a known stall.

    Most operators are kept only where they are long enough to name a gap of the host. The
    allocator's slow calls count as ranges.
    """
    is_telling = DURATION.ge(GPU.launch_ns) | _NAME.is_in([COMPILED_BACKWARD, *SYNC_BATCH_NORM])
    ranges = trace.ranges.filter(~pl.col("library") | is_telling).join(
        trace.steps.filter("marked"), on=["start_ns", "end_ns"], how="anti", maintain_order="left"
    )
    by_name = [
        pl.when(_NAME.str.contains(pattern) & ~pl.col("library")).then(pl.lit(activity.value))
        for activity, pattern in _PATTERNS.items()
    ]
    # On a CPU, gloo's calls are the job's communication.
    in_gloo = pl.when(_NAME.str.starts_with("gloo:") & (not rows.on_cpu))
    by_name.append(in_gloo.then(pl.lit(Activity.HOST_COLLECTIVE.value)))
    ranges = ranges.with_columns(activity=pl.coalesce(by_name))
    allocations = trace.calls.filter(GPU.stall_ns <= DURATION).filter(IS_ALLOCATION)
    kept = ("start_ns", "end_ns", "name", "library", "activity")
    parts = [
        ranges if rows.on_cpu else _without_background(ranges, rows),
        allocations.with_columns(library=True, activity=pl.lit(Activity.ALLOCATION.value)),
    ]
    return pl.concat(part.select(kept) for part in parts)


def _without_background(ranges: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    """A stall of another thread is the host's only while the host launches nothing.

    The host may have waited for the end of a gloo call. Other such stalls ran in the background.
    """
    enqueues = rows.calls.filter(kind="launch")
    times = np.append(0, np.sort(enqueues["end_ns"].to_numpy()))
    last_enqueue = pl.Series(times[np.searchsorted(times, ranges["end_ns"]).clip(1) - 1])
    is_beside = (
        pl.col("activity").is_not_null()
        & ~pl.col("thread").is_in(enqueues["thread"].unique().implode())
        & (pl.col("start_ns") < last_enqueue)
    )
    return (
        ranges.with_columns(is_beside=is_beside.fill_null(False))
        .with_columns(start_ns=pl.when("is_beside").then(last_enqueue).otherwise("start_ns"))
        .filter(~pl.col("is_beside") | (pl.col("activity") == Activity.HOST_COLLECTIVE.value))
    )
