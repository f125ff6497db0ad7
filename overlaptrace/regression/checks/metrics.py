"""Judges the change in overlap, exposed time, step time and the worst rank."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

from msgspec.structs import replace

from overlaptrace.analysis.overlap.typical import Series, mean_of
from overlaptrace.model.comparison import Check, CheckStatus, Metric
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.differences.traffic import (
    exposed_by_new_traffic,
    share_removed,
    unexplained_fall,
)
from overlaptrace.regression.statistics.inference import Estimate, estimate, launches_to_detect
from overlaptrace.regression.statistics.samples import RankKey, SampledRun
from overlaptrace.support.units import time_ns

OVERLAP = Check(name="overlap", title="Overlap", metric="overlap_pct", outcome="skipped")
EXPOSED = Check(name="exposed", title="Exposed time", metric="exposed_ns", outcome="skipped")
STEP_TIME = Check(name="step_time", title="Step time", metric="duration_ns", outcome="skipped")

SEVERITY: dict[CheckStatus, int] = {"skipped": 0, "pass": 1, "inconclusive": 2, "regression": 3}
_ROUNDING = 1e-6
_FASTER_LEVEL = 0.05

_Test = Callable[[Series, Series], Check]


def worsening(metric: Metric, change: float) -> float:
    return -change if metric == "overlap_pct" else change


def excess(check: Check) -> float:
    """The worsening in multiples of the tolerance."""
    return worsening(check.metric, check.change or 0) / max(check.tolerance or 0, _ROUNDING)


def is_excused(check: Check) -> bool:
    """Whether a check passed although it is beyond tolerance."""
    return check.outcome == "pass" and _beyond(excess(check), 1)


def check_level(settings: GateSettings, ranks: int) -> float:
    """Each check's share of the accepted false regressions (Bonferroni)."""
    return settings.significance / (4 if ranks > 1 else 3)


def rank_levels(level: float, ranks: int) -> tuple[float, float]:
    """Splits the worst-rank check's level: for a launch's worst rank, and for one given rank.

    Each of the two kinds gets half, and each has a test of overlap and one of exposed time.
    """
    return level / 4, level / 4 / ranks


@dataclasses.dataclass(frozen=True)
class Uncertainty:
    """What could still set unchanged sides apart once their drift is taken out, in a step."""

    noise_ns: float
    unseen_waits_ns: float | None
    """Where ranks were not traced: the change in exposed time, which may all be waits for them."""
    worse_ns: float
    """How much worse, or better, the taking out itself may have made the candidate look."""
    better_ns: float

    def noise_of(self, metric: Metric) -> tuple[float, float]:
        """How much worse, and how much better, noise could make that figure."""
        if (waits := self.unseen_waits_ns) is None:
            return self.noise_ns, self.noise_ns
        if metric != "duration_ns":
            return math.inf, math.inf
        return self.noise_ns + max(waits, 0), self.noise_ns + max(-waits, 0)


def change_checks(
    base: SampledRun,
    candidate: SampledRun,
    settings: GateSettings,
    uncertainty: Uncertainty | None = None,
) -> list[Check]:
    """Overlap, exposed time and step time in that order; then, given several, the worst rank.

    `uncertainty` is for sides whose drift was taken out.
    """
    if settings.budgets_only:
        return [OVERLAP, EXPOSED, STEP_TIME]
    ranks = max(len(base.entries), len(candidate.entries))
    level = check_level(settings, ranks)
    judge = _Judge(
        settings=settings,
        level=level,
        overlap_tolerance=settings.overlap_tolerance,
        exposed_tolerance=settings.exposed_tolerance,
        removal_level=level,
        removed_overall=share_removed(base.overall, candidate.overall, level),
        drift_deviations=drift_deviations(base, candidate, settings),
        uncertainty=uncertainty,
        added_ns=exposed_by_new_traffic(base, candidate),
    )

    def overall(test: _Test) -> Check:
        return _judged(test, base, candidate, lambda side: side.overall)

    if not (base.overall.overlap_pct or candidate.overall.overlap_pct):
        return [OVERLAP, EXPOSED, overall(judge.step_time)]
    checks = list(map(overall, (judge.overlap, judge.exposed, judge.step_time)))
    return checks if ranks < 2 else [*checks, _worst_rank(base, candidate, judge, ranks)]


def _judged(
    test: _Test, base: SampledRun, candidate: SampledRun, series: Callable[[SampledRun], Series]
) -> Check:
    """The check, with the figures as they were measured beside the change that is left."""
    check = test(series(base), series(candidate))
    if candidate.measured is candidate or check.change is None:
        return check
    figure = "step_ns" if check.metric == "duration_ns" else check.metric
    before, after = (
        mean_of(getattr(series(side.measured), figure)) or 0.0 for side in (base, candidate)
    )
    return replace(
        check,
        base=before,
        candidate=after,
        drift=after - before - check.change,
        # What was taken out may be the price of the change itself.
        improved=check.improved and worsening(check.metric, after - before) < 0,
    )


def drift_deviations(base: SampledRun, candidate: SampledRun, settings: GateSettings) -> float:
    """How many standard deviations of one launch two unchanged sides may lie apart."""
    level = check_level(settings, max(len(base.entries), len(candidate.entries)))
    counts = (len(side.launches) or 1 for side in (base, candidate))
    return NormalDist().inv_cdf(1 - level) * math.sqrt(sum(1 / count for count in counts))


def is_faster(base: SampledRun, candidate: SampledRun, step_time: Check) -> bool:
    """Whether the step is shown to be shorter: by a test between launches, or beyond all drift."""
    found = estimate(base.overall.step_ns, candidate.overall.step_ns)
    if found is None:
        return False
    if found.basis != "launches" or min(len(base.launches), len(candidate.launches)) == 1:
        return step_time.improved
    return _beyond(-found.change, found.margin(_FASTER_LEVEL))


def excuse_exposure(checks: Sequence[Check]) -> list[Check]:
    """Passes every fall in overlap and rise in exposed time, as is right for a faster step."""
    return [
        replace(check, outcome="pass", launches_needed=None)
        if check.outcome in ("regression", "inconclusive")
        else check
        for check in checks
    ]


class _Allowance(NamedTuple):
    """The spread between launches, and the worsening and the gain that it could explain."""

    spread: float
    worse: float
    better: float


@dataclasses.dataclass(frozen=True)
class _Judge:
    settings: GateSettings
    level: float
    overlap_tolerance: float
    exposed_tolerance: float
    removal_level: float
    removed_overall: float
    """Removal may show in the mean of all ranks, yet be lost in the noise of one."""
    drift_deviations: float
    uncertainty: Uncertainty | None
    added_ns: float
    """Exposed time that new calls and bytes bring to every rank."""

    def for_ranks(self, level: float) -> "_Judge":
        overlap = self.settings.rank_overlap_tolerance
        exposed = self.settings.rank_exposed_tolerance
        return dataclasses.replace(
            self,
            level=level,
            overlap_tolerance=self.overlap_tolerance if overlap is None else overlap,
            exposed_tolerance=self.exposed_tolerance if exposed is None else exposed,
        )

    def overlap(self, base: Series, candidate: Series) -> Check:
        found = estimate(base.overlap_pct, candidate.overlap_pct)
        if found is None:
            return OVERLAP
        # Of a few microseconds of communication, many points are no time at all.
        comm_ns = max(mean_of(side.comm_ns) or 0 for side in (base, candidate))
        floor = min(100 * time_ns(self.settings.time_floor) / comm_ns, 100)
        tolerance = max(self.overlap_tolerance, floor)
        check = self._check(OVERLAP, found, tolerance, comm_ns)
        if check.outcome == "pass":
            return check
        removed = max(self.removed_overall, share_removed(base, candidate, self.removal_level))
        if not removed:
            return check
        # With less traffic a lower ratio is expected. What counts is the rest, and exposed time.
        rest = dataclasses.replace(found, candidate=found.base - unexplained_fall(found, removed))
        worse = max(
            self._check(OVERLAP, rest, tolerance, comm_ns),
            self.exposed(base, candidate),
            key=lambda each: SEVERITY[each.outcome],
        )
        if SEVERITY[worse.outcome] >= SEVERITY[check.outcome]:
            return check
        return replace(check, outcome=worse.outcome, launches_needed=worse.launches_needed)

    def exposed(self, base: Series, candidate: Series) -> Check:
        found = estimate(base.exposed_ns, candidate.exposed_ns)
        return self._time(EXPOSED, found, self.exposed_tolerance)

    def step_time(self, base: Series, candidate: Series) -> Check:
        found = estimate(base.step_ns, candidate.step_ns)
        return self._time(STEP_TIME, found, self.settings.step_time_tolerance)

    def _time(self, blank: Check, found: Estimate | None, percent: float) -> Check:
        if found is None:
            return blank
        tolerance = max(found.base * percent / 100, time_ns(self.settings.time_floor))
        check = self._check(blank, found, tolerance)
        return replace(check, change_pct=100 * found.change / found.base if found.base else None)

    def _drift(self, metric: Metric, found: Estimate, comm_ns: float) -> _Allowance:
        if found.basis == "launches" and self.uncertainty is None:
            return _Allowance(0.0, 0.0, 0.0)
        drift, uncertainty = self.settings.drift_of(metric), self.uncertainty
        if metric == "overlap_pct":
            worse = better = drift * self.drift_deviations
        else:
            # A slow launch multiplies times, so they stray further up than down.
            stray = drift / 100 * self.drift_deviations
            worse, better = found.base * math.expm1(stray), -found.base * math.expm1(-stray)
            drift *= found.base / 100
        if uncertainty is None:
            return _Allowance(drift, worse, better)
        unit = 100 / comm_ns if metric == "overlap_pct" else 1
        up, down = (unit * each for each in uncertainty.noise_of(metric))
        return _Allowance(
            min(drift, up / self.drift_deviations),
            min(worse, up) + unit * uncertainty.worse_ns,
            min(better, down) + unit * uncertainty.better_ns,
        )

    def _check(self, blank: Check, found: Estimate, tolerance: float, comm_ns: float = 0) -> Check:
        harm, margin = worsening(blank.metric, found.change), found.margin(self.level)
        drift, allowance, lucky = self._drift(blank.metric, found, comm_ns)
        if blank is EXPOSED and _beyond(self.added_ns, tolerance):
            allowance = 0.0  # No drift makes calls or bytes.
        noise = math.hypot(margin, allowance)
        outcome: CheckStatus = "pass"
        needed = None
        if _beyond(harm, max(tolerance, noise)):
            outcome = "regression"
        elif _beyond(harm, tolerance):
            outcome = "inconclusive"
            needed = launches_to_detect(harm, drift or found.spread, self.level)
        tested = found.basis != "tolerance"
        return replace(
            blank,
            outcome=outcome,
            base=found.base,
            candidate=found.candidate,
            change=found.change,
            interval=(found.change - margin, found.change + margin) if tested else None,
            confidence_pct=100 - 200 * self.level if tested else None,
            tolerance=tolerance,
            drift_allowance=allowance or None,
            improved=_beyond(-harm, max(tolerance, math.hypot(margin, lucky))),
            detectable=found.detectable(
                max(tolerance, noise) if allowance else tolerance, self.level
            ),
            launches_needed=needed,
        )


def _beyond(value: float, limit: float) -> bool:
    return value > limit + _ROUNDING


def _worst_rank(base: SampledRun, candidate: SampledRun, judge: _Judge, ranks: int) -> Check:
    """The most severe of the tests of single ranks; of equals, one that can name its rank."""
    moving, fixed = map(judge.for_ranks, rank_levels(judge.level, ranks))

    def tests() -> Iterator[tuple[Check, str, bool]]:
        for key in filter(candidate.by_rank.__contains__, base.by_rank):

            def own(side: SampledRun, key: RankKey = key) -> Series:
                return side.by_rank[key]

            yield _judged(fixed.overlap, base, candidate, own), str(key), True
            yield _judged(fixed.exposed, base, candidate, own), str(key), True
        yield _judged(moving.overlap, base, candidate, lambda s: s.least_overlapped), "rank", False
        yield _judged(moving.exposed, base, candidate, lambda s: s.most_exposed), "rank", False

    def severity(test: tuple[Check, str, bool]) -> tuple[int, bool, bool, float]:
        check, _, named = test
        return SEVERITY[check.outcome], not is_excused(check), named, excess(check)

    check, whose, _ = max(tests(), key=severity)
    return replace(check, name="worst_rank", title=f"{check.title} of worst {whose}")
