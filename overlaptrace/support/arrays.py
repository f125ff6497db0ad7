"""Groups the lines of a table that is held as arrays of integers."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def changes(*keys: NDArray[np.integer]) -> NDArray[np.bool_]:
    """For each line, whether it is the first or differs in some key from the line before."""
    differs = np.zeros(len(keys[0]), bool)
    differs[:1] = True
    for key in keys:
        differs[1:] |= key[1:] != key[:-1]
    return differs


def runs(*keys: Ints) -> Ints:
    """Where each run of lines with equal keys begins."""
    return changes(*keys).nonzero()[0]


def run_bounds(*keys: Ints) -> list[int]:
    """The `runs`, and where the last one ends."""
    return [*runs(*keys).tolist(), len(keys[0])]


def group_numbers(*keys: Ints) -> Ints:
    """For each line, the number of its group. Groups count from 0, in the order of their keys."""
    order = np.lexsort(keys[::-1])
    numbers = np.empty(len(order), np.int64)
    numbers[order] = changes(*(key[order] for key in keys)).cumsum() - 1
    return numbers


def nth_in_group(key: Ints) -> NDArray[np.int32]:
    """For each line, how many before it have its key. polars is slow at this for small groups."""
    order, nth = np.argsort(key, kind="stable"), np.empty(len(key), np.int32)
    firsts = runs(key[order])
    nth[order] = np.arange(len(key)) - np.repeat(firsts, np.diff(firsts, append=len(key)))
    return nth


def lines_in(known: list[Ints], keys: list[Ints]) -> Ints:
    """For each line of `keys`, the first line of `known` that equals it, or -1.

    Each run of equal lines is looked up once, so this suits keys such as a rank or a step.
    """
    firsts, count = runs(*keys), len(known[0])
    both = (np.append(theirs, own[firsts]) for theirs, own in zip(known, keys, strict=True))
    groups = group_numbers(*both)
    line = np.full(len(groups), count)
    np.minimum.at(line, groups[:count], np.arange(count))
    found = line[groups[count:]]
    return np.repeat(np.where(found < count, found, -1), np.diff(firsts, append=len(keys[0])))


def sums_by(groups: Ints, values: Ints, count: int) -> Ints:
    """The exact sum for each of `count` groups. Lines of group -1 are left out."""
    sums = np.zeros(count + 1, np.int64)
    np.add.at(sums, groups, values)
    return sums[:-1]


def places_by_total(groups: Ints, keys: Ints, values: Ints) -> Ints:
    """For each line, how many keys of its group have a larger sum, or as large and are lower."""
    pairs = group_numbers(groups, keys)
    group_of = np.zeros(pairs.max(initial=-1) + 1, np.int64)
    group_of[pairs] = groups
    order = np.lexsort((-sums_by(pairs, values, len(group_of)), group_of))
    return np.asarray((order.argsort() - group_of.searchsorted(group_of))[pairs], np.int64)
