"""Calls and bytes, which are exact; and traffic that was removed, as against traffic uncovered."""

import math
from collections.abc import Callable

from overlaptrace.analysis.overlap.typical import Series, mean_of
from overlaptrace.model.comparison import TrafficChange
from overlaptrace.regression.inference import Estimate, estimate
from overlaptrace.regression.samples import OperationKey, SampledRun, total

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


def total_calls(base: SampledRun, candidate: SampledRun) -> tuple[float | None, float | None]:
    """Counted alike on both sides: by rows, if one was saved without its calls."""
    calls = calls_of(base), calls_of(candidate)
    return (base.comm_rows, candidate.comm_rows) if None in calls else calls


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
