"""An all-reduce for each parameter."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.order import Hide
from overlaptrace.analysis.findings.context import SHARDS_DATA, Context
from overlaptrace.analysis.findings.pattern import Pattern, main_axis, places
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.support.text import count_of, size

# DDP fills buckets of 25 MiB.
_USUAL_BUCKET_BYTES = 16 << 20
_MANY_CALLS = 50
_STEP = ("launch", "rank", "device", "step", "group")


def parameter_reductions(context: Context) -> pl.DataFrame:
    """Many small all-reduces of several sizes in one step. Activations have one size."""
    calls = context.calls.filter(
        pl.col("bytes").is_between(1, _USUAL_BUCKET_BYTES, closed="left"),
        pl.col("axis").is_null() | SHARDS_DATA,
        collective="all_reduce",
    )
    return calls.filter(((pl.len() >= _MANY_CALLS) & (pl.col("bytes").n_unique() > 2)).over(_STEP))


def find(context: Context) -> Iterator[Pattern]:
    found = parameter_reductions(context)
    if found.is_empty():
        return
    count = round(found.height / found.select(_STEP).n_unique())
    yield Pattern(
        code="unbucketed_gradients",
        message=f"one step makes {count_of(count, 'all-reduce')}, of "
        f"{size(float(np.median(found['bytes'])))} at the median, as if one for each parameter.",
        places=places(found, pl.col("stall_ns"), "name"),
        change=Hide(selector_for_calls(context.graph, found["row"])),
        axis=main_axis(found),
    )
