"""Figures across ranks, steps and launches."""

from collections.abc import Callable, Sequence
from statistics import fmean, median

from overlaptrace.analysis.overlap.figures import rank_figures
from overlaptrace.analysis.overlap.sampling import Sample, samples_of, step_count
from overlaptrace.model.job import Job
from overlaptrace.model.results import (
    Analysis,
    RankFigures,
    Source,
    StepFigures,
    Summary,
    add_figures,
)
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import number_ranges


def summarise(ranks: Sequence[RankFigures]) -> Summary:
    overlaps = [
        (overlap, rank)
        for (rank, _), entries in grouped(ranks, lambda entry: (entry.rank, entry.device)).items()
        if (overlap := add_figures(entries)["overlap_pct"]) is not None
    ]
    worst_overlap, worst_rank = min(overlaps, default=(None, None))
    launches = _samples_by_launch(ranks)

    def typical(value: Callable[[StepFigures], int | None]) -> int | None:
        if any(value(step) is None for entry in ranks for step in entry.steps):
            return None
        return round(
            median(
                median(fmean(value(step) or 0 for step in sample) for sample in samples)
                for samples in launches
            )
        )

    def of_communication(value: Callable[[StepFigures], int | None]) -> int | None:
        in_steps = any(step.comm_ns for entry in ranks for step in entry.steps)
        return typical(value) if in_steps or not overlaps else None

    return Summary(
        **add_figures(ranks),
        launches=len(launches),
        ranks=len({entry.rank for entry in ranks}),
        steps=max(len(entry.steps) for entry in ranks),
        step_time_ns=typical(lambda step: step.duration_ns),
        step_exposed_ns=of_communication(lambda step: step.exposed_ns),
        step_comm_ns=of_communication(lambda step: step.comm_ns),
        step_comm_bytes=of_communication(lambda step: step.comm_bytes),
        worst_rank=worst_rank,
        worst_rank_overlap_pct=worst_overlap,
    )


def analyze_job(job: Job) -> Analysis:
    reduced = job.reduce(rank_figures)
    ranks = [entry for own in reduced.results for entry in own]
    return analysis_of(ranks, reduced.source, reduced.warnings)


def analysis_of(
    ranks: list[RankFigures], source: Source, warnings: Sequence[TraceWarning]
) -> Analysis:
    warnings = [*warnings, *_uneven_steps(ranks)]
    return Analysis(source=source, summary=summarise(ranks), ranks=ranks, warnings=warnings)


def _samples_by_launch(ranks: Sequence[RankFigures]) -> list[list[Sample]]:
    return list(map(samples_of, grouped(ranks, lambda entry: entry.launch).values()))


def _uneven_steps(ranks: Sequence[RankFigures]) -> list[TraceWarning]:
    lengths = {step_count(samples[0]) for samples in _samples_by_launch(ranks)} - {1}
    message = (
        "steps differ in how much they communicate, as under gradient accumulation, so figures for "
        f"a step are means over {number_ranges(lengths)} in a row. Compare whole cycles of steps."
    )
    return [TraceWarning(Code.UNEVEN_STEPS, message)] if lengths else []
