"""Overlap that slows compute by more than the transfer that it hides."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.queues import Serialize
from overlaptrace.analysis.costs.slowdown import times_alone
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, most, of_calls
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.model.trace import DURATION
from overlaptrace.support.lookup import as_text
from overlaptrace.support.text import duration, shorten
from overlaptrace.tables.rows.kernel_names import short_name

_FAMILY = ("collective", "axis")


def find(context: Context) -> Iterator[Pattern]:
    graph, devices = context.graph, context.devices
    if graph.on_cpu or context.calls.is_empty():  # There gloo costs as much wherever it runs.
        return
    covered = context.simulation.measured.covered()
    slowed = graph.rows.select("row", "name", lost_ns=DURATION - times_alone(graph.rows, covered))
    slowed = as_text(slowed.filter(pl.Series(covered > 0), pl.col("lost_ns").is_not_null()))
    # A kernel's loss goes to the last call that began before it ended.
    at = np.searchsorted(context.calls["start"], devices.end[slowed["row"]]) - 1
    slowed = slowed.hstack(context.calls.select(*_FAMILY, "line")[at.clip(0)]).filter(at >= 0)
    hidden = pl.col("comm_ns") - pl.col("peer_wait_ns").fill_null(0) - pl.col("stall_ns")
    for _, kernels in slowed.sort(_FAMILY).group_by(_FAMILY, maintain_order=True):
        calls = context.calls.join(kernels, on=_FAMILY, how="semi", nulls_equal=True)
        lost_ns, hidden_ns = float(kernels["lost_ns"].sum()), calls.select(hidden.sum()).item()
        if not context.matters(lost_ns - hidden_ns):
            continue
        by_call = kernels.group_by("line").agg(pl.sum("lost_ns"), kernel=pl.first("name"))
        yield Pattern(
            code="costly_overlap",
            message=f"overlapping the {calls['collective'][0] or 'collective'} calls hides "
            f"{duration(hidden_ns / context.rank_steps)} a step, and slows the compute beside "
            f"them by {duration(lost_ns / context.rank_steps)}, most of all "
            f"{shorten(short_name(most(kernels, 'name', 'lost_ns')), 50)}.",
            change=partial(_serialized, context, calls),
            bound_ns=round(lost_ns / context.rank_steps),
            proven=True,
            **of_calls(calls.join(by_call, on="line"), "name", "kernel", by="lost_ns"),
        )


def _serialized(context: Context, calls: pl.DataFrame) -> Serialize:
    return Serialize(selector_for_calls(context.graph, calls))
