"""Transfers that are much slower than other groups' same messages, or than the job's link."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from overlaptrace.analysis.changes.durations import Scale
from overlaptrace.analysis.changes.link import OtherLinks
from overlaptrace.analysis.changes.selection import select_rows
from overlaptrace.analysis.costs.transfers import MOVES_DATA, SIZE_UNKNOWN, on_link, transfers_of
from overlaptrace.analysis.findings.calls import FEWEST_CALLS
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration, number_ranges, size

_SLOWER = 1.5
# A smaller message is all latency.
_SMALLEST_BYTES = 256 << 10
_MESSAGE = ("launch", "collective", "bytes", "size", "axis", "label")


def find(context: Context) -> Iterator[Pattern]:
    yield from _against_other_groups(context)
    yield from _against_the_given_links(context)


def _against_the_given_links(context: Context) -> Iterator[Pattern]:
    if not context.links:
        return
    graph, axes = context.graph, [axis for axis, _ in context.links if axis]
    rows = graph.chosen(graph.where(MOVES_DATA))
    rows = rows.drop("stride").join(transfers_of(rows, graph.source), on="at").filter(~SIZE_UNKNOWN)
    if rows.is_empty():
        raise InputError("the trace has no message of a known size to compare with --link.")
    rows = rows.filter(pl.col("bytes") >= _SMALLEST_BYTES)
    for axis, link in context.links:
        assert not isinstance(link, float)
        on_axis = (
            select_rows(graph, f"axis:{axis}") if axis else ~graph.where(pl.col("axis").is_in(axes))
        )
        own = rows.filter(on_axis[rows["at"]])
        own = own.hstack(on_link(own, link)).filter(pl.col("usual_ns") > _SLOWER * pl.col("time"))
        found = context.calls.join(own.select("row", "usual_ns", "time"), on="row")
        if found.height < FEWEST_CALLS:
            continue
        top = largest(found)
        yield Pattern(
            code="slow_link",
            message=f"each {top['collective']} of {size(top['bytes'])} takes "
            f"{duration(top['usual_ns'])}, against {duration(top['time'])} on {link.name} with "
            "idle GPUs.",
            change=partial(OtherLinks, ((axis, link),) if axis else context.links),
            **of_calls(found),
        )


def _against_other_groups(context: Context) -> Iterator[Pattern]:
    calls = context.calls.filter(
        pl.col("transfer_ns").is_not_null() & ~pl.col("between_two"),
        pl.col("bytes") >= _SMALLEST_BYTES,
        pl.col("device").is_not_null(),
    ).with_columns(first_member=pl.col("rank").min().over("collective_id"))
    by_group = (
        calls.group_by(*_MESSAGE, "first_member", "group")
        .agg(usual_ns=pl.median("transfer_ns"), calls=pl.n_unique("collective_id"))
        .filter(pl.col("calls") >= FEWEST_CALLS)
        .with_columns(fastest_ns=pl.col("usual_ns").quantile(0.5, "lower").over(_MESSAGE))
        # Two groups of one rank are different axes, whose links may well differ.
        .filter(
            pl.col("usual_ns") > _SLOWER * pl.col("fastest_ns"),
            pl.col("first_member").is_unique().over(_MESSAGE),
        )
    )
    found = calls.join(by_group, on=[*_MESSAGE, "first_member", "group"], nulls_equal=True)
    if found.is_empty():
        return
    top = largest(found)
    found = found.filter(pl.col("group").eq_missing(top["group"]), first_member=top["first_member"])
    ranks = sorted(found["rank"].unique())
    factor = float(found["fastest_ns"].sum()) / float(found["usual_ns"].sum())
    own_ranks = " | ".join(f"rank:{rank}" for rank in ranks)
    selector = f"group:{top['group']}" if top["group"] else f"collective:{top['collective']}"
    yield Pattern(
        code="slow_link",
        message=f"among ranks {number_ranges(ranks)}, each {top['collective']} of "
        f"{size(top['bytes'])} takes {duration(top['usual_ns'])} once all have arrived, against "
        f"{duration(top['fastest_ns'])} in other groups.",
        change=lambda: Scale(((f"{selector} & {own_ranks}", round(factor, 2)),)),
        proven=True,
        ranks=tuple(ranks),
        **of_calls(found),
    )
