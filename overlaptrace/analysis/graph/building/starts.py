"""When each row of a rank can start: its waits, and the usual delay after each cause."""

from collections.abc import Callable

import numpy as np

from overlaptrace.analysis.graph.building.host import Host
from overlaptrace.analysis.graph.building.inferred_waits import Inference
from overlaptrace.analysis.graph.building.lines import Columns
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, Rows, joined
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind, Mask
from overlaptrace.analysis.graph.program import DELAYS
from overlaptrace.model.spans import Spans
from overlaptrace.support.arrays import Ints

_USUAL_STREAM_GAP_NS = 1_000
_SMS = DELAYS.index("after_sms_ns")


def starts_of(rows: Rows, host: Host, recorded: RecordedWaits) -> tuple[Columns, Columns, Spans]:
    """The columns and the waits that say when each row can start, and the stalls they leave."""
    count, never = len(rows), BEFORE_THE_CAPTURE
    has_previous, has_enqueue = rows.previous != NONE, host.enqueue_of != NONE
    # Work that was queued before the capture has no cause in the trace, so it keeps its time.
    pinned = ~has_enqueue & (~has_previous | (rows.issued == never))
    free = np.where(has_previous, rows.end[rows.previous], never)
    enqueued = np.append(host.times, never)[host.enqueue_of]
    # If the very first row started long after its call, such work held it without being recorded.
    if count and not rows.on_cpu:
        earliest = rows.start.argmin()
        pinned[earliest] |= rows.start[earliest] - enqueued[earliest] > rows.tolerances.stall_ns
    enqueued = np.where(pinned, rows.start, enqueued)

    def latest_end(sources: Ints, targets: Ints) -> Ints:
        ends = np.full(count, never)
        np.maximum.at(ends, targets, rows.end[sources])
        return ends

    known = recorded.pairs()
    communicators, ahead = rows.communicators()
    in_turn = np.where(ahead == NONE, never, rows.end[ahead])
    ready = np.maximum(np.maximum(free, enqueued), np.maximum(in_turn, latest_end(*known)))
    inference = Inference(rows, recorded, ready)
    sources, targets, basis = joined([(*known, Basis.RECORDED), *inference.waits()])
    _, first = np.unique(sources * count + targets, return_index=True)
    # A call that queued behind its communicator needs no other reason to have waited for it.
    first = first[((basis != Basis.POOLED.value) | (sources != ahead[targets]))[first]]
    sources, targets, basis = sources[first], targets[first], basis[first]
    shown = basis <= Basis.LOOSE.value
    kernels, held = inference.held_off_the_device()
    waited = np.maximum(latest_end(sources[shown], targets[shown]), in_turn)
    causes = np.array([free, enqueued, waited, latest_end(kernels, held)])
    delays, stalls = _latencies(rows, causes, rows.queued & ~pinned)
    columns = {
        "order": rows.order.astype(np.int32),
        "moment": np.where(pinned, NONE, host.enqueue_of).astype(np.int32),
        "pinned": pinned,
        "communicator": communicators.astype(np.int32),
        **dict(zip(DELAYS, (delays * rows.queued).astype(np.int32), strict=True)),
    }
    waits: Columns = {
        "source": np.concatenate([sources, kernels], dtype=np.int32),
        "row": np.concatenate([targets, held], dtype=np.int32),
        "kind": np.array([Kind.WAIT, Kind.SMS], np.uint8).repeat([len(sources), len(held)]),
        "basis": np.append(basis, np.full(len(held), Basis.LOOSE, np.uint8)),
    }
    return columns, waits, stalls


def _median(values: Ints) -> float:
    """numpy's own takes ten times as long on a few values."""
    ordered = np.sort(values)
    return (int(ordered[(len(values) - 1) // 2]) + int(ordered[len(values) // 2])) / 2


def _latencies(rows: Rows, causes: Ints, counted: Mask) -> tuple[Ints, Spans]:
    """A constant for each cause of a start: its mean delay over the rows that it decided.

    `causes` has a line for each, with the time from which it allowed each row to start. The result
    has the same shape. Communication kernels take longer to start, and have constants of their own.
    """
    at, limit, kinds = np.arange(len(rows)), rows.tolerances.stall_ns, rows.is_comm.astype(np.int64)
    # Behind a slow host no kernel may ever queue, and after a change they will.
    unseen = [_USUAL_STREAM_GAP_NS * (not rows.on_cpu), 0, 0, 0]

    def refined(gaps: Ints | int, average: Callable[[Ints], float]) -> tuple[Ints, Ints]:
        last = (causes + gaps).argmax(axis=0)
        delays = rows.start - causes[last, at]
        groups = np.where(counted & (delays <= limit), 2 * last + kinds, NONE)
        constants = np.empty((len(causes), 2), np.int64)
        for cause, default in enumerate(unseen):
            both = [delays[groups == 2 * cause + kind] for kind in (0, 1)]
            for kind in (0, 1):
                own = both[kind] if len(both[kind]) else both[1 - kind]
                constants[cause, kind] = round(average(own)) if len(own) else default
        constants[:_SMS] = np.maximum(constants[:_SMS], 0)
        return constants.take(kinds, axis=1), delays

    # Which cause came last depends on the constants, so they are worked out twice.
    gaps, delays = refined(refined(0, _median)[0], lambda own: int(own.sum()) / len(own))
    stalled = counted & (delays > limit)
    return gaps, Spans.union_of((rows.start - delays)[stalled], rows.start[stalled])
