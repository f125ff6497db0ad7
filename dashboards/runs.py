"""One side of a report: its results, and the way back to its rows."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, Self

from overlaptrace.analysis.explain import explain_job, predict_command
from overlaptrace.analysis.overlap.timeline import Timeline, timelines
from overlaptrace.model.explanation import Explanation, Location
from overlaptrace.model.job import Job
from overlaptrace.model.results import Analysis, RankFigures
from overlaptrace.model.settings import Settings
from overlaptrace.runs.discovery import is_saved_result
from overlaptrace.runs.folder import MANIFEST_NAME
from overlaptrace.runs.saved_result import read_result
from overlaptrace.tables.job import open_job


class Owner(NamedTuple):
    """Whose timeline it is."""

    launch: int
    rank: int
    device: int | None

    @classmethod
    def of(cls, thing: RankFigures | Location | Timeline) -> Self:
        return cls(thing.launch, thing.rank, thing.device)


class Place(NamedTuple):
    """A stretch that the page links to, on the clock of the interval table."""

    owner: Owner
    step: int | None
    start_ns: int
    end_ns: int

    @classmethod
    def of(cls, moment: Location) -> Self:
        return cls(Owner.of(moment), moment.step, moment.start_ns, moment.end_ns)


@dataclass(frozen=True)
class Run:
    """A saved result has neither an explanation nor a job."""

    analysis: Analysis
    files: list[Path]
    explanation: Explanation | None = None
    job: Job | None = None

    def timelines(self, owners: Collection[Owner]) -> Iterator[tuple[Timeline, dict[int, str]]]:
        """Each owner's timeline and the names of its streams, one rank in memory at a time."""
        if self.job is None:
            return
        for trace in self.job.ranks({(owner.launch, owner.rank) for owner in owners}):
            names = dict(trace.streams.select("stream", "name").iter_rows())
            yield from ((each, names) for each in timelines(trace) if Owner.of(each) in owners)

    def evidence(self, most_rows: int) -> list[Place]:
        """What the findings and tables link to; the top of every list comes first."""
        if self.explanation is None:
            return []
        lists = (
            [each.evidence[0] for each in self.explanation.findings if each.evidence],
            [each.longest for each in self.explanation.exposed],
            [each.example for each in self.explanation.collectives],
            [moment for each in self.explanation.findings for moment in each.evidence[1:]],
        )
        in_turn = zip_longest(*(moments[:most_rows] for moments in lists))
        return [Place.of(moment) for moments in in_turn for moment in moments if moment]


def read_run(paths: Sequence[Path], settings: Settings, stack: ExitStack) -> Run:
    """The run's rows can be read until `stack` is closed."""
    if len(paths) == 1 and is_saved_result(paths[0]):
        return Run(read_result(paths[0]), list(paths))
    job = stack.enter_context(open_job(paths, settings))
    explained = explain_job(job, predict_command(paths, settings))
    manifests = [path / MANIFEST_NAME for path in paths]
    return Run(explained.analysis, [*job.files, *manifests], explained.explanation, job)
