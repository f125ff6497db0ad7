"""The page of figures across commits."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dashboards.packing import shown
from dashboards.page import write_page
from overlaptrace.analysis.overlap.typical import typical_of
from overlaptrace.api import analyze
from overlaptrace.model.comparison import Check
from overlaptrace.model.results import Source, TypicalStep
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.verdict import verdict_text
from overlaptrace.regression.checks import SEVERITY
from overlaptrace.regression.compare import compare_results
from overlaptrace.regression.verdict import PAIR_CODES

# The figure of a typical step, its title, its unit, and the metric of the checks that judge it.
_FIGURES = (
    ("overlap_pct", "Overlap", "%", "overlap_pct"),
    ("exposed_ns", "Exposed time a step", "ns", "exposed_ns"),
    ("step_ns", "Step time", "ns", "duration_ns"),
    ("comm_ns", "Communication a step", "ns", None),
)


class Point(NamedTuple):
    """One result, judged against the one before it."""

    name: str
    path: Path
    source: Source
    typical: TypicalStep
    warnings: list[TraceWarning]
    verdict: str = "first"
    tone: str = "quiet"
    message: str = ""
    checks: Sequence[Check] = ()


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
        {"name": shown(each.name), "verdict": each.verdict, "message": shown(each.message)}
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
    """Reads each result again, so that only two are in memory however long the history is."""
    previous = None
    for paths in sides:
        current = analyze(paths, settings=settings)
        source = current.source
        name = source.git_commit[:10] if source.git_commit else paths[0].name.removesuffix(".json")
        point = Point(name, paths[0], source, typical_of(current), current.warnings)
        if previous is not None:
            (result,) = compare_results(previous, [current], settings.gate).candidates
            verdict = verdict_text(result)
            point = point._replace(
                warnings=[*point.warnings, *(w for w in result.warnings if w.code in PAIR_CODES)],
                verdict=verdict.text,
                tone=verdict.tone,
                message=" ".join([result.message, *result.notes]),
                checks=result.checks if result.verdict else (),
            )
        yield point
        previous = current


def _chart(
    points: Sequence[Point], figure: str, title: str, unit: str, metric: str | None
) -> dict[str, Any] | None:
    values = [getattr(point.typical, figure) for point in points]
    if all(value is None for value in values):
        return None
    found = ([each.outcome for each in point.checks if each.metric == metric] for point in points)
    outcomes = [max(own, key=SEVERITY.__getitem__, default=None) for own in found]
    return {"title": title, "unit": unit, "values": values, "outcomes": outcomes}
