"""Takes the drift between launches out of a pair, and says how much noise is left."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.model.comparison import Drift
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.checks.metrics import Uncertainty, drift_deviations
from overlaptrace.regression.checks.refusals import mismatches
from overlaptrace.regression.differences.parts import typical_parts
from overlaptrace.regression.drift.control import (
    FEWEST_KERNELS,
    DriftFactor,
    DriftFactors,
    Owner,
    factors_from_graphs,
    factors_from_tables,
    work_of,
)
from overlaptrace.regression.drift.retiming import Retiming, by_bounds, by_replay, retimed
from overlaptrace.regression.statistics.samples import SampledRun, launches_of

GraphSource = Callable[[], Simulation | None]
"""Builds a side's graph, if it has traces. That is slow, so it is called only when needed."""

# Of the assumed drift: what no control sees, such as where memory lies.
_UNSEEN_SHARE = 0.05


@dataclass(frozen=True)
class Normalized:
    """Both sides at the speed of the base's machine."""

    base: SampledRun
    candidate: SampledRun
    drift: Drift
    uncertainty: Uncertainty


def without_drift(
    base: SampledRun, candidate: SampledRun, graphs: Sequence[GraphSource], settings: GateSettings
) -> Normalized | None:
    """None if the sides have too little work in common, or are known to differ in their machine."""
    sides = base, candidate
    if not (settings.drift and base.has_budget and candidate.has_budget):
        return None
    if any(mismatches(*sides)) or base.entries.keys() != candidate.entries.keys():
        return None
    if len(base.analysis.kernels) < FEWEST_KERNELS:  # Spares building the graphs.
        return None
    sees_all = _sees_all_ranks(candidate)
    simulations: list[Simulation | None] = [None, None]
    if sees_all and graphs:
        simulations = [_replayable(*pair) for pair in zip(sides, graphs, strict=True)]
    if (drifts := _factors(sides, simulations)) is None:
        return None
    deviations = drift_deviations(base, candidate, settings)
    assumed = settings.drift / 100
    drifts = [_within(each, assumed * deviations) for each in drifts]
    retimings = [
        by_bounds(side, own) if simulation is None else by_replay(side, simulation, own)
        for side, simulation, own in zip(sides, simulations, drifts, strict=True)
    ]
    before, after = (
        _retimed(*each, settings.skip_steps) for each in zip(sides, retimings, drifts, strict=True)
    )
    noise = _noise_ns(before, drifts[1], assumed, deviations)
    waits = after.figures.typical.exposed_ns - before.figures.typical.exposed_ns
    uncertainty = Uncertainty(
        noise_ns=noise,
        unseen_waits_ns=None if sees_all else waits,
        worse_ns=retimings[1].too_long_ns + retimings[0].too_short_ns,
        better_ns=retimings[1].too_short_ns + retimings[0].too_long_ns,
    )
    drift = _report(drifts[1], replayed=simulations[1] is not None, sees_all=sees_all)
    return Normalized(before, after, drift, uncertainty)


def _sees_all_ranks(side: SampledRun) -> bool:
    source, figures = side.analysis.source, side.figures
    if source.emulation or not figures.typical.comm_ns:
        return True
    return len(side.entries) >= (source.world_size or 2)


def _replayable(side: SampledRun, source: GraphSource) -> Simulation | None:
    """The graph of the side's kind of step. One step of a graph cannot serve several GPUs."""
    if any(key.device is not None for key in side.entries) or (first := source()) is None:
        return None
    kind = side.analysis.source.step_kind
    own = (each for each in (first, *first.other_kinds) if each.graph.source.step_kind == kind)
    return next((each for each in own if each.refusal is None), None)


def _factors(
    sides: Sequence[SampledRun], simulations: Sequence[Simulation | None]
) -> list[DriftFactors] | None:
    """Of the base too, whose launches differ from each other. Every rank must have one."""
    if None in simulations:
        drifts = [factors_from_tables(sides[0], side) for side in sides]
    else:
        works = [work_of(each) for each in simulations if each]
        drifts = [factors_from_graphs(works[0], each) for each in works]
    is_whole = all(
        (entry.launch, entry.rank) in own.compute
        for side, own in zip(sides, drifts, strict=True)
        for entries in side.entries.values()
        for entry in entries
    )
    return drifts if is_whole else None


def _within(drifts: DriftFactors, largest: float) -> DriftFactors:
    """What is beyond the assumed drift is no drift, and is left in to be judged."""

    def kept(of: Mapping[Owner, DriftFactor]) -> dict[Owner, DriftFactor]:
        return {
            key: drift if abs(math.log(drift.factor)) <= largest else drift._replace(factor=1.0)
            for key, drift in of.items()
        }

    return replace(
        drifts, compute=kept(drifts.compute), host=kept(drifts.host), link=kept(drifts.link)
    )


def _retimed(
    side: SampledRun, retiming: Retiming, drifts: DriftFactors, skip_steps: int
) -> SampledRun:
    analysis = retimed(side.analysis, retiming, drifts)
    launches = launches_of(analysis, skip_steps)
    return SampledRun(analysis, side.name, launches, side.sampling, measured=side)


def _noise_ns(base: SampledRun, drifts: DriftFactors, assumed: float, deviations: float) -> float:
    """How far unchanged sides may still lie apart. A part with no control drifts as assumed."""
    parts = typical_parts(base.launches)

    def share(of: Mapping[Owner, DriftFactor]) -> float:
        if not of:
            return math.expm1(assumed * deviations)
        # An error is that of a ratio of two launches already.
        return fmean(drift.error for drift in of.values()) * deviations / math.sqrt(2)

    return math.hypot(
        parts["compute"] * share(drifts.compute),
        parts["exposed"] * share(drifts.link),
        parts["idle"] * share(drifts.host),
        sum(parts.values()) * _UNSEEN_SHARE * assumed * deviations,
    )


def _report(drifts: DriftFactors, *, replayed: bool, sees_all: bool) -> Drift:
    def slower_pct(of: Mapping[Owner, DriftFactor]) -> list[float]:
        return [100 * (drift.factor - 1) for drift in of.values()]

    compute, link, host = map(slower_pct, (drifts.compute, drifts.link, drifts.host))
    return Drift(
        kernels=min(drift.names for drift in drifts.compute.values()),
        compute_pct=fmean(compute),
        compute_range_pct=(min(compute), max(compute)),
        link_pct=fmean(link) if link else None,
        host_pct=fmean(host) if host else None,
        method="replay" if replayed else "bounds" if sees_all else "some_ranks",
    )
