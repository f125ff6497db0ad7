"""The interval algebra: sets of half-open stretches of integer nanoseconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from overlaptrace.support.arrays import Ints, run_bounds

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False)
class Spans:
    """A set of times, as sorted stretches that neither overlap nor touch."""

    starts: Ints
    ends: Ints

    @classmethod
    def union_of(cls, starts: Ints, ends: Ints) -> Self:
        """The union of stretches in any order; empty ones are ignored."""
        real = ends > starts
        starts, ends = starts[real], ends[real]
        if not len(starts):
            return cls(starts, ends)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        gap_before = starts[1:] > reach[:-1]
        return cls(starts[np.append(True, gap_before)], reach[np.append(gap_before, True)])

    @classmethod
    def of_rows(cls, rows: "pl.DataFrame") -> Self:
        """The union of a frame's `start_ns` to `end_ns`."""
        return cls.union_of(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy())

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def length(self) -> int:
        return int((self.ends - self.starts).sum())

    def covered(self, starts: Ints, ends: Ints) -> Ints:
        """For each given stretch, how much of it lies in this set."""
        if not len(self):
            return np.zeros(len(starts), np.int64)
        lengths = self.ends - self.starts
        before = lengths.cumsum() - lengths

        def length_up_to(times: Ints) -> Ints:
            index = np.maximum(self.starts.searchsorted(times, "right") - 1, 0)
            first = self.starts[index]
            inside = np.minimum(np.maximum(times, first), self.ends[index]) - first
            return np.asarray(before[index] + inside, np.int64)

        return length_up_to(ends) - length_up_to(starts)

    def clip(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """The parts of the given stretches that lie in this set: (stretch index, start, end)."""
        first = np.searchsorted(self.ends, starts, side="right")
        counts = np.searchsorted(self.starts, ends, side="left") - first
        counts = np.where(ends > starts, counts, 0)
        owner = np.repeat(np.arange(len(starts)), counts)
        own = np.arange(len(owner)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        return (
            owner,
            np.maximum(starts[owner], self.starts[own]),
            np.minimum(ends[owner], self.ends[own]),
        )

    def complement(self) -> Self:
        limits = np.iinfo(np.int64)
        return type(self)(np.append(limits.min, self.ends), np.append(self.starts, limits.max))

    def __and__(self, other: Self) -> Self:
        _, starts, ends = other.clip(self.starts, self.ends)
        return type(self)(starts, ends)

    def __sub__(self, other: Self) -> Self:
        return self & other.complement()


def one_after_another(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Makes stretches that are sorted by start disjoint: each begins when those before it end.

    The union is unchanged. A stretch that lies wholly inside earlier ones becomes empty.
    """
    if not len(starts):
        return starts, ends
    reach = np.maximum.accumulate(ends)
    return np.maximum(starts, np.append(starts[0], reach[:-1])), reach


def running_max(groups: Ints, values: Ints) -> Ints:
    """The greatest value so far in each line's group. The groups must rise."""
    order = values.argsort(kind="stable")
    # Places are small enough to lift each group above those before it, as times are not.
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    lift = groups * len(order)
    return np.asarray(values[order[np.maximum.accumulate(places + lift) - lift]], np.int64)


def disjoint_within(groups: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
    """As `one_after_another` within each group, for any order: (group, start, end)."""
    order = np.lexsort((starts, groups))
    groups, starts = groups[order], starts[order]
    reach = running_max(groups, ends[order])
    starts[1:] = np.where(groups[1:] == groups[:-1], np.maximum(starts[1:], reach[:-1]), starts[1:])
    return groups, starts, reach


def nesting_depths(starts: Ints, ends: Ints, by: Sequence[Ints]) -> Ints:
    """For stretches sorted by the keys, start and falling end: how many are open as each begins."""
    depths = np.zeros(len(starts), np.int64)
    for first, stop in pairwise(run_bounds(*by)):
        own_starts = starts[first:stop]
        # An empty stretch counts as one nanosecond, or it would have ended before it began.
        own_ends = np.sort(np.maximum(ends[first:stop], own_starts + 1))
        depths[first:stop] = np.arange(stop - first) - np.searchsorted(
            own_ends, own_starts, "right"
        )
    return depths


def innermost(starts: Ints, ends: Ints, times: Ints, by: Sequence[tuple[Ints, Ints]] = ()) -> Ints:
    """For each time, the index of the latest-starting stretch that holds it, or -1.

    Each pair in `by` is a key of the stretches and of the times, such as the thread, which must be
    the same for both.
    """
    if not len(starts):
        return np.full(len(times), -1, np.int64)
    groups, asked = np.zeros(len(starts), np.int64), np.zeros(len(times), np.int64)
    for own, wanted in by:
        known = np.unique(own)
        at = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        groups = groups * len(known) + np.searchsorted(known, own)
        asked = np.where((known[at] == wanted) & (asked >= 0), asked * len(known) + at, -1)
    order = np.lexsort((-ends, starts, groups))
    groups, starts, ends = groups[order], starts[order], ends[order]
    found, first_of_group = np.full((2, len(times)), -1)
    by_group = np.argsort(asked, kind="stable")
    bounds = run_bounds(groups)
    firsts, stops = (np.searchsorted(asked[by_group], groups[bounds[:-1]] + n) for n in (0, 1))
    for (first, stop), here in zip(pairwise(bounds), map(slice, firsts, stops), strict=True):
        own = by_group[here]
        found[own] = first - 1 + np.searchsorted(starts[first:stop], times[own], side="right")
        first_of_group[own] = first
    passed = np.flatnonzero((found >= np.maximum(first_of_group, 0)) & (ends[found] <= times))
    if len(passed):
        outlasting = _previous_greater(ends)
        while len(passed):
            found[passed] = outlasting[found[passed]]
            passed = passed[found[passed] >= first_of_group[passed]]
            passed = passed[ends[found[passed]] <= times[passed]]
    return np.where(found >= np.maximum(first_of_group, 0), order[found], -1)


def _previous_greater(values: Ints) -> Ints:
    """For each value, the index of the nearest greater one before it, or -1."""
    found = np.arange(-1, len(values) - 1)
    searching = np.arange(1, len(values))
    while len(searching):
        searching = searching[values[found[searching]] <= values[searching]]
        found[searching] = found[found[searching]]
        searching = searching[found[searching] >= 0]
    return found
