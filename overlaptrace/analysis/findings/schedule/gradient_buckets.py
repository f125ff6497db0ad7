"""Gradients that are still being reduced when the backward pass has ended."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.buckets import MIB, Rebucket, largest_bucket_bytes
from overlaptrace.analysis.changes.order import Hide
from overlaptrace.analysis.changes.overlap import IssueEarly
from overlaptrace.analysis.changes.selection import enqueued_in_ranges
from overlaptrace.analysis.findings.calls import STEP
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.analysis.findings.payloads import HAS_16_BITS, Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.analysis.graph.building.ranges import COMPILED_BACKWARD
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of, size

_SIZES_MB = (1, 2, 5, 10, 25, 50, 100, 200, 500)


def find(context: Context) -> Iterator[Pattern]:
    yield from _one_for_each_parameter(context)
    gradients = context.calls.filter(carries(Payload.GRADIENTS))
    ends_backward = pl.col("next_updates") | pl.col("next_step").ne_missing(pl.col("step"))
    is_late = ends_backward & ~pl.col("last_updates") & (pl.col("last_step") == pl.col("step"))
    found = gradients.filter(is_late, pl.col("stall_ns") > 0)
    if not context.matters(int(found["exposed_ns"].sum())):
        return
    top = largest(found)
    of_step = found.filter(**{key: top[key] for key in ("launch", "rank", "step")})
    message = count_of(of_step.height, top["collective"].replace("_", "-"))
    if top["bytes"] is not None:
        message += f" of {'up to ' * (of_step.height > 1)}{size(of_step['bytes'].to_numpy().max())}"
    late = f"gradients are still being reduced after the step's last GEMM ({message})."
    # If any began before a GEMM of their pass, overlapping is on already.
    earlier = gradients.filter(pl.col("gemms") < pl.col("gemms_by_its_end").max().over(STEP))
    overlaps = not earlier.is_empty()
    # Several buckets that all wait for the end of the pass would do so at any size.
    is_one = gradients.select(STEP).is_unique().all()
    in_hooks = context.graph.rows["accumulates"].gather(gradients["row"]).any()

    def issue_early() -> IssueEarly:
        return IssueEarly(selector_for_calls(context.graph, found))

    if not overlaps and not is_one and _is_compiled(context.graph):
        yield Pattern(
            code="compiled_backward",
            message="the backward pass is one compiled graph, so all gradients are ready only at "
            f"its end, and are reduced after it ({message}). No bucket size changes that.",
            change=issue_early,
            proven=True,
            **of_calls(found),
        )
    elif (in_hooks if is_one else not gradients["is_blocking"].all()) and (
        best := _best_size(context, gradients)
    ):
        is_smaller = best * MIB < gradients["bytes"].to_numpy().max()
        yield Pattern(
            code="late_gradient_all_reduce",
            message=late if is_smaller else f"{late} Each call has a fixed cost.",
            change=lambda: Rebucket(best),
            remedy="smaller_buckets" if is_smaller else "larger_buckets",
            values=_values(best, gradients),
            **of_calls(found),
        )
    elif not overlaps:
        yield Pattern(
            code="late_gradient_all_reduce", message=late, change=issue_early, **of_calls(found)
        )


def _one_for_each_parameter(context: Context) -> Iterator[Pattern]:
    found = context.calls.filter(carries(Payload.SINGLE_GRADIENTS))
    if found.is_empty():
        return
    count, best = round(found.height / found.select(STEP).n_unique()), _best_size(context, found)
    yield Pattern(
        code="unbucketed_gradients",
        message=f"one step makes {count_of(count, 'all-reduce')}, of "
        f"{size(float(np.median(found['bytes'])))} at the median, as if one for each parameter.",
        change=lambda: Rebucket(best) if best else Hide(selector_for_calls(context.graph, found)),
        values=_values(best, found) if best else {},
        **of_calls(found),
    )


def _is_compiled(graph: Graph) -> bool:
    """Whether the backward pass of `torch.compile` launches GEMMs."""
    return bool((graph.where(IS_GEMM) & enqueued_in_ranges(graph, [COMPILED_BACKWARD])).any())


def _best_size(context: Context, gradients: pl.DataFrame) -> int | None:
    """Goes to smaller sizes, or else larger ones, until the gain falls.

    Of sizes that gain about as much, it takes the nearest to the recorded one.
    """
    sizes = gradients["bytes"].drop_nulls()
    if context.simulation.refusal is not None or sizes.is_empty():
        return None
    now, least = float(np.median(sizes)) / MIB, context.least_gain_ns
    whole = largest_bucket_bytes(context.graph) / MIB
    larger, smaller = ([s for s in _SIZES_MB if (s > now) == side] for side in (True, False))
    for ladder in (smaller[::-1], larger):
        gains, best = dict[int, float](), 0.0
        for size_mb in ladder:
            try:
                gains[size_mb] = context.simulation.rough_gain_ns(Rebucket(size_mb))
            except InputError:  # The job has no buckets.
                return None
            best = max(best, gains[size_mb])
            # Past a size that holds all gradients, each makes the same buckets.
            if gains[size_mb] < best - least / 2 or (ladder is larger and size_mb >= whole):
                break
        if best > least:
            return next(size for size, gain in gains.items() if gain > max(best - least / 2, least))
    return None


def _values(size_mb: int, gradients: pl.DataFrame) -> dict[str, str]:
    """Gradients of no known type are taken for fp32."""
    element_bytes = 2 if gradients.select(HAS_16_BITS.all()).item() else 4
    return {"bucket_mb": str(size_mb), "bucket_elements": str(size_mb * MIB // element_bytes)}
