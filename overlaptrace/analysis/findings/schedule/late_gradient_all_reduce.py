"""Gradients that are still being reduced when the backward pass has ended."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.overlap import IssueEarly
from overlaptrace.analysis.findings.context import SHARDS_DATA, Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, main_axis, places
from overlaptrace.analysis.findings.schedule.blocking_all_reduce import activation_reductions
from overlaptrace.analysis.findings.schedule.unbucketed_gradients import parameter_reductions
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.support.lookup import take
from overlaptrace.support.text import count_of, size

# Smaller all-reduces carry a loss, a flag or a few norms, and no bucket size would help them.
_SMALLEST_GRADIENT_BYTES = 128 << 10


def find(context: Context) -> Iterator[Pattern]:
    others = (activation_reductions(context), parameter_reductions(context))
    calls = context.calls.filter(
        pl.col("collective").is_in(["all_reduce", "reduce_scatter"]),
        pl.col("bytes").fill_null(_SMALLEST_GRADIENT_BYTES) >= _SMALLEST_GRADIENT_BYTES,
        pl.col("axis").is_null() | SHARDS_DATA,
        pl.col("phase").ne_missing("forward"),
        ~pl.col("row").is_in(pl.concat(each["row"] for each in others).implode()),
    )
    marks, at = context.gemms_and_updates, calls["end"].to_numpy() - 1
    rows = context.graph.rows.select("step", "name", "end_ns", "phase", "category")
    before, after = take(rows, marks.preceding(at)), take(rows, marks.following(at))
    follows_backward = (before["category"] != "optimizer") & before["phase"].ne_missing("optimizer")
    ends_step = after["step"].ne_missing(calls["step"]) & (before["step"] == calls["step"])
    # With no optimiser after it, a reduce-scatter may as well be a layer's own.
    may_be_gradients = (pl.col("collective") == "all_reduce") | SHARDS_DATA
    found = calls.with_columns(gemm=before["name"], gemm_end_ns=before["end_ns"]).filter(
        context.carries_gradients(calls) | (follows_backward & ends_step & may_be_gradients)
    )
    tail = pl.col("end_ns") - pl.max_horizontal("start_ns", "gemm_end_ns")
    found = found.with_columns(stall_ns=pl.min_horizontal("stall_ns", tail)).filter(
        pl.col("stall_ns") > 0
    )
    if found.is_empty():
        return
    top = largest(found)
    of_step = found.filter(**{key: top[key] for key in ("launch", "rank", "step")})
    sized = (
        ""
        if top["bytes"] is None
        else f" of {'up to ' * (of_step.height > 1)}{size(of_step['bytes'].to_numpy().max())}"
    )
    yield Pattern(
        code="late_gradient_all_reduce",
        message="gradients are still being reduced after the step's last GEMM "
        f"({count_of(of_step.height, top['collective'].replace('_', '-'))}{sized}).",
        places=places(found, pl.col("stall_ns"), "gemm", "name"),
        change=IssueEarly(selector_for_calls(context.graph, found["row"])),
        axis=main_axis(found),
    )
