"""Where the host of a CPU run waits for gloo, which records none of it."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.graph.building.host import Host, Phase
from overlaptrace.analysis.graph.building.rows import HAS_ID, Found, Rows
from overlaptrace.analysis.graph.edges import NONE, Basis
from overlaptrace.support.arrays import Ints

_NAMES_NO_TASK = pl.col("on_correlation").is_null()


def gloo_waits(rows: Rows, host: Host) -> list[Found]:
    """`Work.wait()` leaves no trace: it shows as a gap in which a collective ends.

    A functional collective's wait is a call, but one that does not name the collective.
    """
    on_worker = rows.is_comm & rows.queued & ~rows.where(HAS_ID)
    awaited, chain = np.flatnonzero(on_worker), np.flatnonzero(host.on_chain)
    if not len(awaited) or not len(chain):
        return []
    times, ends, limits = host.times[chain], rows.end[awaited], rows.tolerances
    gaps = np.diff(times, prepend=times[0])
    is_idle = ~host.returns[chain] | np.isin(chain, _returns_of_posted(rows, host))
    idle = np.flatnonzero(is_idle & (gaps >= limits.skew_ns // 2))
    found = list(_unnamed_waits(rows, host, awaited))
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


def _unnamed_waits(rows: Rows, host: Host, collectives: Ints) -> Iterator[Found]:
    """Each such call waited for the collective that was the last to end before it returned."""
    at, syncs = host.find(Phase.RETURN, "sync")
    at = at[rows.calls.where(_NAMES_NO_TASK)[syncs]]
    began, returned = host.numbers("call_ns")[at], host.times[at]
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
    return at[rows.where("posted")[enqueued]]
