"""Makes a base and a candidate comparable: named apart, cut into steps alike, sampled alike."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from overlaptrace.analysis.overlap.sampling import Sampling, own_sampling, shared_sampling
from overlaptrace.analysis.overlap.steps import LaunchSteps
from overlaptrace.model.results import Analysis, Figures, RankFigures, StepFigures
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.regression.statistics.samples import SampledRun, launches_of

_ABOUT_STEPS = (Code.WORK_OUTSIDE_STEPS, Code.LAUNCHES_MISSING, Code.EMPTY_STEPS, Code.UNEVEN_STEPS)


def unique_names(analyses: Sequence[Analysis]) -> list[str]:
    """The base comes first. Sides that share a name get their role added to it."""
    several = len(analyses) > 2
    roles = [f"candidate {n}" if several else "candidate" for n in range(1, len(analyses))]
    names = [analysis.source.name for analysis in analyses]
    uses = Counter(names)
    return [
        role if not name else name if uses[name] == 1 else f"{name} ({role})"
        for name, role in zip(names, ["base", *roles], strict=True)
    ]


class Sampler:
    """Makes the sides of comparisons. One that is sampled alike in several is weighed only once."""

    def __init__(self, skip_steps: int) -> None:
        self._skip_steps = skip_steps
        # By the analysis's id, which stays its own as long as a side holds it.
        self._sides: dict[int, list[SampledRun]] = {}

    def alone(self, analysis: Analysis, name: str) -> SampledRun:
        """Sampled as `analyze` would."""
        launches = self._launches(analysis)
        return self._side(analysis, name, launches, own_sampling(launches))

    def pair(
        self, base: Analysis, candidate: Analysis, names: Sequence[str]
    ) -> tuple[SampledRun, SampledRun]:
        if not has_steps(base) and _found_steps_unasked(candidate):
            candidate = _as_whole_trace(candidate)
        elif not has_steps(candidate) and _found_steps_unasked(base):
            base = _as_whole_trace(base)
        launches = self._launches(base), self._launches(candidate)
        before, after = map(
            self._side, (base, candidate), names, launches, shared_sampling(launches)
        )
        return before, after

    def _launches(self, analysis: Analysis) -> list[LaunchSteps]:
        if known := self._sides.get(id(analysis)):
            return [launch.steps for launch in known[0].launches]
        return launches_of(analysis, self._skip_steps)

    def _side(
        self, analysis: Analysis, name: str, launches: list[LaunchSteps], sampling: Sampling
    ) -> SampledRun:
        known = self._sides.setdefault(id(analysis), [])
        for side in known:
            if (side.name, side.sampling) == (name, sampling):
                return side
        known.append(SampledRun(analysis, name, launches, sampling))
        return known[-1]


def has_steps(analysis: Analysis) -> bool:
    return any(step.host_ns is not None for entry in analysis.ranks for step in entry.steps)


def _found_steps_unasked(analysis: Analysis) -> bool:
    return has_steps(analysis) and analysis.source.steps_from not in (None, "marker", "profiler")


def _as_whole_trace(analysis: Analysis) -> Analysis:
    """The result that the same trace gives as one step."""
    message = (
        "the other side has no steps, so whole traces are compared, and they must be equally long. "
        "To compare steps, save that side again or mark its steps."
    )
    steps = sum(len(entry.steps) for entry in analysis.ranks) / len(analysis.ranks)
    return replace(
        analysis,
        source=replace(analysis.source, step_marker=None, steps_from=None),
        ranks=list(map(_as_one_step, analysis.ranks)),
        kernels=[
            replace(each, calls=each.calls * steps, time_ns=round(each.time_ns * steps))
            for each in analysis.kernels
        ],
        warnings=[
            *(warning for warning in analysis.warnings if warning.code not in _ABOUT_STEPS),
            TraceWarning(Code.LEFT_OUT, message),
        ],
    )


def _as_one_step(entry: RankFigures) -> RankFigures:
    step = StepFigures(
        **{name: getattr(entry, name) for name in Figures.__struct_fields__},
        step=0,
        duration_ns=entry.duration_ns or 0,
        comm_rows=entry.comm_rows,
    )
    operations = [
        replace(
            each,
            step_exposed_ns=[each.exposed_ns],
            step_calls=None if each.calls is None else [each.calls],
            step_bytes=None if each.bytes is None else [each.bytes],
        )
        for each in entry.operations
    ]
    return replace(entry, steps=[step], operations=operations, call_orders=None)
