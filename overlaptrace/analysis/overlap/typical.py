"""The typical step: the one value of a step that every command shows and the gate judges.

A step lasts from the end of the step before it to its own end. A figure is the mean over ranks,
then the mean over a launch's steps as `sampling` weighs them, then the mean over launches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from overlaptrace.analysis.overlap.sampling import Sampling, WeightedSteps, own_sampling, weigh
from overlaptrace.analysis.overlap.steps import steps_by_launch
from overlaptrace.model.results import RankFigures, TypicalStep

Samples = Sequence[Sequence[float]]
"""For each launch, values whose mean is the launch's figure. No launch is empty."""


def mean_of(samples: Samples) -> float | None:
    """The mean over launches; None for a figure that is unknown."""
    return fmean(map(fmean, samples)) if samples else None


@dataclass(frozen=True)
class Series:
    """The figures of one rank, or of the mean rank. A figure that is unknown has no launches."""

    overlap_pct: Samples
    exposed_ns: Samples
    step_ns: Samples
    comm_ns: Samples
    comm_bytes: Samples


def series_of(launches: Sequence[WeightedSteps]) -> Series:
    comm = [each.samples(each.steps.comm_ns) for each in launches]
    exposed = [each.samples(each.steps.exposed_ns) for each in launches]
    sizes_known = all(
        each.steps.all_have(lambda step: step.comm_bytes is not None or not step.comm_ns)
        for each in launches
    )
    return Series(
        overlap_pct=[_overlaps(*pair) for pair in zip(exposed, comm, strict=True) if any(pair[1])],
        exposed_ns=exposed,
        step_ns=[each.samples(each.step_ns) for each in launches],
        comm_ns=comm,
        comm_bytes=[
            each.samples(each.steps.column(lambda step: step.comm_bytes or 0))
            for each in launches
            if sizes_known
        ],
    )


def _overlaps(exposed: Sequence[float], comm: Sequence[float]) -> list[float]:
    """Values whose mean is the ratio of the sums, and which scatter as that ratio's noise does."""
    whole = fmean(comm)
    share = fmean(exposed) / whole
    overlap = 100 * (whole - fmean(exposed)) / whole
    pairs = zip(exposed, comm, strict=True)
    return [overlap - 100 * (part - share * time) / whole for part, time in pairs]


def typical_step(series: Series, sampling: Sampling) -> TypicalStep:
    return TypicalStep(
        step_ns=mean_of(series.step_ns) or 0.0,
        exposed_ns=mean_of(series.exposed_ns) or 0.0,
        comm_ns=mean_of(series.comm_ns) or 0.0,
        comm_bytes=mean_of(series.comm_bytes),
        overlap_pct=mean_of(series.overlap_pct),
        cycle_steps=sampling.cycle,
    )


def weighted_steps(entries: Sequence[RankFigures]) -> list[WeightedSteps]:
    launches = steps_by_launch(entries)
    return weigh(launches, own_sampling(launches))


def typical_of_ranks(entries: Sequence[RankFigures]) -> TypicalStep:
    launches = weighted_steps(entries)
    return typical_step(series_of(launches), launches[0].sampling)


def typical_fields(entries: Sequence[RankFigures]) -> dict[str, Any]:
    """The fields of a `Summary` for one step: `typical`, and its values in the `step_*` keys."""
    typical, steps = typical_of_ranks(entries), [step for each in entries for step in each.steps]
    # Where all communication lies outside the steps, a zero would read as good news.
    is_known = any(step.comm_ns for step in steps) or not any(each.comm_ns for each in entries)
    has_sizes = is_known and all(step.comm_bytes is not None for step in steps)
    return {
        "typical": typical,
        "step_time_ns": round(typical.step_ns),
        "step_exposed_ns": round(typical.exposed_ns) if is_known else None,
        "step_comm_ns": round(typical.comm_ns) if is_known else None,
        "step_comm_bytes": round(typical.comm_bytes or 0) if has_sizes else None,
    }
