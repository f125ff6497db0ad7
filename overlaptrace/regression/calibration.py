"""Derives tolerances and a launch count from repeated launches of one build."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from overlaptrace.analysis.overlap.typical import Series
from overlaptrace.model.comparison import Calibration, Metric, Noise
from overlaptrace.model.gate_settings import DRIFT_SETTINGS, GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.regression.checks.metrics import check_level, rank_levels
from overlaptrace.regression.checks.refusals import side_faults
from overlaptrace.regression.statistics.inference import launches_to_detect, planned, t_above
from overlaptrace.regression.statistics.pairing import Sampler
from overlaptrace.regression.statistics.samples import SampledRun
from overlaptrace.regression.verdict import side_warnings
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of
from overlaptrace.support.units import time_ns

FEWEST_MEASURED = 3
_ENOUGH_MEASURED = 8
_FEWEST_ADVISED = 5
_POWER = 0.9
# For each check, the accepted share of unchanged builds that land beyond its tolerance.
_BEYOND_TOLERANCE = 0.01
_DEFAULTS = GateSettings()


def calibrate_result(
    analysis: Analysis,
    settings: GateSettings,
    *,
    drop: float,
    launches: int | None = None,
) -> Calibration:
    """Tolerances for `launches` a side, or for as many as it takes to detect `drop` points."""
    analysis = analysis.of_kind()
    side = Sampler(settings.skip_steps).alone(analysis, analysis.source.name or "this run")
    _require_repeats(side, settings)
    ranks = len(side.entries)
    level = check_level(settings, ranks)
    if launches is None:
        spread = _spreads([side.overall], "overlap_pct", settings)[0]
        launches = max(_FEWEST_ADVISED, launches_to_detect(drop, spread, level, _POWER))

    def noise(setting: str, title: str, metric: Metric, of: list[Series], at: float) -> Noise:
        spreads = _spreads(of, metric, settings)
        needed = _tolerance(spreads, len(side.launches), launches, level)
        tolerance = max(_round_up(needed), getattr(_DEFAULTS, setting.removeprefix("rank_")))
        return Noise(
            setting=setting,
            title=title,
            metric=metric,
            spread=max(spreads),
            tolerance=min(tolerance, 100) if metric == "overlap_pct" else tolerance,
            detectable=planned(max(spreads), launches).detectable(tolerance, at),
            drift_setting=None if setting.startswith("rank_") else DRIFT_SETTINGS[metric],
        )

    found = [
        noise("overlap_tolerance", "Overlap", "overlap_pct", [side.overall], level),
        noise("exposed_tolerance", "Exposed time", "exposed_ns", [side.overall], level),
        noise("step_time_tolerance", "Step time", "duration_ns", [side.overall], level),
    ]
    if not side.overall.overlap_pct:
        found = [each for each in found if each.metric == "duration_ns"]
    elif ranks > 1:
        _, by_rank = rank_levels(level, ranks)
        lowest = [side.least_overlapped, *side.by_rank.values()]
        highest = [side.most_exposed, *side.by_rank.values()]
        found += [
            noise("rank_overlap_tolerance", "Overlap of a rank", "overlap_pct", lowest, by_rank),
            noise(
                "rank_exposed_tolerance", "Exposed time of a rank", "exposed_ns", highest, by_rank
            ),
        ]
    return Calibration(
        measured=side.figures,
        launches=launches,
        skip_steps=settings.skip_steps,
        noise=found,
        warnings=side_warnings([side])
        + _too_few_measured(len(side.launches))
        + (_too_insensitive(found[0], drop) if side.overall.overlap_pct else []),
    )


def _require_repeats(side: SampledRun, settings: GateSettings) -> None:
    if faults := side_faults(side, settings.skip_steps):
        raise InputError("\n".join(faults), code="not_judged")
    if len(side.launches) < FEWEST_MEASURED:
        raise InputError(
            f"{side.name} has {count_of(len(side.launches), 'launch')}, and measuring the noise "
            f"between launches takes at least {FEWEST_MEASURED}.",
            "Record one build about 10 times, for example with `overlaptrace run --repeats 10`.",
            code="not_judged",
        )
    if 0 < len(side.overall.overlap_pct) < len(side.launches):
        raise InputError(
            f"{side.name} has a launch without communication in its steps.",
            "Check that the job communicates, and that its kernels are recognised.",
            code="not_judged",
        )


def _spreads(series: Sequence[Series], metric: Metric, settings: GateSettings) -> list[float]:
    """Standard deviations between launches: in points for overlap, else in per cent."""
    spreads = []
    for each in series:
        values = list(map(fmean, getattr(each, "step_ns" if metric == "duration_ns" else metric)))
        if len(values) < 2:
            continue
        if metric == "overlap_pct":
            spreads.append(stdev(values))
        elif max(values) > time_ns(settings.time_floor):
            spreads.append(100 * stdev(values) / fmean(values))
    return spreads or [0.0]


def _tolerance(spreads: Sequence[float], measured: int, launches: int, level: float) -> float:
    """Bounds the noisiest series alone, and the largest excursion among all of them.

    Student's t, not the normal, since the spreads come from only a few launches themselves.
    Nor is it below what the gate could call significant: a change between the two could only be
    inconclusive, and the room allows for a machine that is noisier later than it was here.
    """
    usual = math.sqrt(fmean(spread**2 for spread in spreads))
    return math.sqrt(2 / launches) * max(
        max(spreads) * t_above(_BEYOND_TOLERANCE, measured - 1),
        usual * t_above(_BEYOND_TOLERANCE / len(spreads), measured - 1),
        max(spreads) * t_above(level, 2 * launches - 2),
    )


def _round_up(value: float) -> float:
    return float(math.ceil(value)) if value > 10 else math.ceil(value * 10) / 10


def _too_few_measured(measured: int) -> list[TraceWarning]:
    if measured >= _ENOUGH_MEASURED:
        return []
    text = (
        f"{measured} launches give only a rough figure for the noise, so these tolerances are "
        "wide. About 10 launches give tighter ones."
    )
    return [TraceWarning(Code.FEW_LAUNCHES, text)]


def _too_insensitive(overlap: Noise, drop: float) -> list[TraceWarning]:
    text = (
        f"These settings would miss a fall in overlap of up to {min(overlap.detectable, 100):.0f} "
        "points. Use more launches or a quieter machine."
    )
    return [TraceWarning(Code.FEW_LAUNCHES, text)] if overlap.detectable > 2 * drop else []
