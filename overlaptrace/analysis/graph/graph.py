"""A job's program as it was recorded, with its edges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind, Positions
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
    edges: Edges
    order: Positions
    recorded: Ints
    """When each node happened in the trace, on the job's clock."""

    @cached_property
    def start_causes(self) -> pl.DataFrame:
        """For each row, the `kind` and `source_row` of what let it start last in the trace."""
        taken = (self.edges.target < self.row_count) & (self.edges.basis <= Basis.LOOSE)
        decided = deciding_edges(self.edges, self.recorded, taken)[: self.row_count]
        names = [each.name.lower() for each in Kind]
        kinds = pl.DataFrame({"kind": pl.Series(names, dtype=pl.Enum(names))})
        kind = np.where(decided == NONE, Kind.ORIGIN, self.edges.kind[decided]).astype(np.int64)
        sources = self.row_of(np.where(decided == NONE, NONE, self.edges.source[decided]))
        return take(kinds, kind).with_columns(self.rows["row"], source_row=sources)
