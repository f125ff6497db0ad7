"""Replays a graph: every node happens as early as its edges allow."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import Basis, Edges, Positions
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import longest_paths
from overlaptrace.model.spans import Ints, Spans
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE


@dataclass(frozen=True, eq=False)
class Replay:
    graph: Graph
    edges: Edges
    """Those of the graph, as the changes left them."""
    basis: Basis
    times: Ints
    """Of each node, on the job's clock."""

    @classmethod
    def of(cls, graph: Graph, edges: Edges, order: Positions, nodes: int, basis: Basis) -> "Replay":
        taken = order[edges.basis[order] <= basis]
        return cls(graph, edges, basis, longest_paths(edges, taken, nodes))

    @classmethod
    def as_recorded(cls, graph: Graph) -> "Replay":
        """The trace itself, measured as a replay is."""
        return cls(graph, graph.edges, Basis.LOOSE, graph.recorded)

    def under(self, basis: Basis, order: Positions) -> "Replay":
        """The replay of another basis: this one, if the edges that differ decide nothing."""
        low, high = sorted((self.basis, basis))
        differing = self.edges[(self.edges.basis > low) & (self.edges.basis <= high)]
        slack = self.times[differing.target] - self.times[differing.source] - differing.length
        if (slack >= 0 if basis > self.basis else slack > 0).all():
            return replace(self, basis=basis)
        return Replay.of(self.graph, self.edges, order, len(self.times) - 1, basis)

    @cached_property
    def step_durations(self) -> Ints:
        """One for each line of `graph.steps`."""
        steps = self.graph.steps
        first, last = (self.times[steps[key].to_numpy()] for key in ("first", "last"))
        return np.asarray(last - first, np.int64)

    @property
    def step_ns(self) -> int:
        """The mean step of one rank."""
        return round(float(self.step_durations.mean())) if self.graph.steps.height else 0

    @cached_property
    def steps(self) -> pl.DataFrame:
        """`launch`, `rank`, `step`, and the replayed `start_ns` and `end_ns`, on its own clock."""
        graph, steps = self.graph, self.graph.steps
        shifts = graph.shifts[steps["owner"].to_numpy()]
        return graph.ranks.select("launch", "rank")[steps["owner"]].with_columns(
            steps["step"],
            start_ns=self.times[steps["first"].to_numpy()] - shifts,
            end_ns=self.times[steps["last"].to_numpy()] - shifts,
        )

    @cached_property
    def rows(self) -> pl.DataFrame:
        """`graph.rows`, with `replayed_start_ns` and `replayed_end_ns` on the rank's clock."""
        count = self.graph.row_count
        shifts = self.graph.shifts[self.graph.owners[:count]]
        return self.graph.rows.with_columns(
            replayed_start_ns=self.times[:count] - shifts,
            replayed_end_ns=self.times[count : 2 * count] - shifts,
        )

    @cached_property
    def overlap_ns(self) -> tuple[int, int]:
        """Hidden and exposed communication in the mean step of one rank."""
        graph, count = self.graph, self.graph.row_count
        starts, ends = self.times[:count], self.times[count : 2 * count]
        stepped = graph.where(pl.col("step").is_not_null())
        is_comm, is_compute = graph.where(IS_COMM) & stepped, graph.where(IS_COMPUTE)
        devices = graph.runs("device")
        hidden = total = 0
        for first, stop in pairwise([0, *np.flatnonzero(np.diff(devices)) + 1, count]):
            comm, compute = (
                Spans.union_of(starts[at], ends[at])
                for at in (first + np.flatnonzero(own[first:stop]) for own in (is_comm, is_compute))
            )
            hidden, total = hidden + (comm & compute).length, total + comm.length
        steps = max(graph.steps.height, 1)
        return hidden // steps, (total - hidden) // steps
