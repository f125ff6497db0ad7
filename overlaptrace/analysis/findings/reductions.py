"""All-reduces that move more than is used, or that come too late to be hidden."""

from collections.abc import Iterator
from statistics import median

import numpy as np
import polars as pl

from overlaptrace.analysis.findings.context import Context, Hit
from overlaptrace.analysis.findings.tensor_parallel import blocking_all_reduce
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, size

IS_REDUCTION = pl.col("collective").is_in(["all_reduce", "reduce_scatter"])
# Token counts and routing weights may be exchanged before the tokens.
_NEAREST_CALLS = 4
_FAR_SMALLER = 4
_SIZE_TOLERANCE = 0.1
# Smaller all-reduces carry a loss, a flag or a few norms, and no bucket size would help them.
_SMALLEST_GRADIENT_BYTES = 128 << 10
# DDP fills buckets of 25 MiB.
_USUAL_BUCKET_BYTES = 16 << 20
_MANY_CALLS = 50


def all_reduce_then_all_to_all(context: Context) -> Iterator[Hit]:
    calls = [call for call in context.calls if call.role != "wait"]
    for position, call in enumerate(calls):
        if call.collective != "all_reduce" or not call.bytes:
            continue
        bookkeeping_bytes = call.bytes / (call.group_size or 1) / _FAR_SMALLER
        for following in calls[position + 1 : position + 1 + _NEAREST_CALLS]:
            if following.bytes is not None and following.bytes < bookkeeping_bytes:
                continue
            # One that starts early does not read the sum.
            too_early = following.start_ns < call.end_ns - context.schedule.latency_ns
            if following.collective != "all_to_all" or too_early:
                break
            ranks = call.group_size or following.group_size or 0
            share = (following.bytes or 0) * ranks / call.bytes
            if ranks > 1 and abs(share - 1) <= _SIZE_TOLERANCE:
                facts = {
                    "reduced": size(call.bytes),
                    "sent": size(following.bytes),
                    "ranks": str(ranks),
                }
                # An all-reduce is a reduce-scatter and an all-gather; the second half would go.
                stake = call.exposed_ns // 2
                yield Hit(
                    stake, call.start_ns, following.end_ns, (call.name, following.name), facts
                )
            break


def late_gradients(context: Context) -> Iterator[Hit]:
    """Reductions that are exposed after the last GEMM before the optimiser or the step's end."""
    schedule = context.schedule
    marks = schedule.kernels.filter(pl.col("is_gemm") | pl.col("is_optimiser"))
    sizes = schedule.timeline.comm_rows["bytes"]
    late = context.stretches.filter(IS_REDUCTION)
    late = late.with_columns(bytes=sizes.gather(late["row"])).filter(
        pl.col("bytes").fill_null(_SMALLEST_GRADIENT_BYTES) >= _SMALLEST_GRADIENT_BYTES
    )
    if late.is_empty() or marks.is_empty():
        return
    position = np.searchsorted(marks["start_ns"].to_numpy(), late["end_ns"].to_numpy())
    padded = pl.concat([marks.clear(1), marks, marks.clear(1)])
    before, after = padded[position], padded[position + 1]
    step_is_over = after["step"].ne_missing(late["step"]) & before["step"].eq_missing(late["step"])
    last_in_step = after["is_gemm"].is_null() | step_is_over
    # With no optimiser after it, a reduce-scatter or one of many blocking calls is a layer's own.
    may_be_gradients = (late["collective"] == "all_reduce") & (not _blocks_in_every_layer(context))
    after_backward = before["is_gemm"] & (
        ~after["is_gemm"].fill_null(True) | (last_in_step & may_be_gradients)
    )
    tails = (
        late.with_columns(mark=position, gemm=before["name"])
        .filter(after_backward)
        .group_by("mark", maintain_order=True)
        .agg(
            exposed=(pl.col("end_ns") - pl.col("start_ns")).sum(),
            start=pl.col("start_ns").min(),
            end=pl.col("end_ns").max(),
            gemm=pl.col("gemm").first(),
            name=pl.col("name").first(),
            collective=pl.col("collective").first().str.replace("_", "-"),
            calls=pl.col("row").n_unique(),
            largest=pl.col("bytes").max(),
        )
    )
    for _, exposed, start, end, gemm, name, collective, calls, largest in tails.iter_rows():
        sized = "" if largest is None else f" of {'up to ' if calls > 1 else ''}{size(largest)}"
        yield Hit(exposed, start, end, (gemm, name), {"calls": count_of(calls, collective) + sized})


def _blocks_in_every_layer(context: Context) -> bool:
    return next(blocking_all_reduce(context), None) is not None


def unbucketed_gradients(context: Context) -> Iterator[Hit]:
    """A step that all-reduces many small tensors of several sizes. Activations have one size."""
    small = (
        call
        for call in context.calls
        if call.collective == "all_reduce" and 0 < (call.bytes or 0) < _USUAL_BUCKET_BYTES
    )
    for calls in grouped(small, lambda call: call.step).values():
        sizes = [call.bytes or 0 for call in calls]
        if len(calls) >= _MANY_CALLS and len(set(sizes)) > 2:
            worst = max(calls, key=lambda call: call.exposed_ns)
            facts = {"calls": count_of(len(calls), "all-reduce"), "size": size(median(sizes))}
            stake = sum(call.exposed_ns for call in calls)
            yield Hit(stake, worst.start_ns, worst.end_ns, (worst.name,), facts)
