"""`--max-repeats`: whether an experiment may end before its last round.

Asking the gate after every round, and stopping at its first verdict, would give noise many chances
to look like a regression. So the early looks share a tenth of the accepted error between them, and
only the last is the ordinary gate (the Haybittle-Peto rule).
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from overlaptrace.model.gate_settings import GateSettings

if TYPE_CHECKING:
    from overlaptrace.model.results import Analysis

# With fewer launches of each variant, the noise between launches is not known.
FIRST_LOOK = 3
_EARLY_SHARE = 0.1


def verdict_is_clear(
    base: "Analysis", candidates: Sequence["Analysis"], settings: GateSettings, looks: int
) -> bool:
    """Whether every candidate's verdict stands at the stricter level of an early look too."""
    from overlaptrace.regression.compare import compare_results

    early = replace(settings, significance=settings.significance * _EARLY_SHARE / looks)
    strict, ordinary = (
        [each.verdict for each in compare_results(base, candidates, rules).candidates]
        for rules in (early, settings)
    )
    return strict == ordinary and "inconclusive" not in strict


def ranking_is_clear(times: Sequence[Sequence[float]], settings: GateSettings, looks: int) -> bool:
    """Whether each variant is surely slower than the fastest, or surely within tolerance of it."""
    from overlaptrace.regression.ranking import LEVEL, LogTimes

    if len(times) < 2:
        return True
    test = LogTimes(times, LEVEL * _EARLY_SHARE / looks)
    best = test.means.index(min(test.means))
    tolerance = math.log1p(settings.step_time_tolerance / 100)
    return all(
        test.differ(best, other) or mean - test.means[best] + test.margin(best, other) <= tolerance
        for other, mean in enumerate(test.means)
        if other != best
    )
