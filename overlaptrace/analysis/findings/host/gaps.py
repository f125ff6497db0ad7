"""Where to look for a host that holds its device up, and the most that it can cost."""

import polars as pl

from overlaptrace.analysis.findings.context import DEVICE, Context
from overlaptrace.analysis.findings.pattern import places
from overlaptrace.model.explanation import Cause
from overlaptrace.model.trace import DURATION


def host_places(context: Context, stretches: pl.DataFrame, *kernels: str) -> pl.DataFrame:
    """`Pattern.places` for stretches of hosts' time that have an `owner`, the longest first."""
    devices = context.graph.rows.select(pl.col("owner", *DEVICE).filter(pl.col("kind") != "copy"))
    steps = context.graph.steps.group_by("owner").agg(
        first_ns=pl.min("start_ns"), last_ns=pl.max("end_ns")
    )
    found = stretches.join(devices.unique("owner", keep="first"), on="owner")
    found = found.join(steps, on="owner")
    in_steps = pl.min_horizontal("end_ns", "last_ns") - pl.max_horizontal("start_ns", "first_ns")
    return places(found.with_columns(time_ns=in_steps), *kernels, by="time_ns")


def gaps_before(moments: pl.DataFrame) -> pl.DataFrame:
    """The host's own time before each of these moments, as stretches."""
    began = pl.col("time_ns") - pl.col("gap_ns")
    own = moments.filter(~pl.col("fixed"), pl.col("step").is_not_null())
    return own.select("owner", "name", start_ns=began, end_ns="time_ns")


def host_bound_ns(context: Context, idle: pl.DataFrame) -> int:
    """For one step. A late host also shows as communication that has nothing to run beside."""
    late = context.stretches.filter(cause=Cause.HOST_LATE.value).select(*DEVICE, time_ns=DURATION)
    both = pl.concat([idle.select(*DEVICE, "time_ns"), late], how="vertical_relaxed")
    return round(context.most_on_a_device(both) / context.rank_steps)
