"""Finds each process's steps among its host ranges."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from overlaptrace.model.settings import PROFILER_STEP
from overlaptrace.model.spans import innermost
from overlaptrace.model.trace import DURATION, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import CAPTURE_RANGE, ENGINE_STEP, NAME, user_labels
from overlaptrace.parsers.raw import RANGES, RawProcess
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import take
from overlaptrace.support.text import count_of
from overlaptrace.tables.batch import (
    PROCESS,
    RawBatch,
    holding,
    merged,
    of_process,
    process_bounds,
    processes_in,
    with_process,
)
from overlaptrace.tables.steps import search, serving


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

    def after(self, last_step: int, warnings: list[TraceWarning]) -> Self:
        """Numbered so as to follow the last step of an earlier capture."""
        first = int(self.ranges["step"].to_numpy().min())
        if first > last_step:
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
        waited = self.ranges.get_column("waited", default=None)
        waits = np.zeros(self.ranges.height, int) if waited is None else waited.to_numpy().cumsum()
        return self.ranges.hstack([pl.Series("capture", number + waits)])


def find_steps(batch: RawBatch, rows: pl.DataFrame, marker: str | None) -> Iterator[Steps]:
    """Each process's: the marker's ranges, an engine's, the profiler's, or whatever repeats.

    At worst it has one step.
    """
    ranges = _in_capture(batch.ranges)
    matched = marked_steps(batch, marker)
    outer, matches = search.across_threads(matched), batch.counts(matched)
    engines = serving.serving_processes(ranges)
    for process, (first, stop) in enumerate(process_bounds(outer, len(batch))):
        served, warnings = None, batch.warnings[process]
        if process in engines:
            served = serving.engine_steps(of_process(ranges, process), of_process(rows, process))
        if served is not None and marker is None:
            yield _from_engine(served, of_process(matched, process), batch[process])
        elif stop > first:
            own = outer.slice(first, stop - first)
            yield _with_kinds(_from_marker(own, matches[process], marker, warnings), served)
        else:
            yield _unmarked(batch[process], of_process(rows, process), marker)


def _unmarked(process: RawProcess, rows: pl.DataFrame, marker: str | None) -> Steps:
    if marker is not None:
        process.warnings.append(_nothing_matched(process.ranges, marker))
    elif (found := _search(process, rows)) is not None:
        return found
    # There are no rows if a CPU's ops all took no time.
    start = pl.min("start_ns").fill_null(process.identity.start_ns)
    end = pl.max("end_ns").fill_null(process.identity.end_ns)
    return Steps(rows.select(start, end, step=pl.lit(0, pl.Int64), marked=False))


def marked_steps(batch: RawBatch, marker: str | None) -> pl.DataFrame:
    """The ranges that match the marker. Those of libraries, and then ops, come second."""
    ranges = _in_capture(batch.ranges)
    if marker is None:
        return ranges.filter(NAME.str.contains(PROFILER_STEP))
    library = pl.col("library")
    matched = _matching(ranges, marker).filter(~library | library.all().over("process"))
    ops = _matching(batch.ops.filter(~PROCESS.is_in(processes_in(matched))), marker)
    return merged([matched, conform(ops, with_process(RANGES), library=True)])


def _matching(ranges: pl.DataFrame, marker: str) -> pl.DataFrame:
    names = [name for name in ranges["name"].unique() if re.search(marker, name)]
    return ranges.filter(NAME.is_in(pl.Series(names, dtype=pl.String).implode()))


def _in_capture(ranges: pl.DataFrame) -> pl.DataFrame:
    """Nsight records a node's ranks from the first one's start, so each marks its own window."""
    windows = ranges.filter(NAME.str.starts_with(CAPTURE_RANGE))
    if windows.is_empty():
        return ranges
    is_inside = holding(windows, ranges["process"], ranges["start_ns"].to_numpy()) >= 0
    return ranges.filter(pl.Series(is_inside) | ~PROCESS.is_in(processes_in(windows)))


def _from_marker(
    ranges: pl.DataFrame, matches: int, marker: str | None, warnings: list[TraceWarning]
) -> Steps:
    """`ranges` are the outermost of so many `matches`."""
    if inner := int(matches) - ranges.height:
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
    return Steps(table, source, pattern, list(set(ranges["name"])), ranges["thread"][0])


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
