"""A collective that was ready, but found no SM free until a large kernel ended."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.durations import FreeSms
from overlaptrace.analysis.costs.slowdown import MOST_BLOCKS_ON_AN_SM
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, main_axis, places
from overlaptrace.analysis.findings.selectors import kernel_selector
from overlaptrace.support.text import shorten
from overlaptrace.tables.kernel_names import short_name


def held_by_full_device(context: Context) -> pl.DataFrame:
    """The calls that waited for SMs behind a kernel with blocks for every one."""
    graph = context.graph
    sm_counts = pl.DataFrame(
        [(*key, each.sm_count) for key, each in context.times.items()],
        dict.fromkeys(("launch", "rank", "device", "sm_count"), pl.Int64),
        orient="row",
    )
    causes = graph.start_causes.filter(kind="sms").select("row", "source_row")
    kernels = graph.rows[causes["source_row"]].select(
        "kind", "grid", kernel="name", kernel_start_ns="start_ns", kernel_end_ns="end_ns"
    )
    held = causes.hstack(kernels).filter(kind="compute").drop("kind")
    grid, sm_count = pl.col("grid"), pl.col("sm_count")
    return (
        context.calls.join(held, on="row")
        .join(sm_counts, on=["launch", "rank", "device"], nulls_equal=True)
        .filter((grid % sm_count == 0) | (grid >= MOST_BLOCKS_ON_AN_SM * sm_count))
        .with_columns(
            held_ns=pl.col("kernel_end_ns") - pl.max_horizontal("kernel_start_ns", "launch_ns")
        )
    )


def find(context: Context) -> Iterator[Pattern]:
    found = held_by_full_device(context)
    if found.is_empty():
        return
    top = largest(found)
    yield Pattern(
        code="kernel_fills_device",
        message=f"the kernel {shorten(short_name(top['kernel']), 50)} fills the device "
        f"({top['grid']:,} blocks on {top['sm_count']} SMs), and a collective that was already "
        "launched starts only when it ends.",
        places=places(
            found,
            pl.min_horizontal("held_ns", "stall_ns"),
            "kernel",
            "name",
            start_ns=pl.col("kernel_start_ns"),
        ),
        change=FreeSms(kernel_selector(context.graph.rows[found["source_row"]])),
        proven=True,
        axis=main_axis(found),
    )
