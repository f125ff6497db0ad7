"""Orders a graph's nodes, finds its cycles, and says which edge decided a node's time."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind, Mask, Positions
from overlaptrace.support.arrays import Ints


class CycleError(Exception):
    def __init__(self, edges: Edges) -> None:
        self.edges = edges
        """Those that lie on cycles."""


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


def on_cycles(edges: Edges) -> Mask:
    labels = components(edges.source, edges.target, edges.node_count)
    return np.asarray((labels[edges.source] == labels[edges.target]) & (edges.source != NONE))


def deciding_edges(
    parts: Iterable[Edges], times: Ints, basis: Basis
) -> tuple[Positions, NDArray[np.uint8]]:
    """For each node, the source and the kind of the edge that allows it last, or else the origin's.

    Of edges that bind alike, the earliest kind wins, then basis, then position.
    """
    best = np.full(len(times), np.iinfo(np.int64).min)
    sources, kinds = np.full(len(times), NONE, np.int32), np.full(len(times), Kind.ORIGIN, np.uint8)
    for edges in parts:
        claims = times[edges.source] + edges.length - times[edges.target]
        claims = (claims * len(Kind) - edges.kind) * len(Basis) - edges.basis
        at = np.flatnonzero((edges.basis <= basis) & (claims > best[edges.target]))
        np.maximum.at(best, edges.target[at], claims[at])
        won = edges[at[claims[at] == best[edges.target[at]]][::-1]]
        sources[won.target], kinds[won.target] = won.source, won.kind
    return sources, kinds


def shortest_cycle(edges: Edges, through: int) -> list[int]:
    """The nodes of the shortest cycle that holds the edge at position `through`."""
    first, last = int(edges.target[through]), int(edges.source[through])
    _, before = breadth_first_order(_matrix(edges.source, edges.target, edges.node_count), first)
    cycle = [last]
    while cycle[-1] != first:
        cycle.append(int(before[cycle[-1]]))
    return cycle[::-1]
