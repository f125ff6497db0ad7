"""From paths to the page of one run, or of a comparison."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dashboards.detail import keep_detail
from dashboards.moves import MoveView, move_views
from dashboards.page import write_page
from dashboards.runs import Run, read_run
from dashboards.views import RunView
from overlaptrace.analysis.overlap.typical import typical_of
from overlaptrace.model.comparison import Comparison, GateResult
from overlaptrace.model.results import TypicalStep
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.files import refuse_to_overwrite
from overlaptrace.support.errors import InputError

# All sides share these. With plotly.js at 4.7 MB they keep a page under 12 MB.
_TIMELINE_BYTES = 3_500_000
_HEATMAP_CELLS = 80_000
_TABLE_ROWS = 400


def write_report(
    sides: Sequence[Sequence[Path]],
    output: Path,
    *,
    settings: Settings,
    gate: GateResult | None = None,
) -> list[TraceWarning]:
    """Writes the dashboard of one side, or of several compared with the first.

    A side is a saved result, or the paths of one run. `gate` is shown in place of a comparison of
    the two sides. Returns the warnings that the page shows.
    """
    if not sides or (gate is not None and len(sides) != 2):
        raise InputError("a report needs at least one side, and a gate's report exactly two.")
    with ExitStack() as stack:
        return _write([read_run(paths, settings, stack) for paths in sides], output, settings, gate)


def _write(
    runs: list[Run], output: Path, settings: Settings, gate: GateResult | None
) -> list[TraceWarning]:
    refuse_to_overwrite(output, (file for run in runs for file in run.files))
    comparison = _compare(runs, settings, gate)
    moves = move_views(runs, comparison, settings.gate.skip_steps) if comparison else []
    views = [_view(runs, at, *side, moves) for at, side in enumerate(_sides(runs, comparison))]
    details = [view.detail for view in views]
    moves = [move for move in moves if move.is_kept(details)]
    write_page(
        output,
        "report.html",
        {"runs": views, "comparison": comparison, "moves": moves, "gated": gate is not None},
        data={
            "runs": [view.data() for view in views],
            "moves": [move.data(details) for move in moves],
        },
    )
    return comparison.warnings if comparison else views[0].warnings


def _compare(runs: list[Run], settings: Settings, gate: GateResult | None) -> Comparison | None:
    if gate is not None:
        return Comparison(base=gate.base, candidates=[gate], warnings=gate.warnings)
    if len(runs) == 1:
        return None
    from overlaptrace.regression.compare import compare_results

    return compare_results(runs[0].analysis, [run.analysis for run in runs[1:]], settings.gate)


def _sides(runs: list[Run], comparison: Comparison | None) -> list[tuple[str, TypicalStep]]:
    """Each tab's name and typical step. In a comparison they are those of its first table."""
    if comparison is None:
        return [(runs[0].analysis.source.name, typical_of(runs[0].analysis))]
    sides = [comparison.base, *(result.candidate for result in comparison.candidates)]
    return [(side.name, side.typical) for side in sides]


def _view(
    runs: list[Run], position: int, name: str, typical: TypicalStep, moves: list[MoveView]
) -> RunView:
    run, share = runs[position], len(runs)
    most_rows = max(_TABLE_ROWS // share, 8)
    compared = [pane.place for move in moves for pane in move.panes if pane.side == position]
    detail = keep_detail(run, [*compared, *run.evidence(most_rows)], _TIMELINE_BYTES // share)
    return RunView(name, typical, run, detail, most_rows, _HEATMAP_CELLS // share)
