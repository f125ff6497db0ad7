"""A copy of a graph's edges, for changes to edit."""

from typing import Protocol

import numpy as np

from overlaptrace.analysis.graph.edges import NONE, Edges, Kind, Mask
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.model.spans import Ints


class Change(Protocol):
    @property
    def arguments(self) -> list[str]:
        """The words that ask `overlaptrace predict` for this change."""

    def apply(self, draft: "Draft") -> None:
        """Raises InputError if the change cannot be made to this job."""


class Draft:
    """Edges are edited in place or added at the end, so their layout stays that of `Graph`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.edges = Edges.concat([graph.edges])
        self.node_count = graph.node_count
        self.is_reordered = False
        self.is_bound = False
        """The gain is at most what the replay shows."""
        self.assumptions: list[str] = []
        self.wire_ns: Ints | None = None
        """The part of each row's work that a link's rate decides, once a change has needed it."""

    @property
    def work(self) -> Edges:
        """A view with one edge for each row. So are `stream` and `launch`."""
        return self.edges[: self.graph.row_count]

    @property
    def stream(self) -> Edges:
        return self.edges[self.graph.row_count : 2 * self.graph.row_count]

    @property
    def launch(self) -> Edges:
        return self.edges[2 * self.graph.row_count : 3 * self.graph.row_count]

    @property
    def host(self) -> Edges:
        """A view with one edge for each moment."""
        first = 3 * self.graph.row_count
        return self.edges[first : first + self.graph.moments.height]

    def assume(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)

    def scale_work(self, rows: Mask, factors: float | np.ndarray) -> None:
        self.work.length[rows] = self.work.length[rows] * factors
        if self.wire_ns is not None:
            self.wire_ns[rows] = self.wire_ns[rows] * factors

    def add(self, *edges: Edges) -> None:
        self.edges = Edges.concat([self.edges, *edges])
        self.is_reordered = True

    def add_nodes(self, count: int) -> Ints:
        self.node_count += count
        return np.arange(self.node_count - count, self.node_count)

    def remove(self, chosen: Mask | Ints) -> None:
        """An edge of no length from the origin binds nothing."""
        edges = self.edges
        edges.source[chosen], edges.length[chosen], edges.kind[chosen] = NONE, 0, Kind.ORDER

    def leaves(self, rows: Mask) -> Mask:
        """For each edge, whether it leaves the end of one of these rows."""
        count = self.graph.row_count
        is_end = np.zeros(self.node_count + 1, bool)
        is_end[count : 2 * count] = rows
        return is_end[self.edges.source]

    def enters(self, rows: Mask) -> Mask:
        """For each edge, whether it leads to the start of one of these rows."""
        is_start = np.zeros(self.node_count, bool)
        is_start[: self.graph.row_count] = rows
        return is_start[self.edges.target]
