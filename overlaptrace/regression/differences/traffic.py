"""Calls and bytes, which are exact; and traffic that was removed, as against traffic uncovered."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

from overlaptrace.analysis.overlap.typical import Samples, Series, mean_of
from overlaptrace.model.comparison import CheckStatus, TrafficChange
from overlaptrace.regression.statistics.inference import Estimate, estimate
from overlaptrace.regression.statistics.samples import (
    OperationFigures,
    OperationKey,
    SampledRun,
    operations_of,
    total,
)

# Routed traffic, such as an expert all-to-all, differs a little from run to run.
_SAME_BYTES = 0.01

Selection = Callable[[OperationKey], bool]


def differ(first: float | None, second: float | None) -> bool:
    """Whether two known counts differ by more than the rounding of their means."""
    if first is None or second is None:
        return False
    return not math.isclose(first, second, rel_tol=1e-12, abs_tol=1e-9)


def calls_of(side: SampledRun, selected: Selection = lambda key: True) -> float | None:
    return total([each.calls for key, each in side.operations.items() if selected(key)])


def bytes_of(side: SampledRun, selected: Selection) -> float | None:
    return total([each.bytes for key, each in side.operations.items() if selected(key)])


def total_calls(*sides: SampledRun) -> list[float | None]:
    """Counted alike on all sides: by rows, if the calls of any are unknown."""
    calls = list(map(calls_of, sides))
    return [side.comm_rows for side in sides] if None in calls else calls


def traffic_changes(base: SampledRun, candidate: SampledRun) -> list[TrafficChange]:
    def change(collective: str | None) -> TrafficChange:
        def selected(key: OperationKey) -> bool:
            return key.collective == collective

        return TrafficChange(
            collective=collective,
            base_calls=calls_of(base, selected),
            candidate_calls=calls_of(candidate, selected),
            base_bytes=bytes_of(base, selected),
            candidate_bytes=bytes_of(candidate, selected),
        )

    collectives = {key.collective for key in base.operations | candidate.operations}
    return [
        each
        for each in map(change, sorted(collectives, key=lambda name: name or ""))
        if differ(each.base_calls, each.candidate_calls)
        or differ(each.base_bytes, each.candidate_bytes)
    ]


def exposed_by_new_traffic(base: SampledRun, candidate: SampledRun) -> float:
    """The exposed time of a step that is due to calls and bytes which the base does not have.

    It is 0 if any traffic went, since that may only have moved. It is that of the rank with least,
    as the others also wait in the new calls for a slower rank.
    """
    absent = OperationFigures()
    pairs = [
        (base.operations.get(key, absent), candidate.operations.get(key, absent))
        for key in base.operations | candidate.operations
    ]
    if any(_share_new(after, before) for before, after in pairs):
        return 0.0
    if not any(_share_new(*pair) for pair in pairs):
        return 0.0

    def added(key: OperationKey, now: OperationFigures) -> float:
        before = base.operations.get(key, absent)
        whole = now.exposed_ns + sum(now.hidden_by.values())
        most = _share_new(before, candidate.operations.get(key, absent)) * whole
        return min(max(now.exposed_ns - before.exposed_ns, 0), most)

    return min(
        fmean(sum(added(*item) for item in operations_of(each).items()) for each in launches)
        for launches in candidate.ranks.values()
    )


def _share_new(before: OperationFigures, after: OperationFigures) -> float:
    """The share of an operation that is new. More calls with the same bytes only split it."""
    if before.calls == 0 and after.calls:
        return 1.0
    if before.bytes is None or not after.bytes:
        return 0.0
    share = 1 - before.bytes / after.bytes
    return share if share > _SAME_BYTES else 0.0


def judge_more_bytes(
    base: SampledRun, candidate: SampledRun, selected: Selection, level: float
) -> CheckStatus:
    """Whether a rise in bytes is real. Only a collective whose sizes vary in the base has noise."""
    outcome: CheckStatus = "pass"
    for before, after, has_more_calls in _byte_samples(base, candidate, selected):
        found = estimate(before, after)
        if found is None or found.change < 0 or not differ(found.base, found.candidate):
            continue
        sizes = [size for launch in before for size in launch]
        if has_more_calls or not differ(min(sizes), max(sizes)):
            return "regression"
        # Launches with one seed agree exactly, though any change to the model reroutes tokens.
        by_step = estimate([sizes], [[size for launch in after for size in launch]]) or found
        if found.change > max(found.margin(level), by_step.margin(level)):
            return "regression"
        if found.change > _SAME_BYTES * found.base:
            outcome = "inconclusive"
    return outcome


def _byte_samples(
    base: SampledRun, candidate: SampledRun, selected: Selection
) -> Iterator[tuple[Samples, Samples, bool]]:
    """The bytes of each collective on both sides, and whether it has more calls now."""
    sides = base, candidate
    if None in (bytes_of(side, selected) for side in sides):  # A side has only its totals.
        yield base.overall.comm_bytes, candidate.overall.comm_bytes, _rose(*total_calls(*sides))
        return
    for collective in {key.collective for side in sides for key in side.operations}:

        def own(key: OperationKey, collective: str | None = collective) -> bool:
            return key.collective == collective and selected(key)

        has_more_calls = _rose(calls_of(base, own), calls_of(candidate, own))
        yield base.byte_samples(own), candidate.byte_samples(own), has_more_calls


def _rose(before: float | None, after: float | None) -> bool:
    return differ(before, after) and (after or 0) > (before or 0)


def bytes_change(base: Series, candidate: Series) -> float:
    """The change in bytes as a share of the base; 0 if it is unknown or negligible."""
    before, after = mean_of(base.comm_bytes), mean_of(candidate.comm_bytes)
    if not before or after is None:
        return 0.0
    share = after / before - 1
    return share if abs(share) > _SAME_BYTES else 0.0


def share_removed(base: Series, candidate: Series, level: float) -> float:
    """How much of the base's communication is gone, or 0 without evidence that any is.

    Communication time is noisy. Were any fall in it taken at face value, chance would excuse
    about one real loss of overlap in four.
    """
    time = estimate(base.comm_ns, candidate.comm_ns)
    if time is None or not time.base:
        return 0.0
    fewer_bytes = -bytes_change(base, candidate)
    if fewer_bytes > 0 or -time.change > time.margin(level):
        return max(fewer_bytes, -time.change / time.base)
    return 0.0


def unexplained_fall(overlap: Estimate, removed: float) -> float:
    """The points of lost overlap that are left if all that was removed had been hidden."""
    exposed_share = (100 - overlap.base) / (1 - removed) if removed < 1 else 100
    return 100 - overlap.candidate - exposed_share
