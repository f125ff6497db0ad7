"""Finds a process's steps among its host ranges, and the step of each row."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.model.settings import PROFILER_STEP
from overlaptrace.model.spans import innermost
from overlaptrace.model.trace import DURATION, IS_COMM
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import NAME, outermost, user_labels
from overlaptrace.support.lookup import take
from overlaptrace.support.text import count_of, duration, number_ranges

_LOST_SHARE = 0.01


def find_steps(
    ranges: pl.DataFrame, marker: str | None, warnings: list[TraceWarning]
) -> pl.DataFrame:
    """The step ranges in order, with their numbers in `step`."""
    matched = ranges.filter(is_step(ranges, marker))
    if not (written_by_user := matched.filter(~pl.col("library"))).is_empty() and marker:
        matched = written_by_user
    if matched.is_empty() and marker is not None:
        warnings.append(_nothing_matched(ranges, marker))
    # Steps belong to the process, so one inside another is the same step on whichever thread.
    steps = outermost(matched.with_columns(own_thread="thread", thread=pl.lit(0)))
    if inner := matched.height - steps.height:
        message = f"passed over {count_of(inner, 'step range')} that lay inside another step."
        warnings.append(TraceWarning(Code.STEPS_RENUMBERED, message))
    if steps["unfinished"].any():
        message = "cut off: the capture ended inside a step, whose figures are partial."
        warnings.append(TraceWarning(Code.CUT_OFF, message))
    numbers = [_number(name, marker) for name in steps["name"]]
    if None in numbers or len(set(numbers)) < len(numbers):
        if marker is None:
            message = "step numbers repeat, so the steps are numbered in order from 0."
            warnings.append(TraceWarning(Code.STEPS_RENUMBERED, message))
        numbers = list(range(len(numbers)))
    return steps.select(
        "name", "start_ns", "end_ns", thread="own_thread", step=pl.Series(numbers, dtype=pl.Int64)
    )


def is_step(ranges: pl.DataFrame, marker: str | None) -> pl.Expr:
    if marker is None:
        return NAME.str.contains(PROFILER_STEP)
    names = [name for name in ranges["name"].unique() if re.search(marker, name)]
    return NAME.is_in(pl.Series(names, dtype=pl.String).implode())


def _number(name: str, marker: str | None) -> int | None:
    """The marker's first group if it has one, else the number that ends the name."""
    match = re.search(marker or PROFILER_STEP, name)
    text = match[1] if match and match.lastindex else match[0] if match and not marker else name
    digits = re.search(r"(?<![0-9])[0-9]{1,15}$", text or "")
    return int(digits[0]) if digits else None


def _nothing_matched(ranges: pl.DataFrame, marker: str) -> TraceWarning:
    counts = user_labels(ranges).group_by("name").agg(length=DURATION.sum())
    longest = counts.sort("length", "name", descending=[True, False])["name"].head(5)
    seen = f" Its longest ranges are {', '.join(map(repr, longest))}." if len(longest) else ""
    return TraceWarning(
        Code.NO_STEPS_MATCHED,
        f"no range matches the step marker {marker!r}, so the trace counts as one step.{seen}",
    )


def assign_steps(
    rows: pl.DataFrame, steps: pl.DataFrame, warnings: list[TraceWarning]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows with their `step`, and the table of steps."""
    if steps.is_empty():
        whole = rows.select(pl.col("start_ns").min(), pl.col("end_ns").max(), step=0, marked=False)
        return rows.with_columns(step=0), whole
    has_launches = rows["launch_ns"].null_count() < rows.height
    times = rows["launch_ns" if has_launches else "start_ns"].fill_null(np.iinfo(np.int64).min)
    found = innermost(steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy(), times.to_numpy())
    rows = rows.with_columns(take(steps.select("step"), found))
    warnings += _coverage_warnings(rows, steps)
    return rows, steps.with_columns(marked=True)


def _coverage_warnings(rows: pl.DataFrame, steps: pl.DataFrame) -> Iterator[TraceWarning]:
    stepped = rows.select("step", "start_ns", "correlation").drop_nulls("step")
    empty = set(steps["step"]) - set(stepped["step"].unique())
    if empty and not rows.is_empty():
        message = f"step {number_ranges(empty)} holds no work, and is left out of the median step."
        yield TraceWarning(Code.EMPTY_STEPS, message)
    outside = rows.filter(pl.col("step").is_null() & IS_COMM)
    if outside.is_empty():
        return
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
