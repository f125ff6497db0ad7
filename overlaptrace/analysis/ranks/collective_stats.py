"""Totals, bandwidth and the straggler for each collective and label."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from overlaptrace.analysis.overlap.exposure import moment
from overlaptrace.model.explanation import CollectiveStats
from overlaptrace.model.results import RankFigures
from overlaptrace.model.trace import BUS_FACTOR

Owners = Mapping[tuple[int, int, int | None], RankFigures]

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
        calls.filter((pl.col("wait_ns") > 0) & ~pl.col("between_two"))
        .group_by(*_KEY, "last_rank")
        .agg(pl.col("wait_ns").sum())
    )
    stragglers = (
        waiting.sort(-pl.col("wait_ns"), "last_rank")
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
        transfer_ns=pl.when(matched.any()).then((pl.col("comm_ns") - pl.col("wait_ns")).sum()),
        wait_ns=pl.when(matched.any()).then(pl.col("wait_ns").sum()),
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
        example=moment(owner, row["start_ns"], row["end_ns"], [row["name"]]),
    )
