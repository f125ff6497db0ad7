"""Ranks that keep the others waiting, and what is different about them."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.changes.straggler import FixStraggler
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, main_axis, places
from overlaptrace.analysis.findings.ranks.reasons import reason_for
from overlaptrace.analysis.ranks.calls import HAS_ROOT
from overlaptrace.support.text import number_ranges, percent

_ID = "collective_id"
# A rank that waited this little of a call's longest wait came about as late as the last.
_AS_LATE = 0.02
# Some rank is always last. A straggler causes well over its share of the waiting.
_TIMES_FAIR_SHARE = 2.5
_SHARE_OF_WAITING_BETWEEN = (0.2, 0.8)
# Ranks always differ a little, and less waiting than this share of the step is only that.
_LEAST_SHARE_OF_STEP = 0.02


def find(context: Context) -> Iterator[Pattern]:
    calls = _waiting(context)
    total = int(calls["stake"].sum())
    on_cpu, step_time = context.graph.on_cpu, context.step_time_ns
    if total <= _LEAST_SHARE_OF_STEP * step_time:
        return
    late = calls.filter("is_late").with_columns(blame=pl.col("call_stake") / pl.len().over(_ID))
    ranks = _culprits(context, calls, late)
    theirs = late.filter(pl.col("rank").is_in(ranks))
    blame = float(_with_victims(late, calls, ranks)["blame"].sum()) if ranks else 0
    low, high = _SHARE_OF_WAITING_BETWEEN
    fair = len(ranks) / calls["rank"].n_unique()
    until_last = pl.col("start_ns") + pl.col("wait_ns")
    if not ranks or fair > 0.5 or blame / total < min(max(_TIMES_FAIR_SHARE * fair, low), high):
        if on_cpu and not cpu_noise.REPORTS_UNEVEN_ARRIVALS:
            return
        yield Pattern(
            code="uneven_arrivals",
            message="ranks wait for each other, and a different one is late from call to call.",
            places=places(calls, pl.col("stake"), "name", end_ns=until_last),
            change=FixStraggler(),
            proven=True,
            axis=main_axis(calls),
        )
        return
    waiting = calls.join(theirs, on=_ID, how="semi").filter(pl.col("stake") > 0)
    is_one_call = bool(2 * theirs["call_stake"].to_numpy().max() > waiting["stake"].sum())
    reason = reason_for(context, ranks, blame / context.rank_steps)
    if on_cpu and reason.remedy_code is None and blame <= cpu_noise.STRAGGLER_SHARE * step_time:
        return
    who = (
        f"rank {ranks[0]} is a straggler"
        if len(ranks) == 1
        else f"ranks {number_ranges(ranks)} are stragglers"
    )
    own_calls = calls.filter(pl.col("rank").is_in(ranks)).height
    yield Pattern(
        code="straggler",
        message=f"{who}: last to enter {theirs.filter(pl.col('call_stake') > 0).height:,} of "
        f"{own_calls:,} calls, causing {percent(100 * blame / total, decimals=0)} of the exposed "
        f"waiting{', most of it in one call' * is_one_call}. {reason.text}",
        places=places(
            waiting, pl.col("stake") * blame / pl.col("stake").sum(), "name", end_ns=until_last
        ),
        change=FixStraggler(tuple(ranks)),
        bound_ns=_bound_ns(context, calls.join(theirs, on=_ID, how="semi")),
        proven=not is_one_call,
        axis=main_axis(waiting),
        ranks=tuple(ranks),
        remedy_code=reason.remedy_code,
    )


def _waiting(context: Context) -> pl.DataFrame:
    """The matched calls within one stage. Between a pipeline's stages, waiting is the bubble."""
    calls = context.calls.filter(pl.col("wait_ns").is_not_null() & ~pl.col("between_two"))
    if context.pipeline is not None:
        calls = calls.filter(~pl.col(_ID).is_in(context.pipeline.spanning.implode()))
    stake = pl.min_horizontal("wait_ns", "exposed_ns")
    return calls.with_columns(
        stake=stake,
        call_stake=stake.sum().over(_ID),
        # A member can leave a call with a root early, and so wait for nobody without being late.
        is_late=pl.when(HAS_ROOT)
        .then(pl.col("rank") == pl.col("last_rank"))
        .otherwise(pl.col("wait_ns") <= _AS_LATE * pl.col("wait_ns").max().over(_ID)),
    )


def _culprits(context: Context, calls: pl.DataFrame, late: pl.DataFrame) -> list[int]:
    """The ranks that are blamed most, less those that are late for having waited themselves.

    A rank that shares one group with the straggler is late in its others. But it has waited about
    as long as it comes late, and the straggler has not.
    """
    longest = calls.group_by(_ID).agg(longest=pl.max("wait_ns"))
    lateness = (
        late.join(longest, on=_ID)
        .group_by("launch", "rank", "step")
        .agg(pl.max("longest"), pl.sum("blame"))
        .group_by("rank")
        .agg(pl.sum("longest", "blame"))
    )
    ranks = calls.group_by("rank").agg(pl.sum("wait_ns")).join(lateness, on="rank", how="left")
    stage = context.pipeline.stage_of(ranks["rank"]) if context.pipeline else pl.lit(0)
    waited = pl.col("wait_ns") - pl.col("wait_ns").min().over("stage")
    ranks = ranks.with_columns(stage=stage).filter(2 * waited < pl.col("longest"))
    return sorted(ranks.filter(2 * pl.col("blame") >= pl.col("blame").max())["rank"])


def _bound_ns(context: Context, waiting: pl.DataFrame) -> int:
    """For one step. Waiting that is hidden can still delay the calls that queue behind it."""
    waits = waiting.group_by("launch", "rank").agg(pl.sum("wait_ns"))
    exposed = context.calls.group_by("launch", "rank").agg(pl.sum("exposed_ns"))
    most = waits.join(exposed, on=["launch", "rank"]).select(
        pl.min_horizontal("wait_ns", "exposed_ns").max()
    )
    return int(most.item() * context.graph.ranks.height / context.rank_steps)


def _with_victims(late: pl.DataFrame, calls: pl.DataFrame, ranks: list[int]) -> pl.DataFrame:
    """The late arrivals of these ranks, and those that they passed on through other ranks."""
    theirs = late.filter(pl.col("rank").is_in(ranks))
    suffered = calls.join(theirs, on=_ID, how="semi").group_by("rank").agg(suffered=pl.sum("stake"))
    # A victim passes on no more than it suffered, to each member of a call that it is late for.
    members = calls.group_by(_ID).agg(others=pl.len() - 1)
    passed_on = (
        late.filter(~pl.col("rank").is_in(ranks))
        .join(theirs, on=_ID, how="anti")
        .join(members.join(calls.filter(pl.col("rank").is_in(ranks)), on=_ID, how="anti"), on=_ID)
        .group_by("rank")
        .agg(pl.sum("blame"), pl.max("others"))
        .join(suffered, on="rank")
        .select(blame=pl.min_horizontal("blame", pl.col("suffered") * pl.col("others")))
    )
    return pl.concat([theirs.select("blame"), passed_on], how="vertical_relaxed")
