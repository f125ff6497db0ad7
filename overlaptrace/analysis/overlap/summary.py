"""Figures across ranks, steps and launches."""

from collections.abc import Sequence

from msgspec.structs import replace

from overlaptrace.analysis.overlap.breakdown import Breakdown, breakdown_of, job_idle, job_kernels
from overlaptrace.analysis.overlap.budget import mean_budget
from overlaptrace.analysis.overlap.figures import timeline_figures
from overlaptrace.analysis.overlap.host_ranges import host_stretches
from overlaptrace.analysis.overlap.kinds import kinds_of
from overlaptrace.analysis.overlap.timeline import Timelines, on_timelines
from overlaptrace.analysis.overlap.typical import typical_fields
from overlaptrace.model.job import Job
from overlaptrace.model.results import Analysis, Figures, RankFigures, Source, Summary, add_figures
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.grouping import grouped


def _analyze_batch(timelines: Timelines) -> tuple[list[RankFigures], Breakdown]:
    figures = timeline_figures(timelines)
    return figures, breakdown_of(timelines, figures, host_stretches(timelines))


def analyze_job(job: Job) -> Analysis:
    kinds = list(map(_analyze, kinds_of(job)))
    return kinds[0] if len(kinds) == 1 else with_kinds(_analyze(job), kinds)


def with_kinds(whole: Analysis, kinds: list[Analysis]) -> Analysis:
    """Gives the result for all steps the first kind's figures for a step, in place of a blend."""
    if not kinds:
        return whole
    sums = (*Figures.__struct_fields__, "launches", "ranks", "steps")
    sums += ("worst_rank", "worst_rank_overlap_pct")
    summary = replace(kinds[0].summary, **{key: getattr(whole.summary, key) for key in sums})
    return replace(kinds[0], summary=summary, ranks=whole.ranks, kinds=kinds)


def _analyze(job: Job) -> Analysis:
    reduced = job.reduce(on_timelines(_analyze_batch))
    figures, breakdowns = zip(*reduced.results, strict=True)
    ranks = [entry for own in figures for entry in own]
    return analysis_of(ranks, reduced.source, reduced.warnings, breakdowns)


def analysis_of(
    ranks: list[RankFigures],
    source: Source,
    warnings: Sequence[TraceWarning],
    breakdowns: Sequence[Breakdown] = (),
) -> Analysis:
    """With the breakdowns of these ranks, it also has their kernels and idle time."""
    summary = summarise(ranks)
    return Analysis(
        source=source,
        summary=summary,
        ranks=ranks,
        kernels=job_kernels(breakdowns, ranks) if breakdowns else [],
        idle=job_idle(breakdowns, ranks) if breakdowns else [],
        warnings=[*warnings, *_uneven_steps(ranks, summary)],
    )


def summarise(ranks: Sequence[RankFigures]) -> Summary:
    overlaps = [
        (overlap, rank)
        for (rank, _), entries in grouped(ranks, lambda entry: (entry.rank, entry.device)).items()
        if (overlap := add_figures(entries)["overlap_pct"]) is not None
    ]
    worst_overlap, worst_rank = min(overlaps, default=(None, None))
    return Summary(
        **add_figures(ranks),
        **typical_fields(ranks),
        launches=len({entry.launch for entry in ranks}),
        ranks=len({entry.rank for entry in ranks}),
        steps=max(len(entry.steps) for entry in ranks),
        worst_rank=worst_rank,
        worst_rank_overlap_pct=worst_overlap,
        budget=mean_budget(ranks),
    )


def _uneven_steps(ranks: Sequence[RankFigures], summary: Summary) -> list[TraceWarning]:
    cycle = summary.typical.cycle_steps
    if cycle == 1 or all(len({step.comm_rows for step in entry.steps}) == 1 for entry in ranks):
        return []
    message = (
        "steps differ in how much they communicate, as under gradient accumulation, so figures for "
        f"a step are means over {cycle} in a row."
    )
    return [TraceWarning(Code.UNEVEN_STEPS, message)]
