"""Each step as a device lived it, which is later than the host did."""

from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import running_max
from overlaptrace.model.trace import DURATION, ENQUEUED
from overlaptrace.support.arrays import Ints, changes, runs
from overlaptrace.support.lookup import known_values, numbers_in

# On an idle device even a large CUDA graph starts sooner than this after it is enqueued.
_QUEUED_NS = 1_000_000
_NO_ID = np.iinfo(np.int64).max


def device_steps(
    steps: pl.DataFrame, rows: pl.DataFrame, row_timelines: Ints, row_steps: Ints
) -> pl.DataFrame:
    """Moves the host's steps: each ends with its last row, and begins after the work before it.

    Adds the range's `host_ns`, and the gap before the step. One whose gap was not recorded has
    no `own_gap`, and borrows the stretch of its timeline's median gap.
    """
    timelines, numbers, captures, starts, ends = numbers_in(
        steps, "timeline", "step", "capture", "start_ns", "end_ns"
    )
    ends = np.append(ends, 0)  # The extra one takes the rows that are in no step.
    np.maximum.at(ends, row_steps, rows["end_ns"].to_numpy())
    begins = changes(timelines, captures)
    capture = begins.cumsum() - 1
    earlier = _ends_of_earlier_work(steps, begins.nonzero()[0], rows, row_timelines, row_steps)
    ends = running_max(capture, np.maximum(ends[:-1], earlier[capture]))
    starts = np.maximum(starts, np.where(begins, earlier[capture], np.roll(ends, 1)))
    follows = ~begins & (numbers == np.roll(numbers, 1) + 1)
    lenders = _lenders(timelines, follows, starts - np.roll(ends, 1))
    return steps.select(
        *("timeline", "step", "kind", "batch"),
        start_ns=starts,
        end_ns=ends,
        host_ns=pl.when("marked").then(DURATION),
        gap_start_ns=np.where(lenders < 0, starts, np.roll(ends, 1)[lenders]),
        gap_end_ns=np.where(lenders < 0, starts, starts[lenders]),
        own_gap=follows,
    )


def held_first_row(starts: Ints, enqueued: Ints) -> int | None:
    """A server's first row, if it queued behind a step from before the capture.

    A server enqueues a step while the one before it runs, so its first begins only with that row.
    """
    if not len(starts):
        return None
    first = int(starts.argmin())
    return first if starts[first] - enqueued[first] > _QUEUED_NS else None


def _lenders(timelines: Ints, follows: NDArray[np.bool_], gaps: Ints) -> Ints:
    """For each step, the one whose gap it takes, or -1."""
    known = follows.nonzero()[0]
    known = known[np.lexsort((gaps[known], timelines[known]))]
    first, last = (timelines[known].searchsorted(timelines, side) for side in ("left", "right"))
    medians = np.append(known, -1)[np.where(last > first, (first + last - 1) // 2, -1)]
    return np.where(follows, np.arange(len(follows)), medians)


def _ends_of_earlier_work(
    steps: pl.DataFrame, firsts: Ints, rows: pl.DataFrame, row_timelines: Ints, row_steps: Ints
) -> Ints:
    """For the first step of each capture, when the work ends that was enqueued before it."""
    timelines, found = (each[firsts] for each in numbers_in(steps, "timeline", "start_ns"))
    starts, ends = numbers_in(rows, "start_ns", "end_ns")
    enqueued = rows.select(ENQUEUED).to_series().to_numpy()
    ids, has_id = known_values(rows["correlation"])
    first_ids = np.full(steps.height + 1, _NO_ID)
    np.minimum.at(first_ids, row_steps[has_id], ids[has_id])
    first_ids = np.minimum.reduceat(first_ids[:-1], firsts)
    # Work enqueued before the capture has no such time, but its id still shows its order.
    by_id = has_id & rows["launch_ns"].is_null().to_numpy()
    outside = np.flatnonzero(row_steps < 0)
    bounds = row_timelines[outside].searchsorted([timelines, timelines + 1])
    for at, (first, last) in enumerate(bounds.T.tolist()):
        own = outside[first:last]
        is_earlier = enqueued[own] < found[at]
        if first_ids[at] != _NO_ID:
            is_earlier = np.where(by_id[own], ids[own] < first_ids[at], is_earlier)
        found[at] = ends[own[is_earlier]].max(initial=found[at])
    serves = steps["kind"].is_not_null().to_numpy()[firsts]
    bounds = row_timelines.searchsorted(np.arange(timelines[-1] + 2))
    for at, (first, last) in zip(runs(timelines), pairwise(bounds), strict=True):
        held = held_first_row(starts[first:last], enqueued[first:last]) if serves[at] else None
        if held is not None:
            found[at] = max(found[at], starts[first + held])
    return found
