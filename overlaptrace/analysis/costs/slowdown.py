"""What overlap costs: the same work, with and without communication beside it."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.explanation import KernelCost
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.support.arrays import nth_in_group

_KERNEL = ("name", "grid", "block")
_WORK = ("owner", "lane", "kernel", "work")
_ALONE_SHARE, _OVERLAPPED_SHARE = 0.02, 0.5
_FEWEST_SAMPLES = 3
_SIZED_BY_GRID = ("elementwise", "norm", "softmax", "layout")
MOST_BLOCKS_ON_AN_SM = 32
_USUAL_SM_COUNT = 132
_TELLING_DIFFERENCE = 0.3
_OUTLIER = 2.5
# Sizes can still vary, as with sequence length. Contention scatters times too, but by less than
# this, and it makes no kernel this much faster.
_WIDEST_SPREAD = 0.3
_WIDEST_SPREAD_OVERLAPPED = 0.75
_FASTEST_OVERLAPPED = 0.8

# Compute on A100 to MI250 was 19 % slower on average, and 40 % at worst (arXiv 2507.03114).
_DEFAULT_LOSS, _DEFAULT_DEVIATION = 1 - 1 / 1.19, 0.07
# Beyond twice as long, kernels wait for SMs, which the graph has edges for.
LARGEST_LOSS = 0.5
# Kernels of one job lose this unequally, so a few of them tell only so much of the rest.
_DEVIATION_OF_A_KERNEL = 0.1
# Overlap of this share of all compute is worth as much as the default.
_TELLING_SHARE = 0.0005


@dataclass(frozen=True)
class Slowdown:
    """A loss is the share of its time beside communication that a kernel would save alone."""

    loss: float
    doubt: float
    """Two standard deviations of that."""
    is_measured: bool
    by_category: dict[str, float]

    @property
    def factor(self) -> float:
        return 1 / (1 - self.loss)

    @property
    def factor_range(self) -> tuple[float, float]:
        least, most = max(self.loss - self.doubt, 0), min(self.loss + self.doubt, LARGEST_LOSS)
        return 1 / (1 - least), 1 / (1 - most)


def is_sized_by_grid(sm_count: int | None) -> pl.Expr:
    """These launch a block for each piece of their input, unless the grid just fills the device."""
    grid, sm_count = pl.col("grid"), sm_count or _USUAL_SM_COUNT
    is_sized = (grid % sm_count != 0) | (grid > MOST_BLOCKS_ON_AN_SM * sm_count)
    return (pl.col("category").is_in(_SIZED_BY_GRID) & is_sized).fill_null(False)


def _with_work(rows: pl.DataFrame, covered: NDArray[np.floating]) -> pl.LazyFrame:
    """The steps' kernels, with `time`, their covered `share`, and what makes them like `_WORK`.

    Calls of a kernel are the same work if its grid gives its size, which a GEMM's does not.
    Otherwise they must stand between the same other kernels, as they do from layer to layer, or at
    one place in the step. Devices differ in speed, so each is compared with itself.
    """
    kernel, own = pl.struct(pl.col("name").to_physical(), "grid", "block").hash(), pl.col("kernel")
    kernels = (
        rows.lazy()
        .with_columns(share=pl.Series(covered), time=DURATION, kernel=kernel)
        .filter(IS_COMPUTE, pl.col("time") > 0, pl.col("step").is_not_null())
        .select(
            *_KERNEL, *("row", "owner", "lane", "step", "category", "sized"), "share", "time", own
        )
        .collect()
    )
    place = kernels.select(
        pl.struct("owner", "lane", "kernel", "step").hash().reinterpret(signed=True)
    )
    before, after = (own.shift(by).fill_null(own) for by in (1, -1))
    work = (
        pl.when("sized")
        .then(pl.lit(0, pl.UInt64))
        .when((before != own) | (after != own))
        .then(pl.struct(before=before, after=after).hash())
        .otherwise(pl.Series(nth_in_group(place.to_series().to_numpy()), dtype=pl.UInt64))
    )
    return kernels.with_columns(work=work).lazy()


def times_alone(rows: pl.DataFrame, covered: NDArray[np.floating]) -> pl.Series:
    """For each row, how long like work takes with no communication beside it; null if unknown."""
    alone = pl.col("time").filter(pl.col("share") <= _ALONE_SHARE)
    is_known = (alone.len() >= _FEWEST_SAMPLES) & (_spread(alone) <= _WIDEST_SPREAD)
    usual = pl.when(is_known).then(alone.median()).over(_WORK)
    found = _with_work(rows, covered).select("row", usual=usual).collect()
    return pl.Series(dtype=pl.Float64).clear(rows.height).scatter(found["row"], found["usual"])


def like_kernels(rows: pl.DataFrame, covered: NDArray[np.floating]) -> pl.DataFrame:
    """Counts and times for each piece of work that a device ran more and less overlapped.

    `rows` are a graph's, and `covered` each one's share beside communication.
    """
    time, share = pl.col("time"), pl.col("share")
    is_alone, is_overlapped = share <= _ALONE_SHARE, share >= _OVERLAPPED_SHARE
    alone, overlapped = time.filter(is_alone), time.filter(is_overlapped)
    # The least-squares slope of a kernel's speed on its share is `lost_ns` over `beside_ns`.
    apart, speed = share - share.mean(), (time.median() / time).clip(1 / _OUTLIER, _OUTLIER)
    slope = (apart * speed).sum() / (apart**2).sum()
    beside = (apart**2).sum() * time.median()
    less, more = time.filter(apart < 0), time.filter(apart > 0)
    return (
        _with_work(rows, covered)
        .filter((share.max() - share.min()).over(_WORK) >= _TELLING_DIFFERENCE)
        .group_by(_WORK, maintain_order=True)
        .agg(
            pl.col(*_KERNEL, "category").first(),
            alone_count=alone.len(),
            alone_ns=alone.median(),
            overlapped_count=overlapped.len(),
            overlapped_ns=overlapped.median(),
            hidden_ns=(share * time).filter(is_overlapped).sum().round().cast(pl.Int64),
            beside_ns=beside,
            lost_ns=-slope / (speed.mean() - slope * share.mean()) * beside,
            is_one_size=(_spread(alone) <= _WIDEST_SPREAD).fill_null(True)
            & (_spread(more) <= _WIDEST_SPREAD_OVERLAPPED)
            & (more.median() >= _FASTEST_OVERLAPPED * less.median()),
        )
        .filter("is_one_size")
        .with_columns(pl.col("name", "category").cast(pl.String))
        .collect()
    )


def _spread(times: pl.Expr) -> pl.Expr:
    return (times.quantile(0.75, "linear") - times.quantile(0.25, "linear")) / times.median()


def slowdown_of(samples: pl.DataFrame, compute_ns: float, on_cpu: bool) -> Slowdown:
    """Pools `like_kernels` over the job. The less they show, the nearer it stays to the default.

    On a CPU there is none: what gloo takes from compute goes with its bytes, and not its time.
    """
    if on_cpu:
        return Slowdown(0.0, 0.0, False, {})
    totals = pl.col("lost_ns", "beside_ns").sum()
    kernels = samples.group_by("kernel", maintain_order=True).agg(totals, pl.first("category"))
    lost, beside = (kernels[key].to_numpy() for key in ("lost_ns", "beside_ns"))
    if not len(lost):
        return Slowdown(_DEFAULT_LOSS, 2 * _DEFAULT_DEVIATION, False, {})
    seen, weights = lost.sum() / beside.sum(), beside / beside.sum()
    scatter = ((lost / beside - seen) ** 2) @ weights
    # As many kernels of equal weight would tell as much.
    count = 1 / (weights @ weights)
    variance = (_DEVIATION_OF_A_KERNEL**2 / count + scatter) / count
    variance += (_DEFAULT_DEVIATION * _TELLING_SHARE * compute_ns / beside.sum()) ** 2
    trust = _DEFAULT_DEVIATION**2 / (_DEFAULT_DEVIATION**2 + variance)
    loss = float(np.clip(_DEFAULT_LOSS + trust * (seen - _DEFAULT_LOSS), 0, LARGEST_LOSS))
    # A category departs from the whole as far as it holds the evidence.
    own = pl.col("lost_ns") - seen * pl.col("beside_ns")
    own = (loss + trust * own / (pl.col("beside_ns") + beside.mean())).clip(0, LARGEST_LOSS)
    categories = kernels.drop_nulls("category").group_by("category").agg(totals)
    by_category = dict(categories.select("category", own.alias("own")).iter_rows())
    return Slowdown(loss, 2 * float(trust * variance) ** 0.5, bool(trust >= 0.5), by_category)


def kernel_costs(samples: pl.DataFrame) -> list[KernelCost]:
    """Each kernel and launch shape of `like_kernels` over all ranks, the largest loss first."""

    def pooled(column: str) -> pl.Expr:
        # Both sides take the same weights, so that each is a mean over the same mix of work.
        count = pl.col("overlapped_count")
        return ((pl.col(column) * count).sum() / count.sum()).round().cast(pl.Int64)

    totals = (
        samples.drop_nulls(["alone_ns", "overlapped_ns"])
        .group_by(_KERNEL)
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
