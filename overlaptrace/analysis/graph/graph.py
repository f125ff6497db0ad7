"""A job's program as it was recorded."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.derivation import edges_of
from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind
from overlaptrace.analysis.graph.ordering import deciding_edges
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.ranks.matching import Matching
from overlaptrace.model.results import Source
from overlaptrace.model.spans import Ints
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.lookup import take


@dataclass(eq=False, repr=False)
class Graph(Program):
    """Nothing edits it: a change works on a `Draft`."""

    source: Source
    warnings: list[TraceWarning]
    matching: Matching
    meetings: Ints
    """When each node from `first_bound` on happened, which no row and no moment says."""

    @property
    def edges(self) -> Edges:
        return edges_of(self)

    @property
    def recorded(self) -> Ints:
        """When each node happened in the trace, on the job's clock."""
        return np.append(recorded_times(self), self.meetings)

    @cached_property
    def start_causes(self) -> pl.DataFrame:
        """For each row, the `kind` and `source_row` of what let it start last in the trace."""
        edges = self.edges
        edges = edges[(edges.target < self.row_count) & (edges.basis <= Basis.LOOSE)]
        decided = deciding_edges(edges, self.recorded, np.ones(len(edges), bool))[: self.row_count]
        names = [each.name.lower() for each in Kind]
        kinds = pl.DataFrame({"kind": pl.Series(names, dtype=pl.Enum(names))})
        kind = np.append(edges.kind, Kind.ORIGIN)[decided].astype(np.int64)
        sources = self.row_of(np.append(edges.source, NONE)[decided]).cast(pl.Int32)
        return take(kinds, kind).with_columns(self.rows["row"], source_row=sources)


def recorded_times(program: Program) -> Ints:
    """Of the rows' starts, the rows' ends and the moments."""
    timed = [(program.rows, "start_ns"), (program.rows, "done_ns"), (program.moments, "time_ns")]
    shifts = program.shifts
    return np.concatenate([own[key].to_numpy() + shifts[own["owner"]] for own, key in timed])
