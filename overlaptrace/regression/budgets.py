"""Absolute limits on the candidate. A budget is a hard line: noise is no excuse."""

from statistics import fmean, median

from overlaptrace.model.comparison import Check, Metric
from overlaptrace.model.gate_settings import Budget, GateSettings, time_ns
from overlaptrace.regression.checks import worsening
from overlaptrace.regression.inference import typical
from overlaptrace.regression.samples import Measured, OperationKey
from overlaptrace.support.errors import unknown_name


def budget_checks(base: Measured, candidate: Measured, settings: GateSettings) -> list[Check]:
    checks = []
    if settings.min_overlap is not None:
        values = base.side.overlap_pct, candidate.side.overlap_pct
        checks.append(_check("overlap", "overlap_pct", *values, settings.min_overlap))
    if settings.max_exposed is not None:
        values = base.side.exposed_ns, candidate.side.exposed_ns
        checks.append(_check("exposed time", "exposed_ns", *values, time_ns(settings.max_exposed)))
    for budget in settings.budgets:
        values = _exposed(base, budget), _exposed(candidate, budget)
        subject = f"exposed time of {_subject(budget)}"
        checks.append(_check(subject, "exposed_ns", *values, time_ns(budget.max_exposed)))
    return checks


def unmatched_budgets(candidate: Measured, settings: GateSettings) -> list[str]:
    """A budget on a misspelt or renamed label would otherwise hold for ever."""
    return [
        f"The budget for {_subject(budget)} matches nothing in {candidate.name}: "
        f"{_mismatch(candidate, budget)} Correct the budget or remove it."
        for budget in settings.budgets
        if _exposed(candidate, budget) is None
    ]


def _mismatch(candidate: Measured, budget: Budget) -> str:
    for field in OperationKey._fields:
        wanted = getattr(budget, field)
        found = {getattr(key, field) for key in candidate.operations} - {None}
        if wanted is not None and wanted not in found:
            return unknown_name(field, wanted, sorted(found))
    return "that collective never runs under that label."


def _subject(budget: Budget) -> str:
    label = None if budget.label is None else f'"{budget.label}"'
    return " under ".join(part for part in (budget.collective, label) if part is not None)


def _exposed(side: Measured, budget: Budget) -> float | None:
    matches = [
        samples
        for key, samples in side.operations.items()
        if budget.collective in (None, key.collective) and budget.label in (None, key.label)
    ]
    launches = [list(map(sum, zip(*launch, strict=True))) for launch in zip(*matches, strict=True)]
    # The median of something that runs in few steps is 0, which would keep any budget.
    return typical([steps if median(steps) else [fmean(steps)] for steps in launches])


def _check(
    subject: str, metric: Metric, base: float | None, candidate: float | None, limit: float
) -> Check:
    over = candidate is not None and worsening(metric, candidate - limit) > 0
    return Check(
        name="budget",
        title=f"Budget: {subject}",
        metric=metric,
        outcome="skipped" if candidate is None else "regression" if over else "pass",
        base=base,
        candidate=candidate,
        budget=limit,
    )
