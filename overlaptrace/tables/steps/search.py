"""Finds the steps of a trace that marks none, from what repeats in it.

Each search gives host stretches, in order, or None. `enqueues` are the sorted launch times of all
the work.
"""

import re

import numpy as np
import polars as pl

from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION
from overlaptrace.parsers.host_ranges import NAME, outermost, user_labels
from overlaptrace.support.arrays import Ints

OPTIMIZER_STEP = r"^Optimizer\.step#"
GRAPH_LAUNCH = "GraphLaunch"
# The rest may be the job's set-up, or a loader's copies between two steps.
_NEARLY_ALL = 0.85
_WORKING_THREAD_SHARE = 0.1
# These repeat within one step, and would cover a trace that holds only one.
_PART_OF_A_STEP = r"(?i)layer|block|expert|chunk|bucket|micro.?batch"
# One iteration may step several optimisers, with next to nothing launched in between.
_SAME_ITERATION_SHARE = 0.1
_ALIKE_WITHIN = 0.2
_LONGEST_GRAPH_CYCLE = 512


def repeating_ranges(
    ranges: pl.DataFrame, enqueues: Ints, threads: list[int]
) -> tuple[pl.DataFrame, str] | None:
    """The outermost ranges of one name, but for its numbers, that hold nearly all launches.

    Only ranges on `threads` count: a loader's thread repeats too, but out of step with the work.
    """
    labels = user_labels(ranges).filter(
        pl.col("thread").is_in(threads), ~NAME.str.contains(_PART_OF_A_STEP)
    )
    if labels.height < 2:
        return None
    starts, ends = labels["start_ns"].to_numpy(), labels["end_ns"].to_numpy()
    labels = labels.with_columns(
        family=NAME.str.replace_all(r"[0-9]+", "0"),
        held=np.searchsorted(enqueues, ends) - np.searchsorted(enqueues, starts),
    )
    needed = _NEARLY_ALL * len(enqueues)
    likely = labels.filter(pl.col("held").sum().over("family") >= needed)
    found = []
    for (family,), own in likely.partition_by("family", as_dict=True).items():
        steps = across_threads(own)
        held = steps["held"].to_numpy()
        # One range that holds nearly everything is the job, and no step.
        if held.sum() >= needed and held.max() < needed:
            length = int(steps.select(DURATION.sum()).item())
            found.append(((steps.height, -length, str(family)), steps))
    if not found:
        return None
    (_, _, family), steps = min(found, key=lambda each: each[0])
    pattern = r"\d+".join(re.sub(r"([^\w\s#:,/=])", r"\\\1", part) for part in family.split("0"))
    return steps.filter(~pl.col("unfinished").fill_null(False)), f"^{pattern}$"


def working_threads(rows: pl.DataFrame, pid: int | None) -> list[int]:
    """The main thread, and those that launch a good part of the work."""
    counts = rows["thread"].drop_nulls().value_counts().iter_rows()
    busy = [thread for thread, count in counts if count >= _WORKING_THREAD_SHARE * rows.height]
    return busy if pid is None else [*busy, pid]


def across_threads(ranges: pl.DataFrame) -> pl.DataFrame:
    """Those inside no other. Steps belong to the process, so the thread makes no difference."""
    return outermost(ranges, by=["process"])


def optimizer_steps(
    ranges: pl.DataFrame, rows: pl.DataFrame, enqueues: Ints
) -> pl.DataFrame | None:
    """From the end of one iteration's update to the end of the next one's.

    An update is one of torch's `Optimizer.step` ranges, or else an optimiser's kernel.
    """
    updates = Spans.of_rows(ranges.filter(NAME.str.contains(OPTIMIZER_STEP)))
    if not len(updates):
        times = rows.filter(category="optimizer")["launch_ns"].drop_nulls().to_numpy()
        updates = Spans.union_of(times, times + 1)
    if len(updates) < 2:
        return None
    before = np.searchsorted(enqueues, updates.starts)
    between = before - np.append(0, np.searchsorted(enqueues, updates.ends[:-1]))
    if between[1:].max() < _SAME_ITERATION_SHARE * between[0]:
        return None
    ends = updates.ends[np.append(between[1:] > _SAME_ITERATION_SHARE * between[1:].max(), True)]
    starts = np.append(min(enqueues[0], ends[0]), ends[:-1])
    held = np.searchsorted(enqueues, ends) - np.searchsorted(enqueues, starts)
    if len(ends) < 2:
        return None
    alike = abs(held - np.median(held[1:])) <= _ALIKE_WITHIN * np.median(held[1:])
    # The first may hold the job's set-up, or only the end of an iteration.
    first = 0 if alike[0] else 1
    if alike[1:].mean() <= 0.5 or len(ends) - first < 2:
        return None
    return pl.DataFrame({"start_ns": starts[first:], "end_ns": ends[first:]})


def graph_launches(calls: pl.DataFrame, rows: pl.DataFrame, enqueues: Ints) -> pl.DataFrame | None:
    """From one launch of a CUDA graph to the next; of a cycle of graphs, if they take turns."""
    names = calls["name"].unique()
    names = names.filter(names.str.contains(GRAPH_LAUNCH))
    if names.is_empty():
        return None
    graphs = calls.filter(NAME.is_in(names.implode())).join(
        rows.group_by("correlation").len("rows"), on="correlation"
    )
    starts, sizes = graphs.sort("start_ns").select("start_ns", pl.col("rows").cast(pl.Int64))
    counts = sizes.to_numpy()
    if 2 * counts.sum() < rows.height:
        return None
    cycles = range(1, min(len(counts) // 2, _LONGEST_GRAPH_CYCLE) + 1)
    cycle = next((each for each in cycles if np.array_equal(counts[each:], counts[:-each])), None)
    if cycle is None:
        return None
    bounds = np.append(starts.to_numpy(), enqueues[-1] + 1)[::cycle]
    return pl.DataFrame({"start_ns": bounds[:-1], "end_ns": bounds[1:]})
