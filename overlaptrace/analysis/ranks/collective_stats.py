"""Totals, bandwidth and the straggler for each collective and label."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from msgspec.structs import replace

from overlaptrace.analysis.overlap.exposure import Owners, label_family, locate
from overlaptrace.model.explanation import CollectiveStats
from overlaptrace.model.trace import BUS_FACTOR
from overlaptrace.support.grouping import grouped

_OPERATION = ("collective", "label", "size")
_KEY = (*_OPERATION, "family")


def collective_stats(calls: pl.DataFrame, owners: Owners) -> list[CollectiveStats]:
    """Takes `Matching.calls`."""
    calls = _with_families(calls)
    matched = pl.col("unmatched").is_null()
    moves = pl.col("role") != "wait"
    # Only matched calls give a transfer time; without any, whole durations give a lower bound.
    timed = moves & pl.col("bytes").is_not_null() & (matched | ~matched.any())
    waiting = (
        calls.filter((pl.col("peer_wait_ns") > 0) & ~pl.col("between_two"))
        .group_by(*_KEY, "last_rank")
        .agg(pl.col("peer_wait_ns").sum())
    )
    stragglers = (
        waiting.sort(-pl.col("peer_wait_ns"), "last_rank")
        .unique(_KEY, keep="first")
        .select(*_KEY, straggler="last_rank")
    )
    worst = pl.col("exposed_ns").arg_max()
    totals = calls.group_by(_KEY).agg(
        pl.col("launch", "rank", "device", "start_ns", "end_ns", "name").get(worst),
        group=pl.when(pl.col("group").n_unique() == 1).then(pl.col("group").first()),
        group_size=pl.when(matched.any())
        .then(pl.col("size").first())
        .otherwise(pl.col("group_size").max()),
        calls=pl.len(),
        comm_ns=pl.col("comm_ns").sum(),
        exposed_ns=pl.col("exposed_ns").sum(),
        bytes_per_call=pl.col("bytes").filter(moves).mean(),
        matched_calls=matched.sum(),
        transfer_ns=pl.when(matched.any()).then((pl.col("comm_ns") - pl.col("peer_wait_ns")).sum()),
        wait_ns=pl.when(matched.any()).then(pl.col("peer_wait_ns").sum()),
        timed_bytes=pl.col("bytes").filter(timed).cast(pl.Int128).sum(),
        timed_ns=pl.coalesce("transfer_ns", "comm_ns").filter(timed).sum(),
    )
    rows = totals.join(stragglers, on=_KEY, how="left", nulls_equal=True)
    ranked = rows.with_columns(bus_factor=BUS_FACTOR).sort(
        -pl.col("exposed_ns"), -pl.col("comm_ns"), *_KEY
    )
    return [_stats(row, owners) for row in ranked.iter_rows(named=True)]


def _with_families(calls: pl.DataFrame) -> pl.DataFrame:
    """Sibling groups, such as all the tensor-parallel ones, share a row; other groups do not.

    Each rank is in one group of a family, and first uses its groups in the same order as the rest.
    """
    own = ("launch", "rank", "device", *_OPERATION)
    order = pl.col("first_use").rank("dense").over(own)
    return (
        calls.with_columns(first_use=pl.col("start_ns").min().over(*own, "group"))
        .with_columns(family=order)
        .with_columns(pl.col("family").min().over("group", *_OPERATION))
    )


def _stats(row: dict[str, Any], owners: Owners) -> CollectiveStats:
    rate = 1e9 * row["timed_bytes"] / row["timed_ns"] if row["timed_ns"] else None
    factor = row["bus_factor"]
    owner = owners[row["launch"], row["rank"], row["device"]]
    size = row.pop("bytes_per_call")
    return CollectiveStats(
        **{key: row[key] for key in CollectiveStats.__struct_fields__ if key in row},
        bytes_per_call=None if size is None else round(size),
        algorithm_bytes_per_s=rate,
        bus_bytes_per_s=None if rate is None or factor is None else rate * factor,
        example=locate(owner, row["start_ns"], row["end_ns"], [row["name"]]),
    )


def by_label_family(stats: Sequence[CollectiveStats]) -> list[CollectiveStats]:
    """Joins the rows whose labels differ only in a number, and whose messages are of one size."""

    def key(row: CollectiveStats) -> object:
        sizes = row.bytes_per_call, row.group_size, bool(row.matched_calls)
        return row.collective, label_family(row.label), row.group, sizes

    joined = [_joined(own) for own in grouped(stats, key).values()]
    return sorted(joined, key=lambda row: -row.exposed_ns)


def _joined(rows: list[CollectiveStats]) -> CollectiveStats:
    if len(rows) == 1:
        return rows[0]
    sums = {
        name: sum(getattr(row, name) for row in rows)
        for name in ("calls", "comm_ns", "exposed_ns", "matched_calls", "transfer_ns", "wait_ns")
        if getattr(rows[0], name) is not None
    }
    # The messages are of one size, so their times add, and the rate is the harmonic mean.
    rates = {
        name: sums["calls"] / sum(row.calls / getattr(row, name) for row in rows)
        for name in ("algorithm_bytes_per_s", "bus_bytes_per_s")
        if all(getattr(row, name) for row in rows)
    }
    most_waiting = max(rows, key=lambda row: row.wait_ns or 0)
    label = label_family(rows[0].label)
    return replace(rows[0], **sums, **rates, label=label, straggler=most_waiting.straggler)
