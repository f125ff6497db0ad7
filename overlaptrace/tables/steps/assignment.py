"""Gives each row its step, and says what lies in none."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.model.trace import DURATION, IS_COMM
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.grouping import grouped
from overlaptrace.support.lookup import known_values, take
from overlaptrace.support.text import count_of, duration, number_ranges
from overlaptrace.tables.batch import RawBatch, holding, of_process, processes_in

_LOST_SHARE = 0.01
_IS_OUTSIDE = pl.col("step").is_null() & IS_COMM


def assign_steps(batch: RawBatch, rows: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """The rows with the `step` in which each was enqueued, or ran if its process records none."""
    processes = rows["process"].to_numpy()
    enqueued, is_known = known_values(rows["launch_ns"])
    by_enqueue = (batch.counts(rows, pl.Series(is_known)) > 0)[processes]
    times = np.where(by_enqueue, enqueued, rows["start_ns"].to_numpy())
    found = np.where(by_enqueue & ~is_known, -1, holding(steps, rows["process"], times))
    first = np.searchsorted(steps["process"].to_numpy(), np.arange(len(batch)))
    found = np.where(steps["marked"].to_numpy()[first][processes], found, first[processes])
    rows = rows.with_columns(take(steps["step"].to_frame(), found))

    is_empty = np.bincount(found + 1, minlength=steps.height + 1)[1:] == 0
    is_empty &= batch.counts(rows)[steps["process"].to_numpy()] > 0
    empty = steps.filter(is_empty).select("process", "step").rows()
    for process, own in grouped(empty, lambda each: each[0]).items():
        numbers = number_ranges({step for _, step in own})
        message = f"step {numbers} holds no work, and is left out of the typical step."
        batch.warnings[process].append(TraceWarning(Code.EMPTY_STEPS, message))
    for process in processes_in(rows.filter(_IS_OUTSIDE)):
        batch.warnings[process] += _outside_warnings(of_process(rows, process))
    return rows


def _outside_warnings(rows: pl.DataFrame) -> Iterator[TraceWarning]:
    outside = rows.filter(_IS_OUTSIDE)
    stepped = rows.select("step", "start_ns", "correlation").drop_nulls("step")
    yield TraceWarning(
        Code.WORK_OUTSIDE_STEPS,
        f"{count_of(outside.height, 'communication row')} ({duration(_time_in(outside))}) had no "
        "recorded launch in any step. They count for the rank, but for no step.",
    )
    # What was launched before the capture has no launch either, but it comes first.
    is_later = pl.coalesce(
        pl.col("correlation") > pl.lit(stepped["correlation"].min(), pl.Int64),
        pl.col("start_ns") >= pl.lit(stepped["start_ns"].min(), pl.Int64),
        True,
    )
    lost = _time_in(outside.filter(pl.col("launch_ns").is_null() & is_later))
    if lost > _LOST_SHARE * _time_in(rows.filter(IS_COMM)):
        yield TraceWarning(
            Code.LAUNCHES_MISSING,
            f"{duration(lost)} of communication ran among the steps with no recorded launch, so "
            "the figures for steps are too low. Record the runtime and driver calls too.",
        )


def _time_in(rows: pl.DataFrame) -> int:
    return int(rows.select(DURATION.sum()).item())
