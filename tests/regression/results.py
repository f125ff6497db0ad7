"""Builds analyses from plain numbers, in milliseconds."""

from dataclasses import dataclass

from overlaptrace.analysis.overlap.typical import typical_fields
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import (
    Analysis,
    Operation,
    RankFigures,
    Source,
    StepFigures,
    Summary,
    overlap_pct,
)
from overlaptrace.regression.gate import gate_results

MS = 1_000_000


@dataclass(frozen=True)
class Step:
    exposed: float = 40
    hidden: float = 60
    time: float = 200
    size: int | None = None
    split: dict | None = None
    """Exposed time by (collective, label); by default all of it is one all-reduce."""
    calls: int = 1


def _figures(steps):
    exposed = sum(round(step.exposed * MS) for step in steps)
    hidden = sum(round(step.hidden * MS) for step in steps)
    return {
        "comm_ns": exposed + hidden,
        "compute_ns": hidden + 100 * MS,
        "hidden_ns": hidden,
        "exposed_ns": exposed,
        "overlap_pct": overlap_pct(hidden, exposed + hidden),
    }


def _entry(launch, rank, steps):
    splits = [step.split or {("all_reduce", "grads"): step.exposed} for step in steps]
    operations = []
    for collective, label in dict.fromkeys(key for split in splits for key in split):
        values = [round(split.get((collective, label), 0) * MS) for split in splits]
        operations.append(
            Operation(
                collective=collective, label=label, exposed_ns=sum(values), step_exposed_ns=values
            )
        )
    figures = [
        StepFigures(
            step=number,
            duration_ns=round(step.time * MS),
            host_ns=MS,
            comm_bytes=step.size,
            comm_rows=step.calls if step.exposed or step.hidden else 0,
            **_figures([step]),
        )
        for number, step in enumerate(steps)
    ]
    return RankFigures(
        launch=launch, rank=rank, steps=figures, operations=operations, **_figures(steps)
    )


def analysis(launches, warnings=(), **source):
    """`launches[launch][rank][step]` is a Step."""
    every = [step for launch in launches for steps in launch for step in steps]
    ranks = [
        _entry(number, rank, steps)
        for number, launch in enumerate(launches)
        for rank, steps in enumerate(launch)
    ]
    return Analysis(
        source=Source(**source),
        summary=Summary(**_figures(every), **typical_fields(ranks)),
        ranks=ranks,
        warnings=list(warnings),
    )


def steady(*ranks, launches=5, steps=3, **more):
    """Every step of a rank is the same, in every launch."""
    return analysis([[[step] * steps for step in ranks or [Step()]]] * launches, **more)


def varying(*steps, **more):
    """One rank, and one launch for each of `steps`."""
    return analysis([[[step] * 3] for step in steps], **more)


def overlaps(*values, **more):
    """One launch for each value, with 100 ms of communication."""
    return varying(*(Step(exposed=100 - value, hidden=value) for value in values), **more)


def gate(base, candidate, **settings):
    return gate_results(base, candidate, GateSettings(**settings))


def outcomes(result):
    return {check.name: check.outcome for check in result.checks}
