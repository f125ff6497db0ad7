"""Finds a pipeline's stages from its sends and receives, and splits their time."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import polars as pl

from overlaptrace.analysis.overlap.exposure import Owners
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.model.explanation import Stage
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.support.grouping import grouped

_ID = "collective_id"
_CALL = ("launch", "rank", "device", "call")
# What a stage computes before its first input has come is only housekeeping.
_HOUSEKEEPING_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Pipeline:
    stages: Mapping[int, int]
    """Each rank's stage, from 0."""
    spanning: pl.Series
    """The ids of the operations whose members are in different stages."""
    waits: pl.DataFrame
    """The calls in which a stage waited for another. Their exposed waiting is `bubble_ns`."""
    micro_batches: int | None
    """How many results the first stage sends on in a step, if the trace tells sends apart."""
    table: list[Stage]

    def stage_of(self, ranks: pl.Series) -> pl.Series:
        return ranks.replace_strict(self.stages, default=None, return_dtype=pl.Int64)


def find_pipeline(
    calls: pl.DataFrame, rows: pl.DataFrame, stretches: pl.DataFrame, owners: Owners
) -> Pipeline | None:
    """Takes `Matching.calls`, the graph's rows, and the exposed stretches."""
    if (stages := find_stages(calls, rows)) is None:
        return None
    calls = calls.drop_nulls([_ID, "step"])
    calls = calls.with_columns(stage=pl.col("rank").replace_strict(stages, default=None))
    across = calls.filter(pl.col("stage").n_unique().over(_ID) > 1)
    # A call waits first, and then moves its data.
    moving_from = pl.max_horizontal("start_ns", pl.col("call_end_ns") - pl.col("transfer_ns"))
    exposed = (
        stretches.join(
            across.select(*_CALL, "transfer_ns", call_end_ns="end_ns"), on=_CALL, nulls_equal=True
        )
        .group_by(_CALL)
        .agg(whole_ns=DURATION.sum(), moving_ns=(pl.col("end_ns") - moving_from).clip(0).sum())
    )
    across = across.join(exposed, on=_CALL, nulls_equal=True).with_columns(
        bubble_ns=pl.col("whole_ns") - pl.col("moving_ns")
    )
    micro_batches = _micro_batches(_transfers(calls), stages)
    return Pipeline(
        stages,
        calls.filter(pl.col("stage").n_unique().over(_ID) > 1)[_ID].unique(),
        across.filter(pl.col("bubble_ns") > 0),
        micro_batches,
        _table(stages, across, owners, micro_batches),
    )


def _transfers(calls: pl.DataFrame) -> pl.DataFrame:
    may_be_pipeline = pl.col("axis").fill_null("pp") == "pp"
    return calls.drop_nulls([_ID, "step"]).filter("between_two", may_be_pipeline)


def find_stages(calls: pl.DataFrame, rows: pl.DataFrame) -> dict[int, int] | None:
    """Each rank's stage. The first computes before any transfer; the others wait for an input.

    In a ring, such as that of ring attention, all ranks begin alike, and there are no stages.
    """
    if (transfers := _transfers(calls)).is_empty():
        return None
    step = ("launch", "rank", "step")
    firsts = (
        transfers.sort("start_ns")
        .group_by(step)
        .agg(pl.col("collective", "partner").first(), first_ns=pl.col("end_ns").first())
    )
    share = DURATION.filter(pl.col("end_ns") <= pl.col("first_ns")).sum() / DURATION.sum()
    ahead = (
        rows.select(*step, "kind", "start_ns", "end_ns")
        .filter(IS_COMPUTE)
        .join(firsts.drop("collective"), on=step)
        .group_by(step)
        .agg(share=share)
    )
    receives = pl.when(pl.col("collective") == "send_recv").then(
        pl.col("share") < _HOUSEKEEPING_SHARE
    )
    ranks = (
        firsts.join(ahead, on=step, how="left")
        .with_columns(receives=receives.otherwise(pl.col("collective") == "recv"))
        .group_by("rank")
        .agg(pl.col("receives").mean() > 0.5, pl.col("partner").mode().min())
    )
    stages = dict.fromkeys(ranks.filter(~pl.col("receives"))["rank"], 0)
    fed_by = dict(ranks.filter("receives").select("rank", "partner").iter_rows())
    while placed := {
        rank: stages[source] + 1 for rank, source in fed_by.items() if source in stages
    }:
        stages |= placed
        fed_by = {rank: source for rank, source in fed_by.items() if rank not in placed}
    return stages if max(stages.values(), default=0) > 0 else None


def _micro_batches(transfers: pl.DataFrame, stages: Mapping[int, int]) -> int | None:
    first = transfers.filter(pl.col("rank").is_in([rank for rank in stages if not stages[rank]]))
    if not (first["collective"] == "send").any():
        return None
    counts = first.filter(pl.col("collective") != "recv").group_by("launch", "rank", "step").len()
    return int(counts["len"].mode().to_numpy().max())


def _table(
    stages: Mapping[int, int], across: pl.DataFrame, owners: Owners, micro_batches: int | None
) -> list[Stage]:
    sums = across.group_by("stage").agg(pl.sum("bubble_ns", "moving_ns"))
    waited = {stage: times for stage, *times in sums.iter_rows()}
    entries = grouped(
        (each for each in owners.values() if each.rank in stages), lambda e: stages[e.rank]
    )
    table: list[dict[str, Any]] = []
    for stage, own in sorted(entries.items()):
        steps = [step for entry in own for step in entry.steps[working(entry)]]
        bubble, moving = (time / len(steps) for time in waited.get(stage, (0, 0)))
        table.append(
            {
                "stage": stage,
                "ranks": sorted({entry.rank for entry in own}),
                "step_ns": round(fmean(step.duration_ns + (step.gap_ns or 0) for step in steps)),
                "busy_ns": round(fmean(step.compute_ns for step in steps)),
                "bubble_ns": round(bubble),
                "transfer_ns": round(moving),
            }
        )
    # Every stage waits for each of the others to pass one micro-batch, forward and backward.
    busy = sorted(row["busy_ns"] for row in table)
    usual = busy[(len(busy) - 1) // 2]
    implied = None if micro_batches is None else round(usual * (len(table) - 1) / micro_batches)
    return [Stage(**row, implied_bubble_ns=implied) for row in table]
