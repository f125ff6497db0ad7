"""Turns a rank's communication rows into collective calls, which is all that matching needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from overlaptrace.analysis.overlap.timeline import Timeline, timelines
from overlaptrace.model.trace import DURATION, INTERVALS, Trace

# Every member is inside these at one moment. A broadcast's root may leave before the others come.
SYNCHRONISES = (
    pl.col("collective")
    .is_in(["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"])
    .fill_null(False)
)
HAS_ROOT = pl.col("collective").is_in(["broadcast", "reduce", "gather", "scatter"]).fill_null(False)

_DROPPED = (
    *("kind", "correlation", "grid", "block", "thread", "category", "part_of"),
    *("module", "source"),
)
_KEPT = (*(name for name in INTERVALS if name not in _DROPPED), "call", "comm_ns", "exposed_ns")
# The reader cuts the span of a gloo send or receive around the ops that ran meanwhile.
IS_PIECE = pl.col("name").str.contains(r"^gloo:(send|recv)") & pl.col("device").is_null()


@dataclass(frozen=True)
class RankCalls:
    """What matching keeps of one rank. Its size does not depend on the number of ranks."""

    launch: int
    rank: int
    calls: pl.DataFrame
    groups: list[tuple[str, int | None, int | None]]
    """Name, size and lowest member. That member tells apart sibling groups of one name."""
    first_ns: int | None
    """When its first row began."""


def call_numbers(comm_rows: pl.DataFrame) -> pl.Series:
    """For each communication row of one device, in order of start, the number of its call.

    Rows are one call if they share a sequence number, are the copies of one NCCL collective, or
    are pieces of one gloo send or receive.
    """
    row = pl.col("row")
    first_row = (
        pl.when(pl.col("seq").is_not_null())
        .then(row.min().over("group", "collective", "seq", "step"))
        .when(pl.col("part_of").is_not_null())
        .then(row.min().over("part_of", "step"))
        .when(IS_PIECE)
        .then(row.min().over("stream", "name", "launch_ns"))
        .otherwise(row)
    )
    numbers = comm_rows.with_row_index("row").select(call=first_row.rank("dense") - 1)
    return numbers["call"].cast(pl.Int64)


def collective_calls(timeline: Timeline) -> pl.DataFrame:
    """A device's calls by start: the intervals' columns, `call`, `comm_ns` and `exposed_ns`."""
    rows = timeline.comm_rows
    rows = rows.with_columns(call_numbers(rows), exposed_ns=timeline.exposed_by_row)
    if rows["call"].n_unique() == rows.height:
        return rows.with_columns(comm_ns=DURATION)
    # On a rank that came early the longest row is a barrier, which says nothing of the call.
    main = pl.when(pl.col("role") == "wait").then(-1).otherwise(DURATION).arg_max()
    span = pl.col("end_ns").max() - pl.col("start_ns").min()
    return (
        rows.group_by("call", maintain_order=True)
        .agg(
            pl.exclude("end_ns", "exposed_ns", "bytes", "name", "role").first(),
            pl.col("end_ns", "bytes").max(),
            pl.col("exposed_ns").sum(),
            pl.col("name", "role").get(main),
            comm_ns=pl.when(IS_PIECE.first()).then(DURATION.sum()).otherwise(span),
        )
        .select(*rows.columns, "comm_ns")
    )


def rank_calls(trace: Trace, calls: Sequence[pl.DataFrame] | None = None) -> RankCalls:
    """Reduces one rank's trace. `calls` are its devices' `collective_calls`, if already at hand."""
    if calls is None:
        calls = [collective_calls(timeline) for timeline in timelines(trace)]
    members = pl.col("ranks").list
    groups = trace.groups.drop_nulls("name").select(
        "name", pl.coalesce("size", members.len()), members.min()
    )
    return RankCalls(
        launch=trace.steps["launch"][0],
        rank=trace.steps["rank"][0],
        calls=pl.concat([own.select(_KEPT) for own in calls]),
        groups=groups.rows(),
        first_ns=trace.intervals.select(pl.col("start_ns").min()).item(),
    )
