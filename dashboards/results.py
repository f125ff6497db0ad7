"""The results of a history: read, put in order and named apart."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dashboards.runs import Side, first_path
from overlaptrace.api import analyze
from overlaptrace.model.results import Source, TypicalStep
from overlaptrace.model.settings import Settings
from overlaptrace.regression.checks.refusals import side_faults
from overlaptrace.regression.statistics.pairing import Sampler
from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped

# The longest label that a chart's axis has room for.
_LABEL_WIDTH = 24


class Result(NamedTuple):
    name: str
    side: Side
    source: Source
    typical: TypicalStep
    faults: list[str]
    """Why its own figures cannot be trusted, as when it was cut off."""

    @property
    def is_sound(self) -> bool:
        return not self.faults

    @property
    def file_name(self) -> str:
        return path.name if (path := first_path(self.side)) else self.source.name


def read_results(sides: Sequence[Side], settings: Settings) -> tuple[list[Result], list[str]]:
    """The results, and why each of the others cannot be read. Raises if none can be."""
    results, errors = [], []
    for given in sides:
        try:
            analysis = analyze(given, settings=settings).of_kind()
        except InputError as error:
            errors.append(error)
            continue
        commit, skipped = analysis.source.git_commit, settings.gate.skip_steps
        name = commit[:10] if commit else _place(given, analysis.source)[0]
        side = Sampler(skipped).alone(analysis, name)
        faults = side_faults(side, skipped)
        results.append(Result(name, given, analysis.source, side.figures.typical, faults))
    if not results:
        raise errors[0]
    if are_dated(results):
        times = [time for result in results if (time := _created(result.source))]
        results = [results[at] for at in sorted(range(len(times)), key=times.__getitem__)]
    return _named_apart(results), list(map(str, errors))


def are_dated(results: Sequence[Result]) -> bool:
    return all(_created(result.source) for result in results)


def _created(source: Source) -> datetime | None:
    try:
        time = datetime.fromisoformat(source.created or "")
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _place(side: Side, source: Source) -> tuple[str, str]:
    """The names of its file and its folder. One in memory has only its own."""
    if (path := first_path(side)) is None:
        return source.name, ""
    return path.name.removesuffix(".json"), path.absolute().parent.name


def _named_apart(results: Sequence[Result]) -> list[Result]:
    """Results that share a name get the first thing that tells them all apart, or else a number."""
    details: list[Callable[[Result], str]] = [
        lambda result: result.source.variant or "",
        lambda result: _place(result.side, result.source)[0],
        lambda result: _place(result.side, result.source)[1],
    ]
    names: dict[int, str] = {}
    for name, own in grouped(range(len(results)), lambda at: results[at].name).items():
        choices = ([f"{name} {detail(results[at])}".strip() for at in own] for detail in details)
        apart = (each for each in ([name] * len(own), *choices) if len(set(each)) == len(own))
        names |= dict(zip(own, map(_elided, next(apart, [name] * len(own))), strict=True))
    for own in grouped(sorted(names), names.__getitem__).values():
        if len(own) > 1:
            names |= {at: f"{names[at]} #{number}" for number, at in enumerate(own, 1)}
    return [result._replace(name=names[at]) for at, result in enumerate(results)]


def _elided(name: str) -> str:
    """Keeps both ends, since a date or a number usually comes last."""
    head = _LABEL_WIDTH // 2 - 2
    return name if len(name) <= _LABEL_WIDTH else f"{name[:head]}…{name[head + 1 - _LABEL_WIDTH :]}"
