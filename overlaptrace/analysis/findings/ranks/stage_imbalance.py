"""A pipeline's stage that has more to do than the others, and so sets their pace."""

from collections.abc import Iterator, Sequence
from statistics import median

import polars as pl

from overlaptrace.analysis.changes.straggler import FixStraggler
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.model.trace import DURATION
from overlaptrace.support.text import duration, number_ranges

_HEAVIER = 1.15


def find(context: Context) -> Iterator[Pattern]:
    pipeline = context.pipeline
    if pipeline is None:
        return
    heavy = max(pipeline.table, key=lambda stage: stage.busy_ns)
    usual = median(stage.busy_ns for stage in pipeline.table if stage is not heavy)
    waits = pipeline.waits.filter(~pl.col("rank").is_in(heavy.ranks))
    if heavy.busy_ns <= _HEAVIER * usual or waits.is_empty():
        return
    slower = _gemm_ratio(context.graph.rows, heavy.ranks)
    stake = (heavy.busy_ns - usual) * context.rank_steps
    doubt = (
        f" Its typical GEMM takes {slower:.1f} times as long as theirs: unless its layers are "
        "larger, look for a slow device first."
    )
    yield Pattern(
        code="stage_imbalance",
        message=f"stage {heavy.stage} (rank{'s' * (len(heavy.ranks) > 1)} "
        f"{number_ranges(heavy.ranks)}) is busy for {duration(heavy.busy_ns)} a step, against "
        f"{duration(usual)} for the other stages, which wait for it." + doubt * (slower > _HEAVIER),
        places=places(waits, pl.col("bubble_ns") / pl.col("bubble_ns").sum() * stake, "name"),
        change=FixStraggler(tuple(heavy.ranks)),
        proven=True,
        axis="pp",
        ranks=tuple(heavy.ranks),
    )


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
