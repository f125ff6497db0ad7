"""A group whose transfers are much slower than those of groups that send the same messages."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, places
from overlaptrace.analysis.graph.changes.durations import Scale
from overlaptrace.support.text import duration, number_ranges, size

_SLOWER = 1.5
# A smaller message is all latency, and a single call may have met a passing stall.
_SMALLEST_BYTES = 256 << 10
_FEWEST_CALLS = 3
_MESSAGE = ("launch", "collective", "bytes", "size", "axis", "label")


def find(context: Context) -> Iterator[Pattern]:
    calls = context.calls.filter(
        pl.col("transfer_ns").is_not_null() & ~pl.col("between_two"),
        pl.col("bytes") >= _SMALLEST_BYTES,
        pl.col("device").is_not_null(),
    ).with_columns(first_member=pl.col("rank").min().over("collective_id"))
    by_group = (
        calls.group_by(*_MESSAGE, "first_member", "group")
        .agg(usual_ns=pl.median("transfer_ns"), calls=pl.n_unique("collective_id"))
        .filter(pl.col("calls") >= _FEWEST_CALLS)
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
        places=places(
            found, pl.min_horizontal("stall_ns", pl.col("usual_ns") - pl.col("fastest_ns")), "name"
        ),
        change=Scale(f"{selector} & {own_ranks}", round(factor, 2)),
        proven=True,
        axis=top["axis"],
        ranks=tuple(ranks),
    )
