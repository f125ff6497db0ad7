"""A job's program as it was recorded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.derivation import edge_parts
from overlaptrace.analysis.graph.edges import Basis, Kind
from overlaptrace.analysis.graph.ordering import deciding_edges
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.ranks.matching import Matching
from overlaptrace.model.results import Source
from overlaptrace.model.trace import IS_COMM
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.arrays import Ints


@dataclass(eq=False, repr=False)
class Graph(Program):
    """Nothing edits it: a change works on a `Draft`."""

    source: Source
    warnings: list[TraceWarning]
    matching: Matching
    meetings: Ints
    """When each node from `first_bound` on happened, which no row and no moment says."""

    @property
    def recorded(self) -> Ints:
        """When each node happened in the trace, on the job's clock."""
        return np.append(recorded_times(self), self.meetings)

    @cached_property
    def start_causes(self) -> pl.DataFrame:
        """For each row, the `kind` and `source_row` of what let it start last in the trace."""
        count = self.row_count
        into_starts = (own[own.target < count] for own in edge_parts(self))
        sources, kinds = deciding_edges(into_starts, self.recorded, Basis.LOOSE)
        names = [each.name.lower() for each in Kind]
        return self.rows.select(
            "row",
            kind=pl.Series(names, dtype=pl.Enum(names)).gather(kinds[:count]),
            source_row=self.row_of(sources[:count]).cast(pl.Int32),
        )

    def first_rows(self, call: Sequence[str]) -> pl.DataFrame:
        """The first `row` of each call, with the columns that tell calls apart."""
        rows = self.rows.select(*call, "row").filter(self.where(IS_COMM))
        return rows.group_by(call).agg(pl.col("row").min())


def recorded_times(program: Program) -> Ints:
    """Of the rows' starts, the rows' ends and the moments."""
    timed = [(program.rows, "start_ns"), (program.rows, "done_ns"), (program.moments, "time_ns")]
    shifts = program.shifts
    return np.concatenate([own[key].to_numpy() + shifts[own["owner"]] for own, key in timed])
