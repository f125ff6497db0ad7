"""Gives a slow rank the speed of the others, and shares out work that is uneven."""

from dataclasses import dataclass

import polars as pl

from overlaptrace.analysis.changes.peers import (
    ALIKE,
    PLACE,
    TIME,
    USUAL,
    gap_places,
    kernel_places,
    ranks_by_stage,
    set_levelled,
    with_slowness,
)
from overlaptrace.analysis.changes.stages import level_stages
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import number_ranges

_KIND = ("stage", "step_at", "what")
_IS_PEER, _LEVELLED = pl.col("is_peer"), pl.col("levelled")


@dataclass(frozen=True)
class FixStraggler:
    """These ranks, or with none all ranks, take as long as their peers at each place in the step.

    Time that a slow GPU or host lost is gone. More work goes to the other ranks. In a pipeline
    peers are the ranks of one stage, and the stages' work is shared out too.
    """

    ranks: tuple[int, ...] = ()

    @property
    def arguments(self) -> list[str]:
        each = [word for rank in self.ranks for word in ("--fix-straggler", str(rank))]
        return each or ["--fix-straggler"]

    def apply(self, draft: Draft) -> None:
        self._check(draft.graph)
        ranks = ranks_by_stage(draft)
        ranks = ranks.with_columns(chosen=_chosen(draft.graph, ranks, self.ranks))
        took_peers = _level_peers(draft, ranks, every_rank=not self.ranks)
        if ranks["stage"].n_unique() > ranks["launch"].n_unique():
            level_stages(draft, ranks, every_stage=not self.ranks)
        elif not took_peers:
            raise InputError(
                "no other rank does the same work, so there is none to take times from. "
                "Use --scale or --scale-host to say what would get faster."
            )

    def _check(self, graph: Graph) -> None:
        if graph.source.emulation is not None:
            raise InputError("this run is emulated, so no rank is ever late. Record the real job.")
        present = set(graph.ranks["rank"])
        if absent := set(self.ranks) - present:
            raise InputError(
                f"there is no rank {min(absent)}. The ranks here are {number_ranges(present)}."
            )
        calls = graph.matching.calls
        lost = calls.filter(pl.col("unmatched").is_not_null() & (pl.col("unmatched") != "signal"))
        if calls.is_empty():
            raise InputError("the trace has no communication, so no rank waits for another.")
        if len(present) < 2 or lost["comm_ns"].sum() > calls["comm_ns"].sum() / 2:
            raise InputError(
                "a straggler can be fixed only where collectives are matched across ranks, and "
                f"{lost.height:,} of {calls.height:,} calls are not. Record every rank, over the "
                "same steps."
            )


def _chosen(graph: Graph, ranks: pl.DataFrame, named: tuple[int, ...]) -> pl.Series:
    """Of two ranks, the median is the one that waits for the other."""
    if named:
        return ranks["rank"].is_in(named)
    waiting = graph.matching.calls.filter(~pl.col("between_two")).group_by("launch", "rank")
    ranks = ranks.join(
        waiting.agg(pl.sum("peer_wait_ns")),
        on=["launch", "rank"],
        how="left",
        maintain_order="left",
    )
    waits_less = pl.col("peer_wait_ns").fill_null(0).rank("ordinal") == 1
    return ranks.select(((pl.len() > 2) | waits_less).over("stage")).to_series()


def _level_peers(draft: Draft, ranks: pl.DataFrame, every_rank: bool) -> bool:
    """False if no chosen rank has peers like it."""
    is_peer = ~pl.col("chosen") | (pl.col("chosen").all().over("stage") & every_rank)
    ranks = ranks.with_columns(is_peer=is_peer).with_columns(peers=_IS_PEER.sum().over("stage"))
    sides = ranks.select("stage", "chosen", "is_peer", "peers")
    if (alike := _level_kernels(draft, kernel_places(draft, sides))).is_empty():
        return False
    levelled = pl.col("owner").is_in(alike.implode())
    is_late = (TIME.sum() > USUAL.sum()).over("owner", "step_at")
    gaps = _with_usual(gap_places(draft, sides)).select(
        pl.col("at", "usual").filter(levelled & is_late)
    )
    draft.set_gaps(*gaps)
    # A rank that was behind when the capture began had lost that time in earlier steps.
    began = draft.steps.group_by("owner").agg(pl.min("start_ns")).join(ranks, on="owner")
    time = pl.col("start_ns") + pl.col("shift_ns")
    behind = (time - time.filter(_IS_PEER).median().over("stage")).clip(0)
    draft.begin_earlier(
        *began.with_columns(behind=behind).filter(levelled).select("owner", "behind")
    )
    draft.assume("A late host can do its work in its peers' time.")
    return True


def _level_kernels(draft: Draft, kernels: pl.DataFrame) -> pl.Series:
    """Returns the chosen owners that are like their peers, and so were levelled."""
    peers = pl.col("owner").filter(_IS_PEER).n_unique().over("stage", "what")
    kernels = kernels.with_columns(is_common=2 * peers >= pl.col("peers").clip(1))
    shares = kernels.group_by("owner").agg(pl.mean("is_common"), pl.first("chosen"))
    alike = shares.filter("chosen", pl.col("is_common") >= ALIKE)["owner"]
    if alike.is_empty():
        return alike
    same_grid = pl.col("grid").eq_missing(pl.col("grid").filter(_IS_PEER).median().over(PLACE))
    kernels = _with_usual(kernels, same_grid=same_grid).with_columns(
        levelled=pl.col("owner").is_in(alike.implode()),
        same_size=pl.col("same_grid") & pl.col("shared"),
    )
    kernels = kernels.drop("grid", "nth", "peers")
    kernels = with_slowness(kernels, _LEVELLED & pl.col("same_size"), "what").with_columns(
        # What most peers never run is the rank's own extra, such as logging, and is not shared out.
        work=TIME / pl.col("slowness") * pl.col("is_common"),
        even=pl.when(_LEVELLED).then(USUAL).otherwise(TIME),
    )
    kernels = kernels.drop("usual")
    kernels = kernels.hstack(_by_kind(kernels))
    stretch = pl.col("stretch")
    kernels = kernels.select(
        *("at", "owner", "step_at", "time", "work", "slowness"),
        new=pl.coalesce(_shared_by_segment(kernels), pl.col("even") * stretch),
        # A kernel of the same grid may also be slow for a reason of its own, with no surplus.
        below=(1 - 1 / stretch).clip(0) * pl.col("same_size").all().over(_KIND),
    )
    set_levelled(draft, kernels)
    return alike


def _with_usual(items: pl.DataFrame, **more: pl.Expr) -> pl.DataFrame:
    """Adds the peers' `usual` time, which is 0 unless the place is `shared` by most of them.

    `more` are other columns by place, for which the items are then grouped only once.
    """
    items = items.with_columns(
        shared=2 * _IS_PEER.sum().over(PLACE) >= pl.col("peers").clip(1),
        usual=TIME.filter(_IS_PEER).median().over(PLACE),
        **more,
    )
    return items.with_columns(usual=pl.when("shared").then(USUAL).otherwise(0))


def _by_kind(kernels: pl.DataFrame) -> pl.DataFrame:
    """For each kernel, what holds for its rank's of that name in the step:

    stretch     of the `even` ones, which keeps the total `work`. A surplus goes to the ranks that
                have less than the mean.
    by_segment  whether all ranks have some and a late one has more, as in a causal ring
    """
    even, work, count, key = pl.col("even"), pl.col("work"), pl.col("len"), ["owner", *_KIND]
    totals = kernels.group_by(key).agg(
        even.sum(), work.sum(), pl.len(), _LEVELLED.first(), _IS_PEER.first()
    )
    totals = totals.with_columns(
        surplus=(work.sum() - even.sum()).over(_KIND),
        lacks=(work.mean().over(_KIND) - even).clip(0) * (even > 0),
    )
    surplus = pl.col("surplus")
    takes = pl.when(surplus > 0).then("lacks").otherwise(even)
    has_more = (count.filter(_LEVELLED).max() > count.filter(_IS_PEER).max()).over(_KIND)
    is_everywhere = pl.len().over(_KIND) == pl.col("owner").n_unique().over("stage")
    found = totals.select(
        *key,
        stretch=(1 + surplus * takes / takes.sum().over(_KIND) / even).fill_nan(1),
        by_segment=has_more & is_everywhere,
    )
    return kernels.select(key).join(found, on=key, maintain_order="left").drop(key)


def _shared_by_segment(kernels: pl.DataFrame) -> pl.Series:
    """New times for kernels whose places do not line up; else null.

    Between two calls, each rank gets the mean of all ranks' work.
    """
    work, segment = pl.col("work"), (*_KIND, "segment")
    own, ranks = work.sum().over("owner", *segment), pl.col("owner").n_unique().over(_KIND)
    shared = pl.when(own > 0).then(work / own * work.sum().over(segment) / ranks)
    found = kernels.with_row_index("line").filter("by_segment").select("line", shared)
    return pl.Series(dtype=pl.Float64).clear(kernels.height).scatter(*found)
