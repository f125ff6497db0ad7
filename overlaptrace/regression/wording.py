"""The sentences that go with a verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from overlaptrace.model.comparison import Check, Verdict
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.checks import check_level, is_excused
from overlaptrace.regression.inference import typical
from overlaptrace.regression.samples import Measured
from overlaptrace.regression.tradeoffs import bytes_change, share_removed
from overlaptrace.support.text import duration, percent, size

_NOTABLE_SHARE = 0.1


def message(verdict: Verdict, checks: Sequence[Check]) -> str:
    deciding = [check for check in checks if check.outcome == verdict]
    overall = {check.metric for check in deciding if check.name in ("overlap", "exposed")}
    changes = " ".join(
        f"{_worse(check)}."
        for check in deciding
        if verdict != "pass" and (check.name != "worst_rank" or check.metric not in overall)
    )
    if verdict == "regression":
        return changes
    if verdict == "inconclusive":
        needed = max(check.launches_needed or 0 for check in deciding)
        return (
            f"{changes} That is beyond tolerance, but noise could explain it. "
            f"About {needed:,} launches a side should settle it."
        )
    limits = [
        f"{_amount(check, check.detectable)} of {check.title.lower()}"
        for check in deciding
        if check.detectable is not None and check.name != "worst_rank"
    ]
    return f"No regression. The smallest changes it could have detected: {', '.join(limits)}."


def _amount(check: Check, amount: float) -> str:
    if check.metric == "overlap_pct":
        return f"{amount:.1f} points"
    share = f" ({percent(100 * amount / check.base, decimals=1)})" if check.base else ""
    return duration(amount) + share


def _worse(check: Check) -> str:
    is_overlap = check.metric == "overlap_pct"
    if check.budget is not None:
        show, side = (percent, "below") if is_overlap else (duration, "above")
        return f"{check.title} is {show(check.candidate)}, {side} {show(check.budget)}"
    amount = _amount(check, abs(check.change or 0))
    return f"{check.title} {'fell' if is_overlap else 'rose'} by {amount}"


def notes(
    base: Measured, candidate: Measured, checks: Sequence[Check], settings: GateSettings
) -> Iterator[str]:
    """Says where one figure alone would mislead."""
    overlap, exposed, step_time = checks[:3]
    before, after = base.side, candidate.side
    sent = bytes_change(base.overall, candidate.overall)
    times = f"{duration(before.comm_ns)} to {duration(after.comm_ns)} a step"
    if sent:
        yield (
            f"It moves {percent(100 * abs(sent), decimals=0)} "
            f"{'fewer' if sent < 0 else 'more'} bytes ({size(before.comm_bytes)} to "
            f"{size(after.comm_bytes)} a step)"
            + (": that traffic was removed, not overlapped." if sent < 0 else ".")
        )
    elif (
        exposed.improved
        and not overlap.improved
        and share_removed(base.overall, candidate.overall, check_level(settings, len(base.entries)))
    ):
        yield f"Less is exposed because communication got shorter ({times}), not better overlapped."
    if is_excused(overlap):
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
    yield from _unseen(base, candidate)
    if overlap.improved and step_time.outcome == "regression":
        yield "The better overlap was bought with slower steps."
    if step_time.improved and exposed.outcome == "regression":
        yield "Steps are faster although more is exposed: there may be less compute to hide behind."


def _unseen(base: Measured, candidate: Measured) -> Iterator[str]:
    """Exposed time that the checks cannot see."""
    before, after = ({key.collective for key in side.operations} for side in (base, candidate))
    exposed = Counter[str | None]()
    for key, samples in base.operations.items():
        exposed[key.collective] += round(typical(samples) or 0)
    for collective, time in exposed.items():
        if collective not in after and after <= before and time > _NOTABLE_SHARE * exposed.total():
            yield (
                f"{collective or 'An unnamed collective'} was exposed for {duration(time)} a step "
                "and is gone. If it still runs, check that its kernel is recognised."
            )
    for key, samples in candidate.operations.items():
        mean = fmean(map(fmean, samples))
        if not typical(samples) and mean > _NOTABLE_SHARE * (candidate.side.exposed_ns or 0):
            yield (
                f"{' '.join(filter(None, key)) or 'An unnamed collective'} is exposed in too few "
                f"steps to move the median, but for {duration(mean)} a step on average. A budget "
                "would judge it."
            )
