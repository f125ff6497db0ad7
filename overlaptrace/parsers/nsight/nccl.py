"""Sizes and groups of NCCL kernels, from the payloads of NCCL's own NVTX ranges."""

import json
from typing import Any

import polars as pl

from overlaptrace.parsers.collectives import collective_of
from overlaptrace.parsers.host_ranges import NAME, surrounding
from overlaptrace.parsers.sizes import natural
from overlaptrace.support.lookup import look_up, take

_OPERATION = (
    r"^nccl(AllReduce|AllGather|ReduceScatter|Broadcast|Bcast|Reduce|Send|Recv|All[tT]oAll)$"
)
_COMMUNICATOR = "NCCL communicator ID"
# For these NCCL gives one rank's share, where the table wants the whole.
_PER_RANK_SIZE = ("all_gather", "reduce_scatter", "all_to_all")


def _payload(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def communicators(ranges: pl.DataFrame) -> dict[str, tuple[int, set[int]]]:
    """Each communicator's size, and this process's ranks in it, where its set-up was captured."""
    found: dict[str, tuple[int, set[int]]] = {}
    for text in ranges.filter(NAME.str.starts_with("ncclComm"))["payload"].drop_nulls():
        fields = _payload(text)
        size, rank = natural(fields.get("No. of ranks")), natural(fields.get("Rank"))
        if size and rank is not None and rank < size < 1 << 24:
            found.setdefault(str(fields.get(_COMMUNICATOR)), (size, set()))[1].add(rank)
    return found


def with_messages(work: pl.DataFrame, calls: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """Adds `collective`, `bytes`, `group` and `group_size` to the NCCL kernels of one process.

    A kernel is launched inside its operation's range, or, for a group of operations, inside the
    ncclGroupEnd that follows them.
    """
    operations = ranges.filter(NAME.str.contains(_OPERATION))
    if operations.is_empty():
        return work
    kernels = work.filter(NAME.str.starts_with("nccl")).select("correlation")
    launches = calls.join(kernels, on="correlation", how="semi").sort("launch_ns")
    served = (
        _operations(operations, communicators(ranges))
        .sort("start_ns")
        .join_asof(
            launches.select("thread", "launch_ns", "correlation"),
            left_on="start_ns",
            right_on="launch_ns",
            by="thread",
            strategy="forward",
            check_sortedness=False,
            coalesce=False,
        )
    )
    group_ends = ranges.filter(name="ncclGroupEnd")
    closing = take(group_ends, surrounding(group_ends, served["thread"], served["launch_ns"]))
    served = served.filter(
        (pl.col("launch_ns") <= pl.col("end_ns")) | closing["name"].is_not_null()
    )
    messages = look_up(_messages(served), work["correlation"])
    return work.with_columns(*messages.drop("bytes"), bytes=pl.coalesce(messages["bytes"], "bytes"))


def _operations(ranges: pl.DataFrame, known: dict[str, tuple[int, set[int]]]) -> pl.DataFrame:
    def describe(name: str, text: str | None) -> tuple[str | int | None, ...]:
        fields = _payload(text)
        collective = collective_of(name)
        group = str(fields[_COMMUNICATOR]) if type(fields.get(_COMMUNICATOR)) is int else None
        group_size = known[group][0] if group in known else None
        size = natural(fields.get("Message size [bytes]"))
        if size is not None and collective in _PER_RANK_SIZE:
            size = natural(size * group_size) if group_size else None
        return collective, size, group, group_size

    distinct = ranges.select("name", "payload").unique()
    details = pl.DataFrame(
        [describe(*key) for key in distinct.iter_rows()],
        {"collective": pl.String, "bytes": pl.Int64, "group": pl.String, "group_size": pl.Int64},
        orient="row",
    )
    timed = ranges.select("thread", "start_ns", "end_ns", "name", "payload")
    return timed.join(distinct.hstack(details), on=["name", "payload"], nulls_equal=True)


def _messages(served: pl.DataFrame) -> pl.DataFrame:
    def agreed(column: str) -> pl.Expr:
        return pl.when(pl.col(column).n_unique() == 1).then(pl.col(column).first()).alias(column)

    # An exchange is counted by what it sends, as an all-to-all is.
    receives = pl.col("collective") == "recv"
    counted = pl.col("bytes").filter(~receives | receives.all())
    return served.group_by("correlation").agg(
        agreed("collective"),
        agreed("group"),
        agreed("group_size"),
        bytes=pl.when(counted.null_count() == 0).then(counted.sum()),
    )
