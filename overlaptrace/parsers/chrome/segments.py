"""Scans a whole file, or stretches of it that separate processes can take."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.chrome.events import Collector, Event
from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.content import ByteStream
from overlaptrace.support.errors import InputError

SEGMENT_BYTES = 6 << 20
# Enough to spread a collector's fixed costs, and few enough to stay in the processor's cache.
_BATCH_EVENTS = 4000

C = TypeVar("C", bound=Collector)


class Segment(NamedTuple):
    start: int
    stop: int | None
    aligned: bool
    """Whether `start` is known to lie between two events."""


@dataclass
class Scanned(Generic[C]):
    collected: C
    start: int
    end: int
    finished: bool
    file_end: int | None
    tail: bytes | None
    repaired: int
    dropped: Counter[tuple[str, str]]


SegmentMap = Callable[[Callable[[Segment], Any], Iterable[Segment]], Iterable[Any]]
"""Like `Executor.map`: it takes all items before it gives a result, and keeps their order."""


def _scan(scanner: Scanner, collector: C, stop: int | None) -> Scanned[C]:
    start, scanner.repaired, scanner.dropped = scanner.offset, 0, Counter()
    batch: list[Event] = []
    for events in scanner.events(collector.event_type, stop):
        batch += events
        if len(batch) >= _BATCH_EVENTS:
            collector.add(batch)
            batch = []
    collector.add(batch)
    return Scanned(
        collector,
        start,
        scanner.offset,
        scanner.finished,
        scanner.file_end,
        scanner.tail,
        scanner.repaired,
        scanner.dropped,
    )


def scan_in_order(scanner: Scanner, collector: C) -> Iterator[Scanned[C]]:
    while not scanner.finished:
        yield _scan(scanner, collector, scanner.offset + SEGMENT_BYTES)


def scan_in_parallel(
    scan: Callable[[Segment], Scanned[C]],
    first_event: int,
    sizes: Iterable[int],
    segment_map: SegmentMap,
) -> Iterator[Scanned[C]]:
    """Gives what `scan_in_order` would, for a plain UTF-8 file that grows through `sizes`.

    Each segment guesses where its first event begins. The guess is right if the segment before
    ended there; if not, the segment is read again from where that one did end. So is one that
    ran into the end of the file before the file was whole.
    """
    segments: list[Segment] = []
    size = 0

    def as_written() -> Iterator[Segment]:
        nonlocal size
        start = first_event
        for size in sizes:
            while size - start > 1.25 * SEGMENT_BYTES:  # A scan looks ahead.
                segments.append(Segment(start, start + SEGMENT_BYTES, start == first_event))
                yield segments[-1]
                start += SEGMENT_BYTES
        segments.append(Segment(start, None, start == first_event))
        yield segments[-1]

    reached = first_event
    guesses = segment_map(partial(_try_segment, scan), as_written())
    for number, scanned in enumerate(guesses):
        if scanned is None or scanned.start != reached or scanned.file_end not in (None, size):
            scanned = scan(Segment(reached, segments[number].stop, True))
        yield scanned
        reached = scanned.end
        if scanned.finished:
            return


def _try_segment(scan: Callable[[Segment], Scanned[C]], segment: Segment) -> Scanned[C] | None:
    try:
        return scan(segment)
    except InputError:
        return None  # A wrong guess can cause this. A real fault recurs when it is read again.


def scan_segment(path: Path, shown: Path, limits: Limits, empty: C, segment: Segment) -> Scanned[C]:
    blocks = ByteStream(path, limits.max_trace_bytes).from_offset(segment.start)
    scanner = Scanner(shown, blocks, limits, segment.start)
    if not segment.aligned:
        scanner.seek_event()
    return _scan(scanner, deepcopy(empty), segment.stop)
