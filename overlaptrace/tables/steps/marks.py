"""Finds a process's steps among its host ranges, and the step of each row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from overlaptrace.model.settings import PROFILER_STEP
from overlaptrace.model.spans import Ints, Spans, innermost
from overlaptrace.model.trace import DURATION, IS_COMM, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import CAPTURE_RANGE, ENGINE_STEP, NAME, user_labels
from overlaptrace.parsers.raw import RANGES, RawProcess
from overlaptrace.support.lookup import take
from overlaptrace.support.text import count_of, duration, number_ranges
from overlaptrace.tables.steps import search, serving

_LOST_SHARE = 0.01


@dataclass(frozen=True)
class Steps:
    ranges: pl.DataFrame
    """`step`, `start_ns`, `end_ns` and `marked`, in order. A server's also have `kind`, `batch` and
    `waited`."""
    source: str | None = None
    """How they were found, in the words of `Source.steps_from`."""
    pattern: str | None = None
    names: list[str] = field(default_factory=list)
    """The names of the ranges that are steps, and so no labels."""
    thread: int | None = None

    def after(self, last_step: int | None, warnings: list[TraceWarning]) -> Self:
        """Numbered so as to follow the last step of an earlier capture."""
        first = int(self.ranges["step"].to_numpy().min())
        if last_step is None or first > last_step:
            return self
        message = (
            "it claims the same rank and process as an earlier file, so it counts as a later "
            "capture of that rank, and its steps were renumbered."
        )
        if self.source != "engine":  # SGLang writes a file for each stage, and numbers no steps.
            warnings.append(TraceWarning(Code.STEPS_RENUMBERED, message))
        return replace(
            self, ranges=self.ranges.with_columns(pl.col("step") + last_step + 1 - first)
        )

    def in_capture(self, number: int) -> pl.DataFrame:
        """The ranges with their `capture`, which each wait for requests raises."""
        waits = pl.col("waited").cum_sum() if "waited" in self.ranges else pl.lit(0)
        return self.ranges.with_columns(capture=number + waits)


def find_steps(process: RawProcess, rows: pl.DataFrame, marker: str | None) -> Steps:
    """The marker's ranges, an engine's, the profiler's, or whatever repeats; at worst one step."""
    marked = marked_steps(process, marker)
    served = serving.engine_steps(_in_capture(process.ranges), rows)
    if served is not None and marker is None:
        return _from_engine(served, marked, process)
    if not marked.is_empty():
        return _with_kinds(_from_marker(marked, marker, process.warnings), served)
    if marker is not None:
        process.warnings.append(_nothing_matched(process.ranges, marker))
    elif (found := _search(process, rows)) is not None:
        return found
    # There are no rows if a CPU's ops all took no time.
    start = pl.min("start_ns").fill_null(process.identity.start_ns)
    end = pl.max("end_ns").fill_null(process.identity.end_ns)
    return Steps(rows.select(start, end, step=0, marked=False))


def marked_steps(process: RawProcess, marker: str | None) -> pl.DataFrame:
    """The ranges that match the marker. Those of libraries, ops and functions come second."""
    ranges = _in_capture(process.ranges)
    if marker is None:
        return ranges.filter(NAME.str.contains(PROFILER_STEP))
    matched = _matching(ranges, marker)
    if not (written_by_user := matched.filter(~pl.col("library"))).is_empty():
        return written_by_user
    if matched.is_empty() and process.ops is not None:
        return conform(_matching(process.ops, marker), RANGES, library=True)
    return matched


def _matching(ranges: pl.DataFrame, marker: str) -> pl.DataFrame:
    names = [name for name in ranges["name"].unique() if re.search(marker, name)]
    return ranges.filter(NAME.is_in(pl.Series(names, dtype=pl.String).implode()))


def _in_capture(ranges: pl.DataFrame) -> pl.DataFrame:
    """Nsight records a node's ranks from the first one's start, so each marks its own window."""
    is_window = ranges["name"].str.starts_with(CAPTURE_RANGE)
    if not is_window.any():
        return ranges
    starts = ranges["start_ns"].to_numpy()
    return ranges.filter(Spans.of_rows(ranges.filter(is_window)).covered(starts, starts + 1) > 0)


def _from_marker(matched: pl.DataFrame, marker: str | None, warnings: list[TraceWarning]) -> Steps:
    ranges = search.across_threads(matched)
    if inner := matched.height - ranges.height:
        message = f"passed over {count_of(inner, 'step range')} that lay inside another step."
        warnings.append(TraceWarning(Code.STEPS_RENUMBERED, message))
    if ranges["unfinished"].any():
        message = "cut off: the capture ended inside a step, whose figures are partial."
        warnings.append(TraceWarning(Code.CUT_OFF, message))
    numbers = _distinct_numbers(ranges, marker)
    if numbers is None and marker is None:
        message = "step numbers repeat, so the steps are numbered in order from 0."
        warnings.append(TraceWarning(Code.STEPS_RENUMBERED, message))
    return _steps(ranges, numbers, "marker" if marker else "profiler", marker or PROFILER_STEP)


def _from_engine(served: pl.DataFrame, profiled: pl.DataFrame, process: RawProcess) -> Steps:
    """They take the profiler's numbers where it counts the same steps."""
    around = take(profiled, _around(profiled, served)).drop_nulls("name")
    numbers = _distinct_numbers(around, None) if around.height == served.height else None
    found = ("engine", ENGINE_STEP) if numbers is None else ("profiler", PROFILER_STEP)
    steps = _steps(served, numbers, *found)
    if served["waited"][1:].any():
        message = "the server waited for requests between some steps. That time is in no step."
        process.warnings.append(TraceWarning(Code.WAITED_FOR_REQUESTS, message))
    names = process.ranges["name"].unique()
    return replace(
        steps,
        ranges=steps.ranges.hstack(served.select("kind", "batch", "waited")),
        names=names.filter(names.str.contains(serving.ITERATION)).to_list(),
    )


def _with_kinds(steps: Steps, served: pl.DataFrame | None) -> Steps:
    """Marked steps have the engine's kinds, unless one holds several of the engine's steps."""
    if served is None:
        return steps
    own = served.select("kind", "batch", take(steps.ranges, _around(steps.ranges, served))["step"])
    if own["step"].drop_nulls().is_duplicated().any():
        return steps
    return replace(steps, ranges=steps.ranges.join(own, "step", "left", maintain_order="left"))


def _around(ranges: pl.DataFrame, served: pl.DataFrame) -> Ints:
    starts, ends = ranges["start_ns"].to_numpy(), ranges["end_ns"].to_numpy()
    return innermost(starts, ends, served["forward_ns"].to_numpy())


def _search(process: RawProcess, rows: pl.DataFrame) -> Steps | None:
    # Each stream's launches are in order already, and a stable sort only merges them.
    enqueues = np.sort(rows["launch_ns"].drop_nulls().to_numpy(), kind="stable")
    if not len(enqueues):
        return None
    ranges = _in_capture(process.ranges)
    threads = search.working_threads(rows, process.identity.pid)
    repeating = search.repeating_ranges(ranges, enqueues, threads)
    if repeating is not None and repeating[0].height > 1:
        found, pattern = repeating
        return _steps(found, _distinct_numbers(found, pattern), "ranges", pattern)
    if (stretches := search.optimizer_steps(ranges, rows, enqueues)) is not None:
        return _steps(stretches, None, "optimizer", search.OPTIMIZER_STEP)
    if (stretches := search.graph_launches(process.calls, rows, enqueues)) is not None:
        return _steps(stretches, None, "graphs", search.GRAPH_LAUNCH)
    return None


def _steps(ranges: pl.DataFrame, numbers: list[int] | None, source: str, pattern: str) -> Steps:
    step = pl.Series("step", range(ranges.height) if numbers is None else numbers, pl.Int64)
    marked = pl.Series("marked", [True] * ranges.height)
    table = pl.DataFrame([step, ranges["start_ns"], ranges["end_ns"], marked])
    if "name" not in ranges.columns:
        return Steps(table, source, pattern)
    return Steps(table, source, pattern, ranges["name"].unique().to_list(), ranges["thread"][0])


def _distinct_numbers(ranges: pl.DataFrame, marker: str | None) -> list[int] | None:
    numbers = [each for name in ranges["name"] if (each := _number(name, marker)) is not None]
    return numbers if len(set(numbers)) == ranges.height else None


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
) -> pl.DataFrame:
    """The rows with their `step`."""
    if not steps["marked"][0]:
        return rows.with_columns(step=steps["step"][0])
    has_enqueues = rows["launch_ns"].null_count() < rows.height
    times = rows["launch_ns" if has_enqueues else "start_ns"].fill_null(np.iinfo(np.int64).min)
    found = innermost(steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy(), times.to_numpy())
    rows = rows.with_columns(take(steps["step"].to_frame(), found))
    warnings += _coverage_warnings(rows, steps)
    return rows


def _coverage_warnings(rows: pl.DataFrame, steps: pl.DataFrame) -> Iterator[TraceWarning]:
    empty = set(steps["step"]) - set(rows["step"].unique())
    if empty and not rows.is_empty():
        message = f"step {number_ranges(empty)} holds no work, and is left out of the typical step."
        yield TraceWarning(Code.EMPTY_STEPS, message)
    is_outside = rows["step"].is_null() & (rows["kind"] == "comm")
    if not is_outside.any():
        return
    outside = rows.filter(is_outside)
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
