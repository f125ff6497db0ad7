"""Lines up the work of ranks that do the same job, place by place."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.ranks.pipelines import find_stages
from overlaptrace.support.arrays import lines_in, nth_in_group
from overlaptrace.support.lookup import numbers_in

PLACE = ("stage", "step_at", "what", "nth")
TIME, USUAL = pl.col("time"), pl.col("usual")
ALIKE = 0.5
"""A rank is compared with others only if they have this share of its work."""
# Of a rank's time. A kernel with less says nothing of its speed, and less is not worth a word.
_TELLING = 0.01
_NAME_CODE = pl.col("name").fill_null("").to_physical()


def ranks_by_stage(draft: Draft) -> pl.DataFrame:
    """The ranks, with `owner` and a `stage` that peers share. Those of two launches are none."""
    stages = find_stages(draft.graph.matching.calls, draft.graph.rows)
    stage = pl.col("rank").replace_strict(stages, default=NONE) if stages else pl.lit(0)
    ranks = draft.ranks.select(
        "launch", "rank", "shift_ns", stage=stage, owner=pl.int_range(pl.len(), dtype=pl.Int32)
    )
    return ranks.with_columns(stage=pl.struct("launch", "stage").rank("dense"))


def kernel_places(draft: Draft, ranks: pl.DataFrame) -> pl.DataFrame:
    """The kernels and copies, as `_placed`. A `segment` counts the matched calls that were issued
    before one in its step."""
    by_order = np.argsort(draft.numbers("order"), kind="stable")
    rows = draft.with_at(
        *("owner", "step", "grid"),
        what=_NAME_CODE,
        time="cost_ns",
        segment=pl.col("collective_id").is_not_null(),
        counts=pl.col("kind") != "comm",
    )
    segment = pl.col("segment").cum_sum().over("owner", "step")
    return _placed(draft, ranks, rows[by_order].with_columns(segment))


def gap_places(draft: Draft, ranks: pl.DataFrame) -> pl.DataFrame:
    """The host's gaps, as `_placed`."""
    what, counts = _NAME_CODE * 256 + pl.col("phase"), ~pl.col("fixed")
    gaps = draft.moments.select("owner", "step", what=what, time="gap_ns", counts=counts)
    return _placed(draft, ranks, gaps.with_row_index("at"))


def _placed(draft: Draft, ranks: pl.DataFrame, items: pl.DataFrame) -> pl.DataFrame:
    """The items that count, in steps that do. Each has `at`, its `time`, its `PLACE`, its
    `owner`, and that one's columns of `ranks`."""
    steps = draft.steps.with_columns(step_at=pl.col("owner").cum_count().over("owner"))
    steps = steps.filter(pl.col("weight") > 0)
    lines = lines_in(*(numbers_in(own, "owner", "step") for own in (steps, items)))
    items = items.drop("step").with_columns(line=lines).filter("counts", pl.col("line") != NONE)
    lines = items["line"].to_numpy()
    nth = nth_in_group(lines << 32 | items["what"].to_numpy())
    items = items.drop("counts", "line").with_columns(steps["step_at"].gather(lines), nth=nth)
    return items.hstack(ranks[items["owner"]])


def with_slowness(kernels: pl.DataFrame, comparable: pl.Expr, *kind: str) -> pl.DataFrame:
    """Adds each rank's `slowness`: how many times the `usual` its median kind of kernel takes.

    A slow GPU is slow at everything, and more work shows in some kernels or in their grids.
    """
    totals = kernels.group_by("owner").agg(least=_TELLING * TIME.sum())
    kinds = kernels.lazy().filter(comparable).group_by("owner", *kind).agg(TIME.sum(), USUAL.sum())
    telling = kinds.collect().join(totals, on="owner").filter(pl.col("least") <= TIME, USUAL > 0)
    ranks = telling.group_by("owner").agg(slowness=(TIME / USUAL).quantile(0.5, "lower"))
    return kernels.with_columns(
        slowness=pl.col("owner").replace_strict(*ranks, default=1, return_dtype=pl.Float64)
    )


def set_levelled(draft: Draft, kernels: pl.DataFrame) -> None:
    """Gives kernels their `new` cost, and says whether a GPU was slow or the `work` uneven."""
    draft.set_cost(kernels["at"], kernels["new"].to_numpy(), kernels["below"].to_numpy())
    if kernels.select(pl.max("slowness") > 1 + _TELLING).item():
        draft.assume("A rank that is slower at all its kernels gets its peers' speed.")
    handed_over = (pl.sum("new") - pl.sum("work")).clip(0).alias("taken")
    taken = kernels.group_by("owner", "step_at").agg(handed_over)["taken"].sum()
    if taken > _TELLING * float(kernels["time"].sum()):
        draft.assume("Work that is uneven is shared out evenly, and keeps its total.")
