"""The page of figures across commits."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from dashboards.packing import shown
from dashboards.page import write_page
from dashboards.results import Result, are_dated, read_results
from dashboards.runs import Side
from overlaptrace.api import analyze, graph_sources
from overlaptrace.model.comparison import Check, GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis, Source
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.output.regression.verdict import drift_lines, verdict_text
from overlaptrace.regression.checks.metrics import SEVERITY
from overlaptrace.regression.compare import compare_results
from overlaptrace.regression.drift.removal import GraphSource
from overlaptrace.regression.statistics.lasting import Level, find_levels
from overlaptrace.regression.verdict import PAIR_CODES
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, percent

# The figure of a typical step, its title, its unit, and the metric of the checks that judge it.
_FIGURES = (
    ("overlap_pct", "Overlap", "%", "overlap_pct"),
    ("exposed_ns", "Exposed time a step", "ns", "exposed_ns"),
    ("step_ns", "Step time", "ns", "duration_ns"),
    ("comm_ns", "Communication a step", "ns", None),
)
# For each figure that a drift is judged by: 1 if more is worse.
_WORSE = {"step_ns": 1, "exposed_ns": 1, "overlap_pct": -1}
_LASTING = "lasting change"


class Point(NamedTuple):
    """One result, judged against the last sound one before it."""

    result: Result
    warnings: list[TraceWarning]
    verdict: str = "first"
    tone: str = "quiet"
    lines: Sequence[str] = ()
    against: str | None = None
    checks: Sequence[Check] = ()


class Change(NamedTuple):
    """A lasting change of one figure. The positions of its levels are those of the history."""

    figure: str
    before: Level
    after: Level
    is_bad: bool

    @property
    def position(self) -> int:
        return self.after.positions[0]

    @property
    def text(self) -> str:
        before, after = self.before, self.after
        share = (
            percent(100 * (after.mean / before.mean - 1), signed=True, decimals=1)
            if before.mean
            else ""
        )
        return (
            f"{'Step' if self.figure == 'step_ns' else 'Exposed'} time went from "
            f"{duration(before.mean)} to {duration(after.mean)}{share and f' ({share})'} and "
            f"stayed there: the means of {len(before.positions):,} results before, and "
            f"{len(after.positions):,} from then on."
        )


class _Read(NamedTuple):
    result: Result
    analysis: Analysis
    graph: GraphSource


def write_history(sides: Sequence[Side], output: Path, *, settings: Settings) -> list[TraceWarning]:
    """Results go by the time of their runs if all record one, and otherwise as given."""
    results, unreadable = read_results(sides, settings)
    changes = _lasting_changes(results, settings.gate)
    bad = grouped((each for each in changes if each.is_bad), lambda each: each.position)
    points = [
        _with_changes(point, bad.get(position, ()))
        for position, point in enumerate(_points(results, bad, settings))
    ]
    warnings = list(dict.fromkeys(each for point in points for each in point.warnings))
    charts = [chart for figure in _FIGURES if (chart := _chart(points, changes, *figure))]
    names = [
        {
            "name": shown(each.result.name),
            "verdict": each.verdict,
            "message": shown(" ".join(each.lines)),
        }
        for each in points
    ]
    context = {
        "headline": _headline(points),
        "points": points,
        "lasting": changes,
        "unreadable": unreadable,
        "charts": charts,
        "by_time": are_dated(results),
        "warnings": warnings,
    }
    write_page(output, "history.html", context, {"history": {"points": names, "charts": charts}})
    skipped = (TraceWarning(Code.FILE_PASSED_OVER, f"skipped {text}") for text in unreadable)
    return [*skipped, *warnings]


def _headline(points: Sequence[Point]) -> str:
    verdicts = [point.verdict for point in points]
    found = [
        count_of(verdicts.count(each), each)
        for each in ("regression", _LASTING)
        if each in verdicts
    ]
    found += ["a slow drift"] * ("drift" in verdicts)
    return " and ".join(found).capitalize() or (
        "No regression" if "pass" in verdicts else "No verdict"
    )


def _setting(source: Source) -> tuple[object, ...]:
    """Only results that share it are pooled: new hardware is no change of the job."""
    emulation = source.emulation and (source.emulation.rank, source.emulation.link_digest)
    return source.device, source.world_size, source.link, emulation, source.step_kind, source.stacks


def _lasting_changes(results: Sequence[Result], rules: GateSettings) -> list[Change]:
    sound = [at for at, each in enumerate(results) if each.is_sound and not rules.budgets_only]
    changes = []
    for own in grouped(sound, lambda at: _setting(results[at].source)).values():
        faster = set()
        for figure, tolerance in (
            ("step_ns", rules.step_time_tolerance),
            ("exposed_ns", rules.exposed_tolerance),
        ):
            times = [getattr(results[at].typical, figure) for at in own]
            levels = [
                level._replace(positions=[own[at] for at in level.positions])
                for level in find_levels(times, tolerance, rules)
            ]
            for before, after in pairwise(levels):
                # As at the gate, a faster step excuses more exposed time.
                is_bad = after.mean > before.mean and after.positions[0] not in faster
                changes.append(Change(figure, before, after, is_bad))
                if not (is_bad or rules.strict):
                    faster.add(after.positions[0])
    return sorted(changes, key=lambda change: change.position)


def _with_changes(point: Point, changes: Sequence[Change]) -> Point:
    """A lasting change settles what one pair of results left open, or could not see."""
    if not changes:
        return point
    lines = [change.text for change in changes]
    if point.verdict == "regression":
        return point._replace(lines=[*point.lines, *lines])
    return point._replace(verdict=_LASTING, tone="bad", lines=lines, against=None)


def _points(
    results: Sequence[Result], changed_at: Collection[int], settings: Settings
) -> Iterator[Point]:
    """Reads each result again, so that only a few are in memory however long the history is."""
    rules = settings.gate
    # After a result that could not be compared, as on new hardware, the next may go with either.
    bases: list[_Read] = []
    best: dict[str, _Read] = {}
    for position, result in enumerate(results):
        analysis = analyze(result.side, settings=settings)
        analysis = replace(analysis, source=replace(analysis.source, name=result.name))
        current = _Read(result, analysis, *graph_sources([result.side], settings, None))
        point = Point(result, analysis.warnings)
        if not result.is_sound:
            yield point._replace(verdict="not judged", tone="caution", lines=result.faults)
            continue
        verdicts = [(base, _judge(base, current, rules)) for base in bases]
        base, verdict = next((each for each in verdicts if each[1].verdict), None) or (
            verdicts[0] if verdicts else (None, None)
        )
        if verdict is not None:
            point = _judged(point, verdict)
        if verdict is not None and verdict.verdict is None:
            bases = [bases[0], current]
            yield point
            continue
        # What has been marked is not marked again, as a drift, in every result after it.
        is_marked = point.verdict == "regression" or position in changed_at
        if is_marked or (bases and base is not bases[0]):
            best = {}
        others = {id(each): each for each in best.values() if each is not base}
        point = _with_drift(point, current, others.values(), rules)
        bases = [current]
        for figure in _WORSE:
            best[figure] = min(best.get(figure, current), current, key=partial(_badness, figure))
        yield point


def _badness(figure: str, earlier: _Read) -> float:
    return _WORSE[figure] * (getattr(earlier.result.typical, figure) or 0)


def _judge(base: _Read, current: _Read, rules: GateSettings) -> GateResult:
    graphs = base.graph, current.graph
    return compare_results(base.analysis, [current.analysis], rules, graphs).candidates[0]


def _judged(point: Point, result: GateResult) -> Point:
    verdict = verdict_text(result)
    return point._replace(
        warnings=[*point.warnings, *(each for each in result.warnings if each.code in PAIR_CODES)],
        verdict=verdict.text,
        tone=verdict.tone,
        lines=[*(result.refusals or [result.message]), *result.notes, *drift_lines(result)],
        against=result.base.name,
        checks=(result.kinds or [result])[0].checks if result.verdict else (),
    )


def _with_drift(point: Point, current: _Read, best: Iterable[_Read], rules: GateSettings) -> Point:
    """Marks a result that is a regression from the best earlier one, in steps too small to see."""
    for earlier in best:
        result = _judge(earlier, current, rules)
        worse = [check for check in result.checks if check.outcome == "regression"]
        if result.verdict == "regression" and any(check.budget is None for check in worse):
            lead = f"Against {earlier.result.name}, the best earlier result:"
            return _judged(point, result)._replace(
                verdict="drift", lines=[f"{lead} {result.message}"]
            )
    return point


def _chart(
    points: Sequence[Point],
    changes: Sequence[Change],
    figure: str,
    title: str,
    unit: str,
    metric: str | None,
) -> dict[str, Any] | None:
    results = [point.result for point in points]
    values = [getattr(each.typical, figure) if each.is_sound else None for each in results]
    if all(value is None for value in values):
        return None
    own = [change for change in changes if change.figure == figure]
    lasting = {change.position for change in own if change.is_bad}

    def outcome(position: int, point: Point) -> str | None:
        if point.verdict == "not judged":
            return point.verdict
        outcomes = [check.outcome for check in point.checks if check.metric == metric]
        worst = max(outcomes, key=SEVERITY.__getitem__, default=None)
        if position in lasting and worst != "regression":
            return _LASTING
        return "drift" if (worst, point.verdict) == ("regression", "drift") else worst

    levels = {
        (level.positions[0], level.positions[-1], level.mean)
        for change in own
        for level in (change.before, change.after)
    }
    return {
        "title": title,
        "unit": unit,
        "values": values,
        "outcomes": [outcome(*each) for each in enumerate(points)],
        "levels": sorted(levels),
    }
