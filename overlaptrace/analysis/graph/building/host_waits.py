"""What the host waits for. A wait is kept even where it did not block: after a change it may."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.graph.building.host import Host, Phase
from overlaptrace.analysis.graph.building.ranges import IS_ALLOCATION
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import Rows
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind, Mask
from overlaptrace.model.spans import Ints, Spans

Found = tuple[Ints, Ints, Basis]
"""Awaited rows, the moments that wait for them, and how that is known."""

_SHORTEST_POLL_NS = 200_000
_AFTER_A_POLL_NS = 250_000
_FEWEST_IN_STEP, _STEADIER = 4, 0.25
_QUEUE_DEPTH = 1024
_SHALLOWEST_QUEUE = 500


def host_waits(rows: Rows, host: Host, recorded: RecordedWaits) -> tuple[pl.DataFrame, Spans]:
    """The waits, and the times at which the host seems blocked and no wait accounts for it.

    The replay keeps those as the host's own, so it fits, but no change could shorten them.
    """
    at, enqueued = host.find(Phase.RETURN, "row")
    found = [(enqueued, at, Basis.RECORDED), *_synchronisations(rows, host, recorded)]
    blocking, syncs = host.find(Phase.RETURN, "sync")
    # Once the device has drained, the rest of a cudaFree is the driver's own work.
    blocking = blocking[
        ~host.syncs.select(IS_ALLOCATION.fill_null(False)).to_series().to_numpy()[syncs]
    ]
    if rows.on_cpu:
        found += _gloo_waits(rows, host)
    else:
        drained, doubtful = _drains(rows, host)
        found, blocking = [*found, _polls(rows, host), drained], np.append(blocking, doubtful)
    awaited, moments = (np.concatenate([each[side] for each in found]) for side in (0, 1))
    basis = np.repeat([each[2].value for each in found], [len(each[0]) for each in found])
    # Other threads' calls may lie within a call, and their time is accounted for.
    free, shown = host.times[np.maximum(host.before, 0)], basis <= Basis.LOOSE
    np.maximum.at(free, moments[shown], rows.end[awaited[shown]])
    at = blocking[host.on_chain[blocking]]
    at = at[host.times[at] - free[at] > rows.tolerances.stall_ns]
    waits = _waits(awaited, moments, Kind.SYNC, basis).sort("basis")
    waits = waits.unique(["row", "moment"], keep="first", maintain_order=True)
    return waits, Spans.union_of(free[at], host.times[at])


def _waits(rows: Ints, moments: Ints, kind: Kind, basis: Ints | Basis) -> pl.DataFrame:
    columns = {"row": rows.astype(np.int32), "moment": moments.astype(np.int32)}
    more = {
        "kind": np.full(len(rows), kind, np.uint8),
        "basis": np.full(len(rows), basis, np.uint8),
    }
    return pl.DataFrame(columns | more)


def _synchronisations(rows: Rows, host: Host, recorded: RecordedWaits) -> Iterator[Found]:
    at, numbers = host.find(Phase.RETURN, "sync")
    if not len(at):
        return
    syncs = host.syncs[numbers]
    began, returned = syncs["start_ns"].to_numpy(), syncs["end_ns"].to_numpy()
    limits, kinds = rows.tolerances, syncs["kind"].to_numpy()
    explained = began.copy()

    def done(awaited: Ints, calls: Ints, basis: Basis) -> Found:
        kept = (awaited != NONE) & (rows.end[awaited] <= returned[calls] + limits.skew_ns)
        np.maximum.at(explained, calls[kept], rows.end[awaited[kept]])
        return awaited[kept], at[calls[kept]], basis

    targets, is_named = _recorded_targets(syncs, recorded)
    yield done(*targets, Basis.RECORDED)
    whole_device = np.flatnonzero(kinds == "device_sync")
    for lane in rows.streams:
        yield done(rows.last_issued(lane, began[whole_device]), whole_device, Basis.RECORDED)
    unnamed = np.flatnonzero(~is_named & (kinds == "stream_sync"))
    yield done(_last_enqueued(rows, began[unnamed]), unnamed, Basis.LOOSE)

    # A call that stayed long after all that it is known to need waited for what ended as it left.
    open_calls = np.flatnonzero(~is_named | (not recorded.exist) | recorded.unsourced.any())
    best, latest = np.full(len(open_calls), NONE), explained[open_calls] + limits.late_ns
    latest = np.maximum(latest, returned[open_calls] - 2 * limits.follows_ns)
    unnamed = ~is_named[open_calls] & (kinds[open_calls] != "device_sync")
    for allowance in (0, limits.skew_ns):
        unsolved = best == NONE
        for lane in rows.streams:
            ended = rows.last_ended(lane, returned[open_calls] + allowance)
            ended = np.minimum(ended, rows.last_issued(lane, began[open_calls]))
            better = unsolved & (ended != NONE) & (rows.end[ended] > latest)
            best[better], latest[better] = ended[better], rows.end[ended[better]]
            if not allowance:
                possible = unnamed & (ended != NONE)
                yield ended[possible], at[open_calls[possible]], Basis.TIGHT
    yield done(best, open_calls, Basis.LOOSE)


def _recorded_targets(
    syncs: pl.DataFrame, recorded: RecordedWaits
) -> tuple[tuple[Ints, Ints], Mask]:
    is_stream = pl.col("kind") == "stream_sync"
    named = (
        syncs.with_row_index("call")
        .select(
            "call",
            "device",
            stream=pl.when(is_stream).then("stream").otherwise("on_stream"),
            up_to=pl.when(is_stream).then("correlation").otherwise("on_correlation"),
        )
        .drop_nulls(["stream", "up_to"])
    )
    pairs = [
        (row, call) for call, *target in named.iter_rows() for row in recorded.rows_up_to(*target)
    ]
    awaited, calls = np.array(pairs, np.int64).reshape(-1, 2).T
    return (awaited, calls), np.isin(np.arange(syncs.height), named["call"].to_numpy())


def _last_enqueued(rows: Rows, times: Ints) -> Ints:
    order = rows.enqueue_order
    return np.append(NONE, order)[np.searchsorted(rows.issued[order], times, side="right")]


def _polls(rows: Rows, host: Host) -> Found:
    """Polling leaves no call. It shows as a long gap after some kernel's launch, late in which
    that kernel runs, and as a host that never gets ahead of a kernel of that name."""
    at, enqueued = host.find(Phase.CALL, "row")
    kept = host.on_chain[at] & (at + 1 < len(host.before))
    at, enqueued = at[kept] + 1, enqueued[kept]
    kept = (host.before[at] == at - 1) & (host.moments["phase"].to_numpy()[at] != Phase.RETURN)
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
    seen = pl.DataFrame({"name": rows.frame["name"].gather(enqueued), "a": is_behind, "b": is_poll})
    polled = (pl.col("a").mean() >= 0.9) & (pl.col("b").mean() >= 0.3) & (pl.col("b").sum() >= 2)
    chosen = seen.select(polled.over("name")).to_series().to_numpy() & is_behind
    return enqueued[chosen], at[chosen], Basis.LOOSE


def _drains(rows: Rows, host: Host) -> tuple[Found, Ints]:
    """Finds a host that waits, with no call, for a stream to run dry in the middle of a long gap.

    It did if that stream's last row copies to the host, or if at this place the host keeps going
    on at a steady distance from that row's end. Where it went on at once, but only now and then,
    that may be chance. Those moments are returned apart.
    """
    is_call = host.moments["phase"].to_numpy() != Phase.RETURN
    gaps = np.where(host.before == NONE, 0, host.times - host.times[host.before])
    at = np.flatnonzero(host.on_chain & is_call & (gaps >= _SHORTEST_POLL_NS))
    if not len(at):
        return (at, at, Basis.LOOSE), at
    began, resumed = host.times[at] - gaps[at], host.times[at]
    last, ended = np.full(len(at), NONE), began + _SHORTEST_POLL_NS
    for lane in rows.streams:
        own = rows.last_issued(lane, began)
        later = (own != NONE) & (rows.end[own] > ended) & (rows.end[own] <= resumed)
        last[later], ended[later] = own[later], rows.end[own[later]]
    lag, gap, runs_dry = pl.col("lag"), pl.col("gap"), pl.col("runs_dry")
    seen = host.moments.select(
        after=pl.col("name").gather(host.before[at]), name=pl.col("name").gather(at)
    )
    seen = seen.with_columns(gap=gaps[at], lag=resumed - ended, runs_dry=last != NONE)
    is_prompt = runs_dry & (lag <= rows.tolerances.follows_ns)
    in_step = lag.filter(runs_dry).std() < _STEADIER * gap.filter(runs_dry).std()
    recurs = ((is_prompt.sum() >= 2) & (2 * is_prompt.sum() > pl.len())) | (
        (runs_dry.sum() >= _FEWEST_IN_STEP) & (2 * runs_dry.sum() > pl.len()) & in_step
    )
    found = seen.select(
        waited=runs_dry & recurs.over("after", "name").fill_null(False), at_once=is_prompt
    )
    reads_back = rows.where(pl.col("name").str.contains("DtoH|Device-to-Host"))[last]
    is_next = host.enqueue_of[last] == host.before[at]
    waited = found["waited"].to_numpy() | ((last != NONE) & reads_back & is_next)
    return (last[waited], at[waited], Basis.LOOSE), at[found["at_once"].to_numpy() & ~waited]


def _gloo_waits(rows: Rows, host: Host) -> list[Found]:
    """`Work.wait()` leaves no trace: it shows as a gap in which a collective ends.

    A functional collective's wait is a call, but one that does not name the collective.
    """
    on_worker = rows.is_comm & rows.queued & rows.where(pl.col("correlation").is_null())
    awaited, chain = np.flatnonzero(on_worker), np.flatnonzero(host.on_chain)
    if not len(awaited) or not len(chain):
        return []
    times, ends, limits = host.times[chain], rows.end[awaited], rows.tolerances
    gaps = np.diff(times, prepend=times[0])
    is_idle = host.moments["phase"].to_numpy()[chain] != Phase.RETURN
    is_idle |= np.isin(chain, _returns_of_posted(rows, host))
    idle = np.flatnonzero(is_idle & (gaps >= limits.skew_ns // 2))
    found = list(_unnamed_gloo_waits(rows, host, awaited))
    if len(idle):
        after = np.searchsorted(times[idle], ends - limits.skew_ns)
        holds = np.minimum(np.searchsorted(times[idle], ends), len(idle) - 1)
        inside = times[idle[holds]] - gaps[idle[holds]] < ends
        gap = idle[np.where(inside, holds, np.minimum(after, len(idle) - 1))]
        blocked, left = ends - (times[gap] - gaps[gap]), times[gap] - ends
        just_enqueued = host.enqueue_of[awaited] == chain[gap - 1]
        waited = (blocked >= limits.skew_ns // 2) & (left >= -limits.skew_ns)
        waited &= (just_enqueued | (left <= np.maximum(blocked, limits.late_ns))) & (
            host.enqueue_of[awaited] < chain[gap]
        )
        found.append((awaited[waited], chain[gap[waited]], Basis.LOOSE))
    waiting = np.concatenate([at[:0] if basis > Basis.LOOSE else at for _, at, basis in found])
    calls, _ = host.find(Phase.RETURN, "sync")
    others = np.setdiff1d(np.union1d(chain[idle], calls), waiting)
    found.append(_closed_late(rows, host, awaited, others[host.before[others] != NONE]))
    # Whatever had ended by the end of its step was presumably needed in it.
    step_ends, _ = host.find(Phase.STEP_END, "step_at")
    following = np.searchsorted(host.times[step_ends], ends)
    has_end = following < len(step_ends)
    return [*found, (awaited[has_end], step_ends[following[has_end]], Basis.POOLED)]


def _unnamed_gloo_waits(rows: Rows, host: Host, collectives: Ints) -> Iterator[Found]:
    """Each such call waited for the collective that was the last to end before it returned."""
    at, numbers = host.find(Phase.RETURN, "sync")
    syncs = host.syncs[numbers].with_columns(at=at).filter(pl.col("on_correlation").is_null())
    at, began, returned = (syncs[key].to_numpy() for key in ("at", "start_ns", "end_ns"))
    by_end = collectives[np.argsort(rows.end[collectives], kind="stable")]
    count = np.searchsorted(rows.end[by_end], returned + rows.tolerances.skew_ns, side="right")
    last = by_end[count - 1]
    known, blocked = (count > 0) & (rows.issued[last] <= began), rows.end[last] > began
    yield last[known & blocked], at[known & blocked], Basis.LOOSE
    yield last[known & ~blocked], at[known & ~blocked], Basis.POOLED


def _closed_late(rows: Rows, host: Host, collectives: Ints, moments: Ints) -> Found:
    """A woken host can take the core of gloo's worker, whose range then closes after the wait."""
    by_end = collectives[np.argsort(rows.end[collectives], kind="stable")]
    began, resumed = host.times[host.before[moments]], host.times[moments]
    following = by_end[np.minimum(np.searchsorted(rows.end[by_end], resumed), len(by_end) - 1)]
    overrun = rows.end[following] - resumed
    longest = np.minimum(cpu_noise.LATE_CLOSE_SHARE * (resumed - began), rows.tolerances.stall_ns)
    waited = (rows.issued[following] <= began) & (overrun > 0) & (overrun <= longest)
    return following[waited], moments[waited], Basis.LOOSE


def _returns_of_posted(rows: Rows, host: Host) -> Ints:
    at, enqueued = host.find(Phase.RETURN, "row")
    return at[rows.where(pl.col("posted"))[enqueued]]


def queue_waits(rows: Rows, host: Host) -> tuple[pl.DataFrame, Ints]:
    """A launch into a full queue waits for an earlier row to leave it.

    Returns the waits, and how long each moment was held in the trace.
    """
    at, enqueued = host.find(Phase.CALL, "row")
    times, by_end = host.times[at], enqueued[np.argsort(rows.end[enqueued], kind="stable")]
    depth = np.arange(1, len(at) + 1) - np.searchsorted(rows.end[by_end], times, side="right")
    deepest = int(depth.max(initial=0))
    took = times - host.moments["call_ns"].to_numpy()[at]
    usual = int(np.median(took[depth <= deepest // 2 + 1])) if len(at) else 0
    is_held = (depth >= 0.98 * deepest) & (took > 2 * usual + rows.tolerances.late_ns)
    is_full = deepest >= _SHALLOWEST_QUEUE and is_held.sum() >= 10
    capacity = deepest if is_full else max(deepest, _QUEUE_DEPTH)
    freed, enqueues = by_end[: 0 if rows.on_cpu else -capacity], at[capacity:]
    held = np.zeros(len(host.before), np.int64)
    held[enqueues] = np.where(is_held & is_full & (not rows.on_cpu), took - usual, 0)[capacity:]
    return _waits(freed, enqueues[: len(freed)], Kind.QUEUE, Basis.RECORDED), held
