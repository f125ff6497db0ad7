"""Launches runs of kernels as CUDA graphs."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.selection import time_in_ranges
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import GPU, NONE
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.support.arrays import Ints
from overlaptrace.support.errors import InputError

# What a graph's launch costs the host for each of its kernels, at the most.
_NODE_NS = 1_000


@dataclass(frozen=True)
class CudaGraphs:
    """The host no longer dispatches each kernel. Its synchronisations and its other work stay."""

    @property
    def arguments(self) -> list[str]:
        return ["--cuda-graphs"]

    def apply(self, draft: Draft) -> None:
        if draft.on_cpu:
            raise InputError("--cuda-graphs needs a trace of a GPU job, and this one ran on a CPU.")
        saved, old = dispatch_times(draft.graph), draft.graph.moments["gap_ns"].to_numpy()
        if not saved.any():
            raise InputError(
                "--cuda-graphs found no kernels that are launched one after another. Those here "
                "are in graphs already, or the host waits or does other work between them."
            )
        draft.scale_gaps(1 - saved / old.clip(1))
        draft.spares_the_profiler = True
        draft.assume(
            "The kernels between two synchronisations can be captured: their shapes are fixed, "
            "and the host decides nothing by their results."
        )


def dispatch_times(graph: Graph) -> Ints:
    """For each moment, the part of its gap that only dispatches a kernel after another's launch."""
    moments = graph.moments
    owners, ends, gaps, before = (
        moments[key].to_numpy() for key in ("owner", "time_ns", "gap_ns", "before")
    )
    # The kernels of a graph share one launch.
    enqueued = np.bincount(graph.numbers("moment") + 1, minlength=moments.height + 1)[1:]
    is_eager = (enqueued == 1) & ~moments["is_sync"].to_numpy() & ~moments["fixed"].to_numpy()
    in_a_run = is_eager & is_eager[before] & (before != NONE)
    in_a_run &= moments["step"].eq_missing(moments["step"].gather(before.clip(0))).to_numpy()
    stalls = graph.ranges.filter(pl.col("activity").is_not_null())["name"].unique().to_list()
    own = gaps - time_in_ranges(graph, stalls, owners, ends - gaps, ends)
    return np.where(in_a_run & (own <= GPU.launch_ns), (own - _NODE_NS).clip(0), 0)
