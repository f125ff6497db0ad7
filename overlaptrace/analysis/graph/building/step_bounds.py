"""The bounds of a rank's steps, which are nodes of the graph. Step s lies between 2s and 2s + 1."""

from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.host import Host, Phase
from overlaptrace.analysis.graph.building.lines import Columns, Lines
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, IS_NO_COPY, Rows
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.overlap.device_steps import held_first_row
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import ENQUEUED
from overlaptrace.support.arrays import Ints

_SERVES = pl.col("kind").is_not_null()
_FOLLOWS = ((pl.col("step").diff() == 1) & (pl.col("capture").fill_null(0).diff() == 0)).over(
    "owner"
)


class Bounds(NamedTuple):
    times: Ints
    of_rows: Ints
    """The bound that waits for each row."""
    of_moments: Ints
    first_row: int
    """With no mark, or behind unrecorded work, the first step begins with this row."""


def bounds_of(rows: Rows, host: Host, steps: Lines) -> Bounds:
    numbers, begin = steps.numbers("step"), steps.numbers("start_ns")[0]
    order = numbers.argsort(kind="stable")
    step_at = order[np.minimum(numbers[order].searchsorted(rows.step), len(order) - 1)]
    of_rows = np.where(rows.step == NONE, np.where(rows.issued < begin, 0, NONE), 2 * step_at + 1)
    of_moments = np.full(len(host), NONE)
    for side, phase in enumerate((Phase.STEP_START, Phase.STEP_END)):
        at, marked = host.find(phase, "step_at")
        of_moments[at] = 2 * marked + side
    first_row = _first_row(rows, steps, is_marked=bool((of_moments != NONE).any()))
    times = np.full(2 * len(steps) + 1, BEFORE_THE_CAPTURE)  # The extra one takes NONE.
    np.maximum.at(times, of_rows, rows.end)
    np.maximum.at(times, of_moments, host.times)
    if first_row != NONE or not (of_moments == 0).any():
        times[0] = max(times[0], begin if first_row == NONE else rows.start[first_row])
    return Bounds(np.maximum.accumulate(times[:-1]), of_rows, of_moments, first_row)


def _first_row(rows: Rows, steps: Lines, is_marked: bool) -> int:
    held = held_first_row(rows.start, rows.numbers(ENQUEUED)) if steps.where(_SERVES)[0] else None
    if held is not None:
        return held
    (stepped,) = (rows.step != NONE).nonzero()
    return int(stepped[rows.start[stepped].argmin()]) if len(stepped) and not is_marked else NONE


def step_of(steps: Lines, times: Ints) -> Ints:
    """Time between two steps counts for the later one."""
    at = np.minimum(steps.numbers("end_ns").searchsorted(times), len(steps) - 1)
    return steps.numbers("step")[at]


def working_steps(rows: Rows, steps: Lines, bounds: Bounds, *stalls: Spans) -> Columns:
    """The steps from the first that holds work to the last. Each begins where the one before it
    ended or, as in `analyze`, borrows the median gap."""
    times, follows, begins = bounds.times, steps.where(_FOLLOWS), 2 * np.arange(len(steps))
    known = begins[follows]
    by_gap = known[(times[known] - times[known - 1]).argsort()]
    first = begins - follows
    starts, ends = times[first], times[begins + 1]
    unexplained = Spans.union_of(
        np.concatenate([each.starts for each in stalls]),
        np.concatenate([each.ends for each in stalls]),
    )
    table = {
        "step": steps.numbers("step"),
        "first": first,
        "last": begins + 1,
        "lender": np.where(follows, NONE, by_gap[(len(known) - 1) // 2] if len(known) else NONE),
        "start_ns": starts,
        "end_ns": ends,
        "unexplained_ns": unexplained.covered(starts, ends),
    }
    working = bounds.of_rows[rows.where(IS_NO_COPY) & (bounds.of_rows > 0)] // 2
    kept = slice(working.min(), working.max() + 1) if len(working) else slice(0)
    return {name: column[kept] for name, column in table.items()}
