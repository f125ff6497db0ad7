"""What the host waits for. A wait is kept even where it did not block: after a change it may."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.gloo_waits import gloo_waits
from overlaptrace.analysis.graph.building.host import Host, Phase
from overlaptrace.analysis.graph.building.lines import Columns
from overlaptrace.analysis.graph.building.ranges import IS_ALLOCATION
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import Found, Rows, joined
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind, Mask
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import IS_DOWNLOAD
from overlaptrace.support.arrays import Ints, changes, group_numbers

_SHORTEST_POLL_NS = 200_000
_AFTER_A_POLL_NS = 250_000
_FEWEST_IN_STEP, _STEADIER = 4, 0.25
_QUEUE_DEPTH = 1024
_SHALLOWEST_QUEUE = 500
_OF_A_DEVICE, _OF_A_STREAM = pl.col("kind") == "device_sync", pl.col("kind") == "stream_sync"
# The position on a stream that a synchronising call waits for, where that was recorded.
_STREAM = pl.when(_OF_A_STREAM).then("stream").otherwise("on_stream")
_UP_TO = pl.when(_OF_A_STREAM).then("correlation").otherwise("on_correlation")
_IS_NAMED = _STREAM.is_not_null() & _UP_TO.is_not_null()


def host_waits(rows: Rows, host: Host, recorded: RecordedWaits) -> tuple[Columns, Ints, Spans]:
    """The waits, how long a full queue held each moment, and the times at which the host seems
    blocked and no wait accounts for it.

    The replay keeps those as the host's own, so it fits, but no change could shorten them.
    """
    at, enqueued = host.find(Phase.RETURN, "row")
    found = [(enqueued, at, Basis.RECORDED), *_synchronisations(rows, host, recorded)]
    blocking, syncs = host.find(Phase.RETURN, "sync")
    # Once the device has drained, the rest of a cudaFree is the driver's own work.
    blocking = blocking[~rows.calls.where(IS_ALLOCATION)[syncs]]
    if rows.on_cpu:
        found += gloo_waits(rows, host)
    else:
        drained, doubtful = _drains(rows, host)
        found, blocking = [*found, _polls(rows, host), drained], np.append(blocking, doubtful)
    awaited, moments, basis = joined(found)
    # Other threads' calls may lie within a call, and their time is accounted for.
    free, shown = host.times[np.maximum(host.before, 0)], basis <= Basis.LOOSE.value
    np.maximum.at(free, moments[shown], rows.end[awaited[shown]])
    at = blocking[host.on_chain[blocking]]
    at = at[host.times[at] - free[at] > rows.tolerances.stall_ns]
    # A wait that was found in several ways keeps the surest.
    order = np.lexsort((basis, moments, awaited))
    kept = np.sort(order[changes(awaited[order], moments[order])])
    kept = kept[basis[kept].argsort(kind="stable")]
    freed, enqueues, held_ns = _queue_waits(rows, host)
    waits: Columns = {
        "row": np.concatenate([awaited[kept], freed], dtype=np.int32),
        "moment": np.concatenate([moments[kept], enqueues], dtype=np.int32),
        "kind": np.array([Kind.SYNC, Kind.QUEUE], np.uint8).repeat([len(kept), len(freed)]),
        "basis": np.append(basis[kept], np.full(len(freed), Basis.RECORDED, np.uint8)),
    }
    return waits, held_ns, Spans.union_of(free[at], host.times[at])


def _synchronisations(rows: Rows, host: Host, recorded: RecordedWaits) -> Iterator[Found]:
    at, syncs = host.find(Phase.RETURN, "sync")
    if not len(at):
        return
    began, returned = host.numbers("call_ns")[at], host.times[at]
    of_a_device, of_a_stream, is_named = (
        rows.calls.where(each)[syncs] for each in (_OF_A_DEVICE, _OF_A_STREAM, _IS_NAMED)
    )
    limits, explained = rows.tolerances, began.copy()

    def done(awaited: Ints, calls: Ints, basis: Basis) -> Found:
        kept = (awaited != NONE) & (rows.end[awaited] <= returned[calls] + limits.skew_ns)
        np.maximum.at(explained, calls[kept], rows.end[awaited[kept]])
        return awaited[kept], at[calls[kept]], basis

    yield done(*_recorded_targets(rows, syncs, is_named, recorded), Basis.RECORDED)
    last_issued = [rows.last_issued(lane, began) for lane in rows.streams]
    (whole_device,) = of_a_device.nonzero()
    for last in last_issued:
        yield done(last[whole_device], whole_device, Basis.RECORDED)
    (unnamed,) = (~is_named & of_a_stream).nonzero()
    yield done(_last_enqueued(rows, began[unnamed]), unnamed, Basis.LOOSE)

    # A call that stayed long after all that it is known to need waited for what ended as it left.
    (open_calls,) = (~is_named | (not recorded.exist) | recorded.unsourced.any()).nonzero()
    best, latest = np.full(len(open_calls), NONE), explained[open_calls] + limits.late_ns
    latest = np.maximum(latest, returned[open_calls] - 2 * limits.follows_ns)
    may_be_any = ~is_named[open_calls] & ~of_a_device[open_calls]
    for allowance in (0, limits.skew_ns):
        unsolved = best == NONE
        for lane, last in zip(rows.streams, last_issued, strict=True):
            ended = rows.last_ended(lane, returned[open_calls] + allowance)
            ended = np.minimum(ended, last[open_calls])
            better = unsolved & (ended != NONE) & (rows.end[ended] > latest)
            best[better], latest[better] = ended[better], rows.end[ended[better]]
            if not allowance:
                possible = may_be_any & (ended != NONE)
                yield ended[possible], at[open_calls[possible]], Basis.TIGHT
    yield done(best, open_calls, Basis.LOOSE)


def _recorded_targets(
    rows: Rows, syncs: Ints, is_named: Mask, recorded: RecordedWaits
) -> tuple[Ints, Ints]:
    """The rows that calls are recorded to wait for, and which of `syncs` each call is."""
    (named,) = is_named.nonzero()
    targets = (
        rows.calls.numbers(key)[syncs[named]].tolist() for key in ("device", _STREAM, _UP_TO)
    )
    pairs = [
        (row, call)
        for call, *target in zip(named.tolist(), *targets, strict=True)
        for row in recorded.rows_up_to(*target)
    ]
    awaited, calls = np.array(pairs, np.int64).reshape(-1, 2).T
    return awaited, calls


def _last_enqueued(rows: Rows, times: Ints) -> Ints:
    order = rows.enqueue_order
    return np.append(NONE, order)[rows.issued[order].searchsorted(times, "right")]


def _polls(rows: Rows, host: Host) -> Found:
    """Polling leaves no call. It shows as a long gap after a kernel is enqueued, late in which
    that kernel runs, and as a host that never gets ahead of a kernel of that name."""
    at, enqueued = host.find(Phase.CALL, "row")
    kept = host.on_chain[at] & (at + 1 < len(host))
    at, enqueued = at[kept] + 1, enqueued[kept]
    kept = (host.before[at] == at - 1) & ~host.returns[at]
    at, enqueued = at[kept], enqueued[kept]
    began, resumed = host.times[at - 1], host.times[at]
    start, end = rows.start[enqueued], rows.end[enqueued]
    released = np.minimum(end, resumed)
    is_behind = resumed >= start
    is_poll = (
        is_behind
        & (released - began >= _SHORTEST_POLL_NS)
        & (resumed - released <= np.minimum(_AFTER_A_POLL_NS, (resumed - began) // 2))
        & (end - resumed <= rows.tolerances.skew_ns + (start - began))
        & ((2 * (start - began) >= released - began) | rows.is_comm[enqueued] & (end <= resumed))
    )
    names = rows.numbers("name")[enqueued]
    chosen = np.zeros(len(at), bool)
    for name in set(names[is_poll].tolist()):
        own = names == name
        count, behind, polls = map(np.count_nonzero, (own, own & is_behind, own & is_poll))
        if behind / count >= 0.9 and polls / count >= 0.3 and polls >= 2:
            chosen |= own & is_behind
    return enqueued[chosen], at[chosen], Basis.LOOSE


def _drains(rows: Rows, host: Host) -> tuple[Found, Ints]:
    """Finds a host that waits, with no call, for a stream to run dry in the middle of a long gap.

    It did if that stream's last row copies to the host, or if at this place the host keeps going
    on at a steady distance from that row's end. Where it went on at once, but only now and then,
    that may be chance. Those moments are returned apart.
    """
    gaps = np.where(host.before == NONE, 0, host.times - host.times[host.before])
    (at,) = (host.on_chain & ~host.returns & (gaps >= _SHORTEST_POLL_NS)).nonzero()
    if not len(at):
        return (at, at, Basis.LOOSE), at
    began, resumed = host.times[at] - gaps[at], host.times[at]
    last, ended = np.full(len(at), NONE), began + _SHORTEST_POLL_NS
    for lane in rows.streams:
        own = rows.last_issued(lane, began)
        later = (own != NONE) & (rows.end[own] > ended) & (rows.end[own] <= resumed)
        last[later], ended[later] = own[later], rows.end[own[later]]
    lags, runs_dry, names = resumed - ended, last != NONE, host.numbers("name")
    is_prompt = runs_dry & (lags <= rows.tolerances.follows_ns)
    places = group_numbers(names[host.before[at]], names[at])
    counts = np.bincount(places)
    prompt, dry = (np.bincount(places[own], minlength=len(counts)) for own in (is_prompt, runs_dry))
    recurs = (prompt >= 2) & (2 * prompt > counts)
    for place in ((dry >= _FEWEST_IN_STEP) & (2 * dry > counts)).nonzero()[0]:
        own = runs_dry & (places == place)
        recurs[place] |= lags[own].std() < _STEADIER * gaps[at[own]].std()
    reads_back = rows.where(IS_DOWNLOAD)[last] & (host.enqueue_of[last] == host.before[at])
    waited = runs_dry & (recurs[places] | reads_back)
    return (last[waited], at[waited], Basis.LOOSE), at[is_prompt & ~waited]


def _queue_waits(rows: Rows, host: Host) -> tuple[Ints, Ints, Ints]:
    """A call that enqueues into a full queue waits for an earlier row to leave it.

    Returns those rows and moments, and how long each moment was held in the trace.
    """
    (at, enqueued), held = host.find(Phase.CALL, "row"), np.zeros(len(host), np.int64)
    if rows.on_cpu or len(at) < _SHALLOWEST_QUEUE:
        return at[:0], at[:0], held
    times, by_end = host.times[at], enqueued[rows.end[enqueued].argsort(kind="stable")]
    depth = np.arange(1, len(at) + 1) - rows.end[by_end].searchsorted(times, "right")
    deepest = int(depth.max(initial=0))
    took = times - host.numbers("call_ns")[at]
    usual = int(np.median(took[depth <= deepest // 2 + 1]))
    is_held = (depth >= 0.98 * deepest) & (took > 2 * usual + rows.tolerances.late_ns)
    is_full = deepest >= _SHALLOWEST_QUEUE and is_held.sum() >= 10
    capacity = deepest if is_full else max(deepest, _QUEUE_DEPTH)
    held[at[capacity:]] = np.where(is_held & is_full, took - usual, 0)[capacity:]
    return by_end[:-capacity], at[capacity:], held
