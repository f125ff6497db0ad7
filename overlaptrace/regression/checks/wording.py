"""The sentences that go with a verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence

from overlaptrace.analysis.overlap.sampling import stall_text
from overlaptrace.model.comparison import Check, Metric, PartChange, Verdict, metric_text
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import BETWEEN_STEPS, NO_RANGE, PART_NAMES
from overlaptrace.regression.checks.metrics import check_level, excess, is_excused
from overlaptrace.regression.differences.order import order_text
from overlaptrace.regression.differences.traffic import bytes_change, differ, share_removed
from overlaptrace.regression.statistics.samples import SampledRun
from overlaptrace.support.text import duration, percent, shorten

_PLACES = {BETWEEN_STEPS: "between the steps' ranges", NO_RANGE: "outside any named range"}
_NOTABLE_SHARE = 0.1
_NAME_WIDTH = 64


def pair_text(metric: Metric, first: float | None, second: float | None) -> tuple[str, str]:
    """Two values, with all their digits where two sizes would otherwise read the same."""
    texts = metric_text(metric, first), metric_text(metric, second)
    if metric == "comm_bytes" and texts[0] == texts[1] and differ(first, second):
        return f"{metric_text('calls', first)} B", f"{metric_text('calls', second)} B"
    return texts


def message(
    base: SampledRun,
    candidate: SampledRun,
    verdict: Verdict,
    checks: Sequence[Check],
    parts: Sequence[PartChange],
    doubts: Sequence[str],
) -> str:
    deciding = [check for check in checks if check.outcome == verdict]
    if verdict == "pass":
        limits = [
            f"{_amount(check, check.detectable)} of {check.title.lower()}"
            for check in deciding
            if check.detectable is not None and check.name != "worst_rank"
        ]
        if not limits:
            return "Every budget holds."
        return f"No regression. The smallest changes it could have detected: {', '.join(limits)}."
    if verdict == "inconclusive" and doubts:
        return " ".join(doubts)
    overall = {check.metric for check in deciding if check.name in ("overlap", "exposed")}
    changes = " ".join(
        f"{order_text(base, candidate)}."
        if check.metric == "order"
        else f"{_worse(check)}{_growth(parts) if check.name == 'step_time' else ''}."
        for check in deciding
        if check.name != "worst_rank" or check.metric not in overall
    )
    if any(abs(check.drift or 0) > (check.tolerance or 0) / 10 for check in deciding):
        changes = f"With the machines' drift taken out: {changes}"
    if verdict == "regression":
        return changes
    if not (needed := max(check.launches_needed or 0 for check in deciding)):
        return f"{changes} Sizes vary as much from step to step, so record more steps."
    noise = "drift between launches" if any(c.drift_allowance for c in deciding) else "noise"
    return (
        f"{changes} That is beyond tolerance, but {noise} could explain it. "
        f"About {needed:,} launches a side should settle it."
    )


def _growth(parts: Sequence[PartChange]) -> str:
    """The part that grew most, and any that grew on one rank."""
    if not parts:
        return ""
    largest = max(parts, key=lambda part: part.change_ns)
    named = [part for part in parts if part is largest or part.rank is not None]
    named.sort(key=lambda part: part.rank is None)
    return ": " + "; ".join(map(_part_growth, named))


def _part_growth(part: PartChange) -> str:
    amount = duration(part.change_ns)
    if part.rank is not None:
        amount = f"{duration(part.rank_change_ns)} on rank {part.rank}"
    where = _PLACES.get(part.name or "") or f"in {shorten(part.name or '', _NAME_WIDTH)}"
    most = f", most of all {where}" if part.name else ""
    return f"{PART_NAMES[part.part]} grew by {amount}{most}"


def _amount(check: Check, amount: float) -> str:
    if check.metric == "overlap_pct":
        return f"{amount:.1f} points"
    share = f" ({percent(100 * amount / check.base, decimals=1)})" if check.base else ""
    return duration(amount) + share


def _worse(check: Check) -> str:
    is_overlap = check.metric == "overlap_pct"
    if check.budget is not None:
        value, limit = pair_text(check.metric, check.candidate, check.budget)
        return f"{check.title} is {value}, {'below' if is_overlap else 'above'} {limit}"
    amount = _amount(check, abs(check.change or 0))
    return f"{check.title} {'fell' if is_overlap else 'rose'} by {amount}"


def notes(
    base: SampledRun,
    candidate: SampledRun,
    checks: Sequence[Check],
    settings: GateSettings,
    *,
    excused: bool,
) -> Iterator[str]:
    """Says where one figure alone would mislead. `excused` is for a faster step that decided."""
    if excused:
        yield _faster_step(checks)
    yield from _traffic(base, candidate)
    yield from _routed_bytes(checks)
    if settings.budgets_only:
        return
    if checks[1].outcome == "skipped":
        yield "Neither side communicates in its steps, so only step time is judged."
    yield from _trade_offs(base, candidate, checks, settings, excused=excused)
    yield from _collectives_gone(base, candidate)
    yield from _without_profiler(base, candidate)
    for side in (base, candidate):
        if text := stall_text(side.launches):
            yield f"{side.name}: {text}"


def _faster_step(checks: Sequence[Check]) -> str:
    overlap, exposed, step_time = checks[:3]
    text = f"The step is {_amount(step_time, -(step_time.change or 0))} shorter, so "
    if is_excused(exposed):
        text += "the rise in exposed time passes"
    elif is_excused(overlap):
        text += "the lower overlap passes"
    else:
        text += "one rank's worse figures pass"
    gain = f"could gain up to {duration(exposed.candidate)} a step"
    if (rise := exposed.change or 0) > 0:
        gain += f", which is {duration(rise)} more than before"
    return f"{text}. Hiding or shortening the exposed communication {gain}."


def _traffic(base: SampledRun, candidate: SampledRun) -> Iterator[str]:
    """The change in all bytes. `GateResult.traffic` has it by collective."""
    sizes = base.figures.typical.comm_bytes, candidate.figures.typical.comm_bytes
    texts = " to ".join(pair_text("comm_bytes", *sizes))
    if sent := bytes_change(base.overall, candidate.overall):
        yield (
            f"It moves {percent(100 * abs(sent), decimals=0)} {'fewer' if sent < 0 else 'more'} "
            f"bytes ({texts} a step)"
            + (": that traffic was removed, not overlapped." if sent < 0 else ".")
        )


def _routed_bytes(checks: Sequence[Check]) -> Iterator[str]:
    for check in checks:
        is_over = differ(check.candidate, check.budget) and (check.candidate or 0) > (
            check.budget or 0
        )
        if is_over and (check.metric, check.outcome) == ("comm_bytes", "pass"):
            yield f"{_worse(check)}. That passes, since its sizes vary as much from step to step."


def _trade_offs(
    base: SampledRun,
    candidate: SampledRun,
    checks: Sequence[Check],
    settings: GateSettings,
    *,
    excused: bool,
) -> Iterator[str]:
    overlap, exposed, step_time = checks[:3]
    before, after = base.figures.typical, candidate.figures.typical
    times = f"{duration(before.comm_ns)} to {duration(after.comm_ns)} a step"
    if (
        exposed.improved
        and not bytes_change(base.overall, candidate.overall)
        and not overlap.improved
        and share_removed(base.overall, candidate.overall, check_level(settings, len(base.entries)))
    ):
        yield f"Less is exposed because communication got shorter ({times}), not better overlapped."
    if is_excused(overlap) and not excused:
        yield (
            f"Overlap is lower because hidden communication was removed ({times} in all). "
            "Exposed time stayed within its tolerance, so this passes."
        )
    elif overlap.outcome == "pass" and exposed.outcome == "regression":
        yield f"The overlap ratio held, but communication went from {times}, so more is exposed."
    elif overlap.outcome == "regression" and (exposed.change or 0) <= 0:
        yield (
            "Exposed time did not rise, but the data do not show that enough traffic was removed "
            "to explain the lower overlap. If it was, more launches will show that."
        )
    if overlap.improved and step_time.outcome == "regression":
        yield "The better overlap was bought with slower steps."
    if step_time.improved and exposed.outcome == "regression":
        yield "Steps are faster although more is exposed: there may be less compute to hide behind."
    elif excess(step_time) < -1 and not (excused or step_time.improved) and excess(exposed) > 1:
        yield "The step is shorter, but only within noise, so that excuses nothing."


def _collectives_gone(base: SampledRun, candidate: SampledRun) -> Iterator[str]:
    before, after = ({key.collective for key in side.operations} for side in (base, candidate))
    exposed = Counter[str | None]()
    for key, operation in base.operations.items():
        exposed[key.collective] += round(operation.exposed_ns)
    for collective, time in exposed.items():
        if collective not in after and after <= before and time > _NOTABLE_SHARE * exposed.total():
            yield (
                f"{collective or 'An unnamed collective'} was exposed for {duration(time)} a step "
                "and is gone. If it still runs, check that its kernel is recognised."
            )


def _without_profiler(base: SampledRun, candidate: SampledRun) -> Iterator[str]:
    overheads = (side.analysis.source.overhead for side in (base, candidate))
    before, after = (each.unprofiled_step_ns if each else None for each in overheads)
    if before and after:
        change = percent(100 * (after / before - 1), signed=True, decimals=1)
        yield (
            f"Without the profiler, the host's median step went from {duration(before)} to "
            f"{duration(after)} ({change}). That figure is not judged."
        )
