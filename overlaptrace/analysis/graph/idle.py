"""Splits a device's idle time by what its host was doing. This runs in the workers."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.batch_graph import BatchGraph
from overlaptrace.analysis.graph.building.host import Phase
from overlaptrace.analysis.graph.building.lines import in_batch
from overlaptrace.analysis.graph.edges import CPU, GPU, NONE, Basis, Kind
from overlaptrace.analysis.overlap.breakdown import idle_times, is_working
from overlaptrace.analysis.overlap.host_ranges import HostStretches
from overlaptrace.analysis.overlap.timeline import DEVICE, Timelines
from overlaptrace.model.explanation import Activity, IdleActivity
from overlaptrace.model.spans import Spans
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import as_text, numbers_in

# Where stalls lie in each other, as a collection in a data loader, the earlier of these has it.
_STALLS = (
    Activity.GARBAGE_COLLECTION,
    Activity.ALLOCATION,
    Activity.CHECKPOINT,
    Activity.DATA_LOADING,
    Activity.HOST_COLLECTIVE,
)
_CAUSE = dict.fromkeys(("activity", "call", "call_range"), pl.Categorical)


def idle_by_activity(timelines: Timelines, host: HostStretches, graph: BatchGraph) -> pl.DataFrame:
    """The idle `time_ns` of each device's working steps. Each nanosecond is in one line.

    It is split by `step`, by `activity`, and by the innermost `range` that the host was in. After
    synchronising there is also the `call`, and the `call_range` that made it.
    """
    causes, cause_of, idle = _causes(timelines, host, graph)
    among, starts, ends = idle.clip(host.starts, host.ends)
    lines = host.lines[among].with_columns(
        cause=cause_of[idle.ends.searchsorted(starts, "right")], time_ns=ends - starts
    )
    times = idle_times(timelines, host, lines)
    times = times.filter(is_working(graph.figures)[times["at"].to_numpy()])
    steps = timelines.host_steps["timeline", "step"][times["at"]]
    return (
        timelines.devices[DEVICE][steps["timeline"]]
        .with_columns(steps["step"], *causes[times["cause"]])
        .with_columns(range=times["name"].cast(pl.Categorical), time_ns=times["time_ns"])
    )


def idle_table(idle: pl.DataFrame, rank_steps: int) -> list[IdleActivity]:
    """The means of `idle_by_activity`, the largest first."""
    totals = (
        idle.group_by("activity", "call", range=pl.coalesce("call_range", "range"))
        .agg(per_step_ns=(pl.sum("time_ns") / max(rank_steps, 1)).round().cast(pl.Int64))
        .filter(pl.col("per_step_ns") > 0)
        .sort(-pl.col("per_step_ns"), "activity", "range", "call")
    )
    return [IdleActivity(**row) for row in totals.iter_rows(named=True)]


def _causes(
    timelines: Timelines, host: HostStretches, graph: BatchGraph
) -> tuple[pl.DataFrame, Ints, Spans]:
    """The causes, which of them each idle stretch has, and those stretches, which may touch."""
    gaps = rest = timelines.stepped - timelines.busy
    stalls, parts = timelines.on_the_axis(graph.ranges.drop_nulls("activity")), []
    for cause, activity in enumerate(_STALLS):
        inside = Spans.of_rows(stalls.filter(activity=activity.value))
        own, rest = rest & inside, rest - inside
        parts.append((np.full(len(own), cause), own.starts, own.ends))
    others, of_gaps = _causes_of_gaps(timelines, host, graph, gaps)
    of_the_rest = len(_STALLS) + of_gaps[gaps.ends.searchsorted(rest.starts, "right")]
    parts.append((of_the_rest, rest.starts, rest.ends))
    cause_of, starts, ends = (np.concatenate(column) for column in zip(*parts, strict=True))
    causes = [*((activity.value, None, None) for activity in _STALLS), *others]
    order = starts.argsort(kind="stable")
    idle = Spans(starts[order], ends[order])
    return pl.DataFrame(causes, _CAUSE, orient="row"), cause_of[order], idle


def _causes_of_gaps(
    timelines: Timelines, host: HostStretches, graph: BatchGraph, gaps: Spans
) -> tuple[list[tuple[str | None, ...]], Ints]:
    """The causes of what is no known stall, and which of them each gap has."""
    found = _after_synchronising(timelines, host, graph, gaps)
    found = found.group_by("call", "call_range").agg("gap").sort("call", "call_range")
    causes = [(Activity.SYNCHRONIZATION.value, *call) for call in found.drop("gap").iter_rows()]
    causes += [(each.value, None, None) for each in (Activity.LAUNCH_OVERHEAD, Activity.HOST_WORK)]
    longest = np.where(timelines.devices["device"].is_null(), CPU.launch_ns, GPU.launch_ns)
    timeline = timelines.stepped.ends.searchsorted(gaps.starts, "right")
    of_gaps = found.height + (gaps.ends - gaps.starts > longest[timeline])
    for cause, own in enumerate(found["gap"].to_list()):
        of_gaps[own] = cause
    return causes, of_gaps


def _after_synchronising(
    timelines: Timelines, host: HostStretches, graph: BatchGraph, gaps: Spans
) -> pl.DataFrame:
    """Each `gap` that began while a `call` waited for the device, with that call's range."""
    waits, moments = graph.host_waits, graph.moments
    waits = waits.filter(pl.col("basis") <= Basis.LOOSE.value, kind=Kind.SYNC.value)
    waits = waits.filter(~graph.rows["inline"].gather(in_batch(graph.rows, *waits["owner", "row"])))
    returns = moments[np.unique(in_batch(moments, *waits["owner", "moment"]))]
    returns = returns.filter(pl.col("before") != NONE, phase=Phase.RETURN.value)
    began = moments["time_ns"].gather(in_batch(moments, *returns["owner", "before"]))
    blocked = timelines.on_the_axis(
        returns.select("owner", call=pl.coalesce("op", "name"), start_ns=began, end_ns="time_ns")
    )
    starts, ends = numbers_in(blocked, "start_ns", "end_ns")
    gap = gaps.ends.searchsorted(ends, "right")
    gap_starts = np.append(gaps.starts, np.iinfo(np.int64).max)[gap]
    drained = (starts < gap_starts) & (gap_starts <= ends)
    ranges = pl.Series(host.names).gather(host.codes_at(starts))
    found = blocked.select("call", call_range=ranges, gap=gap).filter(drained)
    return as_text(found.unique("gap", keep="first"))
