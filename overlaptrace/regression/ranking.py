"""Ranks the variants of an experiment by step time, and finds which cannot be told apart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, stdev

from overlaptrace.analysis.overlap.typical import series_of, weighted_steps
from overlaptrace.model.comparison import Comparison
from overlaptrace.model.ranking import LaunchFigures, RankedVariant, Ranking, StepTime
from overlaptrace.model.results import Analysis, Overhead
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.regression.inference import t_above
from overlaptrace.runs.folder import LaunchRecord, Manifest

# The chance that any two equal variants are told apart, and that an interval misses its mean.
LEVEL = 0.05


@dataclass(frozen=True)
class MeasuredVariant:
    name: str
    manifest: Manifest
    launches: Sequence[LaunchFigures] = ()
    warnings: Sequence[TraceWarning] = ()
    failure: str | None = None


def measured_variant(name: str, manifest: Manifest, analysis: Analysis) -> MeasuredVariant:
    """The figures of each launch. They are weighed together, so that a step that recurs counts."""
    series = series_of(weighted_steps(analysis.of_kind().ranks))
    numbers = dict.fromkeys(entry.launch for entry in analysis.of_kind().ranks)
    # Launches that were picked out of a run are numbered anew, so no record is known to be theirs.
    records = dict(enumerate(manifest.launches)) if len(manifest.launches) == len(numbers) else {}
    launches = []
    for number, step_ns, exposed_ns in zip(numbers, series.step_ns, series.exposed_ns, strict=True):
        record = records.get(number) or LaunchRecord(launch=number)
        launches.append(
            LaunchFigures(
                step_ns=fmean(step_ns),
                exposed_ns=fmean(exposed_ns),
                unprofiled_step_ns=(record.overhead or Overhead()).unprofiled_step_ns,
                peak_memory_bytes=max(record.peak_memory_bytes.values(), default=None),
            )
        )
    return MeasuredVariant(name, manifest, launches, analysis.warnings)


class LogTimes:
    """Tukey's test of all pairs, on logarithms: the noise of a time grows with the time."""

    def __init__(self, times: Sequence[Sequence[float]], level: float) -> None:
        logs = [[math.log(max(time, 1)) for time in launches] for launches in times]
        self.means = [fmean(each) for each in logs]
        self._counts = [len(each) for each in logs]
        freedom = sum(self._counts) - len(logs)
        self._scale = math.inf
        if freedom and len(logs) > 1:
            squares = sum((x - fmean(each)) ** 2 for each in logs for x in each)
            self._scale = _range_above(level, len(logs), freedom) * math.sqrt(squares / freedom / 2)

    def margin(self, first: int, second: int) -> float:
        """How far noise alone could have moved two means apart."""
        return self._scale * math.sqrt(1 / self._counts[first] + 1 / self._counts[second])

    def differ(self, first: int, second: int) -> bool:
        return abs(self.means[first] - self.means[second]) > self.margin(first, second)


@lru_cache(maxsize=1024)
def _range_above(level: float, groups: int, freedom: int) -> float:
    from scipy.stats import studentized_range  # Slow to import.

    return float(studentized_range.isf(level, groups, freedom))


def rank_variants(variants: Sequence[MeasuredVariant], comparison: Comparison | None) -> Ranking:
    steps = _step_times({v.name: [each.step_ns for each in v.launches] for v in variants})
    unprofiled = _step_times(
        {
            v.name: [each.unprofiled_step_ns for each in v.launches if each.unprofiled_step_ns]
            for v in variants
        }
    )
    rows = [
        RankedVariant(
            name=variant.name,
            ref=variant.manifest.ref,
            git_commit=variant.manifest.git_commit,
            swept=variant.manifest.swept,
            failure=variant.failure,
            step=steps.get(variant.name),
            unprofiled_step=unprofiled.get(variant.name),
            exposed_ns=fmean(e.exposed_ns for e in variant.launches) if variant.launches else None,
            peak_memory_bytes=max((e.peak_memory_bytes or 0 for e in variant.launches), default=0)
            or None,
            launches=list(variant.launches),
        )
        for variant in variants
    ]
    rows.sort(key=lambda row: row.step.mean_ns if row.step else math.inf)
    warnings = list(dict.fromkeys(each for variant in variants for each in variant.warnings))
    return Ranking(
        variants=rows,
        comparison=comparison,
        warnings=comparison.warnings if comparison else warnings,
    )


def _step_times(times: Mapping[str, Sequence[float]]) -> dict[str, StepTime]:
    names = sorted((name for name in times if times[name]), key=lambda name: fmean(times[name]))
    test = LogTimes([times[name] for name in names], LEVEL)
    return {
        name: StepTime(
            mean_ns=fmean(times[name]),
            interval_ns=_interval(times[name]),
            tied_with=[
                other for at, other in enumerate(names) if at != own and not test.differ(own, at)
            ],
        )
        for own, name in enumerate(names)
    }


def _interval(times: Sequence[float]) -> tuple[float, float] | None:
    if len(times) < 2:
        return None
    margin = t_above(LEVEL / 2, len(times) - 1) * stdev(times) / math.sqrt(len(times))
    return max(fmean(times) - margin, 0), fmean(times) + margin
