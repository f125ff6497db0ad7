"""What broke a budget: the operations that grew most, or else those that use most of it."""

from collections.abc import Iterable

from msgspec.structs import replace

from overlaptrace.model.comparison import Check, Metric, metric_text
from overlaptrace.regression.checks.wording import pair_text
from overlaptrace.regression.differences.moves import collectives_text
from overlaptrace.regression.differences.traffic import Selection, differ
from overlaptrace.regression.statistics.samples import OperationFigures, OperationKey, SampledRun
from overlaptrace.support.text import shorten

# Overlap is lost where time is exposed.
_FIGURES: dict[Metric, tuple[str, Metric, str]] = {
    "overlap_pct": ("exposed_ns", "exposed_ns", " exposed"),
    "exposed_ns": ("exposed_ns", "exposed_ns", " exposed"),
    "comm_bytes": ("bytes", "comm_bytes", ""),
    "calls": ("calls", "calls", " calls"),
}
_MOST_NAMED = 3
# An operation is named if it has this share of what the first one has.
_NOTABLE_SHARE = 0.25
_NAME_WIDTH = 64


def with_causes(
    base: SampledRun, candidate: SampledRun, selected: Selection, checks: Iterable[Check]
) -> list[Check]:
    """`checks` are the budgets on the `selected` operations."""
    return [
        replace(check, cause=_cause(base, candidate, selected, check))
        if check.outcome == "regression"
        else check
        for check in checks
    ]


def _cause(
    base: SampledRun, candidate: SampledRun, selected: Selection, check: Check
) -> str | None:
    """Such as `all_gather under "fetch" went from 0 ns to 200 µs exposed a step`."""
    figure, metric, unit = _FIGURES[check.metric]
    keys = list(filter(selected, candidate.operations))
    before, after = (
        {key: getattr(side.operations.get(key, OperationFigures()), figure) for key in keys}
        for side in (base, candidate)
    )
    if None in after.values():
        return None
    if None not in before.values() and not base_breaks_it(check):
        grown = {k: after[k] - before[k] for k in keys if differ(after[k], before[k])}
        texts = [
            f"{_name(key)} went from {' to '.join(pair_text(metric, before[key], after[key]))}"
            for key in _largest(grown)
        ]
    else:
        texts = [f"{_name(key)} has {metric_text(metric, after[key])}" for key in _largest(after)]
    return "; ".join(f"{text}{unit} a step" for text in texts) or None


def base_breaks_it(check: Check) -> bool:
    if check.base is None or check.budget is None or not differ(check.base, check.budget):
        return False
    return (check.base < check.budget) == (check.metric == "overlap_pct")


def _largest(amounts: dict[OperationKey, float]) -> list[OperationKey]:
    least = _NOTABLE_SHARE * max([0, *amounts.values()])
    keys = sorted((key for key in amounts if amounts[key] > least), key=lambda key: -amounts[key])
    return keys[:_MOST_NAMED]


def _name(key: OperationKey) -> str:
    under = f' under "{shorten(key.label, _NAME_WIDTH)}"' if key.label else ""
    return collectives_text([key.collective]) + under
