"""A host that waits for its GPU in the middle of a step, and so loses its lead."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.durations import RemoveSync
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.host.starved import starved_rows
from overlaptrace.analysis.findings.pattern import Pattern, largest, places
from overlaptrace.analysis.graph.critical_path import ranges_at
from overlaptrace.analysis.overlap.exposure import label_family
from overlaptrace.model.explanation import Activity
from overlaptrace.model.trace import DURATION
from overlaptrace.support.text import shorten

# Nearly every loop synchronises once as a step ends, to log its loss.
_MID_STEP = (0.05, 0.9)


def find(context: Context) -> Iterator[Pattern]:
    graph = context.graph
    if graph.on_cpu:
        return
    step = ("owner", "step")
    progress = (
        graph.rows.select(*step, "row", "kind", "start_ns", "end_ns")
        .filter(kind="compute")
        .sort("start_ns")
        .select("row", done=((DURATION.cum_sum() - DURATION) / DURATION.sum()).over(step))
    )
    # After a wait the host is behind until its next wait, or until it has caught up.
    starved = starved_rows(context).drop_nulls("freed_ns").join(progress, on="row")
    starved = starved.filter(
        pl.col("activity").is_null() | (pl.col("activity") == Activity.SYNCHRONIZATION.value)
    )
    after_wait = (
        starved.sort("end_ns")
        .group_by("owner", "freed_ns")
        .agg(
            pl.col(
                "launch", "rank", "device", "name", "done", "activity", "start_ns", "end_ns"
            ).first(),
            pl.col("starved_ns").filter(pl.col("step") == pl.col("step").first()).sum(),
        )
    )
    waits = (
        graph.synchronisations()
        .filter("is_sync", pl.col("blocked_ns") > 0)
        .select(
            "owner",
            freed_ns=pl.col("start_ns") + pl.col("blocked_ns"),
            call=pl.coalesce("op", "name"),
            at="start_ns",
        )
    )
    found = after_wait.filter(
        pl.col("done").is_between(*_MID_STEP), activity=Activity.SYNCHRONIZATION.value
    ).join(waits.unique(["owner", "freed_ns"]), on=["owner", "freed_ns"])
    if found.is_empty():
        return
    call = found.group_by("call").agg(pl.sum("starved_ns")).sort("starved_ns", "call")["call"][-1]
    found = found.filter(call=call).sort("owner", "at")
    owners, times = found["owner"].to_numpy(), found["at"].to_numpy()
    found = found.with_columns(
        range=ranges_at(graph, owners, times + 1, np.ones(len(owners), bool))
    )
    name = label_family(largest(found, "starved_ns")["range"])
    where = f" inside {shorten(name, 50)}" if name and name != call else ""
    shown = re.sub(r"_v[0-9]+$", "", call)  # Nsight adds the version of the interface.
    count = max(1, round(found.height / context.rank_steps))
    yield Pattern(
        code="host_sync",
        message=f"in mid-step the host waits for the GPU, in {shorten(shown, 50)}{where}"
        f"{f' ({count} times a step)' if count > 1 else ''}, and the GPU then waits for the host.",
        places=places(found, pl.col("starved_ns"), "name"),
        change=RemoveSync(call),
        proven=True,
    )
