"""Orders the edges so that one pass over them is a replay, and finds cycles."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Mask, Positions
from overlaptrace.model.spans import Ints

_CHUNK = 1 << 16


class CycleError(Exception):
    def __init__(self, edges: Edges, on_cycles: Mask) -> None:
        self.edges, self.on_cycles = edges, on_cycles
        """For each edge, whether it lies on a cycle."""


def _matrix(edges: Edges) -> csr_array:
    real, nodes = edges.source != NONE, edges.node_count
    ends = edges.source[real], edges.target[real]
    return csr_array((np.ones(len(ends[0]), bool), ends), shape=(nodes, nodes))


def topological_order(edges: Edges) -> Positions:
    """The edges' positions, each after every edge into its source. Raises `CycleError`."""
    _, labels = connected_components(_matrix(edges), connection="strong")
    # The search numbers a component once it has numbered all that the component leads to.
    labels = np.append(labels, np.int32(len(labels)))
    sources, targets = labels[edges.source], labels[edges.target]
    if (sources <= targets).any():
        assert (sources >= targets).all(), "scipy no longer numbers components in order"
        raise CycleError(edges, sources == targets)
    del sources
    return np.argsort(-targets, kind="stable").astype(np.int32)


def longest_paths(edges: Edges, order: Positions, known: Ints | None = None) -> Ints:
    """The earliest time of each node, and then of the origin, which is 0.

    `known` are times for the first nodes, which the edges can only put later.
    """
    # Python reads and writes a memoryview faster than an array, and in less memory than a list.
    result = np.zeros(edges.node_count + 1, np.int64)
    if known is not None:
        result[: len(known)] = known
    times = result.data
    for first in range(0, len(order), _CHUNK):
        chunk = order[first : first + _CHUNK]
        columns = (own[chunk].data for own in (edges.source, edges.target, edges.length))
        for source, target, length in zip(*columns, strict=True):
            time = times[source] + length
            if time > times[target]:
                times[target] = time
    return result


def deciding_edges(edges: Edges, times: Ints, taken: Mask) -> Ints:
    """For each node, which of the `taken` edges allows it last, or NONE."""

    def chunks() -> Iterator[tuple[Ints, Edges, Ints]]:
        for first in range(0, len(edges), _CHUNK):
            at = first + np.flatnonzero(taken[first : first + _CHUNK])
            own = edges[at]
            yield at, own, times[own.source] + own.length

    limits = np.iinfo(np.int64)
    latest, best = np.full(len(times), limits.min), np.full(len(times), limits.max)
    for _, own, allowed in chunks():
        np.maximum.at(latest, own.target, allowed)
    for at, own, allowed in chunks():
        # Of edges that bind alike, the earliest kind wins, then basis, then position.
        precedence = (own.kind.astype(np.int64) * len(Basis) + own.basis) * len(edges) + at
        binds = allowed == latest[own.target]
        np.minimum.at(best, own.target[binds], precedence[binds])
    undecided = best == limits.max
    best %= max(len(edges), 1)
    best[undecided] = NONE
    return best


def shortest_cycle(edges: Edges, through: int) -> list[int]:
    """The nodes of the shortest cycle that holds the edge at position `through`."""
    first, last = int(edges.target[through]), int(edges.source[through])
    _, before = breadth_first_order(_matrix(edges), first)
    cycle = [last]
    while cycle[-1] != first:
        cycle.append(int(before[cycle[-1]]))
    return cycle[::-1]
