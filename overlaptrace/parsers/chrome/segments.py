"""Scans a whole file, or stretches of it that separate processes can take."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.chrome.events import Collector
from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.content import ByteStream
from overlaptrace.support.errors import InputError

SEGMENT_BYTES = 8 << 20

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
    tail: bytes | None
    repaired: int
    dropped: Counter[tuple[str, str]]


SegmentMap = Callable[[Callable[[Segment], Any], list[Segment]], Iterable[Any]]
"""Like `map`, in order, but free to use other processes."""


def scan(scanner: Scanner, collector: C, stop: int | None) -> Scanned[C]:
    start, scanner.repaired, scanner.dropped = scanner.offset, 0, Counter()
    collecting = gc.isenabled()
    gc.disable()  # Nothing here makes cycles, and looking for them costs a tenth of the time.
    try:
        for events in scanner.events(collector.event_type, stop):
            collector.add(events)
    finally:
        if collecting:
            gc.enable()
    return Scanned(
        collector,
        start,
        scanner.offset,
        scanner.finished,
        scanner.tail,
        scanner.repaired,
        scanner.dropped,
    )


def scan_in_order(scanner: Scanner, collect: Callable[[], C]) -> Iterator[Scanned[C]]:
    while not scanner.finished:
        yield scan(scanner, collect(), scanner.offset + SEGMENT_BYTES)


def scan_in_parallel(
    path: Path,
    shown: Path,
    limits: Limits,
    collect: Callable[[], C],
    first_event: int,
    segment_map: SegmentMap,
) -> Iterator[Scanned[C]]:
    """Gives what `scan_in_order` would, for a plain UTF-8 file.

    Each segment guesses where its first event begins. The guess is right if the segment before
    ended there; if not, the segment is read again from where that one did end.
    """
    starts = range(first_event, max(path.stat().st_size, first_event + 1), SEGMENT_BYTES)
    segments = [
        Segment(start, None if start == starts[-1] else start + SEGMENT_BYTES, start == first_event)
        for start in starts
    ]
    scan_segment = partial(_scan_segment, path, shown, limits, collect)
    reached = first_event
    guesses = segment_map(partial(_try_segment, scan_segment), segments)
    for segment, scanned in zip(segments, guesses, strict=True):
        if scanned is None or scanned.start != reached:
            scanned = scan_segment(Segment(reached, segment.stop, True))
        yield scanned
        reached = scanned.end
        if scanned.finished:
            return


def _try_segment(
    scan_segment: Callable[[Segment], Scanned[C]], segment: Segment
) -> Scanned[C] | None:
    try:
        return scan_segment(segment)
    except InputError:
        return None  # A wrong guess can cause this. A real fault recurs when it is read again.


def _scan_segment(
    path: Path, shown: Path, limits: Limits, collect: Callable[[], C], segment: Segment
) -> Scanned[C]:
    blocks = ByteStream(path, limits.max_trace_bytes).from_offset(segment.start)
    scanner = Scanner(shown, blocks, limits, segment.start)
    if not segment.aligned:
        scanner.seek_event()
    return scan(scanner, collect(), segment.stop)
