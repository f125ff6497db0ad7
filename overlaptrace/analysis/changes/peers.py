"""Lines up the work of ranks that do the same job, place by place."""

import polars as pl

from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.ranks.pipelines import find_stages

PLACE = ("stage", "step_at", "what", "nth")
TIME, USUAL = pl.col("time"), pl.col("usual")
ALIKE = 0.5
"""A rank is compared with others only if they have this share of its work."""
# Of a rank's time. A kernel with less says nothing of its speed, and less is not worth a word.
_TELLING = 0.01
_NAME_CODE = pl.col("name").fill_null("").to_physical().cast(pl.Int64)


def ranks_by_stage(draft: Draft) -> pl.DataFrame:
    """The ranks, with `owner` and a `stage` that peers share. Those of two launches are none."""
    stages = find_stages(draft.graph.matching.calls, draft.graph.rows)
    stage = pl.col("rank").replace_strict(stages, default=NONE) if stages else pl.lit(0)
    ranks = draft.ranks.select(
        "launch", "rank", "shift_ns", stage=stage, owner=pl.int_range(pl.len(), dtype=pl.Int32)
    )
    return ranks.with_columns(stage=pl.struct("launch", "stage").rank("dense"))


def places(draft: Draft, ranks: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The kernels and copies, and the host's gaps, of the steps that count.

    Each has `at`, its `time`, its step's `weight`, its `PLACE` and the columns of `ranks`. A
    kernel's `segment` counts the matched calls that were issued before it in its step.
    """
    steps = draft.steps.select(
        "owner", "step", "weight", step_at=pl.int_range(pl.len()).over("owner")
    )
    steps = steps.filter(pl.col("weight") > 0)
    matched = pl.col("collective_id").is_not_null().cum_sum().over("owner", "step")
    rows = draft.numbered.sort("order").with_columns(segment=matched)
    rows = rows.filter(pl.col("kind") != "comm")
    moments = draft.moments.with_row_index("at").filter(~pl.col("fixed"))
    kernels, gaps = (
        items.join(steps, on=["owner", "step"], maintain_order="left")
        .join(ranks, on="owner", maintain_order="left")
        .with_columns(nth=pl.int_range(pl.len()).over("owner", "step_at", "what"))
        for items in (
            rows.select("at", "owner", "step", "grid", "segment", what=_NAME_CODE, time="cost_ns"),
            moments.select(
                "at", "owner", "step", what=_NAME_CODE * 256 + pl.col("phase"), time="gap_ns"
            ),
        )
    )
    return kernels, gaps


def with_slowness(kernels: pl.DataFrame, comparable: pl.Expr, *kind: str) -> pl.DataFrame:
    """Adds each rank's `slowness`: how many times the `usual` its median kind of kernel takes.

    A slow GPU is slow at everything, and more work shows in some kernels or in their grids.
    """
    own = kernels.with_columns(least=_TELLING * TIME.sum().over("owner")).filter(comparable)
    kinds = own.group_by("owner", *kind).agg(TIME.sum(), USUAL.sum(), pl.first("least"))
    kinds = kinds.filter(pl.col("least") <= TIME, USUAL > 0)
    ranks = kinds.group_by("owner").agg(slowness=(TIME / USUAL).quantile(0.5, "lower"))
    found = kernels.join(ranks, on="owner", how="left", maintain_order="left")
    return found.with_columns(pl.col("slowness").fill_null(1))


def set_levelled(draft: Draft, kernels: pl.DataFrame) -> None:
    """Gives kernels their `new` cost, and says whether a GPU was slow or the `work` uneven."""
    draft.set_cost(kernels["at"], kernels["new"].to_numpy(), kernels["below"].to_numpy())
    if kernels.select(pl.max("slowness") > 1 + _TELLING).item():
        draft.assume("A rank that is slower at all its kernels gets its peers' speed.")
    handed_over = (pl.sum("new") - pl.sum("work")).clip(0).alias("taken")
    taken = kernels.group_by("owner", "step").agg(handed_over)["taken"].sum()
    if taken > _TELLING * float(kernels["time"].sum()):
        draft.assume("Work that is uneven is shared out evenly, and keeps its total.")
