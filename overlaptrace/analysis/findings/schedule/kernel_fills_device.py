"""A collective that was ready, but found no SM free until a large kernel ended."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.durations import FreeSms
from overlaptrace.analysis.costs.slowdown import MOST_BLOCKS_ON_AN_SM
from overlaptrace.analysis.findings.context import DEVICE, Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.analysis.findings.selectors import kernel_selector
from overlaptrace.support.text import shorten
from overlaptrace.tables.rows.kernel_names import short_name


def held_by_full_device(context: Context) -> pl.DataFrame:
    """The calls that waited for SMs behind a kernel with blocks for every one."""
    sm_counts = pl.DataFrame(
        [(*key, count) for key, count in context.sm_counts.items()],
        dict.fromkeys((*DEVICE, "sm_count"), pl.Int64),
        orient="row",
    )
    held = context.calls.filter(held_by="sms")
    kernels = context.graph.rows[held["held_row"]].select(
        kernel_kind="kind", grid="grid", kernel="name", kernel_start_ns="start_ns"
    )
    grid, sm_count = pl.col("grid"), pl.col("sm_count")
    return (
        held.hstack(kernels)
        .join(sm_counts, on=DEVICE, nulls_equal=True)
        .filter(
            (grid % sm_count == 0) | (grid >= MOST_BLOCKS_ON_AN_SM * sm_count),
            kernel_kind="compute",
        )
    )


def find(context: Context) -> Iterator[Pattern]:
    found = held_by_full_device(context)
    since = pl.max_horizontal("kernel_start_ns", "launch_ns")
    if not context.matters(found.select((pl.col("start_ns") - since).sum()).item()):
        return
    top = largest(found)
    yield Pattern(
        code="kernel_fills_device",
        message=f"the kernel {shorten(short_name(top['kernel']), 50)} fills the device "
        f"({top['grid']:,} blocks on {top['sm_count']} SMs), and a collective that was already "
        "launched starts only when it ends.",
        change=lambda: FreeSms(kernel_selector(context.graph.rows[found["held_row"]])),
        proven=True,
        # A kernel of many short blocks frees SMs all the time, and keeps them only by priority.
        remedy="stream_priority" if top["grid"] > MOST_BLOCKS_ON_AN_SM * top["sm_count"] else None,
        **of_calls(found, "kernel", "name", start_ns="kernel_start_ns"),
    )
