"""The ranges that the host was in while it drove a device."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.overlap.timeline import NAME_WIDTH, Timelines
from overlaptrace.model.results import BETWEEN_STEPS, NO_RANGE, OTHER_RANGES
from overlaptrace.model.spans import innermost
from overlaptrace.model.trace import owners_of, ranks_of
from overlaptrace.parsers.host_ranges import user_labels
from overlaptrace.support.arrays import Ints, lines_in, runs
from overlaptrace.support.lookup import encode_as, numbers_in, numbers_of
from overlaptrace.support.text import shorten

_GARBAGE_COLLECTION = "python:gc"
_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d+(?![A-Za-z0-9])")


@dataclass(frozen=True, eq=False)
class HostStretches:
    """The steps and the gaps before them, cut wherever the host's innermost range changes.

    All idle time is shared out over these, whether by range alone or also by activity.
    """

    names: list[str]
    """Of the ranges, with `N` for each number. The last stands for several small ones."""
    lines: pl.DataFrame
    """For each stretch, the position of its step (`at`) and of its range's name (`key`)."""
    starts: Ints
    ends: Ints
    _ranges: tuple[Ints, Ints, Ints]

    def codes_at(self, times: Ints) -> Ints:
        """The name of the innermost range at each time, in a step or not."""
        codes, starts, ends = self._ranges
        return codes[innermost(starts, ends, times)]


def host_stretches(timelines: Timelines) -> HostStretches:
    ranges, count = _driving_ranges(timelines), timelines.steps.height
    names, codes = encode_as(ranges["name"], shown_name)
    codes, (starts, ends) = np.append(codes, len(names)), numbers_in(ranges, "start_ns", "end_ns")
    edges = np.sort(np.concatenate([starts, ends, *timelines.windows]))
    first, last = map(edges.searchsorted, timelines.windows)
    window = np.repeat(np.arange(2 * count), last - first)
    piece = np.arange(len(window)) + np.repeat(last - np.cumsum(last - first), last - first)
    found = innermost(starts, ends, edges[piece])
    is_between_steps = (found < 0) & (window < count)
    return HostStretches(
        [*names, NO_RANGE, BETWEEN_STEPS, OTHER_RANGES],
        pl.DataFrame({"at": window % count, "key": codes[found] + is_between_steps}),
        edges[piece],
        edges[piece + 1],
        (codes, starts, ends),
    )


def shown_name(name: str) -> str:
    """The name under which idle time in this range is listed."""
    return shorten(_NUMBER.sub("N", name), NAME_WIDTH)


def _driving_ranges(timelines: Timelines) -> pl.DataFrame:
    """Each timeline's labels on the threads that enqueue its work or mark its steps."""
    trace, steps = timelines.trace, timelines.host_steps
    names = trace.ranges.select(pl.col("name").unique(), library=False)
    labels = [*user_labels(names)["name"], _GARBAGE_COLLECTION]
    ranges = trace.ranges.select(
        *("thread", "start_ns", "end_ns", "name"),
        owner=owners_of(trace.ranges, ranks_of(trace)),
        is_label=pl.col("name").is_in(labels) & ~pl.col("library"),
    )
    may_be_step = pl.col("start_ns").is_in(steps["start_ns"].implode())
    ranges = timelines.on_the_axis(ranges.filter(pl.col("is_label") | may_be_step))
    is_step, offsets = np.ones(ranges.height, bool), timelines.offsets[timelines.step_timelines]
    for key in ("start_ns", "end_ns"):
        is_step &= ranges[key].is_in((steps[key] + offsets).implode()).to_numpy()
    return ranges.filter("is_label", _drives(timelines, ranges, is_step), ~pl.Series(is_step))


def _drives(timelines: Timelines, ranges: pl.DataFrame, is_step: NDArray[np.bool_]) -> pl.Series:
    """Whether each range is on such a thread. Where none is known, any may be."""
    owners, threads = numbers_in(ranges, "timeline", "thread")
    row_threads = numbers_of(timelines.rows["thread"])
    rows = runs(timelines.row_timelines, row_threads)
    rows = rows[row_threads[rows] != -1]
    driven = np.append(timelines.row_timelines[rows], owners[is_step])
    drivers = np.append(row_threads[rows], threads[is_step])
    return pl.Series(
        (lines_in([driven, drivers], [owners, threads]) >= 0) | ~np.isin(owners, driven)
    )
