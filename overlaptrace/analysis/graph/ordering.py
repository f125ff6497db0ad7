"""Orders a graph's nodes, finds its cycles, and says which edge decided a node's time."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Mask, Positions
from overlaptrace.model.spans import Ints

_CHUNK = 1 << 16


class CycleError(Exception):
    def __init__(self, edges: Edges) -> None:
        labels = components(edges.source, edges.target, edges.node_count)
        self.edges = edges
        self.on_cycles: Mask = (labels[edges.source] == labels[edges.target]) & (
            edges.source != NONE
        )
        """For each edge, whether it lies on a cycle."""


def _matrix(sources: Positions, targets: Positions, nodes: int) -> csr_array:
    real = sources != NONE
    return csr_array((real[real], (sources[real], targets[real])), shape=(nodes, nodes))


def components(sources: Positions, targets: Positions, nodes: int) -> Positions:
    """A number for each node that never rises along an edge, and stays only on a cycle."""
    # The search numbers a component once it has numbered all that the component leads to.
    labels: Positions = connected_components(_matrix(sources, targets, nodes), connection="strong")[
        1
    ]
    falls = (labels[sources] >= labels[targets]) | (sources == NONE)
    assert falls.all(), "scipy no longer numbers components in order"
    return labels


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
    _, before = breadth_first_order(_matrix(edges.source, edges.target, edges.node_count), first)
    cycle = [last]
    while cycle[-1] != first:
        cycle.append(int(before[cycle[-1]]))
    return cycle[::-1]
