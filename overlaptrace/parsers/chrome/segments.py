"""Scans a whole file, or stretches of it that separate processes can take."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.content import ByteStream
from overlaptrace.parsers.kineto.columns import Columns, Wanted
from overlaptrace.parsers.kineto.events import Event, ExactEvent
from overlaptrace.support.errors import InputError

SEGMENT_BYTES = 8 << 20


class Segment(NamedTuple):
    start: int
    stop: int | None
    aligned: bool
    """Whether `start` is known to lie between two events."""


@dataclass
class Scanned:
    columns: Columns
    start: int
    end: int
    finished: bool
    tail: bytes | None
    repaired: int
    dropped: Counter[tuple[str, str]]


# Like `map`, in order, but free to use other processes. None stands for a segment that failed.
SegmentMap = Callable[
    [Callable[[Segment], Scanned | None], list[Segment]], Iterable[Scanned | None]
]


def scan(scanner: Scanner, wanted: Wanted, stop: int | None) -> Scanned:
    columns = Columns(wanted)
    start, scanner.repaired, scanner.dropped = scanner.offset, 0, Counter()
    collecting = gc.isenabled()
    gc.disable()  # Nothing here makes cycles, and looking for them costs a tenth of the time.
    try:
        for events in scanner.events(ExactEvent if wanted.exact_times else Event, stop):
            columns.add(events)
    finally:
        if collecting:
            gc.enable()
    return Scanned(
        columns,
        start,
        scanner.offset,
        scanner.finished,
        scanner.tail,
        scanner.repaired,
        scanner.dropped,
    )


def scan_in_order(scanner: Scanner, wanted: Wanted) -> Iterator[Scanned]:
    while not scanner.finished:
        yield scan(scanner, wanted, scanner.offset + SEGMENT_BYTES)


def scan_spread(
    path: Path, limits: Limits, wanted: Wanted, first_event: int, spread: SegmentMap
) -> Iterator[Scanned]:
    """For a plain UTF-8 file. Gives what `scan_in_order` would.

    Each segment guesses where its first event begins. The guess is right if the segment before
    ended there; if not, the segment is read again from where that one did end.
    """
    starts = range(first_event, max(path.stat().st_size, first_event + 1), SEGMENT_BYTES)
    segments = [
        Segment(start, None if start == starts[-1] else start + SEGMENT_BYTES, start == first_event)
        for start in starts
    ]
    reached = first_event
    guesses = spread(partial(_try_segment, path, limits, wanted), segments)
    for segment, scanned in zip(segments, guesses, strict=True):
        if scanned is None or scanned.start != reached:
            scanned = _scan_segment(path, limits, wanted, Segment(reached, segment.stop, True))
        yield scanned
        reached = scanned.end
        if scanned.finished:
            return


def _try_segment(path: Path, limits: Limits, wanted: Wanted, segment: Segment) -> Scanned | None:
    try:
        return _scan_segment(path, limits, wanted, segment)
    except InputError:
        return None  # A wrong guess can cause this. A real fault recurs when it is read again.


def _scan_segment(path: Path, limits: Limits, wanted: Wanted, segment: Segment) -> Scanned:
    blocks = ByteStream(path, limits.max_trace_bytes).from_offset(segment.start)
    scanner = Scanner(path, blocks, limits, segment.start)
    if not segment.aligned:
        scanner.seek_event()
    return scan(scanner, wanted, segment.stop)
