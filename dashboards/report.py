"""From paths to the page of one run, of a comparison, or of a prediction."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from dashboards.examples import Example, find_examples
from dashboards.fixes import Fix, finding_fixes
from dashboards.page import write_page
from dashboards.ranks import Ranks
from dashboards.runs import Run, Side, explained_run, read_run
from dashboards.sweep import Sweep, read_sides, sweep_of
from dashboards.views import RunView
from overlaptrace.analysis.by_kind import predict_kinds, simulation_of
from overlaptrace.analysis.changes.options import Options, question_from
from overlaptrace.model.comparison import Comparison, GateResult
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.results import TypicalStep
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.files import refuse_to_overwrite
from overlaptrace.regression.compare import compare_results
from overlaptrace.support.errors import InputError
from overlaptrace.tables.job import open_job

# All sides share these. With plotly.js at 4.7 MB they keep a page under 12 MB.
_TIMELINE_BYTES = 5_000_000
_HEATMAP_CELLS = 80_000
_TABLE_ROWS = 400


def write_report(
    sides: Sequence[Side],
    output: Path,
    *,
    settings: Settings,
    gate: GateResult | None = None,
) -> list[TraceWarning]:
    """Writes the dashboard of one side, or of several compared with the first.

    Trace files of a side that are each a launch of their own become a side each. `gate` is shown
    in place of a comparison of the two sides. Returns the warnings that the page shows.
    """
    if not sides or (gate is not None and len(sides) != 2):
        raise InputError("a report needs at least one side, and a gate's report exactly two.")
    with ExitStack() as stack:
        if gate is not None:
            runs = [read_run(paths, settings, stack) for paths in sides]
            comparison = Comparison(base=gate.base, candidates=[gate], warnings=gate.warnings)
            return _write_comparison(runs, comparison, output, settings, gated=True)
        runs, lost = read_sides(sides, settings, stack)
        sweep = sweep_of(runs, lost, settings.gate)
        if len(runs) == 1:
            return _write_kinds(runs[0], output, sweep)
        base, *candidates = (run.whole for run in runs)
        comparison = compare_results(base, candidates, settings.gate, [run.graph for run in runs])
        return _write_comparison(runs, comparison, output, settings, sweep=sweep)


def write_prediction(
    paths: Sequence[Path], output: Path, *, settings: Settings, **options: Unpack[Options]
) -> Prediction:
    """Writes the page of one run, opened on the replay of a change, and returns the prediction."""
    question = question_from(options)
    refuse_to_overwrite(output, paths)
    with open_job(paths, settings) as job:
        run = explained_run(job, paths, settings, question.unprofiled_steps_ns)
        assert run.explained is not None
        graph = simulation_of(job) if run.whole.kinds else run.explained.simulation
        prediction = predict_kinds(graph, question)
        refuse_to_overwrite(output, run.files)
        run = run.of_kind(prediction.source.step_kind)
        ranks = _ranks(run)
        assert ranks is not None
        asked = []
        if question.changes:
            after = ranks.simulation.timing_after(question.changes)
            asked = [Fix(prediction, ranks, after)]
        view = _view(
            run, ranks, run.analysis.source.name, run.analysis.summary.typical, asked=asked
        )
        _write_views([view], output, asked=asked)
    return prediction


def _ranks(run: Run) -> Ranks | None:
    return Ranks(run.explained) if run.explained else None


def _write_kinds(run: Run, output: Path, sweep: Sweep | None) -> list[TraceWarning]:
    """One run. A server gets a tab for each kind of step."""
    refuse_to_overwrite(output, run.files)
    runs = [run.of_kind(own.source.step_kind) for own in run.whole.kinds] or [run]
    views = [
        _view(
            own, _ranks(own), own.analysis.source.name, own.analysis.summary.typical, at, len(runs)
        )
        for at, own in enumerate(runs)
    ]
    _write_views(views, output, sweep=sweep)
    return list(dict.fromkeys(each for view in views for each in view.warnings))


def _write_views(
    views: list[RunView], output: Path, *, asked: Sequence[Fix] = (), sweep: Sweep | None = None
) -> None:
    prediction = asked[0].about if asked else None
    context = {"runs": views, "comparison": None, "sweep": sweep, "prediction": prediction}
    data = {
        "runs": [view.data() for view in views],
        "openingFix": 0 if asked else None,
        "sweep": sweep and sweep.data(),
    }
    write_page(output, "report.html", context, data)


def _write_comparison(
    runs: list[Run],
    comparison: Comparison,
    output: Path,
    settings: Settings,
    *,
    gated: bool = False,
    sweep: Sweep | None = None,
) -> list[TraceWarning]:
    refuse_to_overwrite(output, (file for run in runs for file in run.files))
    # A tab's name, kind of step and typical step are those of the comparison's first table.
    sides = [comparison.base, *(result.candidate for result in comparison.candidates)]
    runs = [run.of_kind(side.source.step_kind) for run, side in zip(runs, sides, strict=True)]
    examples = find_examples(runs, comparison, settings.gate.skip_steps)
    unshown = [each.move for each in examples if not each.panes]
    examples = [each for each in examples if each.panes]
    views = [
        _view(run, _ranks(run), side.name, side.typical, at, len(runs), examples)
        for at, (run, side) in enumerate(zip(runs, sides, strict=True))
    ]
    details = [view.detail for view in views]
    examples = [each for each in examples if each.is_kept(details)]
    write_page(
        output,
        "report.html",
        {
            "runs": views,
            "comparison": comparison,
            "examples": examples,
            "unshown": unshown,
            "gated": gated,
            "sweep": sweep,
            "prediction": None,
        },
        data={
            "runs": [view.data() for view in views],
            "moves": [each.data(details) for each in examples],
            "sweep": sweep and sweep.data(),
        },
    )
    return comparison.warnings


def _view(
    run: Run,
    ranks: Ranks | None,
    name: str,
    typical: TypicalStep,
    side: int = 0,
    sides: int = 1,
    examples: Sequence[Example] = (),
    asked: Sequence[Fix] = (),
) -> RunView:
    fixes = finding_fixes(ranks, run.explained.changes) if ranks and run.explained else []
    return RunView(
        name,
        typical,
        run,
        ranks,
        [*asked, *fixes],
        compared=[
            each.scene(pane) for each in examples for pane in each.panes if pane.side == side
        ],
        opens_comparison=any(pane.side == side for each in examples[:1] for pane in each.panes),
        most_bytes=_TIMELINE_BYTES // sides,
        most_rows=max(_TABLE_ROWS // sides, 8),
        most_cells=_HEATMAP_CELLS // sides,
    )
