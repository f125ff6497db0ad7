"""Communication that shows only through the pauses between queued kernels."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.model.trace import DURATION

# Where transfers outlast compute, shorter gaps would only expose more of them.
_SHARE_OF_EXPOSED = 0.25


def find(context: Context) -> Iterator[Pattern]:
    gaps = context.stretches.filter("is_gap").with_columns(time_ns=DURATION)
    exposed = context.stretches.select(DURATION.sum()).item()
    if context.graph.on_cpu or gaps["time_ns"].sum() <= _SHARE_OF_EXPOSED * exposed:
        return
    calls = context.calls.join(gaps.group_by("row").agg(pl.sum("time_ns")), on="row")
    yield Pattern(
        code="kernel_gaps",
        message="communication shows through gaps of a few microseconds between queued kernels "
        "(their cause reads unknown).",
        lines=calls.filter(2 * pl.col("time_ns") > pl.col("exposed_ns"))["line"],
        places=places(gaps, "name", by="time_ns"),
        change=None,
        bound_ns=round(int(gaps["time_ns"].sum()) / context.rank_steps),
        proven=True,
    )
