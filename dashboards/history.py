"""The page of figures across commits."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from dashboards.packing import shown
from dashboards.page import write_page
from overlaptrace.analysis.overlap.typical import typical_of
from overlaptrace.api import analyze
from overlaptrace.model.comparison import Check, GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis, Source, TypicalStep
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.verdict import verdict_text
from overlaptrace.regression.checks import SEVERITY
from overlaptrace.regression.compare import compare_results
from overlaptrace.regression.refusals import side_faults
from overlaptrace.regression.samples import SampledRun, launches_of
from overlaptrace.regression.verdict import PAIR_CODES

# The figure of a typical step, its title, its unit, and the metric of the checks that judge it.
_FIGURES = (
    ("overlap_pct", "Overlap", "%", "overlap_pct"),
    ("exposed_ns", "Exposed time a step", "ns", "exposed_ns"),
    ("step_ns", "Step time", "ns", "duration_ns"),
    ("comm_ns", "Communication a step", "ns", None),
)
# For each figure that a drift is judged by: 1 if more is worse.
_WORSE = {"step_ns": 1, "exposed_ns": 1, "overlap_pct": -1}


class Point(NamedTuple):
    """One result, judged against the last sound one before it."""

    name: str
    path: Path
    source: Source
    typical: TypicalStep
    warnings: list[TraceWarning]
    verdict: str = "first"
    tone: str = "quiet"
    lines: Sequence[str] = ()
    against: str | None = None
    checks: Sequence[Check] = ()
    is_sound: bool = True
    """False for a result whose own figures cannot be trusted, such as one that was cut off."""


class _Earlier(NamedTuple):
    point: Point
    analysis: Analysis


def write_history(
    sides: Sequence[Sequence[Path]], output: Path, *, settings: Settings
) -> list[TraceWarning]:
    """Results go by the time of their runs if all record one, and otherwise as given."""
    times = [_created(analyze(paths, settings=settings).source) for paths in sides]
    dated = {position: time for position, time in enumerate(times) if time is not None}
    by_time = len(dated) == len(sides)
    if by_time:
        sides = [sides[position] for position in sorted(dated, key=dated.__getitem__)]
    points = list(_points(sides, settings))
    warnings = list(dict.fromkeys(each for point in points for each in point.warnings))
    charts = [chart for figure in _FIGURES if (chart := _chart(points, *figure))]
    names = [
        {"name": shown(each.name), "verdict": each.verdict, "message": shown(" ".join(each.lines))}
        for each in points
    ]
    write_page(
        output,
        "history.html",
        {"points": points, "charts": charts, "by_time": by_time, "warnings": warnings},
        data={"history": {"points": names, "charts": charts}},
    )
    return warnings


def _created(source: Source) -> datetime | None:
    try:
        time = datetime.fromisoformat(source.created or "")
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _points(sides: Sequence[Sequence[Path]], settings: Settings) -> Iterator[Point]:
    """Reads each result again, so that only a few are in memory however long the history is."""
    # After a result that could not be compared, as on new hardware, the next may go with either.
    bases: list[_Earlier] = []
    best: dict[str, _Earlier] = {}
    for paths in sides:
        current = analyze(paths, settings=settings)
        source = current.source
        name = source.git_commit[:10] if source.git_commit else paths[0].name.removesuffix(".json")
        point = Point(name, paths[0], source, typical_of(current), current.warnings)
        if faults := _faults(point, current, settings.gate):
            yield point._replace(verdict="not judged", tone="caution", lines=faults, is_sound=False)
            continue
        results = [(base, _judge(base, point, current, settings.gate)) for base in bases]
        base, result = next((each for each in results if each[1].verdict), None) or (
            results[0] if results else (None, None)
        )
        if base is not None and result is not None:
            point = _judged(point, base.point, result)
        if result is not None and result.verdict is None:
            bases = [bases[0], _Earlier(point, current)]
            yield point
            continue
        # A marked regression is not marked again, as a drift, in every result after it.
        if point.verdict == "regression" or (bases and base is not bases[0]):
            best = {}
        others = {id(each): each for each in best.values() if each is not base}
        point = _with_drift(point, current, others.values(), settings.gate)
        bases = [_Earlier(point, current)]
        for figure in _WORSE:
            best[figure] = min(best.get(figure, bases[0]), bases[0], key=partial(_badness, figure))
        yield point


def _badness(figure: str, earlier: _Earlier) -> float:
    return _WORSE[figure] * (getattr(earlier.point.typical, figure) or 0)


def _named(analysis: Analysis, name: str) -> Analysis:
    return replace(analysis, source=replace(analysis.source, name=name))


def _faults(point: Point, analysis: Analysis, rules: GateSettings) -> list[str]:
    analysis = analysis.of_kind()
    side = SampledRun(analysis, point.name, launches_of(analysis, rules.skip_steps))
    return side_faults(side, rules.skip_steps)


def _judge(base: _Earlier, point: Point, analysis: Analysis, rules: GateSettings) -> GateResult:
    before, after = _named(base.analysis, base.point.name), _named(analysis, point.name)
    return compare_results(before, [after], rules).candidates[0]


def _judged(point: Point, base: Point, result: GateResult) -> Point:
    verdict = verdict_text(result)
    return point._replace(
        warnings=[*point.warnings, *(each for each in result.warnings if each.code in PAIR_CODES)],
        verdict=verdict.text,
        tone=verdict.tone,
        lines=[*(result.refusals or [result.message]), *result.notes],
        against=base.name,
        checks=(result.kinds or [result])[0].checks if result.verdict else (),
    )


def _with_drift(
    point: Point, analysis: Analysis, best: Iterable[_Earlier], rules: GateSettings
) -> Point:
    """Marks a result that is a regression from the best earlier one, in steps too small to see."""
    for earlier in best:
        result = _judge(earlier, point, analysis, rules)
        worse = [check for check in result.checks if check.outcome == "regression"]
        if result.verdict == "regression" and any(check.budget is None for check in worse):
            lead = f"Against {earlier.point.name}, the best earlier result:"
            return _judged(point, earlier.point, result)._replace(
                verdict="drift", lines=[f"{lead} {result.message}"]
            )
    return point


def _chart(
    points: Sequence[Point], figure: str, title: str, unit: str, metric: str | None
) -> dict[str, Any] | None:
    values = [getattr(point.typical, figure) if point.is_sound else None for point in points]
    if all(value is None for value in values):
        return None

    def outcome(point: Point) -> str | None:
        if point.verdict == "not judged":
            return point.verdict
        own = [check.outcome for check in point.checks if check.metric == metric]
        worst = max(own, key=SEVERITY.__getitem__, default=None)
        return "drift" if (worst, point.verdict) == ("regression", "drift") else worst

    return {"title": title, "unit": unit, "values": values, "outcomes": list(map(outcome, points))}
