"""Ranks the variants of an experiment by step time. The gate says which of two is slower."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from statistics import fmean, stdev

from msgspec.structs import replace

from overlaptrace.model.comparison import Check, Comparison, GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.ranking import LaunchFigures, RankedVariant, Ranking, State, StepTime
from overlaptrace.model.results import Analysis, Overhead
from overlaptrace.regression.checks.metrics import SEVERITY, check_level
from overlaptrace.regression.checks.refusals import side_faults
from overlaptrace.regression.drift.removal import GraphSource
from overlaptrace.regression.kinds import judge_sides
from overlaptrace.regression.statistics.inference import estimate, t_above
from overlaptrace.regression.statistics.pairing import Sampler
from overlaptrace.regression.statistics.samples import SampledRun
from overlaptrace.regression.verdict import side_warnings
from overlaptrace.runs.manifest import LaunchRecord, Manifest

# The chance that an interval misses its mean.
_LEVEL = 0.05
_STATES: dict[str, State] = {"regression": "slower", "inconclusive": "undecided", "pass": "tied"}


@dataclass(frozen=True)
class MeasuredVariant:
    """It has an analysis, or else a failure."""

    name: str
    manifest: Manifest
    analysis: Analysis | None = None
    graph: GraphSource = lambda: None
    failure: str | None = None


def unreadable_variant(name: str, manifest: Manifest, error: Exception) -> MeasuredVariant:
    return MeasuredVariant(name, manifest, failure=f"its traces cannot be read: {error}")


class PairwiseVerdicts:
    """The order of the sound variants, by the gate's verdicts on each pair of them."""

    def __init__(self, variants: Sequence[MeasuredVariant], settings: GateSettings) -> None:
        rules, sampler = replace(settings, budgets_only=False), Sampler(settings.skip_steps)
        analyses = {each.name: each.analysis for each in variants if each.analysis}
        graphs = {each.name: each.graph for each in variants}

        @cache
        def result(base: str, name: str) -> GateResult:
            sides, own_graphs = (analyses[base], analyses[name]), (graphs[base], graphs[name])
            return judge_sides(*sides, (base, name), rules, own_graphs, sampler)

        self._result = result
        self.sides = {name: sampler.alone(own.of_kind(), name) for name, own in analyses.items()}
        self.faults = {
            name: side_faults(side, rules.skip_steps) for name, side in self.sides.items()
        }
        by_mean = sorted(
            (name for name in analyses if not self.faults[name]),
            key=lambda name: self.sides[name].figures.typical.step_ns,
        )
        self._slower = {pair for two in combinations(by_mean, 2) for pair in self._slower_of(*two)}
        # The means alone could put first a variant that merely had the faster machine.
        losses = Counter(name for _, name in self._slower)
        self.order = sorted(by_mean, key=losses.__getitem__)
        # Which steps count depends on the pair, so the figures are those beside the first variant.
        for name in reversed(self.order[1:]):
            pair = self.order[0], name
            sampled = sampler.pair(self.sides[pair[0]].analysis, self.sides[name].analysis, pair)
            self.sides |= dict(zip(pair, sampled, strict=True))

    def _slower_of(self, one: str, other: str) -> list[tuple[str, str]]:
        """Each (base, candidate) of the two that the gate fails on step time."""
        result = self._result(one, other)
        # If `other` is not the faster even with the drift taken out, `one` cannot be the slower.
        may_be_faster = any(each.change is None or each.change < 0 for each in step_checks(result))
        pairs = [(one, other), (other, one)] if may_be_faster else [(one, other)]
        return [pair for pair in pairs if _state_of(self._result(*pair)) == "slower"]

    def tied_with(self, name: str) -> list[str]:
        others = (other for other in self.order if other != name)
        return [other for other in others if not self._slower & {(name, other), (other, name)}]

    @property
    def against_first(self) -> list[GateResult]:
        return [self._result(self.order[0], name) for name in self.order[1:]]

    def state(self, name: str) -> tuple[State, str | None]:
        """With the gate's own words, where the state does not say all."""
        first = self.order[0]
        if name != first:
            result = self._result(first, name)
            state = _state_of(result)
            is_plain = state == "slower" or result.verdict == "pass"
            return state, None if is_plain else _verdict_line(result)
        others = set(map(_state_of, self.against_first)) - {"slower"}
        state = "tied" if "tied" in others else "undecided" if others else "fastest"
        # It may break a budget, or be slower in another kind of step.
        verdicts = (self._result(base, name) for base in self.order[1:])
        failed = (result for result in verdicts if result.verdict == "regression")
        return state, next(map(_verdict_line, failed), None)


def step_checks(result: GateResult) -> list[Check]:
    """A server has one for each kind of step."""
    return [check for check in result.checks if check.name == "step_time"]


def _state_of(result: GateResult) -> State:
    outcome = max((check.outcome for check in step_checks(result)), key=SEVERITY.__getitem__)
    return _STATES.get(outcome, "not judged") if result.verdict else "not judged"


def _verdict_line(result: GateResult) -> str:
    said = {"regression": "fails it", "inconclusive": "is inconclusive", None: "cannot judge it"}
    return f"Against {result.base.name}, the gate {said[result.verdict]}. {result.message}"


def rank_variants(
    variants: Sequence[MeasuredVariant], settings: GateSettings, comparison: Comparison | None
) -> Ranking:
    verdicts = PairwiseVerdicts(variants, settings)
    order = verdicts.order
    by_name = {variant.name: variant for variant in variants}
    launches = {name: _launches(verdicts.sides[name], by_name[name].manifest) for name in order}
    unprofiled = _unprofiled_times(launches, settings)
    behind = {
        result.candidate.name: step_checks(result)[0].change_pct
        for result in verdicts.against_first
        if result.verdict
    }

    def ranked(name: str) -> RankedVariant:
        own = launches[name]
        state, reason = verdicts.state(name)
        return replace(
            _row(by_name[name], state),
            reason=reason,
            slower_pct=behind.get(name),
            step=_step_time([each.step_ns for each in own], verdicts.tied_with(name)),
            unprofiled_step=unprofiled.get(name),
            exposed_ns=fmean(each.exposed_ns for each in own),
            peak_memory_bytes=max(each.peak_memory_bytes or 0 for each in own) or None,
            launches=own,
        )

    damaged = [
        replace(_row(by_name[name], "damaged"), failure=" ".join(faults))
        for name, faults in verdicts.faults.items()
        if faults
    ]
    failed = [_row(each, "failed") for each in variants if each.analysis is None]
    warnings = side_warnings(list(verdicts.sides.values()))
    return Ranking(
        variants=[*map(ranked, order), *damaged, *failed],
        comparison=comparison,
        warnings=comparison.warnings if comparison else warnings,
    )


def _row(variant: MeasuredVariant, state: State) -> RankedVariant:
    return RankedVariant(
        name=variant.name,
        ref=variant.manifest.ref,
        git_commit=variant.manifest.git_commit,
        swept=variant.manifest.swept,
        state=state,
        failure=variant.failure,
    )


def _launches(side: SampledRun, manifest: Manifest) -> list[LaunchFigures]:
    """The figures of each launch. They are weighed together, so that a step that recurs counts."""
    series, numbers = side.overall, [each.steps.launch for each in side.launches]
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
    return launches


def _unprofiled_times(
    launches: Mapping[str, Sequence[LaunchFigures]], settings: GateSettings
) -> dict[str, StepTime]:
    """These have no trace to judge, so they get the gate's test between launches alone."""
    times = {
        name: own
        for name, every in launches.items()
        if (own := [each.unprofiled_step_ns for each in every if each.unprofiled_step_ns])
    }

    def differ(*names: str) -> bool:
        found = estimate(*([[time] for time in times[name]] for name in names))
        if found is None or found.basis != "launches":
            return False
        tolerance = min(found.base, found.candidate) * settings.step_time_tolerance / 100
        return abs(found.change) > max(tolerance, found.margin(check_level(settings, ranks=1)))

    return {
        name: _step_time(own, [each for each in times if each != name and not differ(name, each)])
        for name, own in times.items()
    }


def _step_time(times: Sequence[float], tied_with: list[str]) -> StepTime:
    mean, interval = fmean(times), None
    if len(times) > 1:
        margin = t_above(_LEVEL / 2, len(times) - 1) * stdev(times) / math.sqrt(len(times))
        interval = max(mean - margin, 0), mean + margin
    return StepTime(mean_ns=mean, interval_ns=interval, tied_with=tied_with)
