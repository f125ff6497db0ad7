"""Limits on the candidate. A budget is a hard line: neither noise nor a faster step excuses it."""

from collections.abc import Iterator

from overlaptrace.model.comparison import Check, Metric
from overlaptrace.model.gate_settings import BASE, Budget, GateSettings, size_bytes, time_ns
from overlaptrace.regression.checks import worsening
from overlaptrace.regression.samples import OperationKey, SampledRun
from overlaptrace.regression.traffic import bytes_of, calls_of, differ, total_calls
from overlaptrace.support.errors import unknown_name

_Pair = tuple[float | None, float | None]


def budget_checks(base: SampledRun, candidate: SampledRun, settings: GateSettings) -> list[Check]:
    before, after = base.figures.typical, candidate.figures.typical
    checks = []
    if settings.min_overlap is not None:
        values = before.overlap_pct, after.overlap_pct
        checks.append(_check("overlap", "overlap_pct", values, settings.min_overlap))
    exposed, sizes = (before.exposed_ns, after.exposed_ns), (before.comm_bytes, after.comm_bytes)
    checks += _limit_checks(settings, "", exposed, sizes, total_calls(base, candidate))
    for budget in settings.budgets:
        checks += _limit_checks(
            budget,
            f" of {_subject(budget)}",
            (_exposed(base, budget), _exposed(candidate, budget)),
            (bytes_of(base, budget.covers), bytes_of(candidate, budget.covers)),
            (calls_of(base, budget.covers), calls_of(candidate, budget.covers)),
        )
    return checks


def _limit_checks(
    limits: GateSettings | Budget, whose: str, exposed: _Pair, sizes: _Pair, calls: _Pair
) -> Iterator[Check]:
    if limits.max_exposed is not None:
        yield _check(f"exposed time{whose}", "exposed_ns", exposed, time_ns(limits.max_exposed))
    if limits.max_bytes is not None:
        limit = sizes[0] if limits.max_bytes == BASE else size_bytes(limits.max_bytes)
        yield _check(f"bytes{whose}", "comm_bytes", sizes, limit)
    if limits.max_calls is not None:
        limit = calls[0] if limits.max_calls == BASE else float(limits.max_calls)
        yield _check(f"calls{whose}", "calls", calls, limit)


def unusable_budgets(candidate: SampledRun, settings: GateSettings) -> list[str]:
    """A budget on a misspelt label, or on sizes that are never recorded, would hold for ever."""
    reasons = [
        f"The budget for {_subject(budget)} matches nothing in {candidate.name}: "
        f"{_mismatch(candidate, budget)} Correct the budget or remove it."
        for budget in settings.budgets
        if _exposed(candidate, budget) is None
    ]
    sizes = [bytes_of(candidate, b.covers) for b in settings.budgets if b.max_bytes is not None]
    if settings.max_bytes is not None:
        sizes.append(candidate.figures.typical.comm_bytes)
    if None in sizes and candidate.has_budget:
        reasons.append(
            f"max_bytes is set, but {candidate.name} does not record the size of every message. "
            "Record with shapes (record_shapes=True) or NCCL's NVTX ranges, or use max_calls."
        )
    return reasons


def _mismatch(candidate: SampledRun, budget: Budget) -> str:
    for field in OperationKey._fields:
        wanted = getattr(budget, field)
        found = {getattr(key, field) for key in candidate.operations} - {None}
        if wanted is not None and wanted not in found:
            return unknown_name(field, wanted, sorted(found))
    return "that collective never runs under that label."


def _subject(budget: Budget) -> str:
    label = None if budget.label is None else f'"{budget.label}"'
    return " under ".join(part for part in (budget.collective, label) if part is not None)


def _exposed(side: SampledRun, budget: Budget) -> float | None:
    matches = [each for key, each in side.operations.items() if budget.covers(key)]
    # What ran only once is no part of the typical step, and would keep any budget.
    return sum(each.exposed_ns or each.mean_exposed_ns for each in matches) if matches else None


def _check(subject: str, metric: Metric, values: _Pair, limit: float | None) -> Check:
    base, candidate = values
    is_known = candidate is not None and limit is not None
    is_over = differ(candidate, limit) and worsening(metric, (candidate or 0) - (limit or 0)) > 0
    return Check(
        name="budget",
        title=f"Budget: {subject}",
        metric=metric,
        outcome="regression" if is_over else "pass" if is_known else "skipped",
        base=base,
        candidate=candidate,
        budget=limit,
    )
