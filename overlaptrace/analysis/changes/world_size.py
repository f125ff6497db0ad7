"""Gives a job more or fewer data-parallel replicas. The recorded ranks stand for them all."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.link import matter, retime, transfers
from overlaptrace.analysis.changes.peers import (
    PLACE,
    TIME,
    gap_places,
    kernel_places,
    ranks_by_stage,
)
from overlaptrace.analysis.costs.emulated import resized_on_its_link
from overlaptrace.analysis.costs.resizing import resized
from overlaptrace.analysis.costs.transfers import SIZE_UNKNOWN
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.links.presets import GPUS_PER_NODE, preset_for_gpu
from overlaptrace.model.trace import IS_COMPUTE, IS_POINT_TO_POINT
from overlaptrace.support.errors import InputError

_SIZE, _AXIS = pl.col("group_size"), pl.col("axis")
_OFF, _ALWAYS, _PLACE = pl.col("off"), pl.col("always"), ("stage", "what", "nth")
_SHARDS = pl.col("collective").is_in(["all_gather", "reduce_scatter"])
_COPIES_A_SHARD = pl.col("label").str.contains("^FSDP::all_gather( |$)")
_SHORTEST_KERNEL_NS = 3_000
# Rare pauses follow no bell curve, so deviations beyond this many times the median one stay.
_FARTHEST = 4.5


@dataclass(frozen=True)
class WorldSize:
    """The job has this many ranks. Each keeps its batch, and the other axes keep their sizes."""

    ranks: int
    named_links: tuple[str | None, ...] = ()
    """The axes whose link another change names, or None for all."""

    @property
    def arguments(self) -> list[str]:
        return ["--world-size", str(self.ranks)]

    def apply(self, draft: Draft) -> None:
        world, every = recorded_size(draft.graph), transfers(draft, np.ones(draft.row_count, bool))
        replicas = _among_replicas(every.drop_nulls("step").filter(~IS_POINT_TO_POINT), world)
        groups = replicas.group_by("group_size", "stride").agg(pl.sum("cost_ns"))
        size, stride, _ = groups.sort("cost_ns", "group_size", "stride").row(-1)
        if self.ranks % (each := max(world // size, 1)):
            raise InputError(
                f"--world-size {self.ranks}: each replica of this job has {each} ranks, so give a "
                f"multiple of {each}."
            )
        if self.ranks == world:
            return
        theirs = [pl.col(key).is_in(replicas[key].implode()) for key in ("group", "at")]
        self._resize(draft, every, pl.any_horizontal(*theirs, world == _SIZE), world)
        if matter(replicas, _SHARDS):
            on_a_shard = draft.named(_COPIES_A_SHARD, "label")
            on_a_shard = on_a_shard | draft.where(pl.col("phase") == "optimizer")
            at = np.flatnonzero(on_a_shard & draft.where(IS_COMPUTE))
            cost = draft.numbers("cost_ns")[at]
            draft.set_cost(
                at, cost + (cost - _SHORTEST_KERNEL_NS).clip(0) * (world / self.ranks - 1)
            )
            draft.assume("The optimiser's work follows the size of a shard. Memory is not checked.")
        if draft.graph.source.emulation is not None:
            draft.assume("As in the emulated run, no rank is ever late, however many there are.")
        elif matter(replicas, pl.col("unmatched")):
            draft.assume(
                "Not every rank was recorded, so waiting cannot be told from transfer, and the "
                "wait for the slowest of more ranks is left out."
            )
        else:
            _wait_for_the_slowest(draft, size, stride, self.ranks // each)
        draft.assume("Each rank keeps its batch, and data loading and storage keep up.")

    def _resize(self, draft: Draft, every: pl.DataFrame, chosen: pl.Expr, world: int) -> None:
        own, preset = (
            every.filter(chosen, ~IS_POINT_TO_POINT),
            preset_for_gpu(draft.graph.source.device),
        )
        if matter(own, SIZE_UNKNOWN):
            raise InputError(
                "--world-size needs the sizes of messages, which this trace lacks. Record shapes "
                "(torch.profiler) or NCCL's ranges (Nsight Systems)."
            )
        own = own.filter(~SIZE_UNKNOWN)
        sizes = (own["group_size"] * self.ranks // world).clip(1)
        emulated = resized_on_its_link(own, sizes, draft.graph.source)
        own = resized(own, sizes, preset, every) if emulated is None else emulated
        named = pl.col("axis").is_in(self.named_links).fill_null(False) | (None in self.named_links)
        own = own.with_columns(
            pl.when(named).then("time").otherwise(end).alias(end) for end in ("least", "most")
        )
        retime(draft, own)
        draft.update(own["at"], group_size=sizes)
        for key, link in (("enters", "between"), ("leaves", "within")):
            if own.filter(~named)[key].any():
                draft.assume(
                    f"The trace does not show the link {link} nodes of {GPUS_PER_NODE}. It is "
                    f"taken to be that of {preset.name}, unless the recorded links are slower. "
                    "Give yours with --link."
                )


def _among_replicas(calls: pl.DataFrame, world: int) -> pl.DataFrame:
    """The calls whose groups grow with the job. Under HSDP the shards keep their number."""
    named = calls.filter(_AXIS.is_in(["dp", "fsdp"]))
    if matter(calls if named.is_empty() else named, _SIZE.is_null()):
        raise InputError(
            "--world-size needs the size of the job's groups, which this trace lacks. Record "
            "shapes (torch.profiler), or every rank with NCCL's ranges (Nsight Systems)."
        )
    shards = named.filter(_AXIS == "fsdp")["group_size"].max() or 1
    outer = named.filter(_AXIS == "dp", world >= _SIZE * shards, pl.lit(shards != 1))
    reduces = pl.col("collective").is_in(["all_reduce", "reduce_scatter"])
    # With no axis named, only a job that reduces nothing but gradients is data-parallel.
    unnamed = calls.filter(_AXIS.is_null(), reduces, world == _SIZE)
    if matter(unnamed, pl.col("phase") == "forward", share=0.1):
        unnamed = unnamed.clear()
    for found in (outer, named, unnamed):
        if not (found := found.filter(_SIZE > 1)).is_empty():
            return found
    raise InputError(
        "--world-size changes the data-parallel size, and no call here is on the dp or fsdp axis. "
        "Record at least two replicas, or name their group under [axes] in the settings."
    )


def recorded_size(graph: Graph) -> int:
    return max(graph.source.world_size or 1, graph.ranks["rank"].n_unique())


def _wait_for_the_slowest(draft: Draft, size: int, stride: int, new_size: int) -> None:
    """Stretches how the recorded replicas differ, until their slowest is as late as the slowest
    of `new_size` would be. That takes the differences to be normal."""
    ranks = ranks_by_stage(draft).select("stage", replica=pl.col("rank") // stride % size)
    # How many deviations late the slowest of so many is, by Blom's formula.
    old, new = (NormalDist().inv_cdf((n - 0.375) / (n + 0.25)) for n in (size, new_size))
    changed = _among_more if new_size > size else _among_fewer
    for places, set_times in ((kernel_places, draft.set_cost), (gap_places, draft.set_gaps)):
        off = TIME.mean().over(*PLACE, "replica") - TIME.mean().over(PLACE)
        found = (
            places(draft, ranks)
            .with_columns(off=off)
            .with_columns(always=_OFF.mean().over(*_PLACE, "replica"))
        )
        time, least, most = ((TIME + own).clip(0) for own in changed(new / old))
        below, above = (time - least) / time.clip(1), (most - time) / time.clip(1)
        set_times(*(own.to_numpy() for own in found.select("at", a=time, b=below, c=above)))
    draft.assume(
        "Ranks differ from step to step as the recorded ones do, and none is always slower than "
        "the slowest here."
    )


def _among_more(stretch: float) -> tuple[pl.Expr, ...]:
    """What to add to a time: the estimate, if differences are bounded, and if some went unseen.

    What a replica always lacks is its own, and does not grow with the number of others.
    """
    farthest = _FARTHEST * (TIME - TIME.median()).abs().median().over(_PLACE)
    passing = (_OFF - _ALWAYS).clip(-farthest, farthest)
    # One step's share of the variance went into `always`, and this makes up for it.
    steps = pl.col("step_at").n_unique().over("stage")
    added = passing * (((stretch**2 * steps - 1) / (steps - 1).clip(1)).sqrt() - 1)
    return added, pl.lit(0), 2 * added


def _among_fewer(stretch: float) -> tuple[pl.Expr, ...]:
    """The same: the estimate, if the slowest replicas go, and if the always slow ones stay."""
    to_the_median = TIME.median().over(PLACE) - TIME.mean().over(*PLACE, "replica")
    return (stretch - 1) * _OFF, to_the_median, (stretch - 1) * (_OFF - _ALWAYS)
