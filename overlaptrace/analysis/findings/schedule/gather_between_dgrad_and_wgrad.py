"""A second gather of one gradient, which blocks between its two backward GEMMs."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.overlap import IssueEarly
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, of_calls
from overlaptrace.analysis.findings.payloads import SHARDS_DATA
from overlaptrace.analysis.findings.selectors import selector_for_calls

# dgrad and wgrad do the same arithmetic, and the two gathers move the same tensor.
_SIMILAR_WITHIN = 3


def second_gathers(context: Context) -> pl.DataFrame:
    """The bursts that follow a gather of like size, between GEMMs of like length."""
    bursts, device = context.bursts, ("launch", "rank", "device", "step")
    is_hop = pl.col("collective") == "send_recv"
    # The first gather is one burst, or all the hops of a ring.
    gather = pl.struct(*device, pl.when(~is_hop).then("burst")).rle_id().cast(pl.Int64)
    bursts = bursts.with_columns(gather=gather)
    first = (
        bursts.filter(is_hop | (pl.col("collective") == "all_gather"))
        .group_by(*device, gather=pl.col("gather") + 1)
        .agg(
            first_start=pl.col("start").min(),
            first_ns=pl.col("comm_ns").sum(),
            first_bytes=pl.when(pl.col("bytes").null_count() == 0).then(pl.col("bytes").sum()),
        )
    )
    found = bursts.filter(
        ~SHARDS_DATA,
        pl.col("phase").fill_null("backward") == "backward",
        pl.col("before_name").is_not_null() & pl.col("after_name").is_not_null(),
        collective="all_gather",
    ).join(first, on=[*device, "gather"], nulls_equal=True, maintain_order="left")
    dgrad = context.devices.gemms.spans.covered(
        found["first_start"].to_numpy(), found["start"].to_numpy()
    )
    found = found.with_columns(dgrad_ns=dgrad).filter(
        pl.coalesce(
            _similar("bytes", pl.col("first_bytes")), _similar("comm_ns", pl.col("first_ns"))
        ),
        _similar("dgrad_ns", pl.col("after_end_ns") - pl.col("after_start_ns")),
    )
    # Gather, GEMM, gather, GEMM, and on and on, is a sharded model fetching its weights.
    distances = (pl.col("gather") - pl.col("gather").shift(step) for step in (1, -1))
    return found.filter("is_blocking", *(distance.abs().ne_missing(1) for distance in distances))


def _similar(column: str, other: pl.Expr) -> pl.Expr:
    one = pl.col(column)
    return (one <= _SIMILAR_WITHIN * other) & (other <= _SIMILAR_WITHIN * one)


def find(context: Context) -> Iterator[Pattern]:
    found = second_gathers(context)
    if found.is_empty():
        return
    yield Pattern(
        code="gather_between_dgrad_and_wgrad",
        message="a second all_gather blocks between two GEMMs that look like dgrad and wgrad.",
        change=lambda: IssueEarly(selector_for_calls(context.graph, found)),
        **of_calls(
            found,
            *("before_name", "name", "after_name"),
            start_ns="before_start_ns",
            end_ns="after_end_ns",
        ),
    )
