"""The stream waits that a profiler recorded, as pairs of rows.

A wait refers to a position on a stream. What stands there may be another wait, which is followed
through to the rows behind it.
"""

from bisect import bisect_right
from collections import defaultdict
from operator import itemgetter

import numpy as np

from overlaptrace.analysis.graph.building.lines import Lines
from overlaptrace.analysis.graph.building.rows import BEFORE_THE_CAPTURE, Rows
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.support.arrays import Ints

Stream = tuple[int, int]
"""Device, or NONE, and stream."""


class RecordedWaits:
    def __init__(self, rows: Rows, waits: Lines) -> None:
        self.exist = len(waits) > 0
        self.unsourced = np.zeros(len(rows), np.int64)
        """For each row, how many waits just before it were recorded without their source."""
        self.asked_ns = np.full(len(rows), BEFORE_THE_CAPTURE)
        """When the last of those was asked for."""
        self._rows = rows
        self._lanes: dict[Stream, tuple[int, list[int]]] = {}
        self._pending = defaultdict[Stream, list[tuple[int, int, frozenset[int]]]](list)
        self._pairs: set[tuple[int, int]] = set()
        ids, devices, numbers = map(rows.numbers, ("correlation", "device", "stream"))
        for lane in rows.streams:
            stream = int(devices[lane.start]), int(numbers[lane.start])
            self._lanes[stream] = lane.start, np.maximum.accumulate(ids[lane]).tolist()
        self._by_number = {stream[1]: stream for stream in self._lanes}
        columns = ("stream", "correlation", "on_stream", "on_correlation", "launch_ns")
        for device, wait in zip(
            waits.numbers("device").tolist(), waits.tuples(*columns), strict=True
        ):
            if None not in wait[:2]:
                self._add(device, *wait)

    def pairs(self) -> tuple[Ints, Ints]:
        """The awaited rows, and the rows that wait for them."""
        rows = self._rows
        source, target = np.array(sorted(self._pairs), np.int64).reshape(-1, 2).T
        # A row that began before the other ended did not wait for it, whatever the record says.
        held = rows.end[source] <= rows.start[target] + rows.tolerances.skew_ns
        kept = held & (rows.lane[source] != rows.lane[target])
        return source[kept], target[kept]

    def rows_up_to(self, device: int, number: int, correlation: int) -> frozenset[int]:
        """The rows that must end before a stream reaches the position of `correlation`."""
        stream = self._stream(device, number)
        last = self._last_row(stream, correlation)
        pending = self._pending[stream]
        count = bisect_right(pending, correlation, key=itemgetter(0))
        behind = pending[count - 1][2] if count and pending[count - 1][1] == last else frozenset()
        return behind if last == NONE else behind | {last}

    def _add(
        self,
        device: int,
        number: int,
        correlation: int,
        on_stream: int | None,
        on_correlation: int | None,
        launch_ns: int | None,
    ) -> None:
        stream = self._stream(device, number)
        first, ids = self._lanes.get(stream, (0, []))
        ahead = bisect_right(ids, correlation)
        waiter = first + ahead if ahead < len(ids) else NONE
        if on_stream is None or on_correlation is None:
            if waiter != NONE:
                self.unsourced[waiter] += 1
                self.asked_ns[waiter] = launch_ns or self._rows.issued[waiter]
            return
        sources = self.rows_up_to(device, on_stream, on_correlation)
        if waiter != NONE:
            self._pairs.update((source, waiter) for source in sources)
        last, pending = self._last_row(stream, correlation), self._pending[stream]
        if pending and pending[-1][1] == last:
            # Only the latest row of each stream matters, which keeps a long run of waits small.
            lanes = self._rows.lane
            sources = frozenset(
                {lanes[row]: row for row in sorted(sources | pending[-1][2])}.values()
            )
        pending.append((correlation, last, sources))

    def _stream(self, device: int, number: int) -> Stream:
        """A record names the waiting stream's device, which need not be the awaited one's."""
        if (device, number) in self._lanes:
            return device, number
        return self._by_number.get(number, (NONE, number))

    def _last_row(self, stream: Stream, correlation: int) -> int:
        first, ids = self._lanes.get(stream, (0, []))
        count = bisect_right(ids, correlation)
        return first + count - 1 if count else NONE
