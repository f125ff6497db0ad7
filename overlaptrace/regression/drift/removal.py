"""Takes the drift between launches out of a pair, and says how much noise is left."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.model.comparison import Drift
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.checks.metrics import Leeway, drift_deviations
from overlaptrace.regression.checks.refusals import mismatches
from overlaptrace.regression.differences.parts import typical_parts
from overlaptrace.regression.drift.control import (
    FEWEST_KERNELS,
    Owner,
    Pace,
    Paces,
    paces_from_graphs,
    paces_from_tables,
    work_of,
)
from overlaptrace.regression.drift.retiming import Retiming, by_bounds, by_replay, retimed
from overlaptrace.regression.statistics.samples import SampledRun, launches_of

GraphSource = Callable[[], Simulation | None]
"""Builds a side's graph, if it has traces. That is slow, so it is called only when needed."""

# Of the assumed drift: what no control sees, such as where memory lies.
_UNSEEN_SHARE = 0.05


@dataclass(frozen=True)
class Levelled:
    """Both sides at the speed of the base's machine."""

    base: SampledRun
    candidate: SampledRun
    drift: Drift
    leeway: Leeway


def without_drift(
    base: SampledRun, candidate: SampledRun, graphs: Sequence[GraphSource], settings: GateSettings
) -> Levelled | None:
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
    if (paces := _paces(sides, simulations)) is None:
        return None
    deviations = drift_deviations(base, candidate, settings)
    assumed = settings.drift / 100
    paces = [_within(each, assumed * deviations) for each in paces]
    retimings = [
        by_bounds(side, own) if simulation is None else by_replay(side, simulation, own)
        for side, simulation, own in zip(sides, simulations, paces, strict=True)
    ]
    before, after = (
        _retimed(*each, settings.skip_steps) for each in zip(sides, retimings, paces, strict=True)
    )
    noise = _noise_ns(before, paces[1], assumed, deviations)
    waits = after.figures.typical.exposed_ns - before.figures.typical.exposed_ns
    leeway = Leeway(
        noise_ns=noise,
        unseen_waits_ns=None if sees_all else waits,
        worse_ns=retimings[1].too_long_ns + retimings[0].too_short_ns,
        better_ns=retimings[1].too_short_ns + retimings[0].too_long_ns,
    )
    drift = _report(paces[1], replayed=simulations[1] is not None, sees_all=sees_all)
    return Levelled(before, after, drift, leeway)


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


def _paces(
    sides: Sequence[SampledRun], simulations: Sequence[Simulation | None]
) -> list[Paces] | None:
    """Of the base too, whose launches differ from each other. Every rank must have one."""
    if None in simulations:
        paces = [paces_from_tables(sides[0], side) for side in sides]
    else:
        works = [work_of(each) for each in simulations if each]
        paces = [paces_from_graphs(works[0], each) for each in works]
    is_whole = all(
        (entry.launch, entry.rank) in own.compute
        for side, own in zip(sides, paces, strict=True)
        for entries in side.entries.values()
        for entry in entries
    )
    return paces if is_whole else None


def _within(paces: Paces, largest: float) -> Paces:
    """What is beyond the assumed drift is no drift, and is left in to be judged."""

    def kept(of: Mapping[Owner, Pace]) -> dict[Owner, Pace]:
        return {
            key: pace if abs(math.log(pace.factor)) <= largest else pace._replace(factor=1.0)
            for key, pace in of.items()
        }

    return replace(paces, compute=kept(paces.compute), host=kept(paces.host), link=kept(paces.link))


def _retimed(side: SampledRun, retiming: Retiming, paces: Paces, skip_steps: int) -> SampledRun:
    analysis = retimed(side.analysis, retiming, paces)
    launches = launches_of(analysis, skip_steps)
    return SampledRun(analysis, side.name, launches, side.sampling, measured=side)


def _noise_ns(base: SampledRun, paces: Paces, assumed: float, deviations: float) -> float:
    """How far unchanged sides may still lie apart. A part with no control drifts as assumed."""
    parts = typical_parts(base.launches)

    def share(of: Mapping[Owner, Pace]) -> float:
        if not of:
            return math.expm1(assumed * deviations)
        # An error is that of a ratio of two launches already.
        return fmean(pace.error for pace in of.values()) * deviations / math.sqrt(2)

    return math.hypot(
        parts["compute"] * share(paces.compute),
        parts["exposed"] * share(paces.link),
        parts["idle"] * share(paces.host),
        sum(parts.values()) * _UNSEEN_SHARE * assumed * deviations,
    )


def _report(paces: Paces, *, replayed: bool, sees_all: bool) -> Drift:
    def slower_pct(of: Mapping[Owner, Pace]) -> list[float]:
        return [100 * (pace.factor - 1) for pace in of.values()]

    compute, link, host = map(slower_pct, (paces.compute, paces.link, paces.host))
    return Drift(
        kernels=min(pace.names for pace in paces.compute.values()),
        compute_pct=fmean(compute),
        compute_range_pct=(min(compute), max(compute)),
        link_pct=fmean(link) if link else None,
        host_pct=fmean(host) if host else None,
        method="replay" if replayed else "bounds" if sees_all else "some_ranks",
    )
