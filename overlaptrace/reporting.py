"""`overlaptrace.report`. It stands apart from the API, since the dashboards are built on that."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dashboards import write_report
from dashboards.runs import Side
from overlaptrace.api import PathLike, Paths, SettingsLike, paths_of, settings_of
from overlaptrace.model.results import Analysis
from overlaptrace.model.settings import Limits
from overlaptrace.model.trace import Trace
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.files import refuse_to_overwrite
from overlaptrace.runs.discovery import is_folder, split_history, split_variants
from overlaptrace.runs.saved_result import is_saved_result
from overlaptrace.support.errors import InputError


def report(
    *sources: Paths | Trace | Analysis,
    output: PathLike,
    history: bool = False,
    step_marker: str | None = None,
    settings: SettingsLike = None,
) -> list[TraceWarning]:
    """Writes the page of one run, or of several compared with the first. Returns its warnings.

    Paths are taken as `overlaptrace report` takes them. A `Trace` or an `Analysis` is a run of its
    own, and an `Analysis` has no timeline.
    """
    given, (page,) = _each(sources), paths_of([output])
    if not given:
        raise InputError("there is nothing to report on.", "Give a trace, a run or a result.")
    if step_marker is not None and any(isinstance(each, Trace) for each in given):
        raise InputError("a loaded trace already has its steps.", "Pass step_marker to load().")
    chosen = settings_of(settings, step_marker)
    refuse_to_overwrite(page, (each for each in given if isinstance(each, Path)))
    sides = _sides(given, history, chosen.limits)
    if history:
        from dashboards.history import write_history

        return write_history(sides, page, settings=chosen)
    return write_report(sides, page, settings=chosen)


def _each(sources: Iterable[object]) -> list[Path | Trace | Analysis]:
    found: list[Path | Trace | Analysis] = []
    for source in sources:
        if isinstance(source, Trace | Analysis):
            found.append(source)
        elif isinstance(source, str | os.PathLike):
            found += paths_of([source])
        elif isinstance(source, Iterable) and not isinstance(source, bytes):
            found += _each(source)
        else:
            raise TypeError(
                f"report takes paths, a Trace or an Analysis, not {type(source).__name__}. The "
                "page works out its own findings and verdicts, so pass what that was made from."
            )
    return found


def _sides(sources: Sequence[Path | Trace | Analysis], history: bool, limits: Limits) -> list[Side]:
    """The trace files make one side, which stands where the first of them was given."""
    sides: list[Side] = []
    files: list[Path] = []
    for source in sources:
        if not isinstance(source, Path):
            sides.append(source)
        elif is_folder(source, limits):
            results = split_history(source, limits) if history else []
            sides += [[each] for each in results or split_variants(source, limits)]
        elif history or is_saved_result(source):
            sides.append([source])
        else:
            if not files:
                sides.append(files)
            files.append(source)
    return sides
