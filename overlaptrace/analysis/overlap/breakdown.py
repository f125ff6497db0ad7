"""What lies under two parts of the step budget: compute by kernel, and idle time by host range."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from overlaptrace.analysis.overlap.host_ranges import NAME_WIDTH, HostRanges, host_ranges
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.results import (
    BETWEEN_STEPS,
    NO_RANGE,
    OTHER_KERNELS,
    OTHER_RANGES,
    IdleTime,
    KernelTime,
    RankFigures,
)
from overlaptrace.model.spans import Ints, Spans, innermost
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import shorten

# A table has a value for each name and step, so it keeps fewer names the more steps there are.
_MOST_VALUES = 20_000
_FEWEST_NAMES, _MOST_NAMES = 16, 200


class Kernel(NamedTuple):
    name: str
    category: str | None = None


_Key = TypeVar("_Key", Kernel, str)


@dataclass(frozen=True)
class StepTimes(Generic[_Key]):
    """One rank's time under each key, in each of its steps."""

    keys: list[_Key]
    times_ns: Ints
    """A row for each key, and a column for each step."""
    calls: Ints
    """For each key, over all steps; `side_calls` are those off the stream that computes most."""
    side_calls: Ints


class Breakdown(NamedTuple):
    kernels: StepTimes[Kernel]
    idle: StepTimes[str]


def breakdown_of(timeline: Timeline) -> Breakdown:
    return Breakdown(kernel_times(timeline), idle_times(timeline, host_ranges(timeline)))


def kernel_times(timeline: Timeline) -> StepTimes[Kernel]:
    """The time of compute kernels by short name, in the step that launched them."""
    rows = np.flatnonzero(timeline.is_compute & (timeline.step_positions >= 0))
    times = timeline.ends[rows] - timeline.starts[rows]
    keys, codes = timeline.kernels
    kernels = [Kernel(shorten(name, NAME_WIDTH), category) for name, category in keys]
    streams = timeline.rows["stream"].to_numpy()[rows]
    return _table(
        kernels,
        Kernel(OTHER_KERNELS),
        codes[rows],
        timeline.step_positions[rows],
        times,
        timeline.steps.height,
        streams != _main_stream(streams, times),
    )


def _main_stream(streams: Ints, times: Ints) -> int:
    # Rows come grouped by stream, so there are few runs to add up.
    firsts = np.flatnonzero(np.diff(streams, prepend=-1))
    totals = Counter[int]()
    for stream, time in zip(streams[firsts], np.add.reduceat(times, firsts), strict=True):
        totals[stream] += time
    return max(totals, key=totals.__getitem__, default=0)


def idle_times(
    timeline: Timeline, ranges: HostRanges, within: Spans | None = None
) -> StepTimes[str]:
    """The time in which the device ran nothing, by the innermost range that the host was in.

    `within` limits it to some of the idle time.
    """
    windows, count = timeline.windows, timeline.steps.height
    names, codes, starts, ends = ranges
    # Between two neighbouring edges of ranges, the host is in one innermost range.
    edges = np.sort(np.concatenate([starts, ends, windows.starts, windows.ends]))
    first, last = (np.searchsorted(edges, times) for times in windows[:2])
    window = np.repeat(np.arange(2 * count), last - first)
    piece = np.arange(len(window)) + np.repeat(last - np.cumsum(last - first), last - first)
    lefts, rights = edges[piece], edges[piece + 1]
    if within is None:
        idle = rights - lefts - timeline.busy.covered(lefts, rights)
    else:
        idle = within.covered(lefts, rights)
    found = innermost(starts, ends, lefts)
    unnamed = len(names) + (window < count)
    keys = np.where(found >= 0, np.append(codes, 0)[found], unnamed)
    every = [*names, NO_RANGE, BETWEEN_STEPS]
    return _table(every, OTHER_RANGES, keys, window % count, idle, count, np.zeros(len(idle), bool))


def _most_names(steps: int) -> int:
    return min(max(_MOST_VALUES // steps, _FEWEST_NAMES), _MOST_NAMES)


def _table(
    keys: Sequence[_Key],
    other: _Key,
    codes: Ints,
    steps: Ints,
    times: Ints,
    count: int,
    aside: Ints,
) -> StepTimes[_Key]:
    """Sums `times` by key and step. Keys may repeat, and the smallest become `other`."""
    totals: dict[_Key, float] = {}
    for key, total in zip(keys, np.bincount(codes, times, len(keys)).tolist(), strict=True):
        totals[key] = totals.get(key, 0) + total
    timed: list[_Key] = [key for key, total in totals.items() if total]
    timed.sort(key=lambda key: (-totals[key], str(key)))
    kept = timed[: _most_names(count)]
    kept.append(other)
    row_of = {key: row for row, key in enumerate(kept)}
    rows = np.array([row_of.get(key, len(kept) - 1) for key in keys], np.int64)[codes]
    return StepTimes(
        kept,
        np.bincount(rows * count + steps, times, len(kept) * count)
        .astype(np.int64)
        .reshape(-1, count),
        np.bincount(rows, minlength=len(kept)),
        np.bincount(rows[aside], minlength=len(kept)),
    )


@dataclass
class _Sum:
    """One key's sums over a job."""

    time_ns: int = 0
    calls: int = 0
    side_calls: int = 0


def job_kernels(tables: Sequence[tuple[RankFigures, StepTimes[Kernel]]]) -> list[KernelTime]:
    """Each kernel in the mean step of the mean rank, longest first."""
    steps = _working_steps(tables)
    return [
        KernelTime(
            name=key.name,
            category=key.category,
            time_ns=round(total.time_ns / steps),
            calls=total.calls / steps,
            on_side_stream=total.side_calls == total.calls,
            step_time_ns=by_step,
        )
        for key, total, by_step in _merged(tables, Kernel(OTHER_KERNELS))
    ]


def job_idle(tables: Sequence[tuple[RankFigures, StepTimes[str]]]) -> list[IdleTime]:
    """Idle time under each host range in the mean step of the mean rank, longest first."""
    steps = _working_steps(tables)
    return [
        IdleTime(range=key, time_ns=round(total.time_ns / steps), step_time_ns=by_step)
        for key, total, by_step in _merged(tables, OTHER_RANGES)
    ]


def _working_steps(tables: Sequence[tuple[RankFigures, object]]) -> int:
    return sum(len(entry.steps[working(entry)]) for entry, _ in tables)


def _merged(
    tables: Sequence[tuple[RankFigures, StepTimes[_Key]]], other: _Key
) -> list[tuple[_Key, _Sum, list[list[int]]]]:
    """Each key's sums, and its mean over ranks for each launch and step."""
    sums: dict[_Key, _Sum] = {}
    for entry, table in tables:
        times = table.times_ns[:, working(entry)].sum(axis=1)
        columns = times.tolist(), table.calls.tolist(), table.side_calls.tolist()
        for key, *figures in zip(table.keys, *columns, strict=True):
            _add(sums.setdefault(key, _Sum()), _Sum(*figures))
    launches = list(grouped(tables, lambda pair: pair[0].launch).values())
    numbers = [sorted({step.step for entry, _ in own for step in entry.steps}) for own in launches]
    rest = sums.pop(other)
    ranked = sorted(sums, key=lambda key: (-sums[key].time_ns, str(key)))
    most = _most_names(sum(map(len, numbers)))
    for key in ranked[most:]:
        _add(rest, sums[key])
    kept = {key: sums[key] for key in ranked[:most]} | {other: rest}
    grids = [_grid(own, steps, list(kept)) for own, steps in zip(launches, numbers, strict=True)]
    return [
        (key, total, [grid[row] for grid in grids])
        for row, (key, total) in enumerate(kept.items())
        if total.time_ns
    ]


def _add(total: _Sum, more: _Sum) -> None:
    total.time_ns += more.time_ns
    total.calls += more.calls
    total.side_calls += more.side_calls


def _grid(
    tables: Sequence[tuple[RankFigures, StepTimes[_Key]]], numbers: list[int], keys: list[_Key]
) -> list[list[int]]:
    """The mean over one launch's ranks, by key and step. The last key takes all others."""
    row_of = {key: row for row, key in enumerate(keys)}
    grid, ranks = np.zeros((len(keys), len(numbers))), np.zeros(len(numbers))
    for entry, table in tables:
        rows = np.array([row_of.get(key, len(keys) - 1) for key in table.keys])
        columns = np.searchsorted(numbers, [step.step for step in entry.steps])
        np.add.at(grid, (rows[:, None], columns), table.times_ns)
        ranks[columns] += 1
    means: list[list[int]] = np.rint(grid / ranks).astype(np.int64).tolist()
    return means
