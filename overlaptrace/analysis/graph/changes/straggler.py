"""Gives a slow rank, or a pipeline's slow stage, the speed of the others."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.changes.draft import Draft
from overlaptrace.analysis.graph.edges import NONE, Kind, Mask
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.ranks.pipelines import find_stages
from overlaptrace.model.spans import Ints
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import number_ranges

_PLACE = ("step_at", "what", "nth")
# A rank is compared with others only if they have this share of its work at the same places.
_ALIKE = 0.5
_NAME_CODE = pl.col("name").fill_null("").to_physical().cast(pl.Int64)


@dataclass(frozen=True)
class FixStraggler:
    """These ranks' rows and host gaps take their peers' median at the same place in the step.

    With no ranks, every rank takes the median. In a pipeline peers are the ranks of one stage, and
    a stage that has more to do than the median of the others is levelled to that.
    """

    ranks: tuple[int, ...] = ()

    @property
    def arguments(self) -> list[str]:
        each = [word for rank in self.ranks for word in ("--fix-straggler", str(rank))]
        return each or ["--fix-straggler"]

    def apply(self, draft: Draft) -> None:
        graph = draft.graph
        self._check(graph)
        stages = find_stages(graph.matching.calls, graph.rows)
        stage = pl.col("rank").replace_strict(stages, default=NONE) if stages else pl.lit(0)
        ranks = graph.ranks.with_columns(stage=stage, owner=pl.int_range(pl.len()))
        # Ranks of different launches are not peers.
        ranks = ranks.with_columns(stage=pl.struct("launch", "stage").rank("dense"))
        ranks = ranks.with_columns(chosen=_chosen(graph, ranks, self.ranks))
        took_peers = _take_peers_times(draft, ranks, every_rank=not self.ranks)
        if stages:
            _level_stages(draft, ranks, named=bool(self.ranks))
        elif not took_peers:
            raise InputError(
                "no other rank does the same work, so there is none to take times from. "
                "Use --scale or --scale-host to say what would get faster."
            )

    def _check(self, graph: Graph) -> None:
        present = set(graph.ranks["rank"])
        if absent := set(self.ranks) - present:
            raise InputError(
                f"there is no rank {min(absent)}. The ranks here are {number_ranges(present)}."
            )
        calls = graph.matching.calls
        lost = calls.filter(pl.col("unmatched").is_not_null() & (pl.col("unmatched") != "signal"))
        if (
            len(present) < 2
            or calls.is_empty()
            or lost["comm_ns"].sum() > calls["comm_ns"].sum() / 2
        ):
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
        waiting.agg(pl.sum("wait_ns")), on=["launch", "rank"], how="left", maintain_order="left"
    )
    waits_less = pl.col("wait_ns").fill_null(0).rank("ordinal") == 1
    return ranks.select(((pl.len() > 2) | waits_less).over("stage")).to_series()


def _take_peers_times(draft: Draft, ranks: pl.DataFrame, every_rank: bool) -> bool:
    graph = draft.graph
    ranks = ranks.with_columns(
        is_peer=~pl.col("chosen") | (pl.col("chosen").all().over("stage") & every_rank)
    ).with_columns(peers=pl.col("is_peer").sum().over("stage"))
    is_local = graph.where(pl.col("kind") != "comm")
    rows = graph.rows.select("owner", "step", "start_ns", what=_NAME_CODE, length=draft.work.length)
    work, alike = _peers_medians(graph, ranks, rows, is_local)
    moments = graph.moments.select(
        "owner",
        "step",
        start_ns="time_ns",
        what=_NAME_CODE * 256 + pl.col("phase"),
        length=draft.host.length,
    )
    host, _ = _peers_medians(graph, ranks, moments, draft.host.kind == Kind.HOST)
    draft.work.length[:] = np.where(alike[graph.rows["owner"]], work, draft.work.length)
    draft.host.length[:] = np.where(alike[graph.moments["owner"]], host, draft.host.length)
    # A rank that was behind when the capture began had lost that time in earlier steps.
    firsts = np.flatnonzero(draft.host.kind == Kind.ORIGIN)
    begins = ranks[graph.moments["owner"].gather(firsts)].with_columns(at=draft.host.length[firsts])
    usual = begins.select(pl.col("at").filter("is_peer").median().over("stage")).to_series()
    earlier = np.minimum(begins["at"], usual.fill_null(begins["at"]).cast(pl.Int64))
    draft.host.length[firsts] = np.where(alike[begins["owner"]], earlier, begins["at"])
    if alike.any() and not every_rank:
        draft.assume("The slow rank can do its work as fast as its peers, and only their work.")
    elif alike.any():
        draft.assume("Every rank can do its work in the median rank's time.")
    return bool(alike.any())


def _peers_medians(
    graph: Graph, ranks: pl.DataFrame, items: pl.DataFrame, counted: Mask
) -> tuple[Ints, Mask]:
    """Each item's new length, and for each rank whether it is chosen and has peers like it.

    What most peers lack at that place is the slow rank's own extra work, and takes no time.
    """
    steps = graph.steps.select("owner", "step", step_at=pl.int_range(pl.len()).over("owner"))
    placed = (
        items.with_row_index("at")
        .filter(counted)
        .join(steps, on=["owner", "step"])
        .join(ranks.select("owner", "stage", "chosen", "is_peer", "peers"), on="owner")
        .sort("owner", "start_ns", "at")
        .with_columns(nth=pl.int_range(pl.len()).over("owner", "step_at", "what"))
    )
    theirs = placed.filter("is_peer").group_by("stage", *_PLACE)
    own = placed.filter("chosen", pl.col("peers") > 0).join(
        theirs.agg(median=pl.median("length"), count=pl.len()), on=["stage", *_PLACE], how="left"
    )
    own = own.with_columns(shared=2 * pl.col("count").fill_null(0) >= pl.col("peers"))
    lengths, alike = items["length"].to_numpy().copy(), np.zeros(ranks.height, bool)
    new = own.select(pl.when("shared").then("median").otherwise(0).cast(pl.Int64)).to_series()
    lengths[own["at"].to_numpy()] = new.to_numpy()
    shares = own.group_by("owner").agg(pl.mean("shared")).filter(pl.col("shared") >= _ALIKE)
    alike[shares["owner"].to_numpy()] = True
    return lengths, alike


def _level_stages(draft: Draft, ranks: pl.DataFrame, named: bool) -> None:
    """Levels the chosen stages, or else all that stand out, to the median of the other stages.

    Stages run different code, so there is no same place to compare. Kernels are scaled by their
    total time and the host by its number of calls, and no host gap stays longer than the others'
    longest, which removes a slow loader.
    """
    graph, host = draft.graph, draft.host
    is_local, is_host = graph.where(pl.col("kind") != "comm"), host.kind == Kind.HOST
    row_owners, moment_owners = graph.rows["owner"].to_numpy(), graph.moments["owner"].to_numpy()
    gaps = (
        graph.moments.select("owner", "step", gap=host.length * is_host)
        .group_by("owner", "step")
        .agg(pl.max("gap"), calls=pl.len())
        .group_by("owner")
        .agg(pl.median("gap", "calls"))
    )
    work = np.bincount(row_owners, draft.work.length * is_local, ranks.height)
    stages = (
        ranks.with_columns(work=work)
        .join(gaps, on="owner", how="left", maintain_order="left")
        .group_by("launch", "stage", maintain_order=True)
        .agg(pl.col("work", "gap", "calls").median().fill_null(0), pl.col("chosen").any(), "owner")
    )
    speeds, host_speeds = np.ones(ranks.height), np.ones(ranks.height)
    longest = np.full(ranks.height, np.inf)
    for stage in stages.filter(pl.col("chosen") | (not named)).iter_rows(named=True):
        others = stages.filter(
            pl.col("stage") != stage["stage"],
            ~pl.col("chosen") | (not named),
            launch=stage["launch"],
        )
        if others.is_empty():
            continue
        usual = others.select("work", "gap", "calls").median().row(0, named=True)
        speeds[stage["owner"]] = min(usual["work"] / max(stage["work"], 1), 1)
        host_speeds[stage["owner"]] = min(usual["calls"] / max(stage["calls"], 1), 1)
        longest[stage["owner"]] = usual["gap"]
    draft.scale_work(is_local, speeds[row_owners][is_local])
    levelled = np.minimum(host.length * host_speeds[moment_owners], longest[moment_owners])
    host.length[is_host] = levelled[is_host]
    draft.assume(
        "A stage's surplus work disappears. If other stages take it over, the gain is less."
    )
