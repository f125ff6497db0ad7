"""Limits on the candidate. A budget is a hard line: neither noise nor a faster step excuses it."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from overlaptrace.model.comparison import Check, Metric
from overlaptrace.model.gate_settings import BASE, Budget, GateSettings
from overlaptrace.regression.checks.metrics import check_level, worsening
from overlaptrace.regression.checks.overruns import with_causes
from overlaptrace.regression.differences.order import order_check
from overlaptrace.regression.differences.traffic import (
    Selection,
    bytes_of,
    calls_of,
    differ,
    judge_more_bytes,
    total_calls,
)
from overlaptrace.regression.statistics.samples import OperationKey, SampledRun
from overlaptrace.support.errors import unknown_name
from overlaptrace.support.units import size_bytes, time_ns

_Pair = Sequence[float | None]
_SAVE_AGAIN = "If it is a saved result, save it again."
_HOW_TO_GET: dict[Metric, str] = {
    "comm_bytes": (
        "does not record the size of every message. Record with shapes (record_shapes=True) or "
        f"NCCL's NVTX ranges, or use max_calls. {_SAVE_AGAIN}"
    ),
    "calls": f"does not record its calls. {_SAVE_AGAIN}",
    "order": f"does not record the order of its calls, or has too many orders. {_SAVE_AGAIN}",
    "overlap_pct": "has no communication, and so no overlap. Remove the budget.",
}


def budget_checks(base: SampledRun, candidate: SampledRun, settings: GateSettings) -> list[Check]:
    before, after = base.figures.typical, candidate.figures.typical
    if settings.budgets_only and not settings.has_budgets:
        settings = replace(settings, max_bytes=BASE, max_calls=BASE)

    def limit_checks(
        limits: GateSettings | Budget, whose: str, selected: Selection, *figures: _Pair
    ) -> Iterator[Check]:
        exposed, sizes, calls = figures
        if limits.max_exposed is not None:
            yield _check(f"exposed time{whose}", "exposed_ns", exposed, time_ns(limits.max_exposed))
        if limits.max_bytes == BASE:
            check = _check(f"bytes{whose}", "comm_bytes", sizes, sizes[0])
            if check.outcome == "regression":
                level = check_level(settings, len(candidate.entries))
                check = replace(check, outcome=judge_more_bytes(base, candidate, selected, level))
            yield check
        elif limits.max_bytes is not None:
            yield _check(f"bytes{whose}", "comm_bytes", sizes, size_bytes(limits.max_bytes))
        if limits.max_calls is not None:
            limit = calls[0] if limits.max_calls == BASE else float(limits.max_calls)
            yield _check(f"calls{whose}", "calls", calls, limit)

    checks = []
    if settings.min_overlap is not None:
        values = before.overlap_pct, after.overlap_pct
        checks.append(_check("overlap", "overlap_pct", values, settings.min_overlap))
    checks += limit_checks(
        settings,
        "",
        lambda key: True,
        (before.exposed_ns, after.exposed_ns),
        (before.comm_bytes, after.comm_bytes),
        # A number is a limit on the candidate alone, however the base's calls are counted.
        total_calls(base, candidate)
        if settings.max_calls == BASE
        else total_calls(base) + total_calls(candidate),
    )
    checks = with_causes(base, candidate, lambda key: True, checks)
    if settings.same_order:
        checks.append(order_check(base, candidate))
    for budget in settings.budgets:
        own = limit_checks(
            budget,
            f" of {_subject(budget)}",
            budget.covers,
            (_exposed(base, budget), _exposed(candidate, budget)),
            (bytes_of(base, budget.covers), bytes_of(candidate, budget.covers)),
            (calls_of(base, budget.covers), calls_of(candidate, budget.covers)),
        )
        checks += with_causes(base, candidate, budget.covers, own)
    return checks


def unmatched_budgets(candidate: SampledRun, settings: GateSettings) -> list[str]:
    """A budget on a misspelt label would hold for ever."""
    return [
        f"The budget for {_subject(budget)} matches nothing in {candidate.name}: "
        f"{_mismatch(candidate, budget)} Correct the budget or remove it."
        for budget in settings.budgets
        if _exposed(candidate, budget) is None
    ]


def unchecked_budgets(base: SampledRun, candidate: SampledRun, checks: list[Check]) -> list[str]:
    """Why each budget that was skipped could not be checked."""
    return [
        f'"{check.title}" cannot be checked: '
        f"{(candidate if check.candidate is None else base).name} {_HOW_TO_GET[check.metric]}"
        for check in checks
        if check.name == "budget" and check.outcome == "skipped" and check.metric in _HOW_TO_GET
    ]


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
