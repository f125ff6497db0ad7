"""Infers the stream waits that were not recorded.

A row's candidate on another stream is the last row there that was launched earlier and had ended
when it started. Timing shows only the waits that delayed something. The others can matter after a
change, so each edge has a basis, from the optimistic `LOOSE` to the pessimistic `TIGHT`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, Rows
from overlaptrace.analysis.graph.edges import NONE, Basis, Mask
from overlaptrace.model.spans import Ints

Found = tuple[Ints, Ints, Basis]
"""Awaited rows, the rows that wait for them, and how that is known."""

_ROUNDING_NS = 1_000
_SMS_WINDOW_NS = 150_000
# The next kernels need what a gather or a receive brings. What these send off is needed late.
_IS_OUTPUT = pl.col("collective").is_in(["all_reduce", "reduce_scatter", "reduce", "send"])
_IS_OPTIMISER = pl.col("category").str.starts_with("optimi")


@dataclass(frozen=True)
class _Evidence:
    """What the trace says about waits whose source it does not give. One value for each row."""

    may_wait: Mask
    asked_ns: Ints
    """Only work that was launched by then can have been waited for."""
    slots: Ints
    """How many waits the row probably follows, if it is on the main stream."""
    guessed: Mask
    """Nothing records the row's waits, so its slots come from the shape of the schedule."""


class Inference:
    def __init__(self, rows: Rows, recorded: RecordedWaits, ready: Ints) -> None:
        """`ready` is when each row was launched, and all that it is known to need had ended."""
        self._rows, self._recorded, self._ready = rows, recorded, ready

    def waits(self) -> Iterator[Found]:
        if len(self._rows.streams) < 2 or not self._evidence.may_wait.any():
            return
        if self._rows.on_cpu and all(self._rows.is_comm[own].all() for own in self._rows.streams):
            return  # An emulated group's threads wait only for the host.
        shown = np.flatnonzero(self.loose != NONE)
        yield self.loose[shown], shown, Basis.LOOSE
        yield from self._pooled()
        targets = np.flatnonzero(self._evidence.may_wait)
        for lane in self._rows.streams:
            yield *self._new(self._candidates(lane, targets), targets), Basis.TIGHT

    @cached_property
    def loose(self) -> Ints:
        """For each row that started late, the candidate that ended just before."""
        rows, found = self._rows, np.full(len(self._rows), NONE)
        late = np.flatnonzero(self._is_late & self._evidence.may_wait)
        latest = np.maximum(self._ready[late], rows.start[late] - rows.tolerances.follows_ns)
        for lane in rows.streams:
            candidates = self._candidates(lane, late)
            better = (candidates != NONE) & (rows.end[candidates] > latest)
            found[late[better]], latest[better] = candidates[better], rows.end[candidates[better]]
        return found

    def held_off_the_device(self) -> tuple[Ints, Ints]:
        """Kernels, and the rows that started late around their end with no wait for them."""
        rows = self._rows
        late = np.flatnonzero(self._is_late & (self.loose == NONE))
        start, found = rows.start[late], np.full(len(late), NONE)
        nearest = np.full(len(late), max(_SMS_WINDOW_NS, rows.tolerances.follows_ns))
        takes_sms = rows.where(
            pl.col("grid").is_not_null() if rows.on_cpu else pl.col("kind") != "copy"
        )
        devices = rows.numbers("device")
        for lane in rows.streams:
            ended = rows.last_ended(lane, start)
            running = np.minimum(np.where(ended == NONE, lane.start, ended + 1), lane.stop - 1)
            for kernel in (ended, running):
                distance = np.abs(start - rows.end[kernel])
                better = (
                    (kernel != NONE)
                    & takes_sms[kernel]
                    & (rows.lane[kernel] != rows.lane[late])
                    & (devices[kernel] == devices[late])
                    & (rows.start[kernel] < start - _ROUNDING_NS)
                    & (rows.end[kernel] > self._ready[late])
                    & (rows.end[kernel] >= start - rows.tolerances.follows_ns)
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
        calls = np.sort(rows.calls.filter(kind="wait")["start_ns"].to_numpy())
        # The nodes of a CUDA graph share one launch, and their edges are never recorded.
        in_graph = rows.where(pl.col("correlation").is_duplicated()) & (not rows.on_cpu)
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
        """Shares out wait calls that name no stream: one for a side stream's launch just after it,
        as torch makes before each collective, and the rest for the main stream's next row."""
        order, main = self._rows.enqueue_order, self._main
        on_main = (order >= main.start) & (order < main.stop)
        new = np.diff(calls_so_far[order], prepend=0)
        left = np.cumsum(np.where(on_main, new, np.maximum(new - 1, 0)))
        slots = np.zeros(len(order), np.int64)
        slots[order[on_main]] = np.diff(left[on_main], prepend=0)
        return slots

    def _likely_waiters(self) -> Ints:
        """A host asks for waits where it turns to another stream, or begins another range."""
        rows, order = self._rows, self._rows.enqueue_order
        turns = np.zeros(len(rows), bool)
        turns[order] = np.diff(rows.lane[order], prepend=NONE) != 0
        label = pl.col("label")
        begins = label.ne_missing(label.shift()) | (_IS_OPTIMISER & ~_IS_OPTIMISER.shift())
        return (turns | rows.where(begins)).astype(np.int64)

    def _candidates(self, lane: slice, targets: Ints) -> Ints:
        rows = self._rows
        found = np.minimum(
            rows.last_issued(lane, self._evidence.asked_ns[targets]),
            rows.last_ended(lane, rows.start[targets] + _ROUNDING_NS),
        )
        return np.where((targets >= lane.start) & (targets < lane.stop), NONE, found)

    def _new(self, candidates: Ints, targets: Ints) -> tuple[Ints, Ints]:
        """Leaves out what the order of the waiting stream implies."""
        same_lane = np.diff(self._rows.lane[targets], prepend=NONE) == 0
        repeated = same_lane & (np.diff(candidates, prepend=NONE) <= 0)
        kept = (candidates != NONE) & ~repeated
        return candidates[kept], targets[kept]

    def _pooled(self) -> Iterator[Found]:
        """Streams that timing shows to be linked wait in every step. So do the main stream and
        those that communicate, in both directions."""
        rows, main = self._rows, self._main
        shown = np.flatnonzero(self.loose != NONE)
        links = set(zip(rows.lane[self.loose[shown]], rows.lane[shown], strict=True))
        comm = [lane for lane in rows.streams if lane != main and rows.is_comm[lane].any()]
        main_id, comm_ids = rows.lane[main.start], [rows.lane[lane.start] for lane in comm]
        links |= {(main_id, lane) for lane in comm_ids}
        links -= {(lane, main_id) for lane in comm_ids}
        for source, target in sorted(links):
            lane = rows.lanes[target]
            targets = lane.start + np.flatnonzero(self._evidence.may_wait[lane])
            held = self._held_in_every_step(rows.lanes[source], lane, targets)
            yield *self._new(held, targets), Basis.POOLED
        yield *self._waits_for_collectives(comm), Basis.POOLED

    def _places(self, lane: slice, steps: Ints) -> tuple[Ints, Ints]:
        """For each step, its first row on `lane` and how many it has there."""
        own = np.maximum.accumulate(self._rows.step[lane])
        first = np.searchsorted(own, steps)
        return lane.start + first, np.searchsorted(own, steps, side="right") - first

    def _held_in_every_step(self, source: slice, target: slice, targets: Ints) -> Ints:
        """Each target's latest candidate that is one at the same place of every like step."""
        steps, candidates = self._rows.step[targets], self._candidates(source, targets)
        (their_first, theirs), (first, ours) = (
            self._places(own, steps) for own in (source, target)
        )
        # The first step cannot show a wait for the step before it.
        known = pl.Series(candidates - their_first).scatter(
            np.flatnonzero(candidates == NONE), None
        )
        unseen = (candidates == NONE) & (their_first == source.start)
        known = known.scatter(np.flatnonzero(unseen), NONE)
        frame = pl.DataFrame({"known": known, "a": theirs, "b": ours, "place": targets - first})
        earliest = frame.select(pl.col("known").min().over("a", "b", "place").fill_null(NONE))
        pooled = np.minimum(earliest["known"].to_numpy() + their_first, candidates)
        pooled = np.where(steps == NONE, candidates, pooled)
        return np.where(pooled < source.start, NONE, pooled)

    def _waits_for_collectives(self, lanes: list[slice]) -> tuple[Ints, Ints]:
        """Gives each collective a row of the main stream that waits for it.

        Results are used in order, and each needs a wait of its own. So a prefetched gather that
        ended early goes to the next free wait, and not to the first that timing allows.
        """
        rows, main, evidence = self._rows, self._main, self._evidence
        targets = main.start + np.flatnonzero(evidence.may_wait[main])
        if not len(targets) or not lanes:
            return targets[:0], targets[:0]
        first, count = self._places(main, rows.step[targets])
        place = count * len(rows) + targets - first
        is_shown = self.loose[targets] != NONE
        slots = np.maximum(evidence.slots[targets], np.isin(place, place[is_shown]))
        at = pl.col("at")
        # Where the calls show that nothing more waits in a step, a later step does, or none.
        next_slot = pl.when("has_slot").then(at).backward_fill().fill_null(len(targets))
        earliest = pl.when("guessed").then(at).otherwise(next_slot)
        in_step = pl.DataFrame(
            {
                "at": np.arange(len(targets)),
                "step": rows.step[targets],
                "has_slot": slots > 0,
                "guessed": evidence.guessed[targets],
                "updates": rows.where(_IS_OPTIMISER)[targets] & evidence.guessed[targets],
            }
        ).select(
            last=pl.max_horizontal(earliest, at.filter("has_slot").max().over("step")),
            update=pl.max_horizontal(at, at.filter("updates").min().over("step")),
        )
        windows = pl.concat(self._windows(lane, targets, in_step) for lane in lanes)
        # Outputs take their turn only if there are waits to spare. Else the step's last has them.
        outputs = int(windows["is_output"].sum())
        spare = slots[in_step["last"].to_numpy() != np.arange(len(slots))].sum()
        take_turns = spare - (windows.height - outputs) >= outputs / 2
        # If waits are too few, a result that its own stream goes on to use needs none.
        if windows.height - outputs > slots.sum():
            windows = windows.filter(~pl.col("used_there"))
        windows = windows.drop("used_there").sort(
            pl.col("is_output") & (not take_turns), "issued", "source"
        )
        free, reached, pairs = (slots - is_shown).tolist(), Counter[tuple[int, bool]](), []
        for source, lane, is_output, low, high, shown_at, _ in windows.iter_rows():
            waiter = min(max(reached[lane, is_output], low), high)
            while waiter < high and free[waiter] <= 0:
                waiter += 1
            reached[lane, is_output] = waiter
            if waiter != shown_at:
                free[waiter] -= 1
                pairs.append((source, targets[waiter]))
        sources, waiters = np.array(pairs, np.int64).reshape(-1, 2).T
        return sources, waiters

    def _windows(self, lane: slice, targets: Ints, in_step: pl.DataFrame) -> pl.DataFrame:
        """For each collective of a stream, the first and last target that may have waited for it,
        and the first that timing shows to have waited for it or for a later one."""
        rows = self._rows
        collectives = lane.start + np.flatnonzero(rows.is_comm[lane])
        sources = self._handed_over(lane, collectives)
        held = np.maximum.accumulate(self._held_in_every_step(lane, self._main, targets))
        low = np.searchsorted(held, sources)
        collectives, sources, low = (own[low < len(held)] for own in (collectives, sources, low))
        shown = self.loose[targets]
        shown = np.where((shown >= lane.start) & (shown < lane.stop), shown, NONE)
        shown_at = np.searchsorted(np.maximum.accumulate(shown), sources)
        is_output = rows.where(_IS_OUTPUT)[collectives]
        following = np.minimum(sources + 1, lane.stop - 1)
        used_there = rows.is_comm[sources] & ~rows.is_comm[following] & ~is_output
        low = np.where(is_output, in_step["update"].to_numpy()[low], low)
        columns = {"source": sources, "lane": rows.lane[sources], "is_output": is_output}
        high = np.minimum(in_step["last"].to_numpy()[low], shown_at)
        window = {"low": low, "high": high, "shown_at": shown_at}
        return pl.DataFrame(
            columns | window | {"used_there": used_there, "issued": rows.issued[sources]}
        )

    def _handed_over(self, lane: slice, collectives: Ints) -> Ints:
        """Each collective, or the last of the kernels that were launched straight behind it."""
        rows = self._rows
        in_turn = np.diff(np.argsort(rows.enqueue_order)[lane]) == 1
        lasts = lane.start + np.flatnonzero(np.append(~in_turn | rows.is_comm[lane][1:], True))
        return np.asarray(lasts[np.searchsorted(lasts, collectives)], np.int64)
