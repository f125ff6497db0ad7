"""Why a straggler is late: what it spends more time on than its peers do."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from overlaptrace.analysis.findings.context import Context, DeviceTimes
from overlaptrace.analysis.findings.host.host_stalls import CODES
from overlaptrace.model.explanation import Activity
from overlaptrace.model.results import BETWEEN_STEPS, NO_RANGE
from overlaptrace.support.text import duration, percent, shorten

_K = TypeVar("_K")

# A difference explains the waiting if it is at least this share of it.
_EXPLAINS = 0.25
_MOST_PEERS = 64


class Reason(NamedTuple):
    text: str
    remedy_code: str | None = None


def reason_for(context: Context, ranks: Sequence[int], waiting_ns: float) -> Reason:
    """`waiting_ns` is what the ranks cost the others, in one step of one rank."""
    pipeline = context.pipeline
    stage = pipeline.stages if pipeline else dict.fromkeys((key[1] for key in context.times), 0)
    stages = {stage.get(rank) for rank in ranks}
    own = [each for (_, rank, _), each in context.times.items() if rank in ranks]
    peers = [
        each
        for (_, rank, _), each in context.times.items()
        if rank not in ranks and stage.get(rank) in stages
    ][:_MOST_PEERS]
    if not peers:
        return Reason("No other rank does the same work, so the trace does not show why.")
    kernels = _compared(own, peers, lambda each: each.kernels)
    idle = _compared(own, peers, _idle_by_range)
    in_kernels, on_host = (sum(a - b for a, b in each.values()) for each in (kernels, idle))
    its = "Its" if len(ranks) == 1 else "Their"
    if max(in_kernels, on_host) < _EXPLAINS * waiting_ns:
        return Reason(
            f"{its} kernels and host take no longer than the others', so the delay arose outside "
            "the recorded steps, as when profilers start at different times."
        )
    if on_host >= in_kernels:
        (activity, name), (time, usual) = max(
            idle.items(), key=lambda each: each[1][0] - each[1][1]
        )
        where = {NO_RANGE: "in no named range", BETWEEN_STEPS: "between steps"}.get(
            name, f"in {shorten(name, 70)}"
        )
        return Reason(
            f"{its} device idles for {duration(time)} a step while the host is {where}, against "
            f"{duration(usual)} on other ranks.",
            CODES.get(activity) if activity else None,
        )
    name, (time, usual) = max(kernels.items(), key=lambda each: each[1][0] - each[1][1])
    total, usual_total = (sum(pair[side] for pair in kernels.values()) for side in (0, 1))
    rest, usual_rest = total - time, usual_total - usual
    if usual and usual_rest and rest / usual_rest - 1 > (time / usual - 1) / 2:
        slower = percent(100 * (total / usual_total - 1), decimals=0)
        device = "a slower core" if context.graph.on_cpu else "a throttled GPU"
        return Reason(
            f"All {its.lower()} kernels are slower, by {slower} or {duration(in_kernels)} a step, "
            f"as on {device} or with a larger batch."
        )
    return Reason(
        f"{its} {shorten(name, 60)} takes {duration(time)} a step, against {duration(usual)} on "
        "other ranks."
    )


def _idle_by_range(times: DeviceTimes) -> Counter[tuple[Activity | None, str]]:
    totals = Counter[tuple[Activity | None, str]]()
    totals.update({(None, name): time for name, time in times.idle_by_range.items()})
    for key, time in times.idle.items():
        if key.activity in CODES:
            totals[key.activity, key.range] += time
            totals[None, key.range] -= time
    return +totals


def _compared(
    own: Sequence[DeviceTimes],
    peers: Sequence[DeviceTimes],
    table: Callable[[DeviceTimes], Mapping[_K, int]],
) -> dict[_K, tuple[float, float]]:
    """For each key, the stragglers' mean time a step, and their peers' median."""
    ours, theirs = ([(table(each), each.steps) for each in side] for side in (own, peers))
    keys = dict.fromkeys(key for times, _ in (*ours, *theirs) for key in times)
    return {
        key: (
            fmean(times.get(key, 0) / steps for times, steps in ours),
            median(times.get(key, 0) / steps for times, steps in theirs),
        )
        for key in keys
    }
