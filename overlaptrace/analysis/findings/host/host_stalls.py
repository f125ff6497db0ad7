"""A device that idles on every rank while the host loads data, collects garbage or saves."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.durations import ScaleHost
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, places
from overlaptrace.analysis.overlap.exposure import label_family
from overlaptrace.analysis.overlap.idle import RANGE_PATTERNS
from overlaptrace.model.explanation import Activity
from overlaptrace.model.trace import DURATION
from overlaptrace.support.text import shorten

CODES = {
    Activity.DATA_LOADING: "slow_data_loading",
    Activity.GARBAGE_COLLECTION: "garbage_collection",
    Activity.CHECKPOINT: "checkpoint_stall",
}
_DOING = {
    Activity.DATA_LOADING: "loads data",
    Activity.GARBAGE_COLLECTION: "collects garbage",
    Activity.CHECKPOINT: "saves a checkpoint",
}


def find(context: Context) -> Iterator[Pattern]:
    for activity, code in CODES.items():
        idle = [
            sum(time for key, time in each.idle.items() if key.activity == activity)
            for each in context.times.values()
        ]
        # On a few ranks only, it is a straggler's reason.
        if 2 * np.count_nonzero(np.array(idle) > max(idle) / 4) <= len(idle) and len(idle) > 1:
            continue
        ranges = _ranges(context, activity)
        if not sum(idle) or ranges.is_empty():
            continue
        name = label_family(largest(ranges, "time_ns")["name"]) or ""
        share = sum(idle) / ranges["time_ns"].sum()
        yield Pattern(
            code=code,
            message=f"the device idles while the host {_DOING[activity]}, in {shorten(name, 70)}.",
            places=places(ranges, pl.col("time_ns") * share),
            change=ScaleHost(((name, 0),)),
            proven=True,
        )


def _ranges(context: Context, activity: Activity) -> pl.DataFrame:
    graph = context.graph
    ranges = graph.ranges.filter(
        ~pl.col("library"), pl.col("name").str.contains(RANGE_PATTERNS[activity])
    )
    working = graph.rows.select("owner", "launch", "rank", "device").filter(
        graph.where(pl.col("kind") != "copy")
    )
    devices = working.unique("owner", keep="first")
    return ranges.join(devices, on="owner").with_columns(time_ns=DURATION)
