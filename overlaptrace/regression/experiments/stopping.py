"""`--max-repeats`: whether an experiment may end before its last round.

Asking the gate after every round, and stopping at its first verdict, would give noise many chances
to look like a regression. So the early looks share a tenth of the accepted error between them, and
only the last is the ordinary gate (the Haybittle-Peto rule).
"""

from collections.abc import Sequence

from msgspec.structs import replace

from overlaptrace.model.comparison import Check, GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.regression.compare import compare_results
from overlaptrace.regression.experiments.ranking import (
    MeasuredVariant,
    PairwiseVerdicts,
    step_checks,
)

# With fewer launches of each variant, the noise between launches is not known.
FIRST_LOOK = 3
_EARLY_SHARE = 0.1
# In tolerances: the worsening that an early pass must exclude.
_RULED_OUT = 3


def verdict_is_clear(
    base: Analysis, candidates: Sequence[Analysis], settings: GateSettings, looks: int
) -> bool:
    """Whether every candidate's verdict stands at the stricter level of an early look too."""
    early = _early(settings, looks)
    strict, ordinary = (
        compare_results(base, candidates, rules).candidates for rules in (early, settings)
    )
    return all(map(_is_clear, strict, ordinary))


def _early(settings: GateSettings, looks: int) -> GateSettings:
    return replace(settings, significance=settings.significance * _EARLY_SHARE / looks)


def _is_clear(strict: GateResult, ordinary: GateResult) -> bool:
    if strict.verdict != ordinary.verdict or strict.verdict == "inconclusive":
        return False
    is_faster = any(check.name == "step_time" and check.improved for check in strict.checks)
    return strict.verdict != "pass" or is_faster or all(map(_rules_out_harm, ordinary.checks))


def _rules_out_harm(check: Check) -> bool:
    """The gate passes any estimate within tolerance, however noisy. Stopping early takes more."""
    if check.name == "worst_rank" or check.interval is None or check.tolerance is None:
        return True
    worst = -check.interval[0] if check.metric == "overlap_pct" else check.interval[1]
    return worst <= _RULED_OUT * check.tolerance


def ranking_is_clear(
    variants: Sequence[MeasuredVariant], settings: GateSettings, looks: int
) -> bool:
    """Whether each variant is surely slower than the fastest, or surely as good."""
    results = PairwiseVerdicts(variants, _early(settings, looks)).against_first
    return all(
        any(check.outcome == "regression" for check in checks)
        or all(check.outcome != "inconclusive" and _rules_out_harm(check) for check in checks)
        for checks in map(step_checks, results)
    )
