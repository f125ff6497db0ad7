"""The graph of a whole job."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind, Mask, Positions
from overlaptrace.analysis.graph.ordering import deciding_edges
from overlaptrace.analysis.ranks.matching import Matching
from overlaptrace.model.explanation import KernelCost
from overlaptrace.model.results import Source
from overlaptrace.model.spans import Ints
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.lookup import as_text, positions


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A job's dependency graph. Build it once, and replay it under any number of changes.

    With R rows, row r starts at node r and ends at node R + r, and the host's moment m is node
    2R + m. Edges r, R + r and 2R + r are the row's work, stream and launch edges, and edge 3R + m
    leads to the moment. The frames hold each rank's own times; nodes are on the job's clock.

    To save memory, the text of `rows` and `moments` is categorical. `as_text` undoes that.
    """

    source: Source
    warnings: list[TraceWarning]
    matching: Matching
    ranks: pl.DataFrame
    """`launch`, `rank`, `shift_ns` to the job's clock, `unexplained_ns` and `waits_recorded`.
    The other frames refer to its lines as `owner`."""
    rows: pl.DataFrame
    """The intervals' main columns, with `row`, `lane`, `call`, `collective_id` and `unmatched`."""
    moments: pl.DataFrame
    steps: pl.DataFrame
    ranges: pl.DataFrame
    edges: Edges
    order: Positions
    recorded: Ints
    """When each node happened in the trace."""
    owners: Positions
    """Of each node."""
    kernel_costs: list[KernelCost]

    @cached_property
    def overlap_cost(self) -> float:
        """The time that compute lost beside communication, for each unit of it that it hid."""
        lost, hidden = (
            sum(getattr(each, key) for each in self.kernel_costs)
            for key in ("lost_ns", "hidden_ns")
        )
        return min(max(lost / hidden, 0.0), 1.0) if hidden else 0.0

    @property
    def row_count(self) -> int:
        return self.rows.height

    @property
    def node_count(self) -> int:
        return len(self.owners)

    @cached_property
    def on_cpu(self) -> bool:
        return self.rows["device"].null_count() == self.rows.height

    @cached_property
    def shifts(self) -> Ints:
        return self.ranks["shift_ns"].to_numpy()

    def where(self, condition: pl.Expr) -> Mask:
        """For each row, whether it meets a condition."""
        return self.rows.with_columns(chosen=condition.fill_null(False))["chosen"].to_numpy()

    def runs(self, column: str) -> Positions:
        """For each row, a number that rises wherever its rank or its value in `column` changes."""
        changes = pl.any_horizontal(
            pl.col(key).ne_missing(pl.col(key).shift()) for key in ("owner", column)
        )
        return np.cumsum(self.where(changes), dtype=np.int32) - 1

    def row_of(self, nodes: Ints) -> pl.Series:
        """The row that each node starts or ends, or null."""
        is_row = (nodes != NONE) & (nodes < 2 * self.row_count)
        return pl.Series(np.where(is_row, nodes % max(self.row_count, 1), NONE)).replace(NONE, None)

    def describe(self, edges: Edges) -> pl.DataFrame:
        """`kind`, `source_row` and `basis`, in words."""
        names = ([each.name.lower() for each in own] for own in (Kind, Basis))
        kinds, bases = (pl.Series(own, dtype=pl.Enum(own)) for own in names)
        return pl.DataFrame(
            {
                "kind": kinds.gather(edges.kind),
                "source_row": self.row_of(edges.source),
                "basis": bases.gather(edges.basis),
            }
        )

    @cached_property
    def start_causes(self) -> pl.DataFrame:
        """For each row, the edge that allowed it to start last in the trace as recorded.

        `ready_ns` is when the edge's source happened, on the rank's own clock.
        """
        taken = (self.edges.target < self.row_count) & (self.edges.basis <= Basis.LOOSE)
        edges = self.edges[deciding_edges(self.edges, self.recorded, taken)[: self.row_count]]
        ready = np.where(edges.source == NONE, edges.length, self.recorded[edges.source])
        shifts = self.shifts[self.owners[: self.row_count]]
        return self.describe(edges).with_columns(self.rows["row"], ready_ns=ready - shifts)

    @cached_property
    def waits(self) -> pl.DataFrame:
        """Every `wait` and `sms` edge of every basis: `row` waits for `source_row`."""
        edges = self.edges[np.isin(self.edges.kind, (Kind.WAIT, Kind.SMS))]
        return self.describe(edges).with_columns(row=edges.target)

    @cached_property
    def host_waits(self) -> pl.DataFrame:
        """Where a host waited for `source_row`, whether or not that blocked it.

        The wait lies between `start_ns` and `end_ns`. `name` and `op` are those of the call that
        returned then or, for a wait that left no call (`is_sync` is false), of the next launch.
        """
        edges, first = self.edges, 2 * self.row_count
        into = edges[3 * self.row_count : 3 * self.row_count + self.moments.height]
        at = np.flatnonzero(edges.kind == Kind.SYNC)
        at = at[~self.where(pl.col("inline"))[edges.source[at] % max(self.row_count, 1)]]
        waits, moment = edges[at], edges.target[at] - first
        # A wait that may have blocked leads to a node of its own, just before its moment.
        own_node = waits.target >= first + len(into)
        moment[own_node] = positions(pl.Series(into.source), pl.Series(waits.target[own_node]))
        entries = edges[(edges.kind == Kind.ORDER) & (edges.target >= first + len(into))]
        entries = entries[entries.source != NONE]
        entry = positions(pl.Series(entries.target), pl.Series(waits.target))
        began = np.where(entry == NONE, waits.target, np.append(entries.source, NONE)[entry])
        moments, start = as_text(self.moments[moment]), self.recorded[began]
        return (
            self.ranks.select("launch", "rank")[moments["owner"]]
            .hstack(moments.select("owner", "step", "name", "op", "is_sync", end_ns="time_ns"))
            .hstack(self.describe(waits).drop("kind"))
            .with_columns(
                start_ns=start - self.shifts[self.owners[waits.target]],
                blocked_ns=np.maximum(self.recorded[waits.source] + waits.length - start, 0),
                edge=at,
            )
        )
