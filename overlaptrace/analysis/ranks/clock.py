"""One clock for a launch, from the calls that ranks leave together."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from overlaptrace.analysis.ranks.pairing import Pairs, Times

# Partners on one host end this close together, so a smaller offset is not one of the clocks.
_SAME_CLOCK_NS = 5_000


@dataclass(frozen=True)
class Clock:
    offset_ns: int
    """Add this to a rank's times to put them on the clock of `reference`."""
    reference: int
    """The lowest rank that it is linked to. Ranks with different references share no clock."""


def offset_between(times: Times, pairs: Pairs, on_cpu: bool) -> int:
    """What puts the second rank's times on the first one's clock."""
    ours, theirs = pairs
    distances = times.ends[ours] - times.ends[theirs]
    offset = int(np.sort(distances)[len(distances) // 2])
    scatter = np.abs(distances - offset).mean()
    # Threads leave a call milliseconds apart, so on a CPU only an impossible order shows an offset.
    is_noise = on_cpu or abs(offset) <= _SAME_CLOCK_NS + scatter
    return 0 if is_noise and times.share_together(pairs) >= 0.5 else offset


def shows_one_group(times: Times, pairs: Pairs, offset: int, first_apart_ns: int) -> bool:
    """Whether the timing is evidence that two ranks' calls of an unknown group were the same calls.

    Any two steady series line up under some offset, so that offset needs support of its own: it is
    nil, or the ends agree far better than the arrivals do, or it also lines up the ranks' first
    rows, which the recorded clocks put `first_apart_ns` apart.
    """
    ours, theirs = pairs
    ends = np.abs(times.ends[ours] - times.ends[theirs] - offset)
    arrivals = times.starts[ours] - times.starts[theirs] - offset
    waiting = np.abs(arrivals).mean()
    varying = np.abs(arrivals - np.median(arrivals)).mean()
    slack = _SAME_CLOCK_NS + 0.2 * waiting
    return bool(
        abs(offset) <= slack
        or (len(ours) >= 3 and varying > _SAME_CLOCK_NS + 3 * ends.mean())
        or abs(first_apart_ns - offset) <= slack
    )


def link_clocks(
    ranks: Iterable[int], offsets: Iterable[Mapping[tuple[int, int], int]]
) -> dict[int, Clock]:
    """Chains the offsets between pairs of ranks. Earlier mappings are the more trusted."""
    ranks = sorted(ranks)
    leaders = {rank: rank for rank in ranks}

    def leader(rank: int) -> int:
        while leaders[rank] != rank:
            leaders[rank] = rank = leaders[leaders[rank]]
        return rank

    links = defaultdict[int, list[tuple[int, int]]](list)
    for known in offsets:
        for (first, second), offset in known.items():
            if leader(first) != leader(second):
                leaders[leader(second)] = leader(first)
                links[first].append((second, offset))
                links[second].append((first, -offset))
    clocks: dict[int, Clock] = {}
    for reference in ranks:
        waiting = deque([(reference, 0)])
        while waiting:
            rank, offset = waiting.popleft()
            if rank not in clocks:
                clocks[rank] = Clock(offset, reference)
                waiting.extend((other, offset + more) for other, more in links[rank])
    return clocks
