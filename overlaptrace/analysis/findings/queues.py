"""Work that was ready, but stood behind something else."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import polars as pl

from overlaptrace.analysis.findings.context import Call, Context, Hit, Kernel, Wait
from overlaptrace.model.explanation import Cause
from overlaptrace.model.trace import DURATION
from overlaptrace.support.text import duration, shorten
from overlaptrace.tables.kernel_names import short_name

_SMALL_SHARE = 0.25
_MOST_SMALL_KERNELS = 6
_KERNELS_AHEAD = 48
_MOST_BLOCKS_ON_AN_SM = 32
_EXCHANGES = ("all_to_all", "send_recv", "recv")


def device_filling_kernel(context: Context) -> Iterator[Hit]:
    """A collective that was ready, but began only as a kernel with a block on every SM ended."""
    schedule = context.schedule
    sm_count, grid = schedule.timeline.sm_count, pl.col("grid")
    if not sm_count:
        return
    fills = (grid % sm_count == 0) | (grid >= _MOST_BLOCKS_ON_AN_SM * sm_count)
    filling = schedule.kernels.select("start_ns", "end_ns", "grid").filter(fills)
    if filling.is_empty():
        return
    ends, starts = np.sort(filling["end_ns"].to_numpy()), schedule.calls["start_ns"].to_numpy()
    reach = max(schedule.latency_ns, int(filling.select(DURATION.max()).item()) // 20)
    near_one = np.searchsorted(ends, starts - reach) < np.searchsorted(
        ends, starts + reach, "right"
    )
    latest: dict[int, Call] = {}
    for call, is_near in zip(context.calls, near_one.tolist(), strict=True):
        previous, latest[call.stream] = latest.get(call.stream), call
        if is_near and call.exposed_ns and (hit := _held_back(context, call, previous, sm_count)):
            yield hit


def _held_back(context: Context, call: Call, previous: Call | None, sm_count: int) -> Hit | None:
    """`previous` is the call before it on its stream."""
    latency = context.schedule.latency_ns
    waits = context.waits_between(
        call.stream, (previous and previous.correlation) or 0, call.correlation or 0
    )
    ready_ns = max(
        call.start_ns if call.launch_ns is None else call.launch_ns,
        previous.end_ns if previous else 0,
        *(wait.ready_ns or 0 for wait in waits),
    )
    for kernel in context.kernels_before(call.start_ns, 2):
        held_ns = kernel.end_ns - max(kernel.start_ns, ready_ns)
        ends_as_it_starts = abs(call.start_ns - kernel.end_ns) <= max(
            latency, kernel.duration_ns // 20
        )
        if not (
            kernel.grid and kernel.stream != call.stream and ends_as_it_starts and held_ns > latency
        ):
            continue
        proven = _is_independent(context, call, kernel, waits)
        if kernel.grid % sm_count == 0:
            fills = proven or _is_prefetch(context, call, kernel)
        else:  # Most kernels have many blocks, so that alone is no sign.
            fills = proven and kernel.grid >= _MOST_BLOCKS_ON_AN_SM * sm_count
        if fills:
            facts = {"kernel": _named(kernel), "grid": f"{kernel.grid:,}", "sms": str(sm_count)}
            stake, names = min(held_ns, call.exposed_ns), (kernel.name, call.name)
            return Hit(stake, kernel.start_ns, call.end_ns, names, facts, proven)
    return None


def _is_independent(context: Context, call: Call, kernel: Kernel, waits: list[Wait]) -> bool:
    """Whether the trace proves it. The call's `waits` that have a time were satisfied earlier."""
    if any(wait.ready_ns is None for wait in waits):
        return False
    if (call.launch_ns or 0) < (kernel.launch_ns or 0):
        return True
    first, last = kernel.correlation, call.correlation
    # One id means one CUDA graph, whose edges are not recorded.
    return not (context.schedule.waits.is_empty() or None in (first, last) or first == last)


def _is_prefetch(context: Context, call: Call, kernel: Kernel) -> bool:
    """A gather that compute does not stop for is unlikely to carry what was just computed."""
    following = next(iter(context.kernels_from(kernel.end_ns, 1)), None)
    carries_on = following is not None and following.start_ns < call.end_ns
    return call.collective == "all_gather" and not kernel.is_gemm and carries_on


def small_kernel_in_the_way(context: Context) -> Iterator[Hit]:
    """A small kernel waits for a collective, and large work is queued behind that kernel."""
    schedule = context.schedule
    stalls = (
        context.stretches.filter(cause=Cause.STREAM_WAIT.value)
        .filter(pl.col("end_ns") == pl.col("comm_end_ns"), 2 * schedule.latency_ns < DURATION)
        .select("start_ns", "end_ns", "name", "collective")
    )
    for start_ns, end_ns, name, collective in stalls.iter_rows():
        queue = _queue_after(context, end_ns)
        for count in range(1, min(_MOST_SMALL_KERNELS, len(queue) - 1) + 1):
            small, behind = queue[:count], queue[count:]
            small_ns = sum(kernel.duration_ns for kernel in small)
            if small[-1].is_gemm or small_ns > end_ns - start_ns:
                break
            large_ns = _separate_work_ns(context, small, behind, start_ns, collective)
            if small_ns <= _SMALL_SHARE * large_ns and large_ns > 0:
                largest = max(behind[:_MOST_SMALL_KERNELS], key=lambda kernel: kernel.duration_ns)
                facts = {
                    "small": f"{_named(small[0])} ({duration(small_ns)})",
                    "collective": collective or "a collective",
                    "large": duration(large_ns),
                }
                kernels = (name, small[0].name, largest.name)
                yield Hit(
                    min(end_ns - start_ns, large_ns), start_ns, largest.end_ns, kernels, facts
                )
                break


def _queue_after(context: Context, time_ns: int) -> list[Kernel]:
    """The kernels that stood in the compute stream's queue at a time, in order."""
    streams = context.schedule.compute_streams
    ahead = [k for k in context.kernels_from(time_ns, _KERNELS_AHEAD) if k.stream in streams]
    own = (kernel for kernel in ahead if kernel.stream == ahead[0].stream)
    return list(takewhile(lambda k: k.launch_ns is not None and k.launch_ns < time_ns, own))


def _separate_work_ns(
    context: Context,
    small: list[Kernel],
    behind: list[Kernel],
    stall_ns: int,
    collective: str | None,
) -> int:
    """How much of the work behind `small` looks like part of another chain of dependencies.

    Nearly every collective is followed by a small kernel and then a large one that needs it.
    Only a sign that the two are unrelated makes this a finding.
    """
    stream, first = small[0].stream, behind[0].correlation or 0
    own = context.waits_between(stream, small[-1].correlation or first, first)
    if own:  # The work behind has a wait of its own, which must have been satisfied already.
        is_separate = all(wait.ready_ns is not None and wait.ready_ns <= stall_ns for wait in own)
    else:  # A token exchange, no sign of preparing its result, and one kernel worth moving.
        is_separate = (
            collective in _EXCHANGES
            and not any(kernel.category == "layout" for kernel in small)
            and behind[0].duration_ns >= _SMALL_SHARE * (small[0].start_ns - stall_ns)
        )
    run = takewhile(lambda k: not context.waits_between(stream, first, k.correlation or 0), behind)
    return sum(kernel.duration_ns for kernel in run) if is_separate else 0


def _named(kernel: Kernel) -> str:
    return shorten(short_name(kernel.name), 50)
