"""Pairs two ranks' series of calls that carry no sequence numbers.

The n-th call of a step meets the n-th of the same step, unless the timing shows that the ranks
captured different iterations. Partners leave a call together, so the time from one call's end to
the next one's is the same on both ranks, whatever their clocks read.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from overlaptrace.support.arrays import Ints

Pairs = tuple[Ints, Ints]
"""Positions in the table of calls: each of the first array meets the same one of the second."""

# Ends this close in rhythm leave nothing for a shift to improve.
_IN_RHYTHM_NS = 5_000
# A shift must keep the rhythm this many times better than the alternatives, over this many calls.
_CLEARLY_BETTER = 8
_FEWEST_CALLS = 5
_PROBE_CALLS = 24
_SHIFTS_TRIED = 4
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Times:
    """Columns of the table of calls."""

    starts: Ints
    ends: Ints
    steps: Ints

    def misfit(self, pairs: Pairs) -> float:
        """How much the distance between the partners' ends changes from one call to the next."""
        changes = np.abs(np.diff(self.ends[pairs[1]] - self.ends[pairs[0]]))
        return float(changes.mean()) if len(changes) else 0.0

    def share_together(self, pairs: Pairs) -> float:
        """The share of partners that were in progress at one time, by the clocks as recorded."""
        ours, theirs = pairs
        together = (self.starts[ours] <= self.ends[theirs]) & (
            self.starts[theirs] <= self.ends[ours]
        )
        return float(together.mean()) if len(ours) else 0.0


def pair_in_order(times: Times, ours: Ints, theirs: Ints) -> Pairs:
    """Pairs by step and order, in the steps where both ranks made equally many calls."""
    our_steps, their_steps = times.steps[ours], times.steps[theirs]
    if np.array_equal(our_steps, their_steps):
        return ours, theirs
    steps, numbered = np.unique(np.append(our_steps, their_steps), return_inverse=True)
    sides = numbered[: len(ours)], numbered[len(ours) :]
    equal = np.equal(*(np.bincount(side, minlength=len(steps)) for side in sides))
    first, second = (
        calls[equal[side]][np.argsort(side[equal[side]], kind="stable")]
        for calls, side in zip((ours, theirs), sides, strict=True)
    )
    return first, second


def pair_by_rhythm(times: Times, ours: Ints, theirs: Ints) -> Pairs:
    """As `pair_in_order`, but shifts one series along the other where that clearly fits better."""
    in_order = pair_in_order(times, ours, theirs)
    misfit = times.misfit(in_order)
    is_whole = len(in_order[0]) >= _NEARLY_ALL * min(len(ours), len(theirs))
    if is_whole and (misfit <= _IN_RHYTHM_NS or times.share_together(in_order) == 1):
        return in_order
    on_one_clock = _shifted(ours, theirs, _shift_by_clock(times, ours, theirs))
    if (
        len(on_one_clock[0]) >= max(3, len(in_order[0]) // 2)
        and times.share_together(on_one_clock) >= _NEARLY_ALL
        and (not is_whole or times.misfit(on_one_clock) * _CLEARLY_BETTER < misfit)
    ):
        return on_one_clock
    if (shifted := _best_shift(times, ours, theirs)) is None:
        return in_order
    better = times.misfit(shifted) * _CLEARLY_BETTER < misfit
    longer = len(shifted[0]) > len(in_order[0]) and (
        len(in_order[0]) < 2 or times.misfit(shifted) <= 2 * misfit + _IN_RHYTHM_NS
    )
    return shifted if better or longer else in_order


def _shifted(ours: Ints, theirs: Ints, shift: int) -> Pairs:
    """Pairs our call n + `shift` with their call n."""
    ours, theirs = ours[max(shift, 0) :], theirs[max(-shift, 0) :]
    count = min(len(ours), len(theirs))
    return ours[:count], theirs[:count]


def _shift_by_clock(times: Times, ours: Ints, theirs: Ints) -> int:
    """The usual distance in order between a call and the one that ended nearest to it."""
    ends = np.sort(times.ends[ours])
    wanted = times.ends[theirs]
    nearest = np.searchsorted(ends[:-1] + np.diff(ends) // 2, wanted)
    shifts, counts = np.unique(nearest - np.arange(len(theirs)), return_counts=True)
    return int(shifts[counts.argmax()])


def _best_shift(times: Times, ours: Ints, theirs: Ints) -> Pairs | None:
    """The shift with the best rhythm, if that stands out from the others'.

    One series begins inside the other, so only the first calls of each are slid along.
    """
    our_gaps, their_gaps = np.diff(times.ends[ours]), np.diff(times.ends[theirs])
    shorter = min(len(our_gaps), len(their_gaps))
    if shorter < _FEWEST_CALLS:
        return None
    probe = min(_PROBE_CALLS, max(shorter // 3, _FEWEST_CALLS - 1))
    ahead = np.abs(sliding_window_view(our_gaps, probe) - their_gaps[:probe]).mean(axis=1)
    behind = np.abs(sliding_window_view(their_gaps, probe) - our_gaps[:probe]).mean(axis=1)
    misfits = np.append(behind[:0:-1], ahead)
    shifts = np.arange(1 - len(behind), len(ahead))
    tried = shifts[np.lexsort((np.abs(shifts), misfits))[:_SHIFTS_TRIED]]
    best = min((_shifted(ours, theirs, int(shift)) for shift in tried), key=times.misfit)
    return best if times.misfit(best) * _CLEARLY_BETTER < np.median(misfits) else None
