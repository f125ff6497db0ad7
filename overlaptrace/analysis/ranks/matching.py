"""Finds each collective on every rank, and splits it into transfer and waiting.

The last rank to arrive waits for nobody, so the shortest of the ranks' durations is the transfer
and the rest of each is waiting. No two hosts' clocks are compared for that.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.ranks.calls import HAS_ROOT, SYNCHRONISES, RankCalls
from overlaptrace.analysis.ranks.checks import GPU_ENDS_NS, checked
from overlaptrace.analysis.ranks.clock import Clock, link_clocks, offset_between, shows_one_group
from overlaptrace.analysis.ranks.groups import with_groups
from overlaptrace.analysis.ranks.pairing import Pairs, Times
from overlaptrace.analysis.ranks.rings import with_rings
from overlaptrace.analysis.ranks.rooted import offsets_by_waiting
from overlaptrace.analysis.ranks.series import (
    Series,
    collective_series,
    transfer_series,
    with_reasons,
)
from overlaptrace.model.trace import DURATION
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.lookup import numbers_of
from overlaptrace.support.text import count_of

_ID = "collective_id"
_IS_MATCHED = pl.col(_ID).is_not_null()
_MOST = 0.8
_REASONS = {
    "signal": "are signals or of an unknown kind",
    "peer": "are sends or receives whose peer was not recorded",
    "no_clock": "are broadcasts or exchanges with nothing that shows how the ranks' clocks lie",
    "ranks": "involve ranks that were not recorded",
    "groups": "name no process group, and their timing does not show that all ranks took part",
    "counts": "have no counterpart on every rank of their group",
    "times": "do not line up in time across ranks, which may have captured different iterations",
}


@dataclass(frozen=True, eq=False)
class Matching:
    calls: pl.DataFrame
    """Each call of each rank, with the columns of `rank_calls` and these:

    collective_id   shared by the members of one operation, and counted in order of time; or null
    unmatched       why the id is null: a key of `_REASONS`
    between_two     true for a send, a receive or a batch of them
    partner         the other rank of such a call
    size            the number of members, if known
    offset_ns       what puts this rank's times on the job's clock
    transfer_ns, peer_wait_ns, last_rank
    """
    clocks: Mapping[tuple[int, int], Clock]
    """By launch and rank."""

    @property
    def warnings(self) -> list[TraceWarning]:
        counts = dict(self.calls["unmatched"].drop_nulls().value_counts().iter_rows())
        if not counts:
            return []
        reasons = (f"{counts[key]:,} {why}" for key, why in _REASONS.items() if key in counts)
        message = (
            "waiting, transfer time and stragglers could not be computed for "
            f"{sum(counts.values()):,} of {count_of(self.calls.height, 'call')}: "
            f"{'; '.join(reasons)}."
        )
        return [TraceWarning(Code.UNMATCHED_COLLECTIVES, message)]


def match_ranks(
    batches: Sequence[RankCalls], world_size: int | None, *, emulated: bool = False
) -> Matching:
    """Joins the `rank_calls` of all batches."""
    frames, clocks = [], dict[tuple[int, int], Clock]()
    every = [pl.concat(own, rechunk=True) for own in zip(*batches, strict=True)]
    for launch in every[0]["launch"].unique().sort():
        own = RankCalls(*(table.filter(launch=launch) for table in every))
        calls, own_clocks = _match_launch(own, world_size or 1)
        frames.append(_each_on_its_own(calls) if emulated else calls)
        clocks |= {(launch, rank): clock for rank, clock in own_clocks.items()}
    return Matching(_split(_numbered(pl.concat(frames))), clocks)


def _each_on_its_own(calls: pl.DataFrame) -> pl.DataFrame:
    """An emulated rank waits for nobody, so each call is a whole operation, and all transfer."""
    is_whole = pl.col("unmatched") == "ranks"
    return calls.with_columns(
        pl.when(is_whole).then(pl.int_range(pl.len())).alias(_ID),
        unmatched=pl.when(~is_whole).then("unmatched"),
    )


def _match_launch(launch: RankCalls, world_size: int) -> tuple[pl.DataFrame, dict[int, Clock]]:
    # One process may drive several GPUs, each of which is then a member.
    members = launch.calls.select("rank", "device").unique()
    recorded = members.height + launch.ranks.height - members["rank"].n_unique()
    world_size = max(world_size, recorded)
    calls = with_reasons(with_groups(launch, world_size), recorded, world_size)
    times = Times(*(numbers_of(calls[key]) for key in ("start_ns", "end_ns", "step")))
    series = [*collective_series(calls, times, recorded), *transfer_series(calls, times)]
    series = [each for each in series if each.partners.size]
    clocks = _clocks(launch, calls, times, series)
    placed = pl.DataFrame(
        [(rank, clock.offset_ns, clock.reference) for rank, clock in clocks.items()],
        dict.fromkeys(("rank", "offset_ns", "reference"), pl.Int64),
        orient="row",
    )
    calls = _with_proposals(calls, series).join(placed, on="rank", maintain_order="left")
    calls = with_rings(_with_transfers_by_time(checked(calls)))
    return calls.drop("member", "group_key", "group_ranks", "reference"), clocks


def _clocks(
    launch: RankCalls, calls: pl.DataFrame, times: Times, series: Sequence[Series]
) -> dict[int, Clock]:
    """Collectives of known groups are trusted first, then transfers, then unknown groups.

    The waiting in calls that have a root places the ranks that these leave apart.
    """
    owners, on_cpu = calls["rank"].to_numpy(), calls["device"].null_count() > 0
    firsts = {rank: first or 0 for rank, first in launch.ranks["rank", "first_ns"].iter_rows()}

    def pairs_of(chosen: Iterable[Series]) -> dict[tuple[int, int], Pairs]:
        found = defaultdict[tuple[int, int], list[Pairs]](list)
        for first, *others in (each.partners for each in chosen if each.ends_together):
            for line in others:
                found[int(owners[first[0]]), int(owners[line[0]])].append((first, line))
        joined = {key: np.hstack(own) for key, own in found.items()}
        return {key: (both[0], both[1]) for key, both in joined.items()}

    known = pairs_of(each for each in series if not each.assumed_world and not each.between_two)
    transfers = pairs_of(each for each in series if each.between_two)
    assumed = pairs_of(each for each in series if each.assumed_world)
    *offsets, guessed = (
        {key: offset_between(times, pairs, on_cpu) for key, pairs in own.items()}
        for own in (known, transfers, assumed)
    )
    shown = {
        (first, second): offset
        for (first, second), offset in guessed.items()
        if shows_one_group(times, assumed[first, second], offset, firsts[first] - firsts[second])
    }
    clocks = link_clocks(firsts, [*offsets, shown])
    waited = dict[tuple[int, int], int]()
    for each in series:
        if not each.has_root or len({clocks[r].reference for r in owners[each.partners[:, 0]]}) < 2:
            continue
        sizes = calls["bytes"].fill_null(0).to_numpy()[each.partners].max(axis=0)
        for pairs, offset in offsets_by_waiting(times, each.partners, sizes, on_cpu):
            first, second = (int(owners[line[0]]) for line in pairs)
            apart = firsts[first] - firsts[second]
            if not each.assumed_world or shows_one_group(times, pairs, offset, apart):
                waited.setdefault((first, second), offset)
    return link_clocks(firsts, [*offsets, shown, waited])


def _with_proposals(calls: pl.DataFrame, series: Sequence[Series]) -> pl.DataFrame:
    """Gives proposed partners one id, and the facts of their series."""
    ids, owners = np.full(calls.height, -1), np.full(calls.height, len(series))
    for number, each in enumerate(series):
        ids[each.partners], owners[each.partners] = each.partners[0], number
    return calls.with_columns(
        pl.Series(_ID, ids).replace(-1, None),
        series=owners,
        numbered=np.array([*(each.numbered for each in series), False])[owners],
        assumed=np.array([*(each.assumed_world for each in series), False])[owners],
    )


def _with_transfers_by_time(calls: pl.DataFrame) -> pl.DataFrame:
    """Pairs kernels with no recorded peer where exactly two of a group ended at one moment.

    That can happen by chance, so it counts only if it pairs most of the group's calls.
    """
    end = pl.col("end_ns") + pl.col("offset_ns")
    kinds = pl.col("collective")
    is_pair = (
        (pl.len() == 2)
        & (pl.col("rank").n_unique() == 2)
        & ((kinds == "send_recv").any() | (kinds.n_unique() == 2))
    )
    found = (
        calls.with_row_index("at")
        .filter((pl.col("unmatched") == "peer") & pl.col("device").is_not_null())
        .sort("group_key", end)
        .with_columns(is_new=(end.diff() > GPU_ENDS_NS).fill_null(True).over("group_key"))
        .with_columns(moment=pl.col("is_new").cum_sum())
        .with_columns(is_pair=is_pair.over("moment"))
        .filter("is_pair", pl.col("is_pair").mean().over("group_key") >= _MOST)
        .select(
            "at",
            found_id=pl.col("at").min().over("moment").cast(pl.Int64),
            found_partner=pl.col("rank").sum().over("moment") - pl.col("rank"),
        )
    )
    return (
        calls.with_row_index("at")
        .join(found, on="at", how="left", maintain_order="left")
        .with_columns(
            pl.coalesce(_ID, "found_id"),
            partner=pl.coalesce("found_partner", "partner"),
            unmatched=pl.when(pl.col("found_id").is_null()).then("unmatched"),
        )
        .drop("at", "found_id", "found_partner")
    )


def _numbered(calls: pl.DataFrame) -> pl.DataFrame:
    """Counts the operations of all launches in order of time, so that an input fixes their ids."""
    end = (pl.col("end_ns") + pl.col("offset_ns")).min().over("launch", _ID)
    order = pl.when(_IS_MATCHED).then(pl.struct("launch", end.alias("end"), _ID)).rank("dense")
    return calls.with_columns(
        pl.when(_IS_MATCHED).then(order.cast(pl.Int64) - 1).alias(_ID),
        size=pl.coalesce("size", pl.when(_IS_MATCHED).then(pl.len().over("launch", _ID))),
    )


def _split(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds `transfer_ns`, `last_rank` and `peer_wait_ns`.

    A rank can leave a broadcast early, so there the shortest stay need not be the last one.
    """
    arrival, end = (pl.col(key) + pl.col("offset_ns") for key in ("start_ns", "end_ns"))
    calls = _with_awaited(calls, arrival, end)
    awaited = pl.when("may_be_awaited").then(arrival)
    last = pl.when(SYNCHRONISES).then(-DURATION).otherwise(awaited).arg_max()
    lead = pl.when(~SYNCHRONISES).then((awaited.max().over(_ID) - arrival).clip(0))
    surplus = (pl.col("comm_ns") - pl.col("transfer_ns")).clip(0)
    return (
        calls.with_columns(
            transfer_ns=pl.when(_IS_MATCHED).then(pl.col("comm_ns").get(last).over(_ID)),
            last_rank=pl.when(_IS_MATCHED).then(pl.col("rank").get(last).over(_ID)),
        )
        .with_columns(peer_wait_ns=pl.when(_IS_MATCHED).then(pl.min_horizontal(surplus, lead)))
        .drop("may_be_awaited")
    )


def _with_awaited(calls: pl.DataFrame, arrival: pl.Expr, end: pl.Expr) -> pl.DataFrame:
    """Adds `may_be_awaited`: false for a member that met nobody in a rooted call, if others met."""
    rooted = calls.with_row_index("at").filter(HAS_ROOT & _IS_MATCHED).sort(arrival)
    is_met = (arrival <= end.cum_max().shift().over(_ID)).fill_null(False)
    unmet = rooted.with_columns(is_met=is_met).filter(
        ~pl.col("is_met") & pl.col("is_met").any().over(_ID)
    )
    return calls.with_columns(may_be_awaited=~pl.int_range(pl.len()).is_in(unmet["at"].implode()))
