"""Puts an explanation together: ranks are reduced in batches, then the job's graph is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import polars as pl

from overlaptrace.analysis.changes.link import AxisLinks
from overlaptrace.analysis.costs.slowdown import kernel_costs
from overlaptrace.analysis.findings.catalogue import find_patterns
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.frameworks import frameworks_in
from overlaptrace.analysis.findings.search import search
from overlaptrace.analysis.graph.building.batch_graph import BatchGraph, batch_graph
from overlaptrace.analysis.graph.building.join import join_ranks
from overlaptrace.analysis.graph.building.parts import Parts
from overlaptrace.analysis.graph.causes import with_causes
from overlaptrace.analysis.graph.devices import Devices
from overlaptrace.analysis.graph.draft import Change
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.idle import idle_by_activity, idle_table
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.analysis.overlap.breakdown import Breakdown, breakdown_of
from overlaptrace.analysis.overlap.exposure import exposures
from overlaptrace.analysis.overlap.host_ranges import host_stretches
from overlaptrace.analysis.overlap.summary import analysis_of
from overlaptrace.analysis.overlap.timeline import Timelines, on_timelines
from overlaptrace.analysis.ranks.calls import call_numbers
from overlaptrace.analysis.ranks.collective_stats import collective_stats
from overlaptrace.analysis.ranks.pipelines import find_pipeline
from overlaptrace.analysis.user_code import Stacks, exposed_in, rank_stacks, with_code
from overlaptrace.model.explanation import Cause, ComputeTime, Explanation
from overlaptrace.model.job import Job
from overlaptrace.model.results import Analysis
from overlaptrace.model.settings import NamedSettings, Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.lookup import as_text, take
from overlaptrace.support.text import percent, shell_path

_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Explained:
    analysis: Analysis
    explanation: Explanation
    simulation: Simulation
    changes: list[Change | None]
    """For each finding, the change that fixes it, if that could be replayed."""


@dataclass(frozen=True)
class _Batch:
    """What is kept of some ranks beside their graph."""

    rank_count: int
    sm_counts: list[int | None]
    """For each device."""
    breakdown: Breakdown
    idle: pl.DataFrame
    stretches: pl.DataFrame
    """The exposed ones, each with its `owner` in the batch, its `device` and its `call`."""
    frameworks: frozenset[str]
    stacks: Stacks


@dataclass(frozen=True)
class Reading:
    """All that an explanation needs of a job's traces."""

    analysis: Analysis
    simulation: Simulation
    batches: list[_Batch]


def _reduce_batch(timelines: Timelines) -> tuple[BatchGraph, _Batch]:
    graph, host, exposed = batch_graph(timelines), host_stretches(timelines), timelines.exposed
    calls = timelines.comm_rows.select(
        "device",
        call=timelines.of_whole(call_numbers(timelines.whole.comm_rows)),
        owner=timelines.devices["owner"].gather(timelines.comm_timelines),
    )
    return graph, _Batch(
        graph.ranks.height,
        timelines.devices["sm_count"].to_list(),
        breakdown_of(timelines, graph.figures, host),
        idle_by_activity(timelines, host, graph),
        exposed.drop("row").hstack(calls[exposed["row"]]),
        frameworks_in(timelines.trace),
        rank_stacks(timelines.trace),
    )


def predict_command(
    paths: Sequence[Path],
    settings: Settings,
    unprofiled_step_ns: int | None = None,
    kind: str | None = None,
) -> list[str]:
    """The words that run `predict` on this input, as it was read here."""
    marker = [] if settings.step_marker is None else ["--step-marker", settings.step_marker]
    config = ["--config", settings.config] if isinstance(settings, NamedSettings) else []
    of_kind = f"{kind}=" if kind else ""
    step = (
        [
            "--unprofiled-step",
            f"{of_kind}{unprofiled_step_ns / 1e6:f}".rstrip("0").rstrip(".") + "ms",
        ]
        if unprofiled_step_ns
        else []
    )
    return ["overlaptrace", "predict", *map(shell_path, paths), *marker, *config, *step]


def read_job(job: Job) -> Reading:
    parts, batches = Parts(), list[_Batch]()

    def keep(result: tuple[BatchGraph, _Batch]) -> None:
        parts.add(result[0])
        batches.append(result[1])

    reduced = job.reduce(on_timelines(_reduce_batch), host=True, keep=keep)
    breakdowns = [batch.breakdown for batch in batches]
    analysis = analysis_of(parts.figures, reduced.source, reduced.warnings, breakdowns)
    graph = join_ranks(parts, reduced.source, reduced.warnings)
    return Reading(analysis, Simulation(graph), batches)


def explain_job(
    reading: Reading,
    command: Sequence[str],
    links: AxisLinks = (),
    unprofiled_step_ns: int | None = None,
) -> Explained:
    """`command` is the job's `predict_command`, to which each finding adds its change.

    `links` are those that the job is said to have. `reading` is left as it is, for another call.
    """
    analysis, simulation, batches = reading.analysis, reading.simulation, reading.batches
    if unprofiled_step_ns is not None:
        simulation = simulation.with_unprofiled_step(unprofiled_step_ns)
    owners = {(entry.launch, entry.rank, entry.device): entry for entry in analysis.ranks}
    graph = simulation.graph
    devices, calls = Devices(graph), graph.matching.calls
    if unprofiled_step_ns is not None and simulation.refusal is None:
        simulation.outcome([])  # It refuses a time that is not this job's.
    overlap_cost = kernel_costs(simulation.like_kernels)  # The search drops those for room.
    stretches = _stretches(devices, batches)
    in_steps = stretches.drop_nulls("step")
    pipeline = find_pipeline(calls, graph.rows, in_steps, owners)
    context = Context(
        simulation,
        devices,
        analysis.summary.budget.step_ns if analysis.summary.budget else 0,
        in_steps,
        pl.concat(batch.idle for batch in batches),
        owners,
        dict(zip(owners, (each for batch in batches for each in batch.sm_counts), strict=True)),
        pipeline,
        links,
    )
    frameworks = frozenset(graph.source.frameworks).union(*(own.frameworks for own in batches))
    has_work = graph.row_count and context.step_ns
    findings = search(find_patterns(context), context, frameworks, command) if has_work else []
    warnings = [*analysis.warnings, *_outside_steps(analysis)]
    if findings and simulation.refusal is not None:
        message = (
            f"the gains are only bounds, since this trace cannot be replayed: {simulation.refusal}"
        )
        warnings.append(TraceWarning(Code.NOT_REPLAYED, message))
    exposed = exposures(_described(stretches, graph), owners)
    stacks = {key: own for batch in batches for key, own in batch.stacks.items()}
    explanation = Explanation(
        source=analysis.source,
        summary=analysis.summary,
        rank_steps=context.rank_steps,
        frameworks=sorted(frameworks),
        findings=with_code([finding for finding, _ in findings], graph, stacks),
        exposed=exposed,
        by_module=exposed_in(exposed, "module"),
        by_source=exposed_in(exposed, "source"),
        idle=idle_table(context.idle_times, context.rank_steps),
        compute=[
            ComputeTime(
                category=each.category, name=each.name, calls=each.calls, per_step_ns=each.time_ns
            )
            for each in analysis.kernels
        ],
        stages=pipeline.table if pipeline else [],
        collectives=collective_stats(calls, owners),
        overlap_cost=overlap_cost,
        warnings=[*warnings, *graph.matching.warnings],
    )
    return Explained(analysis, explanation, simulation, [change for _, change in findings])


def _stretches(devices: Devices, batches: Sequence[_Batch]) -> pl.DataFrame:
    """Every exposed stretch, with its cause and the main fields of its call."""
    firsts = accumulate((batch.rank_count for batch in batches), initial=0)
    stretches = pl.concat(
        batch.stretches.with_columns(pl.col("owner") + first)
        for batch, first in zip(batches, firsts, strict=False)
    )
    stretches, rows = with_causes(devices, stretches), devices.graph.rows
    fields = "launch", "rank", "step", "name", "collective", "axis"
    return stretches.hstack(rows.select(fields)[stretches["row"]])


def _described(stretches: pl.DataFrame, graph: Graph) -> pl.DataFrame:
    """With all fields, and as text, for which there is no room during the search."""
    fields = graph.rows.select("label", "group", "phase", "module", "source")[stretches["row"]]
    following = take(graph.rows.select("name"), stretches["next_row"].to_numpy())["name"]
    waited = pl.when(pl.col("cause") == Cause.STREAM_WAIT.value).then(following)
    return as_text(stretches.hstack(fields).with_columns(next_kernel=waited))


def _outside_steps(analysis: Analysis) -> list[TraceWarning]:
    total = analysis.summary.exposed_ns
    outside = total - sum(step.exposed_ns for entry in analysis.ranks for step in entry.steps)
    if outside <= _NOTABLE_SHARE * total:
        return []
    message = (
        f"{percent(100 * outside / total, decimals=0)} of exposed time lies in no step. The table "
        "of exposed time includes it, and the mean step and the findings do not."
    )
    return [TraceWarning(Code.WORK_OUTSIDE_STEPS, message)]
