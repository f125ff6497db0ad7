"""Replays a program under many changes. A gain is one replay less another, never a measurement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.costs.profiler import (
    ProfilerCost,
    check_unprofiled_step,
    profiler_cost,
    recorded_unprofiled_step,
)
from overlaptrace.analysis.costs.slowdown import Slowdown, like_kernels, slowdown_of
from overlaptrace.analysis.graph.contention import Contention
from overlaptrace.analysis.graph.derivation import ordered_edges
from overlaptrace.analysis.graph.draft import Change, Draft
from overlaptrace.analysis.graph.edges import Basis, Edges, Kind, Mask
from overlaptrace.analysis.graph.fit import describe_cycle, fit_of, refusal
from overlaptrace.analysis.graph.gains import steady_weights, with_range
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import CycleError
from overlaptrace.analysis.graph.replay import Floats, Replay, Timing
from overlaptrace.model.prediction import Fit
from overlaptrace.model.trace import IS_COMPUTE
from overlaptrace.support.errors import InputError

_SOLVED = 0.003


@dataclass(frozen=True, eq=False)
class Outcome:
    replay: Replay
    gain_ns: int
    """For the typical step. Positive when it gets shorter."""
    gain_range_ns: tuple[int, int]
    is_bound: bool
    assumptions: list[str]
    doubts: dict[str, float]
    """How far each thing that the trace does not show could move the gain."""
    spares_the_profiler: bool = False


class Simulation:
    """A job's graph with its unchanged replay, on which any number of changes can be tried."""

    def __init__(self, graph: Graph, unprofiled_step_ns: int | None = None) -> None:
        self.graph, self._given_ns = graph, unprofiled_step_ns
        self._unchanged: dict[tuple[str, float], Timing] = {}
        self.other_kinds: Sequence[Simulation] = ()
        """For a server, the same for each further kind of step."""

    def with_unprofiled_step(self, step_ns: int) -> "Simulation":
        return self if step_ns == self._given_ns else Simulation(self.graph, step_ns)

    @cached_property
    def measured(self) -> Timing:
        return Timing(self.graph, self.graph.recorded)

    @cached_property
    def replayed(self) -> Replay:
        """The trace with every cost as recorded, the profiler's included."""
        return Replay.of(self.graph, self.graph.edges, self.graph.order, Basis.POOLED)

    @cached_property
    def fit(self) -> Fit:
        return fit_of(self.graph, self.replayed, self.measured)

    @cached_property
    def refusal(self) -> str | None:
        """Why no gain from this graph can be trusted, if so."""
        return refusal(self.graph, self.replayed, self.measured, self.fit)

    @cached_property
    def like_kernels(self) -> pl.DataFrame:
        return like_kernels(self.graph.rows, self.measured.covered())

    @cached_property
    def slowdown(self) -> Slowdown:
        compute_ns = float(self.graph.rows.filter(IS_COMPUTE)["cost_ns"].sum())
        return slowdown_of(self.like_kernels, compute_ns, self.graph.on_cpu)

    @property
    def profiler(self) -> ProfilerCost:
        return self._unprofiled[0]

    @property
    def base(self) -> Replay:
        """The unchanged job, without the profiler if its cost is known."""
        return self._base.replay

    @property
    def base_step_ns(self) -> int:
        return self.profiler.unprofiled_step_ns or self.replayed.step_ns

    def shrinkage(self, unchanged: Timing) -> float:
        """The factor on all parts alike for what the profiler's events do not explain."""
        return min(self.base_step_ns / max(unchanged.step_ns, 1), 1)

    def outcome(self, changes: Sequence[Change]) -> Outcome:
        """Makes the changes together. Raises InputError for one that cannot be made."""
        if not changes:
            return Outcome(self.base, 0, (0, 0), False, [], {})
        draft, after = self._changed(changes)
        weights, error = steady_weights(self.base, after.replay)
        gain, slowdown = self._gain(self.base, after.replay, weights), self.slowdown
        moves = [(name, self._gain(a, b, weights) - gain) for name, a, b in self._extremes(after)]
        if draft.spares_the_profiler and self.profiler.unprofiled_step_ns is None:
            # Its cost is not known, so the estimate takes the middle of the usual costs.
            half = sum(move for name, move in moves if name == "profiler") / 2
            moves = [each for each in moves if each[0] != "profiler"]
            gain, moves = gain + half, [*moves, ("profiler", half), ("profiler", -half)]
        # Less loss moves a gain as far the other way, which spares a replay.
        less = min(slowdown.loss / slowdown.doubt, 1) if slowdown.doubt else 0
        moves += [(name, -less * move) for name, move in moves if name == "slowdown"]
        ranged = with_range(draft, gain, [move for _, move in moves], error, self._limits(draft))
        doubts = {name: abs(move) for name, move in sorted(moves, key=lambda each: abs(each[1]))}
        return Outcome(after.replay, *ranged, draft.assumptions, doubts, draft.spares_the_profiler)

    def rough_gain_ns(self, change: Change) -> float:
        """The gain without its range, which is enough to choose among values."""
        after = self.timing_after([change])
        return self._gain(self.base, after, steady_weights(self.base, after)[0])

    def _gain(self, before: Timing, after: Timing, weights: Floats) -> float:
        saved = float((before.step_durations - after.step_durations) @ weights)
        return self.shrinkage(before) * saved

    def timing_after(self, changes: Sequence[Change]) -> Timing:
        """The times of the `outcome`'s replay, without its range and its edges."""
        replay = self._changed(changes)[1].replay
        return Timing(replay.program, replay.times)

    @cached_property
    def _unprofiled(self) -> tuple[ProfilerCost, Contention]:
        known = self._given_ns or recorded_unprofiled_step(self.graph.source, self.measured.step_ns)
        job = Contention.of(self.replayed, self.slowdown)
        # A faster host changes what overlaps, so the cost may have to be solved for again.
        for _ in range(2):
            cost = profiler_cost(self.graph.moments, job.step_at, known)
            solved = replace(job, event_ns=cost.event_ns, replay=job.again(event_ns=cost.event_ns))
            job = solved.settled()
            if abs(job.replay.step_ns / max(solved.replay.step_ns, 1) - 1) <= _SOLVED:
                break
        if self._given_ns is not None:
            check_unprofiled_step(self._given_ns, job.replay.step_ns, self.replayed.step_ns)
        return cost, job

    @property
    def _base(self) -> Contention:
        return self._unprofiled[1]

    def _changed(self, changes: Sequence[Change]) -> tuple[Draft, Contention]:
        draft = Draft(**vars(self.base.program), graph=self.graph)
        for change in changes:
            change.apply(draft)
        draft.bounds_loss &= len(changes) == 1
        replay = replace(self.base, program=draft)
        if draft.is_reordered:
            try:
                edges, order = ordered_edges(draft, _presumed)
            except CycleError as error:
                raise InputError(describe_cycle(draft, error.edges[error.on_cycles])) from None
            replay = Replay(draft, np.zeros(0, np.int64), edges, order, Basis.POOLED)
        covered = self._base.covered[draft.numbers("row")]
        return draft, replace(self._base, replay=replay, covered=covered).settled()

    def _extremes(self, after: Contention) -> Iterator[tuple[str, Timing, Timing]]:
        """The job before and after, with one thing that the trace does not show at an extreme."""
        readings = [("waits", basis) for basis in (Basis.LOOSE, Basis.TIGHT)]
        costs = set(self.profiler.range_ns) - {self.profiler.event_ns}
        others = [("slowdown", self.slowdown.doubt), *(("profiler", cost) for cost in costs)]
        for name, value in (*readings, *others, ("costs", -1), ("costs", 1)):
            if (name, value) not in self._unchanged:
                replay = _read(self._base, name, value)
                self._unchanged[name, value] = Timing(replay.program, replay.times)
            yield name, self._unchanged[name, value], _read(after, name, value)

    def _limits(self, draft: Draft) -> tuple[float, float]:
        """The least and the most that a change can gain.

        One that only adds time can win a little by luck, in what overlaps or where a step is cut.
        That is nothing to plan by, and nor is the opposite.
        """
        most, old = min(self.base_step_ns, self.replayed.step_ns), self.base.program
        if draft.is_reordered:
            return -np.inf, most
        added = np.append(
            draft.numbers("cost_ns") - old.numbers("cost_ns"),
            draft.moments["gap_ns"] - old.moments["gap_ns"],
        )
        return -np.inf if (added > 1e-3).any() else 0, most if (added < -1e-3).any() else 0

    def __repr__(self) -> str:
        rows, ranks = self.graph.row_count, self.graph.ranks.height
        return f"<Simulation {self.graph.source.name!r}: {rows} rows, {ranks} ranks>"


def _presumed(edges: Edges) -> Iterator[Mask]:
    """The waits that give way to a change, weakest first. One that is known refuses it."""
    yield edges.basis == Basis.TIGHT
    # Rows that waited for SMs or a place in the queue would just have found others.
    yield np.isin(edges.kind, (Kind.SMS, Kind.QUEUE))
    yield edges.basis == Basis.POOLED


def _read(job: Contention, name: str, value: float) -> Replay:
    match name:
        case "waits":
            return job.replay.under(Basis(int(value)))
        case "slowdown":
            return job.again(loss=value)
        case "profiler":
            return job.again(event_ns=value)
    return job.again(side=int(value))
