"""Orders the edges so that one pass over them is a replay, and finds cycles."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from overlaptrace.analysis.graph.edges import NONE, Edges, Mask
from overlaptrace.model.spans import Ints

_CHUNK = 1 << 16


class CycleError(Exception):
    def __init__(self, on_cycles: Mask) -> None:
        self.on_cycles = on_cycles
        """For each edge, whether it lies on a cycle."""


def _matrix(edges: Edges, nodes: int) -> csr_array:
    real = edges.source != NONE
    ends = edges.source[real].astype(np.int32), edges.target[real].astype(np.int32)
    return csr_array((np.ones(len(ends[0])), ends), shape=(nodes, nodes))


def topological_order(edges: Edges, nodes: int) -> Ints:
    """The edges' positions, each after every edge into its source. Raises `CycleError`."""
    _, labels = connected_components(_matrix(edges, nodes), connection="strong")
    # The search numbers a component once it has numbered all that the component leads to.
    labels = np.append(labels, np.int32(nodes))
    sources, targets = labels[edges.source], labels[edges.target]
    if (sources <= targets).any():
        assert (sources >= targets).all(), "scipy no longer numbers components in order"
        raise CycleError(sources == targets)
    return np.argsort(-targets, kind="stable")


def longest_paths(edges: Edges, order: Ints, nodes: int) -> Ints:
    """The earliest time of each node, and then of the origin, which is 0."""
    # Python reads and writes a memoryview faster than an array, and in less memory than a list.
    result = np.zeros(nodes + 1, np.int64)
    times = result.data
    for first in range(0, len(order), _CHUNK):
        chunk = order[first : first + _CHUNK]
        columns = (own[chunk].data for own in (edges.source, edges.target, edges.length))
        for source, target, length in zip(*columns, strict=True):
            time = times[source] + length
            if time > times[target]:
                times[target] = time
    return result


def deciding_edges(edges: Edges, times: Ints) -> Ints:
    """For each node, the edge that allows it last."""
    allowed = times[edges.source] + edges.length
    latest = np.full(len(times), np.iinfo(np.int64).min)
    np.maximum.at(latest, edges.target, allowed)
    binding = np.flatnonzero(allowed == latest[edges.target])
    binding = binding[np.lexsort((edges.basis[binding], edges.kind[binding]))][::-1]
    decided = np.full(len(times), NONE)
    decided[edges.target[binding]] = binding
    return decided


def shortest_cycle(edges: Edges, nodes: int, through: int) -> list[int]:
    """The nodes of the shortest cycle that holds the edge at position `through`."""
    first, last = int(edges.target[through]), int(edges.source[through])
    _, before = breadth_first_order(_matrix(edges, nodes), first)
    cycle = [last]
    while cycle[-1] != first:
        cycle.append(int(before[cycle[-1]]))
    return cycle[::-1]
