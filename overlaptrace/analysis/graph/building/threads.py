"""The rows of a CPU run, whose streams are threads and whose transfers are gloo's."""

import polars as pl

from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.ranks.calls import IS_PIECE
from overlaptrace.model.spans import innermost
from overlaptrace.model.trace import DURATION, ENQUEUED, IS_COMPUTE
from overlaptrace.support.lookup import known_values, numbers_in, take

_TASK = ["owner", "correlation"]


def with_cpu_rows(
    rows: pl.DataFrame,
    tasks: pl.DataFrame,
    calls: pl.DataFrame,
    steps: pl.DataFrame,
    owners: pl.Series,
) -> pl.DataFrame:
    """For these ranks, makes one row of each task and of each `posted` send or receive, and marks
    what ran `inline`."""
    on_cpu = pl.col("owner").is_in(owners.cast(pl.Int32).implode())
    own, in_task = rows.filter(on_cpu), IS_COMPUTE & pl.col("correlation").is_not_null()
    posted = (
        own.filter(IS_PIECE)
        .group_by("owner", "call", maintain_order=True)
        .agg(pl.exclude("end_ns", "bytes").first(), pl.col("end_ns", "bytes").max())
        .with_columns(start_ns=ENQUEUED, posted=True)
    )
    parts = [
        _tasks(own.filter(in_task), tasks.filter(on_cpu), calls, steps).with_columns(posted=False),
        posted,
        own.filter(~in_task & ~IS_PIECE),
    ]
    on_worker = pl.col("name").str.starts_with("gloo:")
    runs_at_once = (pl.col("launch_ns") == pl.col("start_ns")) & (
        pl.col("stream") == pl.col("thread").fill_null(pl.col("stream"))
    )
    own = pl.concat(part.select(rows.columns) for part in parts)
    own = own.with_columns(inline=(runs_at_once & ~on_worker).fill_null(False))
    return pl.concat([rows.filter(~on_cpu), own])


def _tasks(
    ops: pl.DataFrame, tasks: pl.DataFrame, calls: pl.DataFrame, steps: pl.DataFrame
) -> pl.DataFrame:
    """A row for each enqueued task, from its own start to its own end, even if it ran no op."""
    merged = ops.group_by(_TASK).agg(
        pl.exclude("start_ns", "end_ns", "name", "category").first(),
        pl.col("start_ns").min(),
        pl.col("end_ns").max(),
        pl.col("name", "category").get(DURATION.arg_max()),
    )
    own = ("name", "stream", "start_ns", "end_ns")
    tasks = tasks.select(*_TASK, *own).drop_nulls("correlation").unique(_TASK, keep="first")
    enqueues = calls.filter(kind="launch").select(*_TASK, "thread", launch_ns="start_ns")
    rows = (
        merged.join(tasks, on=_TASK, how="full", coalesce=True, suffix="_task")
        .join(enqueues.unique(_TASK, keep="first"), on=_TASK, how="left", suffix="_task")
        .with_columns(pl.coalesce(f"{key}_task", key).alias(key) for key in (*own, "launch_ns"))
        .with_columns(pl.coalesce("thread", "thread_task"), kind=pl.lit("compute"))
        .drop_nulls(["stream", "start_ns"])
        .sort(_TASK)
    )
    starts, ends, owners = numbers_in(steps, "start_ns", "end_ns", "owner")
    enqueued, is_known = known_values(rows["launch_ns"])
    found = innermost(starts, ends, enqueued, [(owners, rows["owner"].to_numpy())])
    found[~is_known] = NONE
    return rows.with_columns(pl.coalesce("step", take(steps, found)["step"]))
