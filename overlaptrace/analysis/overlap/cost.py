"""What overlap costs: the same work, with and without communication beside it."""

import polars as pl

from overlaptrace.analysis.overlap.timeline import Timeline, timelines
from overlaptrace.model.explanation import KernelCost
from overlaptrace.model.trace import DURATION, IS_COMPUTE, Trace

_KERNEL = ("name", "grid", "block")
_WORK = (*_KERNEL, "place")
_OVERLAPPED_SHARE = 0.5
_FEWEST_SAMPLES = 3
# These launch a block for each piece of their input, unless the grid merely fills the device.
_SIZED_BY_GRID = ("elementwise", "norm", "softmax", "layout")
MOST_BLOCKS_ON_AN_SM = 32
_USUAL_SM_COUNT = 132
# Sizes can still vary, as with sequence length. Contention scatters times too, but by less than
# this, and it makes no kernel this much faster.
_WIDEST_SPREAD = 0.3
_WIDEST_SPREAD_OVERLAPPED = 0.75
_FASTEST_OVERLAPPED = 0.8


def kernel_samples(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """Reduces one rank. `rows` are those of its graph, where a CPU task is one row."""
    return pl.concat(_samples(timeline, rows) for timeline in timelines(trace))


def _samples(timeline: Timeline, rows: pl.DataFrame) -> pl.DataFrame:
    """One device's counts and median times for the work that it ran both alone and overlapped.

    Calls are the same work if they stand at the same place in the step, or if the kernel's grid
    gives its size. A GEMM's does not.
    """
    kernels = rows.filter(IS_COMPUTE, pl.col("device").eq_missing(timeline.device), DURATION > 0)
    covered = timeline.comm.covered(kernels["start_ns"].to_numpy(), kernels["end_ns"].to_numpy())
    sm_count, grid = timeline.sm_count or _USUAL_SM_COUNT, pl.col("grid")
    is_sized = pl.col("category").is_in(_SIZED_BY_GRID) & (
        (grid % sm_count != 0) | (grid > MOST_BLOCKS_ON_AN_SM * sm_count)
    )
    place = pl.int_range(pl.len()).over("step", "stream", *_KERNEL)
    time, beside = pl.col("time"), pl.col("covered")
    is_overlapped = beside >= _OVERLAPPED_SHARE * time
    alone, overlapped = time.filter(beside == 0), time.filter(is_overlapped)
    return (
        kernels.select(
            *_KERNEL,
            place=pl.when(is_sized & (timeline.device is not None))
            .then(-1)
            .when(pl.col("step").is_not_null())
            .then(place),
            time=DURATION,
            covered=covered,
        )
        .drop_nulls("place")
        .filter(((beside == 0).any() & is_overlapped.any()).over(_WORK))
        .group_by(_WORK)
        .agg(
            alone_count=alone.len(),
            alone_ns=alone.median(),
            overlapped_count=overlapped.len(),
            overlapped_ns=overlapped.median(),
            hidden_ns=beside.filter(is_overlapped).sum(),
            is_one_size=(_spread(alone) <= _WIDEST_SPREAD)
            & (_spread(overlapped) <= _WIDEST_SPREAD_OVERLAPPED)
            & (overlapped.median() >= _FASTEST_OVERLAPPED * alone.median()),
        )
        .filter("is_one_size")
    )


def _spread(times: pl.Expr) -> pl.Expr:
    return (times.quantile(0.75, "linear") - times.quantile(0.25, "linear")) / times.median()


def kernel_costs(samples: pl.DataFrame) -> list[KernelCost]:
    """Each kernel and launch shape over all ranks and places, the largest loss first."""

    def pooled(column: str) -> pl.Expr:
        # Both sides take the same weights, so that each is a mean over the same mix of work.
        count = pl.col("overlapped_count")
        return ((pl.col(column) * count).sum() / count.sum()).round().cast(pl.Int64)

    totals = (
        samples.group_by(_KERNEL)
        .agg(
            pl.col("alone_count", "overlapped_count", "hidden_ns").sum(),
            alone_ns=pooled("alone_ns"),
            overlapped_ns=pooled("overlapped_ns"),
        )
        .filter(pl.min_horizontal("alone_count", "overlapped_count") >= _FEWEST_SAMPLES)
        .with_columns(
            slowdown_pct=100 * (pl.col("overlapped_ns") / pl.col("alone_ns") - 1),
            lost_ns=(pl.col("overlapped_ns") - pl.col("alone_ns")) * pl.col("overlapped_count"),
        )
        .with_columns(net_gain_ns=pl.col("hidden_ns") - pl.col("lost_ns"))
        .sort(-pl.col("lost_ns"), *_KERNEL)
    )
    return [KernelCost(**row) for row in totals.iter_rows(named=True)]
