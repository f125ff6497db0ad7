"""Matches the exchanges of a ring, as in ring attention, whose kernels name no peer."""

import polars as pl

_ID = "collective_id"
# Of a group's exchanges. Clock error can part two that met.
_MOST = 0.8


def with_rings(calls: pl.DataFrame) -> pl.DataFrame:
    """Makes one call of each member's n-th batched exchange in a step.

    Every member of the group must make equally many, and nearly each must be in progress at one
    time with another member's. A pipeline fails that, as its stages begin one after another.
    """
    start, end = (pl.col(key) + pl.col("offset_ns") for key in ("start_ns", "end_ns"))
    group, exchange = "group_key", ("group_key", "step", "nth")
    is_whole = (pl.col("rank").n_unique() == pl.col("size")) & (pl.col("reference").n_unique() == 1)
    meets = (start <= end.cum_max().shift()) | (start.shift(-1) <= end)
    found = (
        calls.with_row_index("at")
        .filter(
            pl.col(group, "step", "device").is_not_null(),
            pl.col("axis").ne_missing("pp"),
            unmatched="peer",
            collective="send_recv",
        )
        .sort(start)
        .with_columns(nth=pl.int_range(pl.len()).over(group, "step", "rank"))
        .with_columns(
            is_whole=is_whole.over(exchange),
            meets=meets.fill_null(False).over(exchange),
            ring_id=pl.col("at").min().over(exchange).cast(pl.Int64),
        )
        .filter((pl.col("is_whole").all() & (pl.col("meets").mean() >= _MOST)).over(group))
    )
    if found.is_empty():
        return calls
    ids = pl.Series(dtype=pl.Int64).clear(calls.height).scatter(found["at"], found["ring_id"])
    return calls.with_columns(
        pl.coalesce(_ID, ids),
        between_two=pl.col("between_two") & ids.is_null(),
        unmatched=pl.when(ids.is_null()).then("unmatched"),
    )
