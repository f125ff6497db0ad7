"""Works out the process group of each call, as far as the traces say."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from overlaptrace.analysis.ranks.calls import RankCalls
from overlaptrace.model.trace import IS_POINT_TO_POINT

_ARGUMENTS = ("group", "group_size", "seq", "bytes")


def with_groups(ranks: Sequence[RankCalls], world_size: int) -> pl.DataFrame:
    """The calls of one launch, in each member's order of launch, with four more columns.

    `member` numbers the ranks' devices. `group_key` is equal for the calls of one group, and null
    for an unknown group. `size` is null if unknown. `group_ranks` counts the members that have a
    call in that group.
    """
    calls = pl.concat(_with_borrowed_arguments(ranks, world_size), rechunk=True)
    listed = pl.DataFrame(
        [(own.rank, *group) for own in ranks for group in own.groups],
        {"rank": pl.Int64, "group": pl.String, "listed_size": pl.Int64, "lowest": pl.Int64},
        orient="row",
    ).unique(["rank", "group"], keep="first", maintain_order=True)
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
        .sort("rank", "device", pl.coalesce("launch_ns", "start_ns"), "call")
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


def _with_borrowed_arguments(ranks: Sequence[RankCalls], world_size: int) -> list[pl.DataFrame]:
    """Each rank's calls. torch sometimes records no collective arguments on one rank: it then
    takes them, group by group, from a fellow member that made the same calls in the same order."""
    bare = [own.calls["group"].null_count() == own.calls.height > 0 for own in ranks]
    if all(bare) or not any(bare):
        return [own.calls for own in ranks]
    donors = defaultdict[str, list[RankCalls]](list)
    world_groups = set()
    for own in ranks:
        for name, size in own.calls.select("group", "group_size").unique().iter_rows():
            if name is not None:
                donors[name].append(own)
                world_groups |= {name} if size == world_size else set()
    return [
        _borrow(own, donors, world_groups) if is_bare else own.calls
        for own, is_bare in zip(ranks, bare, strict=True)
    ]


def _borrow(
    bare: RankCalls, donors: dict[str, list[RankCalls]], world_groups: set[str]
) -> pl.DataFrame:
    calls = _in_enqueue_order(bare)
    lowest = {name: first for name, _, first in bare.groups}
    for name in sorted(world_groups | lowest.keys()):
        fellows = (own for own in donors.get(name, ()) if _is_in(own, name, lowest.get(name)))
        if (donor := next(fellows, None)) is None:
            continue
        theirs = _in_enqueue_order(donor)
        if theirs["collective"].equals(calls["collective"]):
            taken = pl.lit(theirs["group"] == name) & ~IS_POINT_TO_POINT
            calls = calls.with_columns(
                pl.when(taken).then(theirs[key]).otherwise(key).alias(key) for key in _ARGUMENTS
            )
    return calls


def _in_enqueue_order(own: RankCalls) -> pl.DataFrame:
    return own.calls.sort("device", pl.coalesce("launch_ns", "start_ns"), "call")


def _is_in(own: RankCalls, name: str, lowest: int | None) -> bool:
    others = {first for group, _, first in own.groups if group == name} - {None, lowest}
    return lowest is None or not others
