"""Splits a device's idle time by what its host was doing. This runs in the rank's worker."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.host import Phase
from overlaptrace.analysis.graph.building.rank_graph import RankGraph
from overlaptrace.analysis.graph.edges import CPU, GPU, NONE, Basis, Kind
from overlaptrace.analysis.overlap.breakdown import idle_times
from overlaptrace.analysis.overlap.host_ranges import HostRanges, host_ranges
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.explanation import Activity, IdleActivity
from overlaptrace.model.results import RankFigures
from overlaptrace.model.spans import Spans
from overlaptrace.support.lookup import as_text

# Where stalls lie in each other, as a collection in a data loader, the earlier of these has it.
_STALLS = (
    Activity.GARBAGE_COLLECTION,
    Activity.ALLOCATION,
    Activity.CHECKPOINT,
    Activity.DATA_LOADING,
    Activity.HOST_COLLECTIVE,
)


class IdleTime(NamedTuple):
    step: int
    activity: str
    range: str
    """The innermost that the host was in."""
    call: str | None
    """After synchronising: the call, and the range that made it."""
    call_range: str | None
    time_ns: int


def idle_by_activity(timeline: Timeline, figures: RankFigures, graph: RankGraph) -> list[IdleTime]:
    """The idle time of the working steps. Each nanosecond has one entry."""
    found, ranges, steps = [], host_ranges(timeline), working(figures)
    numbers = [each.step for each in figures.steps[steps]]
    for activity, call, call_range, within in _stretches(timeline, ranges, graph):
        if len(within):
            table = idle_times(timeline, ranges, within)
            times = table.times_ns[:, steps]
            found += [
                IdleTime(numbers[at], activity.value, table.keys[key], call, call_range, int(time))
                for key, at, time in zip(*np.nonzero(times), times[times != 0], strict=True)
            ]
    return found


def idle_frame(devices: Mapping[tuple[int, int, int | None], list[IdleTime]]) -> pl.DataFrame:
    """The entries of all devices, each with its `launch`, `rank` and `device`."""
    schema = dict.fromkeys(("launch", "rank", "device", *IdleTime._fields), pl.Int64)
    text = dict.fromkeys(("activity", "range", "call", "call_range"), pl.String)
    rows = [(*key, *each) for key, own in devices.items() for each in own]
    return pl.DataFrame(rows, {**schema, **text}, orient="row")


def idle_table(idle: pl.DataFrame, rank_steps: int) -> list[IdleActivity]:
    """The means of an `idle_frame`, the largest first."""
    totals = (
        idle.group_by("activity", "call", range=pl.coalesce("call_range", "range"))
        .agg(per_step_ns=(pl.sum("time_ns") / max(rank_steps, 1)).round().cast(pl.Int64))
        .filter(pl.col("per_step_ns") > 0)
        .sort(-pl.col("per_step_ns"), "activity", "range", "call")
    )
    return [IdleActivity(**row) for row in totals.iter_rows(named=True)]


def _stretches(
    timeline: Timeline, labels: HostRanges, graph: RankGraph
) -> Iterator[tuple[Activity, str | None, str | None, Spans]]:
    """Sets of time that do not overlap."""
    windows = timeline.windows
    whole = Spans(windows.starts.min(keepdims=True), windows.ends.max(keepdims=True))
    gaps = rest = whole - timeline.busy
    if not len(gaps):
        return
    stalls = graph.ranges.drop_nulls("activity").partition_by("activity", as_dict=True)
    for activity in _STALLS:
        if (activity.value,) in stalls:
            inside = Spans.of_rows(stalls[(activity.value,)])
            yield activity, None, None, rest & inside
            rest -= inside
    for (call, name), own in _after_synchronising(labels, graph, gaps).items():
        yield Activity.SYNCHRONIZATION, call, name, rest & own
        rest -= own
    is_short = gaps.ends - gaps.starts <= (CPU if timeline.device is None else GPU).launch_ns
    short = Spans(gaps.starts[is_short], gaps.ends[is_short])
    yield Activity.LAUNCH_OVERHEAD, None, None, rest & short
    yield Activity.HOST_WORK, None, None, rest - short


def _after_synchronising(
    labels: HostRanges, graph: RankGraph, gaps: Spans
) -> dict[tuple[str, str], Spans]:
    """The gaps that began while a call waited for the device, by that call and its range."""
    waits = graph.host_waits.filter(pl.col("basis") <= Basis.LOOSE.value, kind=Kind.SYNC.value)
    waits = waits.filter(~graph.rows["inline"].gather(waits["row"]))
    returns = graph.moments[waits["moment"].unique().sort()]
    returns = as_text(returns.filter(pl.col("before") != NONE, phase=Phase.RETURN.value))
    if returns.is_empty():
        return {}
    starts, ends = (
        graph.moments["time_ns"].to_numpy()[returns["before"]],
        returns["time_ns"].to_numpy(),
    )
    gap = np.minimum(np.searchsorted(gaps.ends, ends, side="right"), len(gaps) - 1)
    drained = (starts < gaps.starts[gap]) & (gaps.starts[gap] <= ends) & (ends < gaps.ends[gap])
    found = returns.select(call=pl.coalesce("op", "name"), gap=gap).filter(drained)
    found = found.with_columns(range=pl.Series(labels.at(starts[drained]), dtype=pl.String))
    by_key = found.unique("gap", keep="first").sort("gap").group_by("call", "range").agg("gap")
    return {
        (call, name): Spans(gaps.starts[own], gaps.ends[own])
        for call, name, own in by_key.sort("call", "range").iter_rows()
    }
