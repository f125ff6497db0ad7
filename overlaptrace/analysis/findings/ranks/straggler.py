"""Ranks that keep the others waiting: the fewest whose levelling gains what levelling all does."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache

import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.changes.straggler import FixStraggler
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, main_axis, places
from overlaptrace.analysis.findings.ranks.reasons import (
    RANK_STEP,
    Reason,
    reason_by_call,
    reason_for,
    unexplained,
)
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration, number_ranges

_ID = "collective_id"
_LATE = pl.col("late_ns")
# Of what all the late ranks would gain. The fewest that reach it are named.
_ENOUGH = 0.8
# Up to this share of the ranks can be late together.
_ON_TIME = 0.75


def find(context: Context) -> Iterator[Pattern]:
    calls = _within_stages(context)
    if (bound_ns := _bound_ns(context, calls)) <= context.least_gain_ns:
        return
    steps = _lateness(context, calls)
    usually_late = _usually_late(context, steps)
    ranks = _fewest(context, usually_late)
    if usually_late.height and not ranks:
        return
    is_latest = _LATE.eq(_LATE.max().over("launch", "step", "stage")) & _LATE.gt(
        context.least_gain_ns
    )
    late = steps.filter(pl.col("rank").is_in(ranks) if ranks else is_latest)
    waiting = calls.filter(pl.col("peer_wait_ns") > 0)
    theirs = waiting.filter(pl.col("last_rank").is_in(late["rank"].unique().implode()))
    axis = main_axis(theirs if theirs.height else waiting)
    waiting_ns = float(waiting["waiting_ns"].sum()) / context.rank_steps
    reason = reason_for(context, late, steps, ranks, axis, waiting_ns)
    if reason is None:
        reason = unexplained(ranks, late) if ranks else reason_by_call(context, calls, waiting_ns)
    # On a CPU, some rank is always kept from its core.
    is_large = ranks and waiting_ns > cpu_noise.STRAGGLER_SHARE * context.step_ns
    if context.graph.on_cpu and not reason.is_stall and not is_large:
        return
    code, message, proven = _described(waiting, bound_ns, ranks, reason)
    yield Pattern(
        code=code,
        message=f"{message} {reason.text}",
        lines=pl.concat([waiting["wait_line"], reason.lines]),
        places=places(
            waiting, "name", by="waiting_ns", end_ns=pl.col("start_ns") + pl.col("peer_wait_ns")
        ),
        change=lambda: FixStraggler(tuple(ranks)),
        bound_ns=bound_ns,
        proven=proven,
        axis=axis,
        ranks=tuple(ranks),
        remedy=reason.remedy if proven or steps["step"].n_unique() > 1 else "one_step",
        values={"ranks": _named(ranks)} if ranks else {},
    )


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {number_ranges(ranks)}"


def _described(
    waiting: pl.DataFrame, bound_ns: int, ranks: list[int], reason: Reason
) -> tuple[str, str, bool]:
    """The code, the first sentence, and whether more than one call shows it."""
    by_call = waiting.group_by(_ID).agg(pl.sum("waiting_ns"))["waiting_ns"].to_numpy()
    is_one_call = bool(2 * by_call.max() > by_call.sum())
    waits = f"the others wait for up to {duration(bound_ns)} a step"
    waits += ", most of it in one call." if is_one_call else "."
    if not ranks:
        code = reason.remedy if reason.is_stall else "uneven_arrivals"
        return code, f"the ranks take turns at being late, and {waits}", not is_one_call
    verb = "is a straggler" if len(ranks) == 1 else "are stragglers"
    return "straggler", f"{_named(ranks)} {verb}, and {waits}", not is_one_call


def _within_stages(context: Context) -> pl.DataFrame:
    """The matched calls within one stage. Between a pipeline's stages, waiting is the bubble."""
    calls = context.calls.filter(pl.col("peer_wait_ns").is_not_null())
    if context.pipeline is not None:
        calls = calls.filter(~pl.col(_ID).is_in(context.pipeline.spanning.implode()))
    return calls.with_columns(waiting_ns=pl.min_horizontal("peer_wait_ns", "exposed_ns"))


def _lateness(context: Context, calls: pl.DataFrame) -> pl.DataFrame:
    """For each step of each rank, how much less it waited than the punctual ones of its `stage`.

    A rank that is late only for having waited itself has waited, and so does not stand out.
    """
    steps = calls.group_by(RANK_STEP).agg(pl.sum("peer_wait_ns")).sort(RANK_STEP)
    stage = context.pipeline.stage_of(steps["rank"]) if context.pipeline else pl.lit(0)
    usual = pl.col("peer_wait_ns").quantile(_ON_TIME, "higher").over("launch", "step", "stage")
    return steps.with_columns(stage=stage).with_columns(late_ns=usual - pl.col("peer_wait_ns"))


def _usually_late(context: Context, steps: pl.DataFrame) -> pl.DataFrame:
    """Those that are late in half of the steps, the latest first. None if they take turns."""
    is_late = context.least_gain_ns < _LATE
    ranks = steps.group_by("rank").agg(_LATE.clip(0).sum(), share=is_late.mean())
    ranks = ranks.filter(pl.col("share") >= 0.5).sort(-_LATE, "rank")
    worst = int(steps.group_by("launch", "step").agg(_LATE.max())["late_ns"].sum())
    return ranks if ranks.height and ranks["late_ns"][0] >= _ENOUGH * worst else ranks.clear()


def _fewest(context: Context, late: pl.DataFrame) -> list[int]:
    """The first few of these, as a late rank hides the next one. None if they gain nothing."""

    ranks = late["rank"].to_list()
    by_lateness = sorted(late.filter(_LATE.ge(_LATE.max() / 2))["rank"])

    @cache
    def gain(count: int) -> float:
        return context.simulation.rough_gain_ns(FixStraggler(tuple(sorted(ranks[:count]))))

    if not ranks or context.simulation.refusal is not None:
        return by_lateness
    try:
        wanted = _ENOUGH * gain(len(ranks))
        if gain(len(ranks)) <= context.least_gain_ns:
            return []
        if gain(1) >= wanted:
            return ranks[:1]
        count = bisect_left(range(len(ranks)), True, lo=2, key=lambda own: gain(own) >= wanted)
    except InputError:  # They cannot be levelled, which the finding will say.
        return by_lateness
    return sorted(ranks[:count])


def _bound_ns(context: Context, waiting: pl.DataFrame) -> int:
    """For one step. Waiting that is hidden can still delay the calls that queue behind it."""
    waits = waiting.group_by("launch", "rank").agg(pl.sum("peer_wait_ns"))
    exposed = context.calls.group_by("launch", "rank").agg(pl.sum("exposed_ns"))
    most = waits.join(exposed, on=["launch", "rank"]).select(
        pl.min_horizontal("peer_wait_ns", "exposed_ns").max()
    )
    per_step = (most.item() or 0) * context.graph.ranks.height / context.rank_steps
    return min(int(per_step), context.step_ns)
