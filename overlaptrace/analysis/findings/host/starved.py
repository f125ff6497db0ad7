"""The stretches in which a device had no compute because none had been launched."""

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.selection import time_in_ranges
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.overlap.idle import RANGE_PATTERNS
from overlaptrace.model.explanation import Activity
from overlaptrace.model.warnings import Code

_KEPT = ("owner", "launch", "rank", "device", "step", "name", "row")
_LOST_WORK = {Code.OPAQUE_GRAPHS, Code.KERNELS_MISSING}


def starved_rows(context: Context) -> pl.DataFrame:
    """Each row that started as soon as it was launched, after a time with no compute.

    `start_ns` to `end_ns` is that time, and `starved_ns` its length less the part in which the host
    was itself waiting for the device. `activity` is set if it is mostly data loading or the like,
    or if it follows such a wait.
    """
    graph, devices = context.graph, context.devices
    # Where kernels are missing from the trace, the gaps that they leave are not the host's.
    is_whole = not {warning.code for warning in graph.warnings} & _LOST_WORK
    late = graph.rows.select(*_KEPT, "start_ns", "kind").filter(
        pl.lit(is_whole),
        graph.start_causes["kind"] == "launch",
        pl.col("step").is_not_null(),
        kind="compute",
    )
    at = late["row"].to_numpy()
    gaps = devices.compute.spans.complement()
    gap = np.searchsorted(gaps.ends, devices.start[at])
    began = np.maximum(gaps.starts[gap], devices.beginning(devices.start[at])) - devices.offset[at]
    found = (
        late.select(*_KEPT, end_ns="start_ns")
        .with_columns(start_ns=began)
        .filter(gaps.ends[gap] == devices.start[at])
        .unique(["owner", "device", "end_ns"], keep="first")
        .sort("end_ns")
    )
    waits = (
        graph.synchronisations()
        .filter(pl.col("blocked_ns") > 0)
        .select("owner", freed_ns=pl.col("start_ns") + pl.col("blocked_ns"))
    )
    found = found.join_asof(
        waits.sort("freed_ns"),
        left_on="end_ns",
        right_on="freed_ns",
        by="owner",
        check_sortedness=False,
    ).sort("owner", "end_ns")
    follows_a_wait = pl.col("freed_ns") >= pl.col("start_ns") - context.latency_ns
    found = found.with_columns(
        starved_ns=pl.col("end_ns") - pl.max_horizontal("start_ns", "freed_ns"),
        activity=pl.when(follows_a_wait).then(pl.lit(Activity.SYNCHRONIZATION.value)),
    )
    names = graph.ranges["name"].unique()
    owners, starts, ends = (found[key].to_numpy() for key in ("owner", "start_ns", "end_ns"))
    for activity, pattern in RANGE_PATTERNS.items():
        inside = time_in_ranges(
            graph, names.filter(names.str.contains(pattern)).to_list(), owners, starts, ends
        )
        is_mostly = 2 * pl.Series(inside) > pl.col("starved_ns")
        found = found.with_columns(
            activity=pl.when(is_mostly).then(pl.lit(activity.value)).otherwise("activity")
        )
    return found
