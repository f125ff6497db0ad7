"""A pipeline's stage that has more to do than the others, and so sets their pace."""

from collections.abc import Iterator
from statistics import median

import polars as pl

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.analysis.graph.changes.straggler import FixStraggler
from overlaptrace.support.text import duration, number_ranges

_HEAVIER = 1.15
# On a CPU the stages share one machine, whose cores differ in speed.
_HEAVIER_ON_A_CPU = 1.3


def find(context: Context) -> Iterator[Pattern]:
    pipeline = context.pipeline
    if pipeline is None:
        return
    heavy = max(pipeline.table, key=lambda stage: stage.busy_ns)
    usual = median(stage.busy_ns for stage in pipeline.table if stage is not heavy)
    waits = pipeline.waits.filter(~pl.col("rank").is_in(heavy.ranks))
    heavier = _HEAVIER_ON_A_CPU if context.graph.on_cpu else _HEAVIER
    if heavy.busy_ns <= heavier * usual or waits.is_empty():
        return
    stake = (heavy.busy_ns - usual) * context.rank_steps
    yield Pattern(
        code="stage_imbalance",
        message=f"stage {heavy.stage} (rank{'s' * (len(heavy.ranks) > 1)} "
        f"{number_ranges(heavy.ranks)}) is busy for {duration(heavy.busy_ns)} a step, against "
        f"{duration(usual)} for the other stages, which wait for it.",
        places=places(waits, pl.col("bubble_ns") / pl.col("bubble_ns").sum() * stake, "name"),
        change=FixStraggler(tuple(heavy.ranks)),
        proven=True,
        axis="pp",
        ranks=tuple(heavy.ranks),
    )
