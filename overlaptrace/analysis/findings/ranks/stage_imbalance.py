"""A pipeline's stage that has more to do than the others, and so sets their pace."""

from collections.abc import Iterator, Sequence
from statistics import median

import polars as pl

from overlaptrace.analysis.changes.straggler import FixStraggler
from overlaptrace.analysis.findings.context import DEVICE, Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.ranks.pipelines import Pipeline
from overlaptrace.model.explanation import Stage
from overlaptrace.model.trace import DURATION
from overlaptrace.support.text import duration, number_ranges

_HEAVIER = 1.15


def heavy_stage(pipeline: Pipeline) -> tuple[Stage, float] | None:
    """The busiest stage and how long the others are busy, if it stands out."""
    heavy = max(pipeline.table, key=lambda stage: stage.busy_ns)
    usual = median(stage.busy_ns for stage in pipeline.table if stage is not heavy)
    return (heavy, usual) if heavy.busy_ns > _HEAVIER * usual else None


def find(context: Context) -> Iterator[Pattern]:
    if context.pipeline is None or (found := heavy_stage(context.pipeline)) is None:
        return
    heavy, usual = found
    waits = stage_waits(context, context.pipeline).filter(~pl.col("rank").is_in(heavy.ranks))
    if waits.is_empty():
        return
    slower = _gemm_ratio(context.graph.rows, heavy.ranks)
    doubt = (
        f" Its typical GEMM takes {slower:.1f} times as long as theirs: unless its layers are "
        "larger, look for a slow device first."
    )
    yield Pattern(
        code="stage_imbalance",
        message=f"stage {heavy.stage} (rank{'s' * (len(heavy.ranks) > 1)} "
        f"{number_ranges(heavy.ranks)}) is busy for {duration(heavy.busy_ns)} a step, against "
        f"{duration(usual)} for the other stages, which wait for it." + doubt * (slower > _HEAVIER),
        lines=waits["wait_line"],
        places=places(waits, "name", by="bubble_ns"),
        change=lambda: FixStraggler(tuple(heavy.ranks)),
        bound_ns=round(heavy.busy_ns - usual),
        proven=True,
        axis="pp",
        ranks=tuple(heavy.ranks),
    )


def stage_waits(context: Context, pipeline: Pipeline) -> pl.DataFrame:
    """The calls in which a stage waited for another, with their lines in the ledger."""
    call = (*DEVICE, "call")
    return pipeline.waits.join(context.calls.select(*call, "wait_line"), on=call, nulls_equal=True)


def _gemm_ratio(rows: pl.DataFrame, ranks: Sequence[int]) -> float:
    """The median GEMM's time on these ranks over that on the others; 1 if either side has none.

    More layers leave it at 1, and so does one large output layer.
    """
    is_theirs = pl.col("rank").is_in(ranks)
    own, others = (
        rows.select(DURATION.filter(IS_GEMM & side).median()).item()
        for side in (is_theirs, ~is_theirs)
    )
    return float(own / others) if own and others else 1
