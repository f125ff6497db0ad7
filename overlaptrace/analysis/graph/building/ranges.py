"""The ranges that say what a rank's host was doing, and which of them are known stalls."""

import polars as pl

from overlaptrace.analysis.graph.building.tables import Tables
from overlaptrace.analysis.graph.edges import GPU
from overlaptrace.model.explanation import Activity
from overlaptrace.model.trace import DURATION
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


def ranges_of(tables: Tables) -> pl.DataFrame:
    """`owner`, `start_ns`, `end_ns`, `name`, `library`, and the `activity` of a known stall.

    Most operators are kept only where they are long enough to name a gap of the host. The
    allocator's slow calls count as ranges.
    """
    is_telling = DURATION.ge(GPU.launch_ns) | _NAME.is_in([COMPILED_BACKWARD, *SYNC_BATCH_NORM])
    ranges = tables.ranges.filter(~pl.col("library") | is_telling).join(
        tables.steps.filter("marked"),
        on=["owner", "start_ns", "end_ns"],
        how="anti",
        maintain_order="left",
    )
    by_name = [
        pl.when(_NAME.str.contains(pattern) & ~pl.col("library")).then(pl.lit(activity.value))
        for activity, pattern in _PATTERNS.items()
    ]
    # On a CPU, gloo's calls are the job's communication.
    in_gloo = pl.when(_NAME.str.starts_with("gloo:") & ~tables.on_cpu(ranges))
    by_name.append(in_gloo.then(pl.lit(Activity.HOST_COLLECTIVE.value)))
    ranges = ranges.with_columns(activity=pl.coalesce(by_name))
    allocations = tables.calls.filter(GPU.stall_ns <= DURATION).filter(IS_ALLOCATION)
    kept = ("start_ns", "end_ns", "name", "library", "activity", "owner")
    parts = [
        _without_background(ranges, tables),
        allocations.with_columns(library=True, activity=pl.lit(Activity.ALLOCATION.value)),
    ]
    return pl.concat(part.select(kept) for part in parts).sort("owner", maintain_order=True)


def _without_background(ranges: pl.DataFrame, tables: Tables) -> pl.DataFrame:
    """Beside a GPU, a stall of another thread is the host's only while the host enqueues nothing.

    The host may have waited for the end of a gloo call. Other such stalls ran in the background.
    """
    enqueues = tables.calls.select("owner", "thread", "end_ns", "kind").filter(kind="launch")
    ranges = ranges.with_row_index("at")
    beside = (
        ranges.filter(pl.col("activity").is_not_null() & ~tables.on_cpu(ranges))
        .join(enqueues.select("owner", "thread").unique(), on=["owner", "thread"], how="anti")
        .sort("end_ns")
        .join_asof(
            enqueues.select("owner", last_enqueue="end_ns").sort("last_enqueue"),
            left_on="end_ns",
            right_on="last_enqueue",
            by="owner",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        .filter(pl.col("start_ns") < pl.col("last_enqueue"))
        .select("at", "last_enqueue")
    )
    is_gloo = pl.col("activity") == Activity.HOST_COLLECTIVE.value
    return (
        ranges.join(beside, on="at", how="left", maintain_order="left")
        .filter(pl.col("last_enqueue").is_null() | is_gloo)
        .with_columns(start_ns=pl.coalesce("last_enqueue", "start_ns"))
    )
