"""From paths to results: the analyzers run on each process, and their results are put together.

As in `parsers.reading`, whatever needs polars is imported late.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from overlaptrace.model.explanation import Explanation
from overlaptrace.model.results import Analysis, RankFigures
from overlaptrace.model.settings import Settings
from overlaptrace.runs.placement import Capture
from overlaptrace.tables import per_file
from overlaptrace.tables.survey import Survey, reduce_files, survey

if TYPE_CHECKING:
    from distributed import Client

    from overlaptrace.model.trace import Trace


@dataclass(frozen=True)
class Study:
    """An input's figures, and a way back to the rows of any of its ranks."""

    analysis: Analysis
    _survey: Survey[Any]
    _settings: Settings

    @property
    def files(self) -> list[Path]:
        return list(self._survey.files)

    @property
    def launch_starts(self) -> dict[int, int]:
        """The earliest time in each launch."""
        starts = [(each.launch, each.identity.start_ns) for each in self._survey.results]
        starts += [(each.launch, each.steps[0].start_ns or 0) for each in self.analysis.ranks]
        return dict(sorted(starts, reverse=True))

    def ranks(self, chosen: Collection[tuple[int, int]] | None = None) -> Iterator["Trace"]:
        """The trace of each chosen (launch, rank), or of all, read one file at a time."""
        found = self._survey
        captures = [each for each in found.results if chosen is None or _owner(each) in chosen]
        # A file of several processes is read once for the ranks that follow one another in it.
        runs = [(path, list(own)) for path, own in groupby(captures, lambda each: each.path)]
        outcomes = reduce_files(
            [found.files[path] for path, _ in runs], self._settings, per_file.whole_trace
        )
        traces = (
            (capture, outcome.processes[capture.position][1])
            for (_, own), outcome in zip(runs, outcomes, strict=True)
            for capture in own
        )
        for _, parts in groupby(traces, lambda pair: _owner(pair[0])):
            yield _joined(found, parts)


@dataclass(frozen=True)
class ExplainedStudy(Study):
    explanation: Explanation


def study(paths: Sequence[Path], settings: Settings, client: "Client | None" = None) -> Study:
    found = survey(paths, settings, per_file.figures, client)
    return Study(_analysis(found, found.results), found, settings)


def explained_study(
    paths: Sequence[Path], settings: Settings, client: "Client | None" = None
) -> ExplainedStudy:
    found = survey(paths, settings, per_file.digests, client)
    from overlaptrace.analysis.explain import explain_digests

    figures = {capture: [each.figures for each in own] for capture, own in found.results.items()}
    analysis = _analysis(found, figures)
    digests = [
        digest.placed(capture.launch, capture.rank, capture.step_shift)
        for capture, own in found.results.items()
        for digest in own
    ]
    return ExplainedStudy(analysis, found, settings, explain_digests(analysis, digests))


def load_trace(
    paths: Sequence[Path], settings: Settings, client: "Client | None" = None
) -> "Trace":
    found = survey(paths, settings, per_file.whole_trace, client)
    return _joined(found, found.results.items())


def _owner(capture: Capture) -> tuple[int, int]:
    return capture.launch, capture.rank


def _joined(found: Survey[Any], parts: Iterable[tuple[Capture, "Trace"]]) -> "Trace":
    from overlaptrace.model.trace import concat_traces, relabel

    traces = [relabel(trace, each.launch, each.rank, each.step_shift) for each, trace in parts]
    return replace(concat_traces(traces), source=found.source, warnings=found.warnings)


def _analysis(found: Survey[Any], figures: dict[Capture, list[RankFigures]]) -> Analysis:
    from overlaptrace.analysis.overlap.figures import join_captures, placed
    from overlaptrace.analysis.overlap.summary import analysis_of

    ranks = join_captures(
        [
            placed(entry, capture.launch, capture.rank, capture.step_shift)
            for capture, entries in figures.items()
            for entry in entries
        ]
    )
    return analysis_of(ranks, found.source, found.warnings)
