"""An all-reduce of which each rank then uses only its own share."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.link import AsReduceScatter
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.support.text import size

# Token counts and routing weights may be exchanged before the tokens.
_NEAREST_CALLS = 4
_FAR_SMALLER = 4
_SIZE_TOLERANCE = 0.1


def find(context: Context) -> Iterator[Pattern]:
    step = ("launch", "rank", "device", "step")
    columns = ("collective", "bytes", "size", "start_ns", "end_ns", "name")
    ranks = pl.coalesce("size", "group_size")

    def later(distance: int) -> pl.Expr:
        """The call so far ahead, unless it is too small to be anything but bookkeeping."""
        call = pl.struct(*columns).shift(-distance).over(step)
        is_small = call.struct["bytes"] < pl.col("bytes") / ranks.fill_null(1) / _FAR_SMALLER
        return pl.when(~is_small.fill_null(False)).then(call)

    calls = context.calls
    if not {"all_reduce", "all_to_all"} <= set(calls["collective"].unique()):
        return
    following = pl.coalesce(later(distance) for distance in range(1, _NEAREST_CALLS + 1))
    found = (
        calls.with_columns(following.name.prefix_fields("then_").alias("next"))
        .unnest("next")
        .with_columns(ranks=pl.coalesce(ranks, "then_size"))
        .filter(
            pl.col("ranks") > 1,
            # One that starts early does not read the sum.
            pl.col("then_start_ns") >= pl.col("end_ns") - context.devices.latency_ns,
            (pl.col("then_bytes") * pl.col("ranks") / pl.col("bytes") - 1).abs() <= _SIZE_TOLERANCE,
            collective="all_reduce",
            then_collective="all_to_all",
        )
    )
    if found.is_empty():
        return
    top = largest(found)
    yield Pattern(
        code="all_reduce_then_all_to_all",
        message=f"an all_reduce of {size(top['bytes'])} is followed by an all_to_all of "
        f"{size(top['then_bytes'])}, 1/{top['ranks']} of it.",
        change=lambda: AsReduceScatter(selector_for_calls(context.graph, found)),
        **of_calls(found, "name", "then_name", end_ns="then_end_ns"),
    )
