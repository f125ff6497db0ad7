"""What overlap costs: the same kernel, with and without communication beside it."""

from collections.abc import Sequence

import polars as pl

from overlaptrace.analysis.schedule import Schedule
from overlaptrace.model.explanation import KernelCost
from overlaptrace.model.trace import DURATION

_KEY = ("name", "grid", "block", "work")
_OVERLAPPED_SHARE = 0.5
_FEWEST_SAMPLES = 3
# A persistent kernel has one launch shape for every problem size. Its times then scatter even
# when it runs alone, and their median compares with nothing.
_WIDEST_SPREAD = 0.3
# Contention scatters times too, but not by this much, and it makes no kernel this much faster.
_WIDEST_SPREAD_OVERLAPPED = 0.75
_FASTEST_OVERLAPPED = 0.8


def kernel_samples(schedule: Schedule) -> pl.DataFrame:
    """One rank's counts and median times for each kernel seen both alone and overlapped."""
    kernels = schedule.kernels
    covered = schedule.timeline.comm.covered(schedule.kernel_starts, kernels["end_ns"].to_numpy())
    # A CPU task has no launch shape; its label and its number of ops stand in for one.
    work = pl.format("{} {}", "label", "ops") if schedule.on_cpu else pl.lit("")
    time, beside = pl.col("time"), pl.col("covered")
    is_overlapped = beside >= _OVERLAPPED_SHARE * time
    alone, overlapped = time.filter(beside == 0), time.filter(is_overlapped)
    return (
        kernels.select(*_KEY[:3], work=work, time=DURATION, covered=covered)
        .filter(pl.col("work").is_not_null() & (time > 0))
        .group_by(_KEY)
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


def kernel_costs(samples: Sequence[pl.DataFrame]) -> list[KernelCost]:
    def pooled(side: str) -> pl.Expr:
        count = pl.col(f"{side}_count")
        return ((pl.col(f"{side}_ns") * count).sum() / count.sum()).round().cast(pl.Int64)

    totals = (
        pl.concat(samples)
        .group_by(_KEY)
        .agg(
            pl.col("alone_count", "overlapped_count", "hidden_ns").sum(),
            alone_ns=pooled("alone"),
            overlapped_ns=pooled("overlapped"),
        )
        .filter(pl.min_horizontal("alone_count", "overlapped_count") >= _FEWEST_SAMPLES)
        .with_columns(
            slowdown_pct=100 * (pl.col("overlapped_ns") / pl.col("alone_ns") - 1),
            lost_ns=(pl.col("overlapped_ns") - pl.col("alone_ns")) * pl.col("overlapped_count"),
        )
        .with_columns(net_gain_ns=pl.col("hidden_ns") - pl.col("lost_ns"))
        .sort(-pl.col("lost_ns"), *_KEY)
    )
    return [KernelCost(**row) for row in totals.drop("work").iter_rows(named=True)]
