"""Infers the stream waits that were not recorded.

A row's candidate on another stream is the last row there that was enqueued earlier and had ended
when it started. Timing shows only the waits that delayed something. The others can matter after a
change, so each edge has a basis, from the optimistic `LOOSE` to the pessimistic `TIGHT`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, IS_NO_COPY, Found, Rows
from overlaptrace.analysis.graph.edges import NONE, Basis, Mask
from overlaptrace.support.arrays import Ints, changes, group_numbers

_ROUNDING_NS = 1_000
_SMS_WINDOW_NS = 150_000
# The next kernels need what a gather or a receive brings. What these send off is needed late.
_IS_OUTPUT = pl.col("collective").is_in(["all_reduce", "reduce_scatter", "reduce", "send"])
_IS_OPTIMISER = pl.col("category").str.starts_with("optimi")
_BEGINS_A_RANGE = pl.col("label").ne_missing(pl.col("label").shift().over("owner")) | (
    _IS_OPTIMISER & ~_IS_OPTIMISER.shift().over("owner")
)
_HAS_GRID = pl.col("grid").is_not_null()
_IS_WAIT = pl.col("kind") == "wait"


@dataclass(frozen=True)
class _Evidence:
    """What the trace says about waits whose source it does not give. One value for each row."""

    may_wait: Mask
    asked_ns: Ints
    """Only work that was enqueued by then can have been waited for."""
    slots: Ints
    """How many waits the row probably follows, if it is on the main stream."""
    guessed: Mask
    """Nothing records the row's waits, so its slots come from the shape of the schedule."""


class _Window(NamedTuple):
    """Which of the main stream's rows that may wait can have waited for a collective."""

    source: int
    """The collective, or the last of the kernels that were enqueued straight behind it."""
    lane: int
    issued: int
    is_output: bool
    used_there: bool
    """Its own stream goes on to use it."""
    low: int
    high: int
    shown_at: int
    """The first that timing shows to have waited for it, or for a later one."""


class Inference:
    def __init__(self, rows: Rows, recorded: RecordedWaits, ready: Ints) -> None:
        """`ready` is when each row was enqueued, and all that it is known to need had ended."""
        self._rows, self._recorded, self._ready = rows, recorded, ready

    def waits(self) -> Iterator[Found]:
        if len(self._rows.streams) < 2 or not self._evidence.may_wait.any():
            return
        if self._rows.on_cpu and all(self._rows.is_comm[own].all() for own in self._rows.streams):
            return  # An emulated group's threads wait only for the host.
        shown = (self.loose != NONE).nonzero()[0]
        yield self.loose[shown], shown, Basis.LOOSE
        yield from self._pooled()
        for candidates in self._candidates.values():
            yield *self._new(candidates, self._targets), Basis.TIGHT

    @cached_property
    def loose(self) -> Ints:
        """For each row that started late, the candidate that ended just before."""
        rows, found = self._rows, np.full(len(self._rows), NONE)
        is_late = self._is_late[self._targets]
        late = self._targets[is_late]
        latest = np.maximum(self._ready[late], rows.start[late] - rows.tolerances.follows_ns)
        for of_all in self._candidates.values():
            candidates = of_all[is_late]
            better = (candidates != NONE) & (rows.end[candidates] > latest)
            found[late[better]], latest[better] = candidates[better], rows.end[candidates[better]]
        return found

    def held_off_the_device(self) -> tuple[Ints, Ints]:
        """Kernels, and the rows that started late around their end with no wait for them."""
        rows = self._rows
        late = np.flatnonzero(self._is_late & (self.loose == NONE))
        start, found = rows.start[late], np.full(len(late), NONE)
        nearest = np.full(len(late), max(_SMS_WINDOW_NS, rows.tolerances.follows_ns))
        takes_sms = rows.where(_HAS_GRID if rows.on_cpu else IS_NO_COPY)
        lanes, devices = rows.lane, rows.numbers("device")
        earliest_end = np.maximum(self._ready[late] + 1, start - rows.tolerances.follows_ns)
        for lane in rows.streams if len(late) else ():
            is_beside = (lanes[late] != lanes[lane.start]) & (devices[late] == devices[lane.start])
            ended = rows.last_ended(lane, start)
            running = np.minimum(np.where(ended == NONE, lane.start, ended + 1), lane.stop - 1)
            for kernel in (ended, running):
                distance = np.abs(start - rows.end[kernel])
                better = (
                    (kernel != NONE)
                    & takes_sms[kernel]
                    & is_beside
                    & (rows.start[kernel] < start - _ROUNDING_NS)
                    & (rows.end[kernel] >= earliest_end)
                    & (distance < nearest)
                )
                found[better], nearest[better] = kernel[better], distance[better]
        return found[found != NONE], late[found != NONE]

    @cached_property
    def _on_a_stream(self) -> Mask:
        chosen = np.zeros(len(self._rows), bool)
        for lane in self._rows.streams:
            chosen[lane] = True
        return chosen

    @cached_property
    def _is_late(self) -> Mask:
        rows = self._rows
        return self._on_a_stream & (rows.start - self._ready > rows.tolerances.late_ns)

    @cached_property
    def _main(self) -> slice:
        """The stream with the most compute."""
        rows = self._rows
        work = np.where(rows.is_comm, 0, rows.end - rows.start)
        return max(rows.streams, key=lambda lane: int(work[lane].sum()), default=slice(0, 0))

    @cached_property
    def _evidence(self) -> _Evidence:
        rows, recorded = self._rows, self._recorded
        calls = np.sort(rows.calls.numbers("start_ns")[rows.calls.where(_IS_WAIT)])
        # The nodes of a CUDA graph share one call, and their edges are never recorded.
        calls_of = group_numbers(rows.numbers("correlation"))
        in_graph = (np.bincount(calls_of)[calls_of] > 1) & (not rows.on_cpu)
        guessed = in_graph | (rows.issued == BEFORE_THE_CAPTURE)
        if recorded.exist:
            slots, asked = recorded.unsourced, recorded.asked_ns
            may_wait = slots > 0
        elif len(calls):
            count = np.searchsorted(calls, rows.issued, side="right")
            may_wait = count > np.where(rows.previous == NONE, 0, count[rows.previous])
            slots, asked = self._calls_left_for_main(count), calls[count - 1]
        else:
            guessed = np.ones(len(rows), bool)
            may_wait, slots, asked = guessed, np.zeros(len(rows), np.int64), rows.issued
        if guessed.any():
            slots = np.where(guessed, self._likely_waiters(), slots)
        asked = np.where(guessed, rows.issued, asked)
        return _Evidence((may_wait | guessed) & self._on_a_stream, asked, slots, guessed)

    def _calls_left_for_main(self, calls_so_far: Ints) -> Ints:
        """Shares out wait calls that name no stream: one for a side stream's row just after it,
        as torch makes before each collective, and the rest for the main stream's next row."""
        order, main = self._rows.enqueue_order, self._main
        on_main = (order >= main.start) & (order < main.stop)
        new = _rises(calls_so_far[order])
        left = np.cumsum(np.where(on_main, new, np.maximum(new - 1, 0)))
        slots = np.zeros(len(order), np.int64)
        slots[order[on_main]] = _rises(left[on_main])
        return slots

    def _likely_waiters(self) -> Ints:
        """A host asks for waits where it turns to another stream, or begins another range."""
        rows, order = self._rows, self._rows.enqueue_order
        turns = np.zeros(len(rows), bool)
        turns[order] = changes(rows.lane[order])
        return (turns | rows.where(_BEGINS_A_RANGE)).astype(np.int64)

    @cached_property
    def _targets(self) -> Ints:
        """The rows that may wait."""
        return self._evidence.may_wait.nonzero()[0]

    def _targets_on(self, lane: slice) -> slice:
        return slice(*self._targets.searchsorted((lane.start, lane.stop)).tolist())

    @cached_property
    def _candidates(self) -> dict[int, Ints]:
        """By the first row of each stream, the candidate there of each target."""
        rows, targets, found = self._rows, self._targets, {}
        asked, started = self._evidence.asked_ns[targets], rows.start[targets] + _ROUNDING_NS
        for lane in rows.streams:
            own = np.minimum(rows.last_issued(lane, asked), rows.last_ended(lane, started))
            own[self._targets_on(lane)] = NONE
            found[lane.start] = own
        return found

    def _new(self, candidates: Ints, targets: Ints) -> tuple[Ints, Ints]:
        """Leaves out what the order of the waiting stream implies."""
        is_new = changes(self._rows.lane[targets])
        is_new[1:] |= candidates[1:] > candidates[:-1]
        kept = is_new & (candidates != NONE)
        return candidates[kept], targets[kept]

    def _pooled(self) -> Iterator[Found]:
        """Streams that timing shows to be linked wait in every step. So do the main stream and
        those that communicate, in both directions."""
        rows, main = self._rows, self._main
        shown = (self.loose != NONE).nonzero()[0]
        links = set(zip(rows.lane[self.loose[shown]], rows.lane[shown], strict=True))
        comm = [lane for lane in rows.streams if lane != main and rows.is_comm[lane].any()]
        main_id, comm_ids = rows.lane[main.start], [rows.lane[lane.start] for lane in comm]
        links |= {(main_id, lane) for lane in comm_ids}
        links -= {(lane, main_id) for lane in comm_ids}
        for source, target in sorted(links):
            lane = rows.lanes[target]
            held = self._held_in_every_step(rows.lanes[source], lane)
            yield *self._new(held, self._targets[self._targets_on(lane)]), Basis.POOLED
        yield *self._waits_for_collectives(comm), Basis.POOLED

    def _places(self, lane: slice, steps: Ints) -> tuple[Ints, Ints]:
        """For each step, its first row on `lane` and how many it has there."""
        own = np.maximum.accumulate(self._rows.step[lane])
        first = own.searchsorted(steps)
        return lane.start + first, own.searchsorted(steps, "right") - first

    def _held_in_every_step(self, source: slice, target: slice) -> Ints:
        """For each target there, its latest candidate that is one at that place in like steps."""
        own = self._targets_on(target)
        targets, candidates = self._targets[own], self._candidates[source.start][own]
        steps = self._rows.step[targets]
        their_first, theirs = self._places(source, steps)
        first, ours = self._places(target, steps)
        has_one = candidates != NONE
        # The first step cannot show a wait for the step before it.
        shows = has_one | (their_first == source.start)
        places, unknown = group_numbers(theirs, ours, targets - first), len(self._rows)
        earliest = np.full(len(targets), unknown)
        np.minimum.at(
            earliest, places[shows], np.where(has_one, candidates - their_first, NONE)[shows]
        )
        earliest[earliest == unknown] = NONE
        pooled = np.minimum(earliest[places] + their_first, candidates)
        pooled = np.where(steps == NONE, candidates, pooled)
        return np.where(pooled < source.start, NONE, pooled)

    def _waits_for_collectives(self, lanes: list[slice]) -> tuple[Ints, Ints]:
        """Gives each collective a row of the main stream that waits for it.

        Results are used in order, and each needs a wait of its own. So a prefetched gather that
        ended early goes to the next free wait, and not to the first that timing allows.
        """
        targets = self._targets[self._targets_on(self._main)]
        if not len(targets) or not lanes:
            return targets[:0], targets[:0]
        first, count = self._places(self._main, self._rows.step[targets])
        places, is_shown = group_numbers(count, targets - first), self.loose[targets] != NONE
        slots = np.maximum(
            self._evidence.slots[targets], (np.bincount(places, is_shown) > 0)[places]
        )
        last, update = self._in_step(targets, slots > 0)
        windows = [each for lane in lanes for each in self._windows(lane, targets, last, update)]
        outputs = sum(each.is_output for each in windows)
        inputs, spare = len(windows) - outputs, slots[last != np.arange(len(slots))].sum()
        # Outputs take their turn only if there are waits to spare. Else the step's last has them.
        take_turns = spare - inputs >= outputs / 2
        # If waits are too few, a result that its own stream goes on to use needs none.
        if inputs > slots.sum():
            windows = [each for each in windows if not each.used_there]
        windows.sort(key=lambda own: (own.is_output and not take_turns, own.issued, own.source))
        free, reached, pairs = (slots - is_shown).tolist(), Counter[tuple[int, bool]](), []
        for each in windows:
            waiter = min(max(reached[each.lane, each.is_output], each.low), each.high)
            while waiter < each.high and free[waiter] <= 0:
                waiter += 1
            reached[each.lane, each.is_output] = waiter
            if waiter != each.shown_at:
                free[waiter] -= 1
                pairs.append((each.source, waiter))
        sources, waiters = np.array(pairs, np.int64).reshape(-1, 2).T
        return sources, targets[waiters]

    def _in_step(self, targets: Ints, has_slot: Mask) -> tuple[Ints, Ints]:
        """For each target of the main stream, the last in its step that waits, and the first from
        it on that can need an output: the optimiser's, if the waits are only guessed."""
        count, guessed = len(targets), self._evidence.guessed[targets]
        at, steps = np.arange(count), group_numbers(self._rows.step[targets])
        updates = self._rows.where(_IS_OPTIMISER)[targets] & guessed
        last, update = np.full(count, NONE), np.full(count, count)
        np.maximum.at(last, steps[has_slot], at[has_slot])
        np.minimum.at(update, steps[updates], at[updates])
        update[update == count] = NONE
        # Where the calls show that nothing more waits in a step, a later step does, or none.
        next_slot = np.minimum.accumulate(np.where(has_slot, at, count)[::-1])[::-1]
        earliest = np.where(guessed, at, next_slot)
        return np.maximum(earliest, last[steps]), np.maximum(at, update[steps])

    def _windows(self, lane: slice, targets: Ints, last: Ints, update: Ints) -> Iterator[_Window]:
        """For each collective of a stream that ended in time for some target."""
        rows = self._rows
        collectives = lane.start + rows.is_comm[lane].nonzero()[0]
        sources = self._handed_over(lane, collectives)
        held = np.maximum.accumulate(self._held_in_every_step(lane, self._main))
        low = held.searchsorted(sources)
        collectives, sources, low = (own[low < len(held)] for own in (collectives, sources, low))
        shown = self.loose[targets]
        shown = np.where((shown >= lane.start) & (shown < lane.stop), shown, NONE)
        shown_at = np.maximum.accumulate(shown).searchsorted(sources)
        is_output = rows.where(_IS_OUTPUT)[collectives]
        following = np.minimum(sources + 1, lane.stop - 1)
        used_there = rows.is_comm[sources] & ~rows.is_comm[following] & ~is_output
        low = np.where(is_output, update[low], low)
        about = sources, rows.lane[sources], rows.issued[sources], is_output, used_there
        window = low, np.minimum(last[low], shown_at), shown_at
        return map(_Window, *(column.tolist() for column in (*about, *window)))

    def _handed_over(self, lane: slice, collectives: Ints) -> Ints:
        """Each collective, or the last of the kernels that were enqueued straight behind it."""
        rows, places = self._rows, self._rows.enqueue_places[lane]
        is_last = np.ones(len(places), bool)
        is_last[:-1] = (places[1:] != places[:-1] + 1) | rows.is_comm[lane][1:]
        lasts = lane.start + is_last.nonzero()[0]
        return np.asarray(lasts[lasts.searchsorted(collectives)], np.int64)


def _rises(counts: Ints) -> Ints:
    """What a running count gains at each line."""
    return counts - np.concatenate(([0], counts[:-1]))
