"""Shares out the work of a pipeline's stages, which have no same place to compare."""

import polars as pl

from overlaptrace.analysis.changes.peers import (
    ALIKE,
    TIME,
    USUAL,
    gap_places,
    kernel_places,
    set_levelled,
    with_slowness,
)
from overlaptrace.analysis.graph.draft import Draft

_CHOSEN = pl.col("chosen")


def level_stages(draft: Draft, ranks: pl.DataFrame, every_stage: bool) -> None:
    """The chosen ranks' stages give up what they have beyond the mean, and the others take it.

    No gap of their hosts stays longer than the median stage's longest, which removes a loader.
    """
    ranks = ranks.select("launch", "stage", _CHOSEN.any().over("stage") | every_stage)
    kernels = _with_slowness(kernel_places(draft, ranks))
    kernels = kernels.with_columns(work=TIME / pl.col("slowness").clip(1))
    kernels = _with_factors(kernels, pl.sum("work"))
    set_levelled(draft, kernels.with_columns(new=pl.col("work") * pl.col("factor"), below=0.0))
    gaps = gap_places(draft, ranks)
    longest = gaps.group_by("launch", "stage", "owner", "step_at").agg(TIME.max())
    longest = longest.group_by("launch", "stage").agg(TIME.median())
    longest = longest.group_by("launch").agg(longest=TIME.quantile(0.5, "lower"))
    gaps = _with_factors(gaps, pl.len()).join(longest, on="launch")
    limit = pl.when(_CHOSEN).then("longest")
    draft.set_gaps(*gaps.select("at", pl.min_horizontal(TIME * pl.col("factor"), limit)))


def _with_slowness(kernels: pl.DataFrame) -> pl.DataFrame:
    """A GPU's speed shows in the kernels that other stages run with the same name and grid."""
    kind = ("launch", "what", "grid")
    means = kernels.group_by(*kind, "stage").agg(TIME.mean())
    others = means.join(means, on=kind).filter(pl.col("stage") != pl.col("stage_right"))
    others = others.group_by(*kind, "stage").agg(usual=pl.median("time_right"))
    kernels = kernels.join(others, on=[*kind, "stage"], how="left")
    # A stage with larger layers has only its small kernels in common with the others.
    in_common = (TIME.filter(USUAL.is_not_null()).sum() >= ALIKE * TIME.sum()).over("owner")
    return with_slowness(kernels, _CHOSEN & in_common & USUAL.is_not_null(), "what", "grid")


def _with_factors(items: pl.DataFrame, total: pl.Expr) -> pl.DataFrame:
    """Adds the `factor` that levels each stage's total."""
    own = pl.col("own")
    stages = items.group_by("launch", "stage").agg(
        _CHOSEN.first(), own=total / pl.n_unique("owner")
    )
    surplus, lacks = (own - own.mean()).clip(0) * _CHOSEN, (own.mean() - own).clip(0)
    taken = (surplus.sum() * lacks / lacks.sum()).fill_nan(0)
    factor = ((own - surplus + taken) / own).over("launch").fill_nan(1)
    return items.join(stages.select("stage", factor=factor), on="stage")
