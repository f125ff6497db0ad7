"""Reduces one rank's trace to its part of the graph. This runs in the rank's worker."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.host import Host, Phase, host_of
from overlaptrace.analysis.graph.building.host_waits import (
    host_waits,
    queue_waits,
    unexplained_blocking,
)
from overlaptrace.analysis.graph.building.inferred_waits import Inference
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, Rows, rows_of
from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind, Mask
from overlaptrace.analysis.overlap.cost import kernel_samples
from overlaptrace.analysis.ranks.calls import RankCalls, rank_calls
from overlaptrace.model.spans import Ints, Spans
from overlaptrace.model.trace import DURATION, Trace

# Operators and other library ranges are kept only where they are long enough to name a host gap.
_LONG_RANGE_NS = 500_000
_STREAM, _LAUNCH, _WAIT, _SMS = range(4)


@dataclass(frozen=True, eq=False)
class RankGraph:
    """Its nodes are the rows' starts, the rows' ends, the host's moments and the bounds of steps,
    numbered in that order. `NONE` is the origin, and an edge from it is as long as a timestamp."""

    calls: RankCalls
    rows: pl.DataFrame
    moments: pl.DataFrame
    steps: pl.DataFrame
    """The steps that hold work, with `first` and `last`: the nodes that bound each."""
    ranges: pl.DataFrame
    stream_edges: Edges
    """One into each row. So are `launch_edges`, and `host_edges` has one into each moment."""
    launch_edges: Edges
    host_edges: Edges
    other_edges: Edges
    host_waits: pl.DataFrame
    bounds_ns: Ints
    """The recorded time of each node that bounds a step."""
    unexplained_ns: int
    """Time within steps in which a ready row or a synchronising call waited for no known cause."""
    waits_recorded: bool
    kernel_samples: pl.DataFrame


def rank_graph(trace: Trace, calls: RankCalls | None = None) -> RankGraph:
    """`trace` is one rank's, with its host tables. `calls` is its `rank_calls`, if already made."""
    rows, steps = rows_of(trace), trace.steps.sort("start_ns", "step")
    host, recorded = host_of(rows, steps), RecordedWaits(rows, trace.waits)
    count = len(rows)
    stream, launch, waits, stalls = _start_edges(rows, host, recorded)
    awaited = host_waits(rows, host, recorded)
    blocked = unexplained_blocking(rows, host, awaited)
    freed, held_launches, held_ns = queue_waits(rows, host)
    gaps = host.times - np.where(host.before == NONE, 0, host.times[host.before])
    gaps[held_launches] = np.maximum(gaps[held_launches] - held_ns, 0)
    step_table, step_edges, bounds = _steps(rows, host, steps)
    in_steps = Spans.union_of(step_table["start_ns"].to_numpy(), step_table["end_ns"].to_numpy())
    ranges = trace.ranges.filter(~pl.col("library") | (DURATION >= _LONG_RANGE_NS)).join(
        steps.filter("marked"), on=["start_ns", "end_ns"], how="anti", maintain_order="left"
    )
    return RankGraph(
        calls=calls or rank_calls(trace),
        rows=rows.frame.drop("thread", "block", "part_of", "group", "group_size").with_columns(
            pl.col(pl.String).cast(pl.Categorical), pl.col("lane", "call").cast(pl.Int32)
        ),
        moments=host.moments.select(
            "time_ns",
            "phase",
            pl.col("name", "op").cast(pl.Categorical),
            step=_step_of(steps, host.times),
            is_sync=pl.col("sync").is_not_null(),
        ),
        steps=step_table,
        ranges=ranges.select("start_ns", "end_ns", "library", pl.col("name").cast(pl.Categorical)),
        stream_edges=stream,
        launch_edges=launch,
        host_edges=Edges.of(
            np.where(host.before == NONE, Kind.ORIGIN, Kind.HOST),
            np.where(host.before == NONE, NONE, 2 * count + host.before),
            2 * count + np.arange(len(gaps)),
            gaps,
        ),
        other_edges=Edges.concat(
            [waits, step_edges, Edges.of(Kind.QUEUE, count + freed, 2 * count + held_launches)]
        ),
        host_waits=awaited,
        bounds_ns=bounds,
        kernel_samples=kernel_samples(trace, rows.frame),
        unexplained_ns=in_steps.length - (in_steps - stalls - blocked).length,
        waits_recorded=recorded.exist and not recorded.unsourced.any(),
    )


def _start_edges(
    rows: Rows, host: Host, recorded: RecordedWaits
) -> tuple[Edges, Edges, Edges, Spans]:
    """The stream, launch and wait edges into rows' starts, and the stalls that they leave."""
    count, at = len(rows), np.arange(len(rows))
    never = BEFORE_THE_CAPTURE
    has_previous, has_launch = rows.previous != NONE, host.launch_of != NONE
    # Work that was queued before the capture has no cause in the trace, so it keeps its time.
    pinned = ~has_launch & (~has_previous | (rows.issued == never))
    free = np.where(has_previous, rows.end[rows.previous], never)
    launched = np.append(host.times, never)[host.launch_of]
    # If the very first row started long after its launch, such work held it without being recorded.
    if count and not rows.on_cpu:
        earliest = rows.start.argmin()
        pinned[earliest] |= rows.start[earliest] - launched[earliest] > rows.tolerances.stall_ns
    has_launch &= ~pinned
    launched = np.where(pinned, rows.start, launched)

    def latest_end(sources: Ints, targets: Ints) -> Ints:
        ends = np.full(count, never)
        np.maximum.at(ends, targets, rows.end[sources])
        return ends

    found = [(*recorded.pairs(), Basis.RECORDED)]
    ready = np.maximum.reduce([free, launched, latest_end(*found[0][:2])])
    inference = Inference(rows, recorded, ready)
    found += inference.waits()
    sources, targets = (np.concatenate([each[side] for each in found]) for side in (0, 1))
    basis = np.repeat([each[2] for each in found], [len(each[0]) for each in found])
    _, first = np.unique(sources * count + targets, return_index=True)
    sources, targets, basis = sources[first], targets[first], basis[first]
    shown = basis <= Basis.LOOSE
    kernels, held = inference.held_off_the_device()
    causes = np.stack(
        [free, launched, latest_end(sources[shown], targets[shown]), latest_end(kernels, held)]
    )
    gaps, stalls = _latencies(rows, causes, rows.queued & ~pinned)
    stream = Edges.of(
        np.where(has_previous, Kind.STREAM, Kind.ORDER),
        np.where(has_previous, count + rows.previous, NONE),
        at,
        gaps[_STREAM],
    )
    launch = Edges.of(
        np.select([pinned, has_launch], [Kind.ORIGIN, Kind.LAUNCH], Kind.ORDER),
        np.where(has_launch, 2 * count + host.launch_of, NONE),
        at,
        np.where(pinned, rows.start, gaps[_LAUNCH] * rows.queued),
    )
    waits = [
        Edges.of(Kind.WAIT, count + sources, targets, gaps[_WAIT, targets], basis),
        Edges.of(Kind.SMS, count + kernels, held, gaps[_SMS, held], Basis.LOOSE),
    ]
    return stream, launch, Edges.concat(waits), stalls


def _latencies(rows: Rows, causes: Ints, counted: Mask) -> tuple[Ints, Spans]:
    """A constant for each cause of a start: its mean delay over the rows that it decided.

    `causes` has a line for each, with the time from which it allowed each row to start. The result
    has the same shape. Communication kernels take longer to start, and have constants of their own.
    """
    at, limit = np.arange(len(rows)), rows.tolerances.stall_ns
    gaps = np.zeros_like(causes)
    delays = np.zeros(len(rows), np.int64)
    # Which cause came last depends on the constants, so they are worked out twice.
    for average in (np.median, np.mean):
        last = (causes + gaps).argmax(axis=0)
        delays = rows.start - causes[last, at]
        for cause in range(len(causes)):
            decided = counted & (last == cause) & (delays <= limit)
            for kind in (rows.is_comm, ~rows.is_comm):
                own = delays[decided & kind] if (decided & kind).any() else delays[decided]
                gaps[cause, kind] = round(float(average(own))) if len(own) else 0
        gaps[:_SMS] = np.maximum(gaps[:_SMS], 0)
    stalled = counted & (delays > limit)
    return gaps, Spans.union_of((rows.start - delays)[stalled], rows.start[stalled])


def _step_of(steps: pl.DataFrame, times: Ints) -> pl.Series:
    """Time between two steps counts for the later one."""
    at = np.minimum(np.searchsorted(steps["end_ns"].to_numpy(), times), steps.height - 1)
    return steps["step"].gather(at)


def _steps(rows: Rows, host: Host, steps: pl.DataFrame) -> tuple[pl.DataFrame, Edges, Ints]:
    """A step ends when its range and its work have, and it begins where the one before it ended.

    Each step has two nodes. The first is used only by the first step of a capture.
    """
    count, numbers = len(rows), steps["step"].to_numpy()
    base, at = 2 * count + len(host.before), np.arange(steps.height)
    begins, ends = base + 2 * at, base + 2 * at + 1
    opens = np.diff(steps["capture"].fill_null(0).to_numpy(), prepend=NONE) != 0
    marks = {phase: host.find(phase, "step_at") for phase in (Phase.STEP_START, Phase.STEP_END)}
    links = [(2 * count + marks[Phase.STEP_START][0], begins[marks[Phase.STEP_START][1]])]
    links.append((2 * count + marks[Phase.STEP_END][0], ends[marks[Phase.STEP_END][1]]))
    links += [(ends[:-1], begins[1:]), (np.where(opens, begins, begins - 1), ends)]

    order = np.argsort(numbers, kind="stable")
    step_at = order[np.minimum(np.searchsorted(numbers[order], rows.step), len(order) - 1)]
    step_at = np.where(rows.step == NONE, NONE, step_at)
    earlier = (rows.step == NONE) & (rows.issued < steps["start_ns"][0])
    is_last = np.diff(rows.lane * (steps.height + 2) + step_at - earlier, append=-3) != 0
    is_last |= ~rows.queued & ~rows.where(pl.col("inline"))
    lasts, backlog = (np.flatnonzero(is_last & own) for own in (step_at != NONE, earlier))
    links += [(count + lasts, ends[step_at[lasts]]), (count + backlog, begins[0 * backlog])]
    if not len(marks[Phase.STEP_START][0]) and (stepped := np.flatnonzero(step_at != NONE)).size:
        links.append((stepped[[rows.start[stepped].argmin()]], begins[:1]))
    edges = Edges.concat([Edges.of(Kind.ORDER, *link) for link in links])

    known = np.concatenate([rows.start, rows.end, host.times])
    bounds, outer = np.full(2 * steps.height, BEFORE_THE_CAPTURE), edges[edges.source < base]
    np.maximum.at(bounds, outer.target - base, known[outer.source])
    bounds[2::2][~opens[1:]] = BEFORE_THE_CAPTURE
    bounds = np.maximum.accumulate(np.maximum(bounds, steps["start_ns"][0] * (not count)))
    first = np.where(opens, begins, begins - 1)
    table = steps.select("step").with_columns(
        first=first, last=ends, start_ns=bounds[first - base], end_ns=bounds[ends - base]
    )
    has_work = np.isin(at, step_at[rows.where(pl.col("kind") != "copy")])
    return table.filter(has_work), edges, bounds
