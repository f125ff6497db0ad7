"""All-reduces of activations, each of which blocks between two GEMMs."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.overlap import Overlap
from overlaptrace.analysis.findings.context import SHARDS_DATA, Context
from overlaptrace.analysis.findings.pattern import Pattern, main_axis, places
from overlaptrace.analysis.findings.selectors import selector_for_calls

_FEWEST_LAYERS = 3
_STEP = ("launch", "rank", "device", "step", "group")


def activation_reductions(context: Context) -> pl.DataFrame:
    """Activations have one size in every layer, and gradients do not."""
    calls = context.calls.filter(
        pl.col("collective") == "all_reduce", ~SHARDS_DATA, pl.col("phase").ne_missing("optimizer")
    )
    alike = pl.len().over(*_STEP, "bytes")
    is_between = (
        pl.col("is_blocking")
        & pl.col("before_name").is_not_null()
        & pl.col("after_name").is_not_null()
    )
    # A known tensor-parallel group needs no such evidence.
    return calls.with_columns(is_between=is_between).filter(
        pl.col("axis").eq_missing("tp")
        | (
            (alike >= _FEWEST_LAYERS)
            & (2 * alike >= pl.len().over(_STEP))
            & (pl.col("is_between").mean().over(*_STEP, "bytes") >= 0.5)
        )
    )


def find(context: Context) -> Iterator[Pattern]:
    found = activation_reductions(context).filter(
        "is_blocking",
        pl.col("before_name").is_not_null(),
        pl.col("is_between") | pl.col("axis").eq_missing("tp"),
    )
    if found.is_empty():
        return
    yield Pattern(
        code="blocking_all_reduce",
        message="in layer after layer, an all_reduce blocks between two GEMMs.",
        places=places(
            found,
            pl.min_horizontal("stall_ns", pl.col("before_end_ns") - pl.col("before_start_ns")),
            "before_name",
            "name",
            start_ns=pl.col("before_start_ns"),
        ),
        change=Overlap(selector_for_calls(context.graph, found["row"])),
        axis=main_axis(found),
    )
