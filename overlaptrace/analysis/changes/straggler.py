"""Gives a slow rank the speed of the others, and shares out work that is uneven."""

from dataclasses import dataclass

import polars as pl

from overlaptrace.analysis.changes.peers import (
    ALIKE,
    PLACE,
    TIME,
    USUAL,
    places,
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
_IS_PEER = pl.col("is_peer")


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
    kernels, gaps = map(_with_usual, places(draft, ranks))
    peers = pl.col("owner").filter(_IS_PEER).n_unique().over("stage", "what")
    kernels = kernels.with_columns(is_common=2 * peers >= pl.col("peers").clip(1))
    shares = kernels.filter("chosen").group_by("owner").agg(pl.mean("is_common"))
    alike = shares.filter(pl.col("is_common") >= ALIKE)["owner"]
    if alike.is_empty():
        return False
    levelled = pl.col("owner").is_in(alike.implode())
    same_grid = pl.col("grid").eq_missing(pl.col("grid").filter(_IS_PEER).median().over(PLACE))
    kernels = kernels.with_columns(same_size=same_grid & pl.col("shared"))
    kernels = with_slowness(kernels, levelled & pl.col("same_size"), "what").with_columns(
        # What most peers never run is the rank's own extra, such as logging, and is not shared out.
        work=TIME / pl.col("slowness") * pl.col("is_common"),
        even=pl.when(levelled).then(USUAL).otherwise(TIME),
    )
    kernels = kernels.join(_shares_of_the_surplus(kernels), on=["owner", *_KIND])
    stretch = pl.col("stretch")
    set_levelled(
        draft,
        kernels.with_columns(
            new=pl.coalesce(_shared_by_segment(kernels, levelled), pl.col("even") * stretch),
            # A kernel of the same grid may also be slow for a reason of its own, with no surplus.
            below=(1 - 1 / stretch).clip(0) * pl.col("same_size").all().over(_KIND),
        ),
    )
    is_late = (TIME.sum() > USUAL.sum()).over("owner", "step")
    draft.set_gaps(*gaps.filter(levelled, is_late).select("at", USUAL))
    # A rank that was behind when the capture began had lost that time in earlier steps.
    began = draft.steps.group_by("owner").agg(pl.min("start_ns")).join(ranks, on="owner")
    time = pl.col("start_ns") + pl.col("shift_ns")
    behind = (time - time.filter(_IS_PEER).median().over("stage")).clip(0)
    draft.begin_earlier(
        *began.with_columns(behind=behind).filter(levelled).select("owner", "behind")
    )
    draft.assume("A late host can do its work in its peers' time.")
    return True


def _shared_by_segment(kernels: pl.DataFrame, levelled: pl.Expr) -> pl.Series:
    """New times for kernels of which a late rank runs more, as in a causal ring; else null.

    Their places do not line up. So between two calls, each rank gets the mean of all ranks' work.
    """
    work, segment = pl.col("work"), (*_KIND, "segment")
    count, ranks = pl.len().over("owner", *_KIND), pl.col("owner").n_unique().over("stage")
    kernels = kernels.with_columns(count=count, ranks=ranks, own=work.sum().over("owner", *segment))
    has_more = pl.col("count").filter(levelled).max() > pl.col("count").filter(_IS_PEER).max()
    is_everywhere = pl.col("owner").n_unique() == pl.col("ranks").first()
    shared = work / pl.col("own") * work.sum().over(segment) / pl.col("ranks")
    applies = (has_more & is_everywhere).over(_KIND) & (pl.col("own") > 0)
    return kernels.select(pl.when(applies).then(shared)).to_series()


def _with_usual(items: pl.DataFrame) -> pl.DataFrame:
    """Adds the peers' `usual` time, which is 0 unless the place is `shared` by most of them."""
    shared = 2 * _IS_PEER.sum().over(PLACE) >= pl.col("peers").clip(1)
    usual = pl.when(shared).then(TIME.filter(_IS_PEER).median().over(PLACE)).otherwise(0)
    return items.with_columns(shared=shared, usual=usual)


def _shares_of_the_surplus(kernels: pl.DataFrame) -> pl.DataFrame:
    """The `stretch` of each rank's `even` kernels of one name that keeps a step's total `work`.

    A surplus goes to the ranks that have less than the mean.
    """
    even, work = pl.col("even"), pl.col("work")
    totals = kernels.group_by("owner", *_KIND).agg(even.sum(), work.sum())
    surplus = work.sum() - even.sum()
    takes = pl.when(surplus > 0).then((work.mean() - even).clip(0) * (even > 0)).otherwise(even)
    stretch = (1 + surplus * takes / takes.sum() / even).over(_KIND).fill_nan(1)
    return totals.select("owner", *_KIND, stretch=stretch)
