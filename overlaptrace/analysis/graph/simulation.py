"""Replays one graph under many changes. A gain is one replay less another, never a measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from overlaptrace.analysis.graph.changes.draft import Change, Draft
from overlaptrace.analysis.graph.edges import Basis, Edges, Kind, Positions
from overlaptrace.analysis.graph.fit import fit_of, refusal
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import CycleError, shortest_cycle, topological_order
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.model.prediction import Fit
from overlaptrace.model.spans import Ints
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import shorten
from overlaptrace.tables.kernel_names import short_name

_ESTIMATE = Basis.POOLED
_NAMED_IN_A_CYCLE = 8


@dataclass(frozen=True, eq=False)
class Outcome:
    replay: Replay
    gain_ns: int
    """For the mean step. Positive when it gets shorter."""
    gain_range_ns: tuple[int, int]
    is_bound: bool
    assumptions: list[str]


class Simulation:
    """A job's dependency graph, built once. Pass it to `predict` to try any number of changes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def measured(self) -> Replay:
        return Replay.as_recorded(self.graph)

    @cached_property
    def replayed(self) -> Replay:
        graph = self.graph
        return Replay.of(graph, graph.edges, graph.order, graph.node_count, _ESTIMATE)

    @cached_property
    def fit(self) -> Fit:
        return fit_of(self.replayed, self.measured)

    @cached_property
    def refusal(self) -> str | None:
        """Why no gain from this graph can be trusted, if so."""
        return refusal(self.replayed, self.measured, self.fit)

    def outcome(self, changes: Sequence[Change]) -> Outcome:
        """Makes the changes together. Raises InputError for one that cannot be made.

        The range spans the optimistic and the pessimistic reading of the waits that were not
        recorded, and allows for kernels that slow down beside newly hidden communication.
        """
        if not changes:
            return Outcome(self.replayed, 0, (0, 0), False, [])
        draft, order = self._changed(changes)
        replay = Replay.of(self.graph, draft.edges, order, draft.node_count, _ESTIMATE)
        gain = self.replayed.step_ns - replay.step_ns
        gains = [gain]
        for basis, unchanged_ns in self._unchanged_ns.items():
            gains.append(unchanged_ns - replay.under(basis, order).step_ns)
        if self.graph.overlap_cost:
            newly_hidden = replay.overlap_ns[0] - self.replayed.overlap_ns[0]
            gains += [each - round(self.graph.overlap_cost * newly_hidden) for each in gains]
        return Outcome(replay, gain, (min(gains), max(gains)), draft.is_bound, draft.assumptions)

    def times_after(self, changes: Sequence[Change]) -> Ints:
        """When each node happens under the changes: the `outcome`'s replay, without its range."""
        draft, order = self._changed(changes)
        return Replay.of(self.graph, draft.edges, order, draft.node_count, _ESTIMATE).times

    @cached_property
    def _unchanged_ns(self) -> dict[Basis, int]:
        """The step under the optimistic and the pessimistic reading of the waits."""
        bases = (Basis.LOOSE, Basis.TIGHT)
        return {basis: self.replayed.under(basis, self.graph.order).step_ns for basis in bases}

    def _changed(self, changes: Sequence[Change]) -> tuple[Draft, Positions]:
        """The changed edges, and their order."""
        draft = Draft(self.graph)
        for change in changes:
            change.apply(draft)
        return draft, self._order(draft) if draft.is_reordered else self.graph.order

    def _order(self, draft: Draft) -> Positions:
        """A wait that is only presumed gives way to a change. One that is known refuses it."""
        while True:
            try:
                return topological_order(draft.edges, draft.node_count)
            except CycleError as error:
                edges, cyclic = draft.edges, error.on_cycles
                # Rows that waited for SMs or a place in the queue would just have found others.
                is_incidental = np.isin(edges.kind, (Kind.SMS, Kind.QUEUE))
                suspects = (edges.basis == Basis.TIGHT, is_incidental, edges.basis == Basis.POOLED)
                weakest = next((each & cyclic for each in suspects if (each & cyclic).any()), None)
                if weakest is None:
                    raise InputError(
                        self._describe_cycle(edges[cyclic], draft.node_count)
                    ) from None
                draft.remove(weakest)
                draft.edges.basis[weakest] = Basis.RECORDED

    def _describe_cycle(self, edges: Edges, nodes: int) -> str:
        graph = self.graph
        known = np.append(graph.recorded[:-1], np.zeros(nodes - graph.node_count, np.int64))
        backwards = int((known[edges.source] - known[edges.target]).argmax())
        at = graph.row_of(np.array(shortest_cycle(edges, nodes, backwards))).drop_nulls()
        rows = graph.rows[at.unique(maintain_order=True)]
        several = rows["rank"].n_unique() > 1
        names = [
            f"{shorten(row['label'] or row['collective'] or short_name(row['name']), 50)!r}"
            + (f" ({row['collective']})" if row["label"] and row["collective"] else "")
            + (f" on rank {row['rank']}" if several else "")
            for row in rows.iter_rows(named=True)
        ]
        names = [name for at, name in enumerate(names) if name not in names[max(at - 1, 0) : at]]
        shown = names if len(names) <= _NAMED_IN_A_CYCLE else [*names[:4], "…", *names[-3:]]
        return (
            "that order cannot run, because it makes a cycle in which each must come before the "
            f"next: {' → '.join([*shown, names[0]])}. Move it less far, or move what needs it too."
        )

    def __repr__(self) -> str:
        rows, ranks = self.graph.row_count, self.graph.ranks.height
        return f"<Simulation {self.graph.source.name!r}: {rows} rows, {ranks} ranks>"
