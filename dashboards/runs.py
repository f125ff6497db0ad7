"""One side of a report: its results, and the way back to its rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from overlaptrace.analysis.by_kind import explain_one_kind, simulation_of
from overlaptrace.analysis.explain import Explained
from overlaptrace.analysis.overlap.saved import load_result
from overlaptrace.analysis.overlap.summary import analyze_job
from overlaptrace.analysis.overlap.timeline import Timeline, timelines
from overlaptrace.model.explanation import Explanation, Location
from overlaptrace.model.job import Job, LoadedJob
from overlaptrace.model.results import Analysis, RankFigures
from overlaptrace.model.settings import Settings
from overlaptrace.model.trace import Trace
from overlaptrace.regression.drift.removal import GraphSource
from overlaptrace.runs.discovery import is_saved_result
from overlaptrace.runs.manifest import MANIFEST_NAME, Manifest
from overlaptrace.tables.job import StoredJob, open_job

Side: TypeAlias = Sequence[Path] | Trace | Analysis
"""The paths of one run or of a saved result, or either of those in memory."""


class Owner(NamedTuple):
    """Whose timeline it is."""

    launch: int
    rank: int
    device: int | None

    @classmethod
    def of(cls, thing: RankFigures | Location | Timeline) -> Self:
        return cls(thing.launch, thing.rank, thing.device)


class Place(NamedTuple):
    """A stretch of one timeline, on the clock of the interval table."""

    owner: Owner
    start_ns: int
    end_ns: int


class Scene(NamedTuple):
    """What a link opens: a stack of ranks in one step, and perhaps something marked."""

    owners: tuple[Owner, ...]
    step: int | None
    mark: Place | None = None
    call: int | None = None
    """The `collective_id` of the marked call, if it was matched."""


@dataclass(frozen=True)
class Run:
    """A saved result has only the first two. Of a server, it shows one kind of step."""

    analysis: Analysis
    files: list[Path]
    explained: Explained | None = None
    job: Job | None = None
    manifest: Manifest | None = None
    every_kind: Analysis | None = None
    again: "Callable[[str], Run] | None" = None
    graph: GraphSource = lambda: None
    """As `gate` builds it, of every kind of step."""

    @property
    def whole(self) -> Analysis:
        return self.every_kind or self.analysis

    def of_kind(self, kind: str | None) -> "Run":
        if kind is None or kind == self.analysis.source.step_kind:
            return self
        return self.again(kind) if self.again else replace(self, analysis=self.whole.of_kind(kind))

    @property
    def explanation(self) -> Explanation | None:
        return self.explained.explanation if self.explained else None

    def timelines(self, owners: Collection[Owner]) -> Iterator[tuple[Timeline, dict[int, str]]]:
        """Each owner's timeline and the names of its streams, one rank in memory at a time."""
        if self.job is None or not owners:
            return
        for trace in self.job.ranks({(owner.launch, owner.rank) for owner in owners}):
            names = dict(trace.streams.select("stream", "name").iter_rows())
            yield from ((each, names) for each in timelines(trace) if Owner.of(each) in owners)


def first_path(side: Side) -> Path | None:
    return side[0] if isinstance(side, Sequence) else None


def read_run(side: Side, settings: Settings, stack: ExitStack) -> Run:
    """The run's rows can be read until `stack` is closed."""
    if isinstance(side, Analysis):
        return Run(side.of_kind(), [], every_kind=side)
    if isinstance(side, Trace):
        return explained_run(LoadedJob(side), [], settings)
    if len(side) == 1 and is_saved_result(side[0]):
        return replace(read_run(load_result(side[0]), settings, stack), files=list(side))
    return explained_run(stack.enter_context(open_job(side, settings)), side, settings)


def read_runs(paths: Side, settings: Settings, stack: ExitStack) -> list[Run]:
    """One run, unless each path is a file from another launch, as are a before and an after."""
    if not isinstance(paths, Sequence) or len(paths) == 1:
        return [read_run(paths, settings, stack)]
    job = stack.enter_context(open_job(paths, settings))
    if (
        len(job.launches) == len(paths)
        and all(map(Path.is_file, paths))
        and not job.inputs.manifests
    ):
        return [read_run([path], settings, stack) for path in paths]
    return [explained_run(job, paths, settings)]


def explained_run(
    job: Job,
    paths: Sequence[Path],
    settings: Settings,
    unprofiled_ns: Mapping[str | None, int] | None = None,
    kind: str | None = None,
) -> Run:
    own, explained = explain_one_kind(
        job, paths or [Path("PATH")], settings, unprofiled_ns or {}, kind
    )
    whole = analyze_job(job) if explained.analysis.source.step_kind else None
    files, manifest = (job.files, job.inputs.manifest) if isinstance(job, StoredJob) else ([], None)
    files = [*files, *(path / MANIFEST_NAME for path in paths)]
    again = partial(explained_run, job, paths, settings, unprofiled_ns)
    graph = cache(partial(simulation_of, job))
    return Run(explained.analysis, files, explained, own, manifest, whole, again, graph)
