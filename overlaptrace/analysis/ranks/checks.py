"""Takes back proposed partners that the job's clock contradicts, or leaves without evidence."""

import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.ranks.calls import SYNCHRONISES
from overlaptrace.model.trace import DURATION

# How far apart the ends of one call may lie and still count as the same moment.
GPU_ENDS_NS = 15_000
_CLOCK_SLACK_NS = 50_000
_CLOCK_DRIFT = 1e-4
# The share of an unknown group's calls that must end together on every rank.
_EVIDENCE = 0.8

_ID = "collective_id"
_IS_PROPOSED = pl.col(_ID).is_not_null()
_KIND = pl.col("collective")


def checked(calls: pl.DataFrame) -> pl.DataFrame:
    """The calls of one launch, with a reason in `unmatched` wherever `collective_id` is null."""
    verdicts = _verdicts(_operations(calls), _were_shifted(calls))
    unpaired = pl.when(~_IS_PROPOSED).then(pl.lit("counts"))
    return (
        calls.join(verdicts, on=_ID, how="left", maintain_order="left")
        .with_columns(unmatched=pl.coalesce("unmatched", "verdict", unpaired))
        .with_columns(pl.when(pl.col("unmatched").is_null()).then(_ID).alias(_ID))
        .drop("verdict", "series", "numbered", "assumed")
    )


def _operations(calls: pl.DataFrame) -> pl.DataFrame:
    """A row for each proposed operation, with how well its members' times agree."""
    start, end = (pl.col(key) + pl.col("offset_ns") for key in ("start_ns", "end_ns"))
    shortest, waiting = DURATION.min(), DURATION.max() - DURATION.min()
    spread, on_cpu = end.max() - end.min(), pl.col("device").is_null().first()
    # A send may be over before its receive is posted, but no receive ends before its send began.
    # On a CPU it begins as it is posted, though the wait for an earlier send may hide that moment.
    posted = pl.when(pl.col("device").is_null()).then(pl.col("launch_ns") + pl.col("offset_ns"))
    sent = pl.min_horizontal(start, posted)
    gap = (
        pl.when((_KIND == "send").any())
        .then(sent.filter(_KIND == "send").max() - end.filter(_KIND != "send").min())
        .when((SYNCHRONISES | pl.col("between_two")).first())
        .then(start.max() - end.min())
    )
    ends_as_one = _KIND.is_in(["all_reduce", "all_gather", "reduce_scatter"]).first() & ~on_cpu
    has_one_size = _KIND.is_in(["all_reduce", "broadcast"]).first()
    moment = pl.when(on_cpu).then(cpu_noise.SAME_END_NS).otherwise(GPU_ENDS_NS)
    return (
        calls.filter(_IS_PROPOSED)
        .group_by(_ID)
        .agg(
            pl.col("series", "numbered", "assumed", "stream").first(),
            synchronises=SYNCHRONISES.first(),
            size=pl.when(has_one_size).then(pl.col("bytes").first()),
            one_clock=pl.col("reference").n_unique() == 1,
            sizes_differ=has_one_size & (pl.col("bytes").min() != pl.col("bytes").max()),
            end=end.min(),
            gap=gap - shortest,
            spread=pl.when(ends_as_one).then(spread - shortest),
            ends_together=spread <= moment + 0.25 * shortest + 0.1 * waiting,
        )
    )


def _verdicts(operations: pl.DataFrame, were_shifted: bool) -> pl.DataFrame:
    slack = _CLOCK_SLACK_NS + _CLOCK_DRIFT * (pl.col("end") - pl.col("end").median()).abs()
    by_order, ends_together = ~pl.col("numbered"), pl.col("ends_together")
    never_met, ended_apart = (
        (pl.col(key) > slack).fill_null(False) & by_order for key in ("gap", "spread")
    )
    operations = operations.with_columns(never_met=never_met, ended_apart=ended_apart)

    def many(key: str, share: float) -> pl.Expr:
        return (pl.col(key).mean() > share) & (pl.col(key).sum() >= 3)

    # Where many partners cannot have met, the rest met by chance.
    by_chance = (
        (pl.col("never_met").mean() > 0.4) | many("never_met", 0.15) | many("ended_apart", 0.25)
    ).over("series")
    is_shown = (
        pl.when("synchronises")
        .then(ends_together.mean().over("series", "stream", "size") >= _EVIDENCE)
        .otherwise(ends_together)
    )
    # Order is all that pairs a broadcast, and is no guide once it has failed for other calls.
    is_blind = by_order & pl.col("gap").is_null() & ~ends_together
    return operations.select(
        _ID,
        verdict=pl.when(pl.col("assumed") & ~(pl.col("one_clock") & is_shown))
        .then(pl.lit("groups"))
        .when(~pl.col("one_clock"))
        .then(pl.lit("no_clock"))
        .when(pl.col("sizes_differ") & by_order)
        .then(pl.lit("counts"))
        .when(pl.col("never_met") | by_chance | (is_blind & (by_chance.any() | were_shifted)))
        .then(pl.lit("times")),
    )


def _were_shifted(calls: pl.DataFrame) -> bool:
    """Whether some partners differ in their step, or in their place in it."""
    place = pl.int_range(pl.len()).over("member", "group_key", "collective", "step")
    own = calls.with_columns(place=place).filter(_IS_PROPOSED & SYNCHRONISES)
    return own.select(_ID, "step", "place").n_unique() > own[_ID].n_unique()
