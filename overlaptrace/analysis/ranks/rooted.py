"""Aligns clocks by the waiting in broadcasts, reduces, gathers and scatters.

A member can leave such a call before the others come, so its end alone says nothing. But a member
that stayed far longer than another was waiting, and ended together with the one that it waited for.
"""

import numpy as np
from numpy.typing import NDArray

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.ranks.checks import GPU_ENDS_NS
from overlaptrace.analysis.ranks.clock import offset_between
from overlaptrace.analysis.ranks.pairing import Pairs, Times
from overlaptrace.support.arrays import Ints

# Latency and a kernel's start make one member's stay longer by up to this much.
_LEAST_WAIT_NS = 200_000
# A sender leaves once the rest of its message is in a buffer, NCCL's or a socket's, of this size.
_BUFFER_BYTES = 4 << 20
_SLOWEST_BYTES_PER_NS = 1
_AGREEING_WAITS = 0.8
# One long stay may be a stall, so this many calls, or half of all, must agree on an offset.
_FEWEST_CALLS = 3
_MOST_CALLS_TRIED = 200


def offsets_by_waiting(
    times: Times, partners: Ints, sizes: Ints, on_cpu: bool
) -> list[tuple[Pairs, int]]:
    """The members of a series whose clocks it shows: their pairs with the first, and the offset.

    `sizes` has the bytes of each operation, or 0 where they are unknown.
    """
    starts, ends = times.starts[partners], times.ends[partners]
    stays = ends - starts
    shortest = stays.min(axis=0)
    waits = stays - shortest > _longest_surplus(shortest, sizes, on_cpu)
    if not waits.any():
        return []
    moment = (cpu_noise.SAME_END_NS if on_cpu else GPU_ENDS_NS) + shortest // 4
    most = cpu_noise.AGREEING_WAITS if on_cpu else _AGREEING_WAITS
    first, *others = partners
    if _share_that_fits(starts, ends, waits, moment) >= most:
        return [((first, line), 0) for line in others]
    # Of several members that did not wait, some may have come and gone at any other time.
    apart = np.abs(ends - ends[stays.argmin(axis=0), np.arange(len(first))]) > moment
    telling = waits.any(axis=0) & ~(apart & ~waits).any(axis=0)
    if not telling.any():
        return []
    tolerance = moment + (stays.max(axis=0) - shortest) // 10
    found = []
    for line, own_ends in zip(others, ends[1:], strict=True):
        pairs = first[telling], line[telling]
        offset = offset_between(times, pairs, on_cpu)
        agree = np.abs(ends[0] - own_ends - offset) <= tolerance
        if agree[telling].mean() >= most and agree.sum() >= min(_FEWEST_CALLS, len(agree) / 2):
            found.append((pairs, offset))
    return found


def _longest_surplus(shortest: Ints, sizes: Ints, on_cpu: bool) -> NDArray[np.float64]:
    """By how much a member that waits for nobody can outstay the shortest stay."""
    buffered = np.minimum(sizes, _BUFFER_BYTES)
    # What did not fit in the buffer crossed the link within the shortest stay, which gives a rate.
    crossed = sizes - buffered
    ns_per_byte = np.where(crossed > 0, shortest / np.maximum(crossed, 1), np.inf)
    draining = buffered * np.minimum(ns_per_byte, 1 / _SLOWEST_BYTES_PER_NS)
    least = cpu_noise.LATE_NS if on_cpu else _LEAST_WAIT_NS
    return np.asarray(least + shortest / 2 + draining, np.float64)


def _share_that_fits(starts: Ints, ends: Ints, waits: NDArray[np.bool_], moment: Ints) -> float:
    """The share of waits that, by the recorded clocks, end one transfer after a member came."""

    def fits(call: int) -> bool:
        came, left, waited = starts[:, call], ends[:, call], waits[:, call]
        stays, arrivals = left - came, np.sort(came)
        awaited = left[waited] - stays.min()
        before = np.searchsorted(arrivals, awaited + moment[call], side="right") - 1
        nearest = arrivals[before]
        is_met = (nearest >= awaited - moment[call]) & (nearest > came[waited])
        # A member that came far from the wait may well be on a clock of its own.
        longest = stays.argmax()
        is_near = (came >= came[longest] - stays.max()) & (came <= left[longest] + stays.max())
        return bool(is_met.all() and is_near.all())

    calls = np.flatnonzero(waits.any(axis=0))
    tried = calls[:: 1 + len(calls) // _MOST_CALLS_TRIED]
    return sum(map(fits, tried)) / len(tried)
