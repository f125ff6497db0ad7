"""Sizes, groups and peers of NCCL kernels, from the payloads of NCCL's own NVTX ranges."""

import json
from collections.abc import Mapping
from typing import Any

import polars as pl

from overlaptrace.parsers.collectives import collective_of
from overlaptrace.parsers.host_ranges import NAME, surrounding
from overlaptrace.parsers.nsight.communicators import Communicator, Usage
from overlaptrace.parsers.raw import MESSAGE
from overlaptrace.parsers.sizes import natural
from overlaptrace.support.lookup import look_up, take

MOST_RANKS = 1 << 24
_IS_OPERATION = NAME.str.contains(
    r"^nccl(AllReduce|AllGather|ReduceScatter|Broadcast|Bcast|Reduce|Send|Recv|All[tT]oAll)$"
)
_IS_SET_UP = NAME.str.starts_with("ncclComm")
# For these NCCL gives one rank's share, where the table wants the whole.
_PER_RANK_SIZE = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
_DETAILS = {key: MESSAGE[key] for key in ("collective", "bytes", "group", "group_size", "peer")}
UNNAMED = ""
"""Stands for the communicator in an NCCL too old to name it."""


def communicator_usage(ranges: pl.DataFrame) -> dict[str, Usage]:
    """How one process used each communicator."""
    found: dict[str, Usage] = {}
    calls = ranges.filter(_IS_OPERATION | _IS_SET_UP).select("name", "payload")
    for name, text in calls.drop_nulls().unique(maintain_order=True).iter_rows():
        fields = _payload(text)
        usage = found.setdefault(_communicator(fields) or UNNAMED, Usage())
        size, rank = natural(fields.get("No. of ranks")), natural(fields.get("Rank"))
        if size and rank is not None and rank < (usage.size or size) < MOST_RANKS:
            usage.size = usage.size or size
            usage.own_ranks.add(rank)
        elif (peer := natural(fields.get("Peer rank"))) is not None:
            usage.peers.add(peer)
        elif collective_of(name) not in (None, "send", "recv"):
            usage.has_collective = True
    return found


def with_messages(
    work: pl.DataFrame,
    calls: pl.DataFrame,
    ranges: pl.DataFrame,
    communicators: Mapping[str, Communicator],
) -> pl.DataFrame:
    """Adds `collective`, `bytes`, `group`, `group_size` and `peer` to one process's NCCL kernels.

    A kernel is launched inside its operation's range, or, for a group of operations, inside the
    ncclGroupEnd that follows them.
    """
    operations = ranges.filter(_IS_OPERATION)
    if operations.is_empty():
        return work
    kernels = work["correlation"].filter(work["name"].str.starts_with("nccl"))
    enqueues = calls.select("thread", "correlation", launch_ns="start_ns").filter(
        pl.col("correlation").is_in(kernels.implode())
    )
    served = (
        _operations(operations, communicators)
        .sort("start_ns")
        .join_asof(
            enqueues.sort("launch_ns"),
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


def _payload(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _communicator(fields: Mapping[str, Any]) -> str | None:
    name = fields.get("NCCL communicator ID")
    return str(name) if type(name) is int else None


def _operations(ranges: pl.DataFrame, communicators: Mapping[str, Communicator]) -> pl.DataFrame:
    def describe(name: str, text: str | None) -> tuple[str | int | None, ...]:
        fields = _payload(text)
        collective, group = collective_of(name), _communicator(fields)
        known = communicators.get(group or UNNAMED, Communicator(UNNAMED, None, {}))
        size = natural(fields.get("Message size [bytes]"))
        if size is not None and collective in _PER_RANK_SIZE:
            size = natural(size * known.size) if known.size else None
        peer = natural(fields.get("Peer rank"))
        job_peer = None if peer is None else known.job_ranks.get(peer)
        return collective, size, group, known.size, job_peer

    distinct = ranges.select("name", "payload").unique()
    details = pl.DataFrame([describe(*key) for key in distinct.iter_rows()], _DETAILS, orient="row")
    timed = ranges.select("thread", "start_ns", "end_ns", "name", "payload")
    return timed.join(distinct.hstack(details), on=["name", "payload"], nulls_equal=True)


def _messages(served: pl.DataFrame) -> pl.DataFrame:
    """One row for each kernel, from the operations that it serves."""

    def agreed(column: str) -> pl.Expr:
        return pl.when(pl.col(column).n_unique() == 1).then(pl.col(column).first()).alias(column)

    # An exchange is counted by what it sends, as an all-to-all is.
    receives = pl.col("collective") == "recv"
    counted = pl.col("bytes").filter(~receives | receives.all())
    return served.group_by("correlation").agg(
        *map(agreed, ("collective", "group", "group_size", "peer")),
        bytes=pl.when(counted.null_count() == 0).then(counted.sum()),
    )
