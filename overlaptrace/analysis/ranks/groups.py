"""Works out the process group of each call, as far as the traces say."""

from collections import defaultdict

import polars as pl

from overlaptrace.analysis.ranks.calls import RankCalls
from overlaptrace.model.trace import ENQUEUED, IS_POINT_TO_POINT

_ARGUMENTS = ("group", "group_size", "seq", "bytes")


def with_groups(launch: RankCalls, world_size: int) -> pl.DataFrame:
    """The calls of one launch, in each member's order of launch, with four more columns.

    `member` numbers the ranks' devices. `group_key` is equal for the calls of one group, and null
    for an unknown group. `size` is null if unknown. `group_ranks` counts the members that have a
    call in that group.
    """
    calls = _with_borrowed_arguments(launch, world_size)
    listed = launch.groups.select("rank", "lowest", group="name", listed_size="size").unique(
        ["rank", "group"], keep="first", maintain_order=True
    )
    # A rank whose groups all hold every rank has no other group to put an unnamed call on.
    only_world = (
        listed.group_by("rank")
        .agg(only_world=pl.col("listed_size").is_in([1, world_size]).all(ignore_nulls=False))
        .filter("only_world")
    )
    is_unnamed = pl.col("group").is_null()
    is_world = is_unnamed & (pl.col("only_world") | (world_size == 2))
    has_siblings = pl.col("lowest").drop_nulls().n_unique().over("group") > 1
    return (
        calls.join(listed, on=["rank", "group"], how="left")
        .join(only_world, on="rank", how="left")
        .sort("rank", "device", ENQUEUED, "call")
        .with_columns(
            member=pl.struct("rank", "device").rle_id().cast(pl.Int64),
            size=pl.coalesce("group_size", "listed_size", pl.when(is_world).then(world_size)),
            group_key=pl.when(has_siblings)
            .then(pl.format("{}@{}", "group", pl.col("lowest").fill_null(-1)))
            .otherwise("group"),
        )
        .with_columns(group_ranks=pl.col("member").n_unique().over("group_key"))
        .drop("listed_size", "lowest", "only_world")
    )


def _with_borrowed_arguments(launch: RankCalls, world_size: int) -> pl.DataFrame:
    """torch sometimes records no collective arguments on one rank. That rank then takes them,
    group by group, from a fellow member that made the same calls in the same order."""
    named = launch.calls["rank", "group", "group_size"].drop_nulls("group")
    named = named.unique(maintain_order=True)
    is_bare = ~pl.col("rank").is_in(named["rank"].implode())
    if named.is_empty() or (bare := launch.calls.filter(is_bare)).is_empty():
        return launch.calls
    world_groups = set(named.filter(group_size=world_size)["group"])
    donors = dict(named.group_by("group").agg("rank").iter_rows())
    lowest = defaultdict[int, dict[str, int | None]](dict)
    for rank, name, first in launch.groups["rank", "name", "lowest"].iter_rows():
        lowest[rank][name] = first

    def borrow(rank: int, calls: pl.DataFrame) -> pl.DataFrame:
        for name in sorted(world_groups | lowest[rank].keys()):
            own = lowest[rank].get(name)
            fellows = (
                each
                for each in donors.get(name, ())
                if own is None or lowest[each].get(name) in (None, own)
            )
            if (donor := next(fellows, None)) is not None:
                calls = _borrow(calls, _in_enqueue_order(launch.calls.filter(rank=donor)), name)
        return calls

    by_rank = _in_enqueue_order(bare).partition_by("rank", as_dict=True)
    borrowed = (borrow(rank, calls) for (rank,), calls in by_rank.items())
    return pl.concat([launch.calls.filter(~is_bare), *borrowed], rechunk=True)


def _borrow(calls: pl.DataFrame, theirs: pl.DataFrame, group: str) -> pl.DataFrame:
    if not theirs["collective"].equals(calls["collective"]):
        return calls
    taken = pl.lit(theirs["group"] == group) & ~IS_POINT_TO_POINT
    return calls.with_columns(
        pl.when(taken).then(theirs[key]).otherwise(key).alias(key) for key in _ARGUMENTS
    )


def _in_enqueue_order(calls: pl.DataFrame) -> pl.DataFrame:
    return calls.sort("device", ENQUEUED, "call")
