"""A GPU that runs out of work because its host launches too slowly."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.durations import FasterHost
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.host.starved import starved_rows
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.analysis.graph.critical_path import critical_path
from overlaptrace.analysis.overlap.idle import RANGE_PATTERNS
from overlaptrace.support.text import percent

# A host that is behind for less of the step is the usual cost of its first launches.
_LEAST_SHARE = 0.1
_LEAST_SHARE_OF_THE_PATH = 0.5


def find(context: Context) -> Iterator[Pattern]:
    if context.graph.on_cpu:  # There the host's time is the work.
        return
    found = starved_rows(context).filter(pl.col("activity").is_null())
    if found.is_empty() or not context.step_time_ns:
        return
    # One slow host among fast ones is a straggler, so the median rank decides.
    by_rank = found.group_by("owner").agg(pl.sum("starved_ns"))["starved_ns"].to_numpy()
    ranks = context.graph.ranks.height
    typical = np.median(np.pad(by_rank, (0, ranks - len(by_rank))))
    if typical * ranks >= _LEAST_SHARE * context.step_time_ns:
        share = percent(100 * by_rank.sum() / context.step_time_ns, decimals=0)
        message = f"for {share} of the step the GPU has no compute queued, as the host is behind."
        stake = pl.col("starved_ns")
    elif (of_path := _share_of_the_path(context)) >= _LEAST_SHARE_OF_THE_PATH:
        share = percent(100 * of_path, decimals=0)
        message = (
            f"the hosts barely keep ahead of their GPUs, and are {share} of the critical path."
        )
        # What a late host costs shows on the other ranks, as waiting in collectives.
        waiting = context.calls.select(
            pl.min_horizontal(pl.col("wait_ns").fill_null(0), "exposed_ns").sum()
        )
        stake = pl.col("starved_ns") * (1 + waiting.item() / max(by_rank.sum(), 1))
    else:
        return
    yield Pattern(
        code="host_bound",
        message=message,
        places=places(found, stake, "name"),
        change=FasterHost(2),
        proven=True,
    )


def _share_of_the_path(context: Context) -> float:
    """The host's, less data loading and the like. It counts only if most hosts are that busy."""
    graph, simulation = context.graph, context.simulation
    if simulation.refusal is not None:
        return 0
    path = critical_path(simulation.base)
    is_stall = pl.col("label").str.contains(
        "|".join(f"({each})" for each in RANGE_PATTERNS.values())
    )
    own = path.filter(~is_stall.fill_null(False), kind="host")["time_ns"].sum()
    gaps = graph.moments.filter(~pl.col("fixed"))
    busy = np.bincount(gaps["owner"], gaps["gap_ns"], graph.ranks.height)
    if np.median(busy) * len(busy) < _LEAST_SHARE_OF_THE_PATH * context.step_time_ns:
        return 0
    return float(own) / max(float(path["time_ns"].sum()), 1)
