"""The Python API: the same functions that the commands call.

Whatever needs polars is imported late, so that the workers start while this process imports it.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack, cast

from overlaptrace.model.comparison import Comparison, GateResult
from overlaptrace.model.explanation import Explanation
from overlaptrace.model.job import Job, LoadedJob
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.results import Analysis
from overlaptrace.model.settings import Settings
from overlaptrace.runs.discovery import is_saved_result, split_variants
from overlaptrace.settings import load_settings, override, parse_settings
from overlaptrace.support.errors import InputError
from overlaptrace.support.imports import needed_soon
from overlaptrace.support.text import count_of
from overlaptrace.tables.job import open_job

if TYPE_CHECKING:
    from distributed import Client

    from overlaptrace.analysis.changes.options import Links, Number, Options
    from overlaptrace.analysis.explain import Reading
    from overlaptrace.analysis.graph.simulation import Simulation
    from overlaptrace.model.trace import Trace

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]
Side: TypeAlias = "Paths | Trace | Analysis"
SettingsLike: TypeAlias = Settings | Mapping[str, object] | PathLike | None
_Graph = TypeVar("_Graph")


@dataclass(frozen=True, eq=False, repr=False)
class JobGraph:
    """A job's dependency graph, from `load_graph`. Pass it to `explain` and `predict`."""

    _readings: "Mapping[str | None, Reading]"
    _paths: Sequence[Path]
    _settings: Settings

    @property
    def _simulation(self) -> "Simulation":
        return next(iter(self._readings.values())).simulation

    def __repr__(self) -> str:
        graph = self._simulation.graph
        ranks = count_of(graph.ranks["rank"].n_unique(), "rank")
        return f"<JobGraph {graph.source.name!r}: {ranks}>"


def load(
    *paths: Paths,
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
) -> "Trace":
    """The tables of every rank, in memory."""
    with open_job(paths_of(paths), settings_of(settings, step_marker), client) as job:
        return job.load()


def analyze(
    *sources: Side,
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
) -> Analysis:
    """Overlap and exposed communication for each step, for each rank and overall."""
    if len(sources) == 1 and isinstance(sources[0], Analysis):
        return sources[0]
    if _loaded(sources, step_marker) is None:
        sources = tuple(paths := paths_of(sources))
        if len(paths) == 1 and is_saved_result(paths[0]):
            from overlaptrace.analysis.overlap.saved import load_result

            return load_result(paths[0])
    needed_soon("overlaptrace.analysis.overlap.summary")
    with _job(sources, step_marker, settings, client, host=False) as job:
        from overlaptrace.analysis.overlap.summary import analyze_job

        return analyze_job(job)


def explain(
    *sources: "Paths | Trace | JobGraph",
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
    link: "Links" = None,
    unprofiled_step: "Number" = None,
) -> Explanation:
    """Where a step's time goes, why communication is exposed, and what each fix would gain."""
    return explain_graph(sources, step_marker, settings, client, link, unprofiled_step)[0]


def explain_graph(
    sources: Sequence[Any],
    step_marker: str | None,
    settings: SettingsLike,
    client: "Client | None",
    link: "Links",
    unprofiled_step: "Number",
) -> tuple[Explanation, JobGraph]:
    """`explain`, with the graph that it was given or has loaded."""
    # The graph needs scipy, which the other commands start without.
    from overlaptrace.analysis.by_kind import explain_kinds
    from overlaptrace.analysis.changes.options import links_from, unprofiled_steps_ns

    links, steps_ns = links_from(link), unprofiled_steps_ns(unprofiled_step)
    if any(isinstance(own, float) for _, own in links):
        raise InputError(
            "explain takes the link that the job has, not a factor.", "Try it in predict."
        )
    graph = _given(JobGraph, sources, step_marker) or load_graph(
        *sources, step_marker=step_marker, settings=settings, client=client
    )
    return explain_kinds(graph._readings, graph._paths, graph._settings, links, steps_ns), graph


def load_graph(
    *sources: "Paths | Trace",
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
) -> JobGraph:
    """Reads a job once, for any number of calls of `explain` and `predict`."""
    from overlaptrace.analysis.by_kind import read_kinds

    paths, given = [Path("PATH")], sources  # What a finding's command says for a loaded trace.
    if _loaded(sources, step_marker) is None:
        given = tuple(paths := paths_of(sources))
    chosen = settings_of(settings, step_marker)
    with _job(given, step_marker, chosen, client) as job:
        return JobGraph(read_kinds(job), paths, chosen)


def load_simulation(
    *sources: "Paths | Trace",
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
) -> "Simulation":
    """The part of a `JobGraph` that a replay needs, which takes less to build."""
    from overlaptrace.analysis.by_kind import simulation_of

    with _job(sources, step_marker, settings, client) as job:
        return simulation_of(job)


def can_be_replayed(graph: JobGraph) -> bool:
    """Whether `predict` would answer for any kind of its steps."""
    return any(own.simulation.refusal is None for own in graph._readings.values())


def predict(
    *sources: "Paths | Trace | JobGraph",
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
    **changes: "Unpack[Options]",
) -> Prediction:
    """The critical path, and the step time under changes, which are named as the flags are.

    For example `predict("traces", link=2, scale={"attention": 0.5})`. `link` and `host` are speeds,
    and `scale` and `scale_host` are times. Raises InputError for a trace that cannot be replayed,
    and for a change that cannot be made.
    """
    from overlaptrace.analysis.by_kind import predict_kinds
    from overlaptrace.analysis.changes.options import question_from
    from overlaptrace.analysis.graph.simulation import Simulation

    question = question_from(changes)
    if graph := _given(JobGraph, sources, step_marker):
        return predict_kinds(graph._simulation, question)
    files = cast("Sequence[Paths | Trace]", sources)
    simulation = _given(Simulation, sources, step_marker) or load_simulation(
        *files, step_marker=step_marker, settings=settings, client=client
    )
    return predict_kinds(simulation, question)


def compare(
    base: Side,
    *candidates: Side,
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
    **gate_settings: object,
) -> Comparison:
    """Each candidate beside the base. A folder of variants may be given alone."""
    from overlaptrace.regression.compare import compare_results

    chosen = settings_of(settings, step_marker)
    rules = override(chosen.gate, **gate_settings)
    sides: Sequence[Side] = (base, *candidates)
    if not candidates and isinstance(base, str | os.PathLike):
        sides = split_variants(paths_of([base])[0], chosen.limits)
    if len(sides) < 2:
        raise InputError("nothing to compare with.", "Give a candidate, or a folder of variants.")
    first, *others = (analyze(side, settings=chosen, client=client) for side in sides)
    return compare_results(first, others, rules, graph_sources(sides, chosen, client))


def gate(
    base: Side,
    candidate: Side,
    *,
    step_marker: str | None = None,
    settings: SettingsLike = None,
    client: "Client | None" = None,
    **gate_settings: object,
) -> GateResult:
    """The verdict on a candidate. Raises InputError for sides that cannot be judged."""
    from overlaptrace.regression.gate import gate_results

    chosen = settings_of(settings, step_marker)
    rules = override(chosen.gate, **gate_settings)
    return gate_results(
        analyze(base, settings=chosen, client=client),
        analyze(candidate, settings=chosen, client=client),
        rules,
        graph_sources([base, candidate], chosen, client),
    )


def graph_sources(
    sides: Sequence[Side], settings: Settings, client: "Client | None"
) -> "list[Callable[[], Simulation | None]]":
    """For each side, what builds its graph if the gate asks for it."""

    def graph(side: Side) -> "Simulation | None":
        if isinstance(side, Analysis):
            return None
        if _loaded([side], None) is None and any(map(is_saved_result, paths_of([side]))):
            return None
        return load_simulation(side, settings=settings, client=client)

    return [cache(partial(graph, side)) for side in sides]


def settings_of(settings: SettingsLike, step_marker: str | None) -> Settings:
    if isinstance(settings, Mapping):
        settings = parse_settings(dict(settings), "settings")
    elif not isinstance(settings, Settings):
        settings = load_settings(settings)
    return override(settings, step_marker=step_marker)


def _job(
    sources: Sequence[object],
    step_marker: str | None,
    settings: SettingsLike,
    client: "Client | None",
    host: bool = True,
) -> AbstractContextManager[Job]:
    if (trace := _loaded(sources, step_marker)) is not None:
        return nullcontext(LoadedJob(trace))
    return open_job(paths_of(sources), settings_of(settings, step_marker), client, host=host)


def _given(kind: type[_Graph], sources: Sequence[object], step_marker: str | None) -> _Graph | None:
    """The graph among the sources, which must then be the only one."""
    graph = next((source for source in sources if isinstance(source, kind)), None)
    if graph is not None and (len(sources) > 1 or step_marker is not None):
        raise InputError(
            "a graph is complete.", "Pass further paths or step_marker to load_graph()."
        )
    return graph


def _loaded(sources: Sequence[object], step_marker: str | None) -> "Trace | None":
    if len(sources) != 1 or isinstance(sources[0], str | os.PathLike | Iterable):
        return None
    from overlaptrace.model.trace import Trace

    if not isinstance(sources[0], Trace):
        return None
    if step_marker is not None:
        raise InputError("a loaded trace already has its steps.", "Pass step_marker to load().")
    return sources[0]


def paths_of(sources: Sequence[object]) -> list[Path]:
    paths = []
    for source in sources:
        if isinstance(source, str | os.PathLike):
            if source == "":
                raise InputError("a path is empty.", "For the working folder, give '.'.")
            paths.append(Path(source))
        elif isinstance(source, Iterable) and not isinstance(source, bytes):
            paths += paths_of(list(source))
        else:
            raise TypeError(f"expected a path or a list of paths, not {type(source).__name__}")
    return paths
