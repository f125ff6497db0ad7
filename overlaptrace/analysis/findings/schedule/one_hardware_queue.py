"""Collectives that compute does not wait for, and that still never run beside it."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.durations import FreeSms
from overlaptrace.analysis.findings.calls import FEWEST_CALLS
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, of_calls
from overlaptrace.analysis.findings.schedule.kernel_fills_device import held_by_full_device
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.model.trace import IS_COMPUTE


def _needlessly_serial(context: Context) -> pl.DataFrame:
    """Blocking calls that ran in turn with compute, though neither was told to wait for the other.

    Either queued compute began only as the call ended (`holds_compute`), or the call began only
    long after it could have (`was_held`). Only recorded waits can show that: with none, the same
    timing is read as a wait.
    """
    graph, causes = context.graph, context.graph.start_causes
    kernels = graph.rows.select("kind", waiter="row", next_enqueue_ns="launch_ns")
    held = (
        causes.filter(kind="sms")
        .select(waiter="row", row="source_row")
        .join(kernels.filter(IS_COMPUTE).drop("kind"), on="waiter")
    )
    calls = context.calls.filter(
        "is_blocking", pl.col("device").is_not_null(), ~pl.col("between_two")
    )
    calls = calls.join(held.unique("row"), on="row", how="left", maintain_order="left")
    # A collective behind a kernel that fills the device is another finding.
    is_held = (calls["held_by"] == "sms") & ~calls["row"].is_in(
        held_by_full_device(context)["row"].implode()
    )
    return calls.with_columns(
        holds_compute=(
            pl.col("next_enqueue_ns") < pl.col("end_ns") - context.devices.latency_ns
        ).fill_null(False),
        was_held=is_held,
    ).filter(pl.col("holds_compute") | pl.col("was_held"))


def find(context: Context) -> Iterator[Pattern]:
    found = _needlessly_serial(context)
    # Now and then a kernel is merely short of SMs. With one queue, most of a kind are held.
    counts = context.calls.group_by("collective", "phase").len("all")
    found = found.join(counts, on=["collective", "phase"], nulls_equal=True)
    found = found.filter(2 * pl.len().over("collective", "phase") >= pl.col("all"))
    if found.height < FEWEST_CALLS:
        return
    kinds = " and ".join(found["collective"].fill_null("collective").unique().sort())
    yield Pattern(
        code="one_hardware_queue",
        message=f"the {kinds} calls and the compute next to them are not told to wait for each "
        "other, and still run in turn, as if all streams shared one hardware queue.",
        change=lambda: FreeSms(
            "kernel:*" if found["was_held"].any() else selector_for_calls(context.graph, found)
        ),
        proven=True,
        **of_calls(found),
    )
