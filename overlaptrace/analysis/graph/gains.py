"""Turns pairs of replays into a gain and its range."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import Floats
from overlaptrace.support.arrays import Ints

# What is left when every cost is known: the share of a gain by which simulated reruns differ.
_MODEL_DOUBT = 0.08
_SETTLING_DEVIATIONS = 4


def steady_weights(steps: pl.DataFrame, before: Ints, after: Ints) -> tuple[Floats, float]:
    """From the steps' durations: each one's weight in the gain, and two standard errors of it.

    A first step starts from how the job stood before the change, such as a host that had not yet
    run ahead. It is left out if it gains quite otherwise than the rest. A server's steps are
    compared only with those of a like batch.
    """
    gain, weight = pl.col("gain"), pl.col("weight")
    steps = steps.with_columns(gain=before - after)
    each = steps.filter(weight > 0).group_by("launch", "cycle", "step", "batch").agg(gain.mean())
    rest = gain.filter(pl.col("step") > pl.min("step"))
    is_off = (gain - rest.mean()).abs() > _SETTLING_DEVIATIONS * rest.std()
    is_first = ((pl.col("step") == pl.min("step")) & (pl.col("cycle") == 1)).over("launch")
    settles = is_off.over("launch", "batch") & is_first
    each = each.with_columns(counts=~settles.fill_null(False)).sort("launch", "step")
    steps = steps.join(each, on=["launch", "step"], how="left", maintain_order="left")
    kept = weight * pl.col("counts").fill_null(False)
    shares = (kept / kept.sum() * weight.sum()).over("launch", "batch")
    weights = steps.select(shares.fill_nan(0)).to_series()
    place = pl.col("step") % pl.col("cycle")
    gains = each.filter("counts").select(gain - gain.mean().over(place, "batch"))
    error = gains.select(2 * gain.std() / pl.len().sqrt()).item()
    return weights.to_numpy(), error or 0.0


def with_range(
    draft: Draft, gain: float, doubts: Sequence[float], error: float, limits: tuple[float, float]
) -> tuple[int, tuple[int, int], bool]:
    """The gain, its range, and whether it is a bound: then it is the far end of a range from 0.

    `doubts` are how far each unknown moves the gain. They are independent, so add as squares.
    """

    def end(side: int, *more: float) -> int:
        own = [error, *more, *(each for each in doubts if side * each > 0)]
        return within(gain + side * float(np.hypot.reduce(own)))

    def within(value: float) -> int:
        return round(min(max(value, limits[0]), limits[1]))

    least, most = end(-1), end(1)
    if draft.bounds_gain and most >= -least and most > 0:
        return most, (min(least, 0), most), True
    if draft.bounds_loss and -least > most:
        return least, (least, max(most, 0)), True
    return within(gain), (end(-1, _MODEL_DOUBT * gain), end(1, _MODEL_DOUBT * gain)), False
