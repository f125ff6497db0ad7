"""The interval algebra: sets of half-open stretches of integer nanoseconds."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import polars as pl

Ints = NDArray[np.int64]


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
        before = np.append(0, np.cumsum(self.ends - self.starts))

        def length_up_to(times: Ints) -> Ints:
            index = np.maximum(np.searchsorted(self.starts, times, side="right") - 1, 0)
            inside = np.clip(times, self.starts[index], self.ends[index]) - self.starts[index]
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


def nesting_depths(threads: Ints, starts: Ints, ends: Ints) -> Ints:
    """For stretches sorted by thread, start and falling end: how many are open as each begins."""
    depths = np.zeros(len(starts), np.int64)
    changes = np.flatnonzero(threads[1:] != threads[:-1]) + 1
    for first, stop in pairwise([0, *changes, len(starts)]):
        own_starts = starts[first:stop]
        # An empty stretch counts as one nanosecond, or it would have ended before it began.
        own_ends = np.sort(np.maximum(ends[first:stop], own_starts + 1))
        depths[first:stop] = np.arange(stop - first) - np.searchsorted(
            own_ends, own_starts, "right"
        )
    return depths


def innermost(starts: Ints, ends: Ints, times: Ints) -> Ints:
    """For each time, the index of the latest-starting stretch that holds it, or -1."""
    if not len(starts):
        return np.full(len(times), -1, np.int64)
    order = np.lexsort((-ends, starts))
    # An extra end that is never passed stops the search at index -1.
    sorted_ends = np.append(ends[order], np.iinfo(np.int64).max)
    found = np.searchsorted(starts[order], times, side="right") - 1
    passed = np.flatnonzero(sorted_ends[found] <= times)
    if len(passed):
        outlasting = _previous_greater(sorted_ends[:-1])
        while len(passed):
            found[passed] = outlasting[found[passed]]
            passed = passed[sorted_ends[found[passed]] <= times[passed]]
    return np.where(found >= 0, order[found], -1)


def _previous_greater(values: Ints) -> Ints:
    """For each value, the index of the nearest greater one before it, or -1."""
    found = np.arange(-1, len(values) - 1)
    searching = np.arange(1, len(values))
    while len(searching):
        searching = searching[values[found[searching]] <= values[searching]]
        found[searching] = found[found[searching]]
        searching = searching[found[searching] >= 0]
    return found
