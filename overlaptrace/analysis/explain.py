"""Puts an explanation together: each rank is digested alone, then the digests are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from overlaptrace.analysis.causes import explain_stretches
from overlaptrace.analysis.findings.catalogue import Lead, find_leads, findings_from
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.straggler import less_waiting, straggler_findings
from overlaptrace.analysis.overlap.cost import kernel_costs, kernel_samples
from overlaptrace.analysis.overlap.exposure import exposures
from overlaptrace.analysis.overlap.figures import timeline_figures
from overlaptrace.analysis.overlap.summary import analysis_of
from overlaptrace.analysis.overlap.timeline import timelines
from overlaptrace.analysis.ranks.calls import RankCalls, rank_calls
from overlaptrace.analysis.ranks.collective_stats import collective_stats
from overlaptrace.analysis.ranks.matching import Matching, match_ranks
from overlaptrace.analysis.schedule import Schedule
from overlaptrace.model.explanation import Explanation, Exposure
from overlaptrace.model.job import Job
from overlaptrace.model.results import Analysis, RankFigures, working_steps
from overlaptrace.model.trace import Trace
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.text import percent

_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Digest:
    """What is kept of one timeline: small, whatever its number of kernels."""

    figures: RankFigures
    exposures: list[Exposure]
    kernel_samples: pl.DataFrame
    leads: list[Lead]


def digest_rank(trace: Trace) -> tuple[list[Digest], RankCalls]:
    """One digest for each device of a single rank's trace, and its calls for matching."""
    digests, calls = [], []
    for timeline in timelines(trace):
        figures, schedule = timeline_figures(timeline), Schedule(timeline)
        stretches = explain_stretches(schedule)
        calls.append(schedule.calls)
        digests.append(
            Digest(
                figures,
                exposures(figures, stretches),
                kernel_samples(schedule),
                find_leads(Context(schedule, stretches), figures),
            )
        )
    return digests, rank_calls(trace, calls)


def explain_job(job: Job) -> tuple[Analysis, Explanation]:
    reduced = job.reduce(digest_rank)
    digests = [digest for own, _ in reduced.results for digest in own]
    analysis = analysis_of([each.figures for each in digests], reduced.source, reduced.warnings)
    matching = match_ranks([calls for _, calls in reduced.results], reduced.source.world_size)
    return analysis, _explanation(analysis, digests, matching)


def _explanation(analysis: Analysis, digests: Sequence[Digest], matching: Matching) -> Explanation:
    owners = {(entry.launch, entry.rank, entry.device): entry for entry in analysis.ranks}
    calls = matching.calls
    leads = [lead for digest in digests for lead in digest.leads]
    findings = straggler_findings(calls, owners, analysis)
    findings += findings_from(less_waiting(leads, calls), analysis)
    return Explanation(
        source=analysis.source,
        summary=analysis.summary,
        rank_steps=sum(len(working_steps(entry)) for entry in analysis.ranks),
        exposed=_ranked([row for digest in digests for row in digest.exposures]),
        collectives=collective_stats(calls, owners),
        overlap_cost=kernel_costs([digest.kernel_samples for digest in digests]),
        findings=sorted(findings, key=lambda finding: (-finding.at_stake_ns, finding.code)),
        warnings=[*analysis.warnings, *_outside_steps(analysis), *matching.warnings],
    )


def _outside_steps(analysis: Analysis) -> list[TraceWarning]:
    total = analysis.summary.exposed_ns
    outside = total - sum(step.exposed_ns for entry in analysis.ranks for step in entry.steps)
    if outside <= _NOTABLE_SHARE * total:
        return []
    message = (
        f"{percent(100 * outside / total, decimals=0)} of exposed time lies in no step. The tables "
        "and findings cover the whole trace, so their means for a step include it."
    )
    return [TraceWarning(Code.WORK_OUTSIDE_STEPS, message)]


def _ranked(rows: list[Exposure]) -> list[Exposure]:
    def order(row: Exposure) -> tuple[int, int, int, str]:
        where = repr((row.device, row.collective, row.label, row.group, row.cause))
        return -row.exposed_ns, row.launch, row.rank, where

    return sorted(rows, key=order)
