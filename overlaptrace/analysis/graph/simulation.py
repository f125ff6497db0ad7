"""Replays a program under many changes. A gain is one replay less another, never a measurement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.costs.profiler import (
    ProfilerCost,
    check_unprofiled_step,
    own_work_factor,
    profiler_cost,
    recorded_unprofiled_step,
)
from overlaptrace.analysis.costs.slowdown import Slowdown, like_kernels, slowdown_of
from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.contention import Contention
from overlaptrace.analysis.graph.derivation import chains_of
from overlaptrace.analysis.graph.draft import Change, Draft
from overlaptrace.analysis.graph.edges import Basis, Edges, Floats, Kind, Mask
from overlaptrace.analysis.graph.fit import describe_cycle, fit_of, refusal
from overlaptrace.analysis.graph.gains import steady_weights, with_range
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import CycleError
from overlaptrace.analysis.graph.replay import Replay, Timing
from overlaptrace.model.prediction import Fit
from overlaptrace.model.trace import IS_COMPUTE
from overlaptrace.support.arrays import Ints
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


class _Tried(NamedTuple):
    changes: list[Change]
    draft: Draft
    job: Contention


@dataclass(frozen=True, eq=False)
class _Base:
    """The unchanged job, without the profiler if its cost is known."""

    profiler: ProfilerCost
    job: Contention
    step_durations: Ints
    replayed_step_ns: int


class Simulation:
    """A job's graph with its unchanged replay, on which any number of changes can be tried."""

    def __init__(self, graph: Graph, unprofiled_step_ns: int | None = None) -> None:
        self.graph, self._given_ns = graph, unprofiled_step_ns
        self._last_tried: _Tried | None = None
        """A large job has no room for more than one."""
        self.other_kinds: Sequence[Simulation] = ()
        """For a server, the same for each further kind of step."""

    def with_unprofiled_step(self, step_ns: int) -> "Simulation":
        return self if step_ns == self._given_ns else Simulation(self.graph, step_ns)

    @property
    def measured(self) -> Timing:
        return Timing(self.graph, self.graph.recorded)

    @cached_property
    def replayed(self) -> Replay:
        """The trace with every cost as recorded, the profiler's included."""
        return Replay.of(self.graph, self._chains, self.graph.costs)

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
        compute_ns = float(
            self.graph.rows.select(pl.col("cost_ns").filter(IS_COMPUTE).sum()).item()
        )
        return slowdown_of(self.like_kernels, compute_ns, self.graph.on_cpu)

    @property
    def profiler(self) -> ProfilerCost:
        return self._base.profiler

    @property
    def own_work_factor(self) -> float:
        return self._base.job.own_work_factor

    @cached_property
    def base(self) -> Replay:
        """The unchanged job, without the profiler if its cost is known."""
        job = self._base.job
        return Replay.of(job.program, self._chains, job.costs())

    @property
    def replayed_step_ns(self) -> int:
        return self._base.replayed_step_ns

    @property
    def base_step_ns(self) -> int:
        return self.profiler.unprofiled_step_ns or self.replayed_step_ns

    @property
    def shrinkage(self) -> float:
        """The factor on all parts alike for what the profiler's events do not explain."""
        return self._shrinkage(self._base.step_durations)

    def outcome(self, changes: Sequence[Change]) -> Outcome:
        """Makes the changes together. Raises InputError for one that cannot be made."""
        if not changes:
            return Outcome(self.base, 0, (0, 0), False, [], {})
        before, others = self._base.step_durations, self._base_at_extremes
        draft, job, replay = self._changed(changes)
        weights, error = steady_weights(draft.steps, before, replay.step_durations)
        gain, slowdown = self._gain(before, replay.step_durations, weights), self.slowdown
        moves = [
            (name, self._gain(unchanged, changed, weights) - gain)
            for (_, unchanged), (name, changed) in zip(
                others, self._at_extremes(job, replay), strict=True
            )
        ]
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
        return Outcome(replay, *ranged, draft.assumptions, doubts, draft.spares_the_profiler)

    def rough_gain_ns(self, change: Change) -> float:
        """The gain without its range, which is enough to choose among values.

        If the same change of costs is asked for next, that goes on from here.
        """
        draft, job, replay = self._changed([change])
        self._last_tried = None if draft.is_reordered else _Tried([change], draft, job)
        before, after = self._base.step_durations, replay.step_durations
        return self._gain(before, after, steady_weights(draft.steps, before, after)[0])

    def timing_after(self, changes: Sequence[Change]) -> Timing:
        """The times of the `outcome`'s replay, without its range and its edges."""
        *_, replay = self._changed(changes)
        return Timing(replay.program, replay.times)

    def _gain(self, before: Ints, after: Ints, weights: Floats) -> float:
        return self._shrinkage(before) * float((before - after) @ weights)

    def _shrinkage(self, step_durations: Ints) -> float:
        return min(self.base_step_ns / max(self.graph.typical_ns(step_durations), 1), 1)

    @cached_property
    def _chains(self) -> Chains:
        return chains_of(self.graph)

    @cached_property
    def _base(self) -> _Base:
        known = self._given_ns or recorded_unprofiled_step(self.graph.source, self.measured.step_ns)
        slowdown, replayed = self.slowdown, self.replayed
        job = Contention.of(replayed, slowdown)
        replay = replace(replayed, program=job.program)
        # A faster host changes what overlaps, so the cost may have to be solved for again.
        for _ in range(2):
            cost = profiler_cost(self.graph.moments, partial(job.step_ns, replay), known)
            job = replace(job, event_ns=cost.event_ns)
            solved = replay.costing(job.costs())
            job, replay = job.settled(solved)
            if abs(replay.step_ns / max(solved.step_ns, 1) - 1) <= _SOLVED:
                break
        if known and self.graph.source.emulation:  # Its transfers take the link's time regardless.
            factor = own_work_factor(partial(job.step_with_own_work_ns, replay), known)
            job = replace(job, own_work_factor=factor)
            job, replay = job.settled(replay.costing(job.costs()))
        if self._given_ns is not None:
            check_unprofiled_step(self._given_ns, replay.step_ns, replayed.step_ns)
        return _Base(cost, job, replay.step_durations, replayed.step_ns)

    def _forget(self, *names: str) -> None:
        """Makes room for a change's replay. A large job has none for all that could be cached."""
        for name in names:
            vars(self).pop(name, None)

    def _changed(self, changes: Sequence[Change]) -> tuple[Draft, Contention, Replay]:
        base = self._base.job
        self._forget("replayed", "base", "like_kernels")
        tried, self._last_tried = self._last_tried, None
        if tried and tried.changes == list(changes):
            return tried.draft, tried.job, self._replay(tried.draft, tried.job)
        del tried
        draft = Draft(**vars(base.program), graph=self.graph)
        for change in changes:
            change.apply(draft)
        draft.bounds_loss &= len(changes) == 1
        job = replace(base, program=draft, covered=base.covered[draft.numbers("row")])
        return draft, *job.settled(self._replay(draft, job))

    def _replay(self, draft: Draft, job: Contention) -> Replay:
        if not draft.is_reordered:
            return Replay.of(draft, self._chains, job.costs())
        self._forget("_chains")
        try:
            return Replay.of(draft, chains_of(draft, _presumed), job.costs())
        except CycleError as error:
            raise InputError(describe_cycle(draft, error.edges)) from None

    @cached_property
    def _base_at_extremes(self) -> list[tuple[str, Ints]]:
        return list(self._at_extremes(self._base.job, self.base))

    def _at_extremes(self, job: Contention, replay: Replay) -> Iterator[tuple[str, Ints]]:
        """The steps' durations, with one thing that the trace does not show at an extreme."""
        for basis in (Basis.LOOSE, Basis.TIGHT):
            yield "waits", replay.under(basis).step_durations
        yield "slowdown", replay.costing(job.costs(loss=self.slowdown.doubt)).step_durations
        for cost in sorted(set(self.profiler.range_ns) - {self.profiler.event_ns}):
            yield "profiler", replay.costing(job.costs(event_ns=cost)).step_durations
        for side in (-1, 1):
            yield "costs", replay.costing(job.costs(side=side)).step_durations

    def _limits(self, draft: Draft) -> tuple[float, float]:
        """The least and the most that a change can gain.

        One that only adds time can win a little by luck, in what overlaps or where a step is cut.
        That is nothing to plan by, and nor is the opposite.
        """
        most, old = min(self.base_step_ns, self.replayed_step_ns), self._base.job.program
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
