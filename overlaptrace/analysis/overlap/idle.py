"""Splits a device's idle time by what its host was doing."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.overlap.breakdown import idle_times
from overlaptrace.analysis.overlap.host_ranges import HostRanges, host_ranges
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.explanation import Activity
from overlaptrace.model.results import RankFigures
from overlaptrace.model.spans import Spans

# Saving a model, and not the recomputation of activations that has the same name.
RANGE_PATTERNS = {
    Activity.GARBAGE_COLLECTION: r"(?i)^python:gc|garbage|^gc([._ ]collect)?$",
    Activity.CHECKPOINT: (
        r"(?i)save.?(check|ckpt|model|state)|(checkpoint|ckpt|dcp|torch).?sav|^checkpoint$"
    ),
    Activity.DATA_LOADING: r"(?i)data.?load|(load|next|get|fetch).?(data|batch)|batch.?generator",
}
# Launching one kernel takes tens of microseconds. A longer gap holds other work.
_LONGEST_LAUNCH_NS = 200_000


class IdleKey(NamedTuple):
    activity: Activity
    range: str
    call: str | None = None


def idle_by_activity(
    timeline: Timeline, figures: RankFigures, calls: pl.DataFrame
) -> Counter[IdleKey]:
    """The idle time of the working steps, summed. Each nanosecond has one key."""
    totals, ranges = Counter[IdleKey](), host_ranges(timeline)
    for key, within in _stretches(timeline, ranges, calls):
        if len(within):
            table = idle_times(timeline, ranges, within)
            times = table.times_ns[:, working(figures)].sum(axis=1).tolist()
            for name, time in zip(table.keys, times, strict=True):
                totals[key._replace(range=key.range or name)] += time
    return +totals


def _stretches(
    timeline: Timeline, labels: HostRanges, calls: pl.DataFrame
) -> Iterator[tuple[IdleKey, Spans]]:
    """Sets of time that do not overlap. A key with no range takes the one that the host was in."""
    windows = timeline.windows
    whole = Spans(windows.starts.min(keepdims=True), windows.ends.max(keepdims=True))
    gaps = rest = whole - timeline.busy
    if not len(gaps):
        return
    ranges = timeline.ranges.filter(~pl.col("library"))
    for activity, pattern in RANGE_PATTERNS.items():
        inside = Spans.of_rows(ranges.filter(pl.col("name").str.contains(pattern)))
        if len(inside):
            yield IdleKey(activity, ""), rest & inside
            rest -= inside
    for (call, name), own in _after_synchronising(labels, calls, gaps).items():
        yield IdleKey(Activity.SYNCHRONIZATION, name, call), rest & own
        rest -= own
    longest = cpu_noise.LONGEST_LAUNCH_NS if timeline.device is None else _LONGEST_LAUNCH_NS
    is_short = gaps.ends - gaps.starts <= longest
    short = Spans(gaps.starts[is_short], gaps.ends[is_short])
    yield IdleKey(Activity.LAUNCH_OVERHEAD, ""), rest & short
    yield IdleKey(Activity.HOST_WORK, ""), rest - short


def _after_synchronising(
    labels: HostRanges, calls: pl.DataFrame, gaps: Spans
) -> dict[tuple[str, str], Spans]:
    """The gaps that began while the host waited for the device, by that call and its range."""
    is_copy = pl.col("name").str.contains("Memcpy") & (pl.col("kind") == "launch")
    waits = calls.filter(pl.col("kind").str.ends_with("_sync") | is_copy)
    if waits.is_empty():
        return {}
    starts, ends = waits["start_ns"].to_numpy(), waits["end_ns"].to_numpy()
    gap = np.minimum(np.searchsorted(gaps.ends, ends, side="right"), len(gaps) - 1)
    drained = (starts < gaps.starts[gap]) & (gaps.starts[gap] <= ends) & (ends < gaps.ends[gap])
    found = waits.select(call=pl.coalesce("op", "name"), gap=gap).filter(drained)
    found = found.with_columns(range=pl.Series(labels.at(starts[drained]), dtype=pl.String))
    by_key = found.unique("gap", keep="first").sort("gap").group_by("call", "range").agg("gap")
    return {
        (call, name): Spans(gaps.starts[own], gaps.ends[own])
        for call, name, own in by_key.sort("call", "range").iter_rows()
    }
