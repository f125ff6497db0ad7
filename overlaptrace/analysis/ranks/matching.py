"""Finds each collective on every rank, and splits it into transfer and waiting.

The last rank to arrive waits for nobody, so the shortest of the ranks' durations is the transfer
and the rest of each is waiting. No two hosts' clocks are compared for that.
"""

import polars as pl

from overlaptrace.model.results import Analysis
from overlaptrace.model.trace import DURATION
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.text import count_of

_SERIES = ("launch", "group", "collective")
CALL = (*_SERIES, "role", "seq", "match_step", "order")
"""The columns that one call's rows share across ranks."""
# These ranks must all be inside the call at one moment; a broadcast's root may leave early.
_SYNCHRONISES = pl.col("collective").is_in(
    ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
)
_IS_MATCHED = pl.col("unmatched").is_null()
_CLOCK_SLACK_NS = 50_000
_REASONS = {
    "point_to_point": "are point-to-point, signals or of an unknown kind",
    "no_clock": "are broadcasts or exchanges with no other collective to align the clocks by",
    "ranks": "involve ranks that were not recorded",
    "counts": "have no counterpart on every rank of their group",
    "times": "do not line up in time across ranks, so they belong to different groups",
}


def match_calls(calls: pl.DataFrame, analysis: Analysis) -> pl.DataFrame:
    """Adds `transfer_ns`, `wait_ns` and `last_rank`, or else the reason in `unmatched`."""
    members = {(entry.rank, entry.device) for entry in analysis.ranks}
    recorded = max(
        len({rank for rank, _ in members}), len(members) if analysis.summary.ranks == 1 else 0
    )
    world_size = max(analysis.source.world_size or 1, recorded)
    keyed = _with_keys(calls, world_size)
    reason = _why_unmatched(recorded, world_size)
    return _split(_with_common_clock(keyed.with_columns(unmatched=reason)))


def _with_keys(calls: pl.DataFrame, world_size: int) -> pl.DataFrame:
    """A call without a sequence number is known by its step and its order in that step."""
    by_order = pl.col("seq").is_null()
    own_series = (*_SERIES, "rank", "device", "match_step", "role")
    return (
        calls.sort("launch", "rank", "device", pl.coalesce("launch_ns", "start_ns"), "start_ns")
        .with_columns(match_step=pl.when(by_order).then("step"))
        .with_columns(
            order=pl.when(by_order).then(pl.int_range(pl.len()).over(own_series)),
            series_length=pl.when(by_order).then(pl.len().over(own_series)),
            size=pl.coalesce("group_size", pl.lit(world_size)),
        )
    )


def _why_unmatched(recorded: int, world_size: int) -> pl.Expr:
    is_signal = (pl.col("role") == "wait") & (pl.col("collective") != "barrier")
    peers_unknown = (pl.col("collective") == "send_recv") & (pl.col("size") > 2)
    return (
        pl.when(
            pl.col("collective").is_null()
            | pl.col("collective").is_in(["send", "recv"])
            | is_signal
            | (peers_unknown & pl.col("seq").is_null())
        )
        .then(pl.lit("point_to_point"))
        .when((pl.col("size") > pl.len().over(CALL)) & (recorded < world_size) | (recorded == 1))
        .then(pl.lit("ranks"))
        .when(
            (pl.len() != pl.col("size")).over(CALL)
            | (pl.col("series_length").n_unique() > 1).over(CALL)
        )
        .then(pl.lit("counts"))
    )


def _with_common_clock(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds `arrival`, with each rank's clock shifted by its usual distance from the others'.

    That distance shows at the ends of the calls that all ranks leave together.
    """
    ends_together = _IS_MATCHED & _SYNCHRONISES
    lead = pl.when(ends_together).then(pl.col("end_ns") - pl.col("end_ns").first().over(CALL))
    shift = pl.col("lead").median().over("launch", "group", "rank", "device", "step")
    calls = calls.with_columns(lead=lead).with_columns(
        arrival=pl.col("start_ns") - shift.cast(pl.Int64)
    )
    # Order alone can pair calls of different groups. True partners are inside a call together.
    apart = pl.col("arrival").max() - (pl.col("arrival") + DURATION).min()
    never_together = (apart > DURATION.min() + _CLOCK_SLACK_NS).over(CALL)
    reason = (
        pl.when(~_IS_MATCHED)
        .then("unmatched")
        .when(_SYNCHRONISES & never_together & pl.col("seq").is_null())
        .then(pl.lit("times"))
        .when(~_SYNCHRONISES & pl.col("arrival").is_null().any().over(CALL))
        .then(pl.lit("no_clock"))
    )
    return calls.with_columns(unmatched=reason)


def _split(calls: pl.DataFrame) -> pl.DataFrame:
    """A rank can leave a broadcast early, so there the shortest stay need not be the last one."""
    lateness = pl.when(_SYNCHRONISES).then(-DURATION).otherwise(pl.col("arrival").fill_null(0))
    last = lateness.arg_max()
    lead = pl.when(~_SYNCHRONISES).then(pl.col("arrival").max().over(CALL) - pl.col("arrival"))
    surplus = (DURATION - pl.col("transfer_ns")).clip(0)
    return calls.with_columns(
        transfer_ns=pl.when(_IS_MATCHED).then(DURATION.get(last).over(CALL)),
        last_rank=pl.when(_IS_MATCHED).then(pl.col("rank").get(last).over(CALL)),
    ).with_columns(wait_ns=pl.when(_IS_MATCHED).then(pl.min_horizontal(surplus, lead)))


def unmatched_warnings(calls: pl.DataFrame) -> list[TraceWarning]:
    counts = dict(calls["unmatched"].drop_nulls().value_counts().iter_rows())
    if not counts:
        return []
    reasons = "; ".join(f"{counts[key]:,} {why}" for key, why in _REASONS.items() if key in counts)
    message = (
        f"waiting, transfer time and stragglers could not be computed for {sum(counts.values()):,} "
        f"of {count_of(calls.height, 'call')}: {reasons}."
    )
    return [TraceWarning(Code.UNMATCHED_COLLECTIVES, message)]
