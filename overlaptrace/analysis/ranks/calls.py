"""Turns communication rows into collective calls, which is all that matching needs."""

from typing import NamedTuple

import polars as pl

from overlaptrace.analysis.overlap.timeline import DEVICE, Timelines
from overlaptrace.model.trace import DURATION, INTERVALS, ranks_of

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


class RankCalls(NamedTuple):
    """What matching keeps of some ranks. Each frame has `launch` and `rank`, in that order."""

    ranks: pl.DataFrame
    """With `first_ns`, when the rank's first row began."""
    calls: pl.DataFrame
    groups: pl.DataFrame
    """`name`, `size` and `lowest` member, which tells apart sibling groups of one name."""


def call_numbers(comm_rows: pl.DataFrame) -> pl.Series:
    """For each communication row, in order of start, the number of its call on its device.

    Rows are one call if they share a sequence number, are the copies of one NCCL collective, or
    are pieces of one gloo send or receive.
    """
    row = pl.col("row")
    first_row = (
        pl.when(pl.col("seq").is_not_null())
        .then(row.min().over(*DEVICE, "group", "collective", "seq", "step"))
        .when(pl.col("part_of").is_not_null())
        .then(row.min().over(*DEVICE, "part_of", "step"))
        .when(IS_PIECE)
        .then(row.min().over(*DEVICE, "stream", "name", "launch_ns"))
        .otherwise(row)
    )
    rows = comm_rows.with_row_index("row").with_columns(first=first_row)
    numbers = rows.select(call=pl.col("first").rank("dense").over(DEVICE) - 1)
    return numbers["call"].cast(pl.Int64)


def _collective_calls(timelines: Timelines) -> pl.DataFrame:
    """Each device's calls by start: the intervals' columns, `call`, `comm_ns` and `exposed_ns`."""
    rows = timelines.comm_rows
    rows = rows.with_columns(call_numbers(rows), exposed_ns=timelines.exposed_by_row)
    # On a rank that came early the longest row is a barrier, which says nothing of the call.
    main = pl.when(pl.col("role") == "wait").then(-1).otherwise(DURATION).arg_max()
    span = pl.col("end_ns").max() - pl.col("start_ns").min()
    return (
        rows.drop(_DROPPED)
        .group_by(*DEVICE, "call", maintain_order=True)
        .agg(
            pl.exclude("end_ns", "exposed_ns", "bytes", "name", "role").first(),
            pl.col("end_ns", "bytes").max(),
            pl.col("exposed_ns").sum(),
            pl.col("name", "role").get(main),
            comm_ns=pl.when(IS_PIECE.first()).then(DURATION.sum()).otherwise(span),
        )
        .select(_KEPT)
    )


def rank_calls(timelines: Timelines) -> RankCalls:
    """With a server's steps of every kind, since ranks are joined by all of their calls."""
    trace, rank, members = timelines.trace, ["launch", "rank"], pl.col("ranks").list
    firsts = trace.intervals.group_by(rank).agg(first_ns=pl.min("start_ns"))
    return RankCalls(
        ranks_of(trace).join(firsts, on=rank, how="left", maintain_order="left"),
        _collective_calls(timelines.whole),
        trace.groups.drop_nulls("name").select(
            *rank, "name", pl.coalesce("size", members.len()), lowest=members.min()
        ),
    )
