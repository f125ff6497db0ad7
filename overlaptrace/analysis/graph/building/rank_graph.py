"""Reduces one rank's trace to its program. This runs in the rank's worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from overlaptrace.analysis.costs.slowdown import is_sized_by_grid
from overlaptrace.analysis.graph.building.host import Host, Phase, event_counts, host_of
from overlaptrace.analysis.graph.building.host_waits import host_waits, queue_waits
from overlaptrace.analysis.graph.building.inferred_waits import Inference
from overlaptrace.analysis.graph.building.ranges import ranges_of
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, Rows, rows_of
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind, Mask
from overlaptrace.analysis.graph.program import DELAYS
from overlaptrace.analysis.overlap.figures import timeline_figures
from overlaptrace.analysis.overlap.timeline import Timeline, held_first_row, timelines
from overlaptrace.analysis.ranks.calls import RankCalls, collective_calls, rank_calls
from overlaptrace.model.results import RankFigures
from overlaptrace.model.spans import Ints, Spans
from overlaptrace.model.trace import Trace
from overlaptrace.support.lookup import or_null

_USUAL_STREAM_GAP_NS = 1_000
_SMS = DELAYS.index("after_sms_ns")
_ACCUMULATES = "autograd::AccumulateGrad"


@dataclass(frozen=True, eq=False)
class RankGraph:
    """The frames of `Program`, which here refer to the rank's own lines and use its own clock."""

    calls: RankCalls
    figures: list[RankFigures]
    rows: pl.DataFrame
    waits: pl.DataFrame
    moments: pl.DataFrame
    host_waits: pl.DataFrame
    steps: pl.DataFrame
    ranges: pl.DataFrame
    bounds: Ints
    """When each step began and ended."""
    first_row: int
    waits_recorded: bool


def rank_graph(trace: Trace, devices: Sequence[Timeline] = ()) -> RankGraph:
    """`trace` is one rank's, with its host tables. `devices` are its `timelines`, if at hand."""
    devices = devices or list(timelines(trace))
    rows, steps = rows_of(trace), trace.steps.sort("start_ns", "step")
    host, recorded = host_of(rows, steps), RecordedWaits(rows, trace.waits)
    starts, waits, stalls = _starts(rows, host, recorded)
    awaited, blocked = host_waits(rows, host, recorded)
    queued, held_ns = queue_waits(rows, host)
    of_rows, of_moments, first_row = _bounds_of(rows, host, steps)
    bounds = np.full(2 * steps.height + 1, BEFORE_THE_CAPTURE)
    np.maximum.at(bounds, np.append(of_rows, of_moments), np.append(rows.end, host.times))
    if first_row != NONE or not (of_moments == 0).any():
        bounds[0] = max(
            bounds[0], steps["start_ns"][0] if first_row == NONE else rows.start[first_row]
        )
    bounds = np.maximum.accumulate(bounds[:-1])
    working = of_rows[rows.where(pl.col("kind") != "copy") & (of_rows > 0)] // 2
    members = zip(trace.groups["name"], trace.groups["ranks"].to_list(), strict=True)
    strides = {name: own[1] - own[0] for name, own in members if name and len(own or ()) > 1}
    graph = RankGraph(
        calls=rank_calls(trace, [collective_calls(each.whole) for each in devices]),
        figures=list(map(timeline_figures, devices)),
        rows=rows.frame.with_columns(
            pl.col(pl.String).cast(pl.Categorical),
            pl.col("lane", "call", "block").cast(pl.Int32),
            **starts,
            bound=or_null(of_rows),
            fixed=of_rows == 0,
            stride=pl.col("group").replace_strict(strides, default=None, return_dtype=pl.Int32),
            sized=is_sized_by_grid(devices[0].sm_count) & (not rows.on_cpu),
            accumulates=rows.enqueued_in(trace.ranges, _ACCUMULATES),
        ).drop("thread", "part_of", "group", "group_size"),
        waits=waits,
        moments=host.moments.select(
            "time_ns",
            "phase",
            pl.col("name", "op").cast(pl.Categorical),
            step=_step_of(steps, host.times),
            is_sync=pl.col("sync").is_not_null(),
            before=host.before.astype(np.int32),
            held_ns=held_ns,
            events=event_counts(rows, host),
            bound=or_null(of_moments),
            fixed=(host.times <= steps["start_ns"][0]) | (host.before == NONE),
        ),
        host_waits=pl.concat([awaited, queued]),
        steps=_steps(steps, bounds, working, stalls, blocked),
        ranges=ranges_of(trace, rows).with_columns(pl.col(pl.String).cast(pl.Categorical)),
        bounds=bounds,
        first_row=first_row,
        waits_recorded=recorded.exist and not recorded.unsourced.any(),
    )
    return graph if devices[0].whole is devices[0] else _within(graph, devices[0].steps["step"])


def _within(graph: RankGraph, steps: pl.Series) -> RankGraph:
    """All is still replayed, but what lies in other steps than these then lies in none."""
    counts = pl.col("step").is_in(steps.implode())
    step = pl.when(counts).then("step")
    return replace(
        graph,
        rows=graph.rows.with_columns(step),
        moments=graph.moments.with_columns(step),
        steps=graph.steps.filter(counts),
    )


def _starts(
    rows: Rows, host: Host, recorded: RecordedWaits
) -> tuple[dict[str, pl.Series], pl.DataFrame, Spans]:
    """The columns and the waits that say when each row can start, and the stalls they leave."""
    count, never = len(rows), BEFORE_THE_CAPTURE
    has_previous, has_enqueue = rows.previous != NONE, host.enqueue_of != NONE
    # Work that was queued before the capture has no cause in the trace, so it keeps its time.
    pinned = ~has_enqueue & (~has_previous | (rows.issued == never))
    free = np.where(has_previous, rows.end[rows.previous], never)
    enqueued = np.append(host.times, never)[host.enqueue_of]
    # If the very first row started long after its launch, such work held it without being recorded.
    if count and not rows.on_cpu:
        earliest = rows.start.argmin()
        pinned[earliest] |= rows.start[earliest] - enqueued[earliest] > rows.tolerances.stall_ns
    enqueued = np.where(pinned, rows.start, enqueued)

    def latest_end(sources: Ints, targets: Ints) -> Ints:
        ends = np.full(count, never)
        np.maximum.at(ends, targets, rows.end[sources])
        return ends

    found = [(*recorded.pairs(), Basis.RECORDED)]
    communicators, ahead = rows.communicators()
    in_turn = np.where(ahead == NONE, never, rows.end[ahead])
    ready = np.maximum.reduce([free, enqueued, in_turn, latest_end(*found[0][:2])])
    inference = Inference(rows, recorded, ready)
    found += inference.waits()
    sources, targets = (np.concatenate([each[side] for each in found]) for side in (0, 1))
    basis = np.repeat([each[2] for each in found], [len(each[0]) for each in found])
    _, first = np.unique(sources * count + targets, return_index=True)
    # A call that queued behind its communicator needs no other reason to have waited for it.
    first = first[(basis[first] != Basis.POOLED) | (sources[first] != ahead[targets[first]])]
    sources, targets, basis = sources[first], targets[first], basis[first]
    shown = basis <= Basis.LOOSE
    kernels, held = inference.held_off_the_device()
    waited = np.maximum(latest_end(sources[shown], targets[shown]), in_turn)
    causes = np.stack([free, enqueued, waited, latest_end(kernels, held)])
    delays, stalls = _latencies(rows, causes, rows.queued & ~pinned)
    columns = {
        "order": pl.Series(rows.order.astype(np.int32)),
        "moment": or_null(np.where(pinned, NONE, host.enqueue_of)),
        "pinned_ns": pl.Series(rows.start).scatter(np.flatnonzero(~pinned), None),
        "communicator": or_null(communicators),
    }
    delays = (delays * rows.queued).astype(np.int32)
    waits = {
        "source": np.append(sources, kernels).astype(np.int32),
        "row": np.append(targets, held).astype(np.int32),
        "kind": np.repeat(np.array([Kind.WAIT, Kind.SMS], np.uint8), [len(sources), len(held)]),
        "basis": np.append(basis, np.full(len(held), Basis.LOOSE)).astype(np.uint8),
    }
    columns |= dict(zip(DELAYS, map(pl.Series, delays), strict=True))
    return columns, pl.DataFrame(waits), stalls


def _latencies(rows: Rows, causes: Ints, counted: Mask) -> tuple[Ints, Spans]:
    """A constant for each cause of a start: its mean delay over the rows that it decided.

    `causes` has a line for each, with the time from which it allowed each row to start. The result
    has the same shape. Communication kernels take longer to start, and have constants of their own.
    """
    at, limit = np.arange(len(rows)), rows.tolerances.stall_ns
    gaps = np.zeros_like(causes)
    delays = np.zeros(len(rows), np.int64)
    # Behind a slow host no kernel may ever queue, and after a change they will.
    unseen = [_USUAL_STREAM_GAP_NS * (not rows.on_cpu), 0, 0, 0]
    # Which cause came last depends on the constants, so they are worked out twice.
    for average in (np.median, np.mean):
        last = (causes + gaps).argmax(axis=0)
        delays = rows.start - causes[last, at]
        for cause in range(len(causes)):
            decided = counted & (last == cause) & (delays <= limit)
            for kind in (rows.is_comm, ~rows.is_comm):
                own = delays[decided & kind] if (decided & kind).any() else delays[decided]
                gaps[cause, kind] = round(float(average(own))) if len(own) else unseen[cause]
        gaps[:_SMS] = np.maximum(gaps[:_SMS], 0)
    stalled = counted & (delays > limit)
    return gaps, Spans.union_of((rows.start - delays)[stalled], rows.start[stalled])


def _step_of(steps: pl.DataFrame, times: Ints) -> pl.Series:
    """Time between two steps counts for the later one."""
    at = np.minimum(np.searchsorted(steps["end_ns"].to_numpy(), times), steps.height - 1)
    return steps["step"].gather(at)


def _bounds_of(rows: Rows, host: Host, steps: pl.DataFrame) -> tuple[Ints, Ints, int]:
    """The bound that waits for each row and each moment. Step s lies between 2s and 2s + 1.

    With no mark, or behind unrecorded work, the first step begins with a row, also returned.
    """
    numbers = steps["step"].to_numpy()
    order = np.argsort(numbers, kind="stable")
    step_at = order[np.minimum(np.searchsorted(numbers[order], rows.step), len(order) - 1)]
    outside = np.where(rows.issued < steps["start_ns"][0], 0, NONE)
    of_moments = np.full(len(host.before), NONE)
    for side, phase in enumerate((Phase.STEP_START, Phase.STEP_END)):
        at, marked = host.find(phase, "step_at")
        of_moments[at] = 2 * marked + side
    stepped = np.flatnonzero((rows.step != NONE) & (of_moments == NONE).all())
    first_row = int(stepped[rows.start[stepped].argmin()]) if len(stepped) else NONE
    if (held := held_first_row(rows.frame, steps)) is not None:
        first_row = held
    return np.where(rows.step == NONE, outside, 2 * step_at + 1), of_moments, first_row


def _steps(steps: pl.DataFrame, bounds: Ints, working: Ints, *stalls: Spans) -> pl.DataFrame:
    """The steps from the first that holds work to the last. Each begins where the one before it
    ended or, as in `analyze`, borrows the median gap."""
    begins, captures = 2 * np.arange(steps.height), steps["capture"].fill_null(0).to_numpy()
    follows = np.append(False, (np.diff(steps["step"].to_numpy()) == 1) & (np.diff(captures) == 0))
    known = begins[follows]
    by_gap = np.append(known[np.argsort(bounds[known] - bounds[known - 1])], NONE)
    first = begins - follows
    starts, ends = bounds[first], bounds[begins + 1]
    unexplained = Spans.union_of(*np.hstack([(each.starts, each.ends) for each in stalls]))
    table = steps.select(
        "step",
        first=first,
        last=begins + 1,
        lender=np.where(follows, NONE, by_gap[(len(known) - 1) // 2]),
        start_ns=starts,
        end_ns=ends,
        unexplained_ns=unexplained.covered(starts, ends),
    )
    return table[int(working.min()) : int(working.max()) + 1] if len(working) else table.clear()
