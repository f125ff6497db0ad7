"""Lines up the series of calls that a group's members, or a sender and a receiver, have in common.

This proposes partners by number or by order. `matching` then checks them on the job's clock.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from overlaptrace.analysis.ranks.calls import HAS_ROOT, SYNCHRONISES
from overlaptrace.analysis.ranks.pairing import Pairs, Times, pair_by_rhythm, pair_in_order
from overlaptrace.model.trace import IS_POINT_TO_POINT
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import numbers_of

_IS_SIGNAL = (pl.col("role") == "wait") & (pl.col("collective") != "barrier")
# A numbered exchange, as in a ring, is a call of the whole group.
IS_BETWEEN_TWO = IS_POINT_TO_POINT & ~(
    (pl.col("collective") == "send_recv") & pl.col("seq").is_not_null() & pl.col("in_every_rank")
)


@dataclass(frozen=True)
class Series:
    partners: Ints
    """Positions in the table of calls: a line for each member, a column for each operation."""
    numbered: bool = False
    assumed_world: bool = False
    """The group is unknown. That it holds every rank is still to be shown."""
    ends_together: bool = True
    has_root: bool = False
    between_two: bool = False


def with_reasons(calls: pl.DataFrame, recorded: int, world_size: int) -> pl.DataFrame:
    """Adds `between_two`, `partner`, and in `unmatched` why a call cannot have partners."""
    numbered = pl.col("member").n_unique().over("group_key", "collective", "seq")
    same_size = pl.col("size").n_unique().over("group_key") == 1
    calls = calls.with_columns(in_every_rank=numbered == pl.col("size"))
    calls = calls.with_columns(between_two=IS_BETWEEN_TWO.fill_null(False)).drop("in_every_rank")
    is_named = pl.col("group_key").is_not_null()
    ranks = pl.col("rank")
    # A peer may be numbered within its group, so in a group of two the other member is safer.
    is_pair = (pl.col("size") == 2) & (pl.col("group_ranks") == 2)
    is_pair &= is_named | (same_size & (world_size == 2))
    other = (ranks.min() + ranks.max()).over("group_key") - ranks
    calls = calls.with_columns(
        partner=pl.when("between_two").then(pl.when(is_pair).then(other).otherwise("peer"))
    )
    some_missing = recorded < world_size
    is_short = pl.col("size").fill_null(world_size) > pl.col("group_ranks")
    present = calls["rank"].unique().implode()
    return calls.with_columns(
        unmatched=pl.when(pl.col("collective").is_null() | _IS_SIGNAL)
        .then(pl.lit("signal"))
        .when(recorded == 1)
        .then(pl.lit("ranks"))
        .when("between_two")
        .then(
            pl.when(pl.col("partner").is_null() | (pl.col("partner") == ranks))
            .then(pl.lit("peer"))
            .when(~pl.col("partner").is_in(present))
            .then(pl.lit("ranks" if some_missing else "counts"))
        )
        .when(is_short & some_missing)
        .then(pl.lit("ranks"))
        .when(~is_named & (pl.col("size") < world_size))
        .then(pl.lit("groups"))
        .when(is_named & (pl.col("size") < pl.col("group_ranks")))
        .then(pl.lit("groups"))
    )


def collective_series(calls: pl.DataFrame, times: Times, recorded: int) -> Iterator[Series]:
    """One series for each kind of collective in each group."""
    usable = calls.with_row_index("at").filter(
        pl.col("unmatched").is_null() & ~pl.col("between_two")
    )
    is_named = pl.col("group_key").is_not_null()
    wanted = pl.when(is_named).then(pl.col("group_ranks")).otherwise(recorded)
    grouped = usable.group_by("group_key", "collective", maintain_order=True).agg(
        "at",
        size=pl.coalesce(pl.col("size").max(), wanted.first()),
        numbered=pl.col("seq").is_not_null().all()
        & ~pl.struct("member", "seq").is_duplicated().any(),
        assumed=(~is_named & pl.col("size").is_null()).any(),
        together=SYNCHRONISES.first(),
        has_root=HAS_ROOT.first(),
    )
    members, numbers = calls["member"].to_numpy(), numbers_of(calls["seq"])
    for _, _, found, size, numbered, assumed, together, has_root in grouped.iter_rows():
        at = np.array(found, np.int64)
        first, *others = np.split(at, np.flatnonzero(np.diff(members[at])) + 1)
        if len(others) + 1 != size or not others:
            continue
        if numbered:
            pairs = [_pair_by_number(numbers, first, own) for own in others]
        else:
            pair = pair_by_rhythm if together else pair_in_order
            pairs = [pair(times, first, own) for own in others]
        yield Series(_in_common(pairs), numbered, assumed, together, has_root)


def transfer_series(calls: pl.DataFrame, times: Times) -> Iterator[Series]:
    """One series for each direction between two ranks of a group.

    A batched send and receive has no direction. Where two ranks use one, all their calls to each
    other are one series.
    """
    usable = calls.with_row_index("at").filter(
        pl.col("unmatched").is_null() & pl.col("between_two")
    )
    pair = ("group_key", "low", "high")
    is_low = pl.col("rank") == pl.col("low")
    batched = (pl.col("collective") == "send_recv").any().over(pair)
    grouped = (
        usable.with_columns(
            low=pl.min_horizontal("rank", "partner"), high=pl.max_horizontal("rank", "partner")
        )
        .with_columns(upward=pl.when(~batched).then(is_low == (pl.col("collective") == "send")))
        .group_by(*pair, "upward", maintain_order=True)
        .agg(ours=pl.col("at").filter(is_low), theirs=pl.col("at").filter(~is_low))
    )
    for ours, theirs in grouped.select("ours", "theirs").iter_rows():
        if ours and theirs:
            pairs = pair_by_rhythm(times, np.array(ours, np.int64), np.array(theirs, np.int64))
            yield Series(np.stack(pairs), between_two=True)


def _pair_by_number(numbers: Ints, ours: Ints, theirs: Ints) -> Pairs:
    _, first, second = np.intersect1d(numbers[ours], numbers[theirs], return_indices=True)
    return ours[first], theirs[second]


def _in_common(pairs: list[Pairs]) -> Ints:
    """The first member's calls that every other member has a partner for, with those partners."""
    common = np.sort(reduce(np.intersect1d, (ours for ours, _ in pairs)))
    lines = [common]
    for ours, theirs in pairs:
        order = np.argsort(ours, kind="stable")
        lines.append(theirs[order[np.searchsorted(ours[order], common)]])
    return np.stack(lines)
