"""A side's figures as they would have been on the base's machine."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from overlaptrace.analysis.graph.contention import Contention
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.graph.replay import Replay, Timing
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.model.results import Analysis, RankFigures, StepFigures
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.regression.drift.control import (
    LONG_GAP_NS,
    DriftFactor,
    DriftFactors,
    Owner,
    compute_times,
)
from overlaptrace.regression.statistics.samples import OperationKey, SampledRun


@dataclass
class StepShift:
    """What to add to the figures of one step of one rank."""

    step_ns: float = 0
    comm_ns: float = 0
    exposed_ns: float = 0
    operations: dict[OperationKey, float] = field(default_factory=dict)
    """Each one's part of `exposed_ns`, where that is known."""


class Retiming(NamedTuple):
    shifts: Mapping[Owner, Mapping[int, StepShift]]
    """By the step's number."""
    too_long_ns: float
    """By how much a shifted step, or its exposed time, may still be too long; or too short."""
    too_short_ns: float


# Of the compute time that was taken out. The replay infers waits, and some of them wrongly.
_REPLAY_ERROR = 0.1


def by_replay(side: SampledRun, simulation: Simulation, drifts: DriftFactors) -> Retiming:
    """A shift is one replay less another, so what the replay gets wrong in both cancels."""
    graph, before = simulation.graph, simulation.replayed
    owners: list[Owner] = graph.ranks.select("launch", "rank").rows()

    def factors(of: Mapping[Owner, DriftFactor], table: pl.DataFrame) -> np.ndarray:
        by_owner = [of[key].factor if key in of else 1.0 for key in owners]
        return np.take(by_owner, table["owner"].to_numpy())

    slower = np.select(
        [graph.where(IS_COMPUTE), graph.where(IS_COMM)],
        [factors(drifts.compute, graph.rows), factors(drifts.link, graph.rows)],
        1,
    )
    host = factors(drifts.host, graph.moments)
    # Long gaps follow the host's drift only as far as they were seen to.
    seen = np.take([drifts.long_gaps.get(key, 1.0) for key in owners], graph.moments["owner"])
    seen = seen.clip(np.minimum(host, 1), np.maximum(host, 1))
    host = np.where(graph.moments["gap_ns"] > LONG_GAP_NS, seen, host)
    host = np.where(graph.moments["before"] == NONE, 1, host)  # That gap says when a rank began.
    # A rank that waits less in a collective also has its kernels slowed less by it.
    job = Contention.of(before, simulation.slowdown)
    program = job.program
    program.rows = program.rows.with_columns(pl.col("cost_ns") / slower)
    program.moments = program.moments.with_columns(pl.col("gap_ns") / host)
    _, after = job.settled(Replay.of(program, before.chains, job.costs()))
    shifts = {key: defaultdict[int, StepShift](StepShift) for key in owners}
    steps = graph.steps.select("owner", "step", ns=after.step_durations - before.step_durations)
    for owner, step, change in steps.iter_rows():
        shifts[owners[owner]][step].step_ns = change
    for owner, step, collective, label, comm, exposed in _moved(before, after).iter_rows():
        shift = shifts[owners[owner]][step]
        shift.comm_ns += comm
        shift.exposed_ns += exposed
        shift.operations[OperationKey(collective, label)] = exposed
    error = _REPLAY_ERROR * max(map(abs, _excess(side, drifts).values()))
    return Retiming(shifts, error, error)


def _moved(before: Timing, after: Timing) -> pl.DataFrame:
    """The change in communication time and in exposed time, by rank, step and operation."""
    comm, exposed = np.subtract(after.comm_by_row(), before.comm_by_row())
    keys = "owner", "step", "collective", "label"
    return (
        before.program.rows.with_columns(comm=comm, exposed=exposed)
        .filter(IS_COMM, pl.col("step").is_not_null())
        .group_by(keys, maintain_order=True)
        .agg(pl.sum("comm", "exposed"))
    )


def by_bounds(side: SampledRun, drifts: DriftFactors) -> Retiming:
    """Without a graph, the step is taken to follow the rank with most compute, as others wait.

    It may follow another rank, or not follow compute at all. That gives the bounds.
    """
    times, excess = compute_times(side), _excess(side, drifts)
    follows = {}
    for launch in side.launches:
        own = [key for key in times if key[0] == launch.steps.launch]
        gained = max(times[key] for key in own) - max(times[key] - excess[key] for key in own)
        follows[launch.steps.launch] = gained
    shifts = {}
    for entry in side.analysis.ranks:
        key = entry.launch, entry.rank
        if key in excess:
            waits = (excess[key] - follows[entry.launch]) * bool(entry.comm_ns)
            shift = StepShift(-follows[entry.launch], waits, waits)
            shifts[key] = {step.step: shift for step in entry.steps}
    taken = fmean(follows.values())
    return Retiming(shifts, max(0, *excess.values()) - taken, taken - min(0, *excess.values()))


def _excess(side: SampledRun, drifts: DriftFactors) -> dict[Owner, float]:
    """The compute time of a step that each rank owes to its drift."""
    return {
        key: time * (1 - 1 / drifts.compute[key].factor)
        for key, time in compute_times(side).items()
    }


def retimed(analysis: Analysis, retiming: Retiming, drifts: DriftFactors) -> Analysis:
    """Only what a verdict reads is changed: the steps, their operations, and the kernels."""
    factor = fmean(drift.factor for drift in drifts.compute.values())
    kernels = [
        replace(
            each,
            time_ns=round(each.time_ns / factor),
            step_time_ns=[[round(time / factor) for time in own] for own in each.step_time_ns],
        )
        for each in analysis.kernels
    ]
    ranks = [
        _retimed_rank(entry, retiming.shifts[key], drifts.compute[key].factor)
        if (key := (entry.launch, entry.rank)) in drifts.compute
        else entry
        for entry in analysis.ranks
    ]
    return replace(analysis, ranks=ranks, kernels=kernels)


def _retimed_rank(
    entry: RankFigures, by_step: Mapping[int, StepShift], factor: float
) -> RankFigures:
    shifts = [by_step.get(step.step, StepShift()) for step in entry.steps]
    operations = []
    for each in entry.operations:
        key = OperationKey(each.collective, each.label)
        pairs = zip(each.step_exposed_ns, shifts, strict=True)
        times = [_shifted(time, shift.operations.get(key, 0)) for time, shift in pairs]
        operations.append(replace(each, step_exposed_ns=times))
    steps = [_retimed_step(*pair, factor) for pair in zip(entry.steps, shifts, strict=True)]
    return replace(entry, steps=steps, operations=operations)


def _retimed_step(step: StepFigures, shift: StepShift, factor: float) -> StepFigures:
    exposed = _shifted(step.exposed_ns, shift.exposed_ns) if step.comm_ns else 0
    comm = max(_shifted(step.comm_ns, shift.comm_ns), exposed, 1) if step.comm_ns else 0
    budget = step.budget and replace(
        step.budget,
        step_ns=_shifted(step.budget.step_ns, shift.step_ns),
        compute_ns=round(step.budget.compute_ns / factor),
        exposed_ns=_shifted(step.budget.exposed_ns, exposed - step.exposed_ns),
    )
    return replace(
        step,
        duration_ns=_shifted(step.duration_ns, shift.step_ns),
        comm_ns=comm,
        exposed_ns=exposed,
        hidden_ns=comm - exposed,
        budget=budget,
    )


def _shifted(time: int, shift: float) -> int:
    return max(round(time + shift), 0)
