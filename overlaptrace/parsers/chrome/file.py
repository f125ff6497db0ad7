"""One pass over a file, from its header to its tail."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.chrome.segments import C, scan_in_order, scan_in_parallel
from overlaptrace.parsers.content import ByteStream
from overlaptrace.parsers.reader import ReadOptions

_P = TypeVar("_P")


@dataclass
class ScannedFile(Generic[_P]):
    header: bytes | None
    """What precedes the event list; None for a bare list."""
    tail: bytes | None = None
    """What follows it; None if the list was never closed."""
    parts: list[_P] = field(default_factory=list)
    repaired: int = 0
    dropped: Counter[tuple[str, str]] = field(default_factory=Counter)
    """What is left of the category and name of each event that was beyond repair."""
    stream_damage: str | None = None


def scan_file(
    path: Path, options: ReadOptions, collect: Callable[[], C], finish: Callable[[C], _P]
) -> ScannedFile[_P]:
    """Gives each stretch of events to a new collector, and that to `finish` in this process."""
    stream = ByteStream(path, options.limits.max_trace_bytes)
    scanner = Scanner(options.shown, iter(stream), options.limits)
    file = ScannedFile[_P](scanner.read_header())
    if options.segment_map is not None and stream.is_plain:
        parts = scan_in_parallel(
            path, options.shown, options.limits, collect, scanner.offset, options.segment_map
        )
    else:
        parts = scan_in_order(scanner, collect)
    for part in parts:
        file.parts.append(finish(part.collected))
        file.tail = part.tail
        file.repaired += part.repaired
        file.dropped += part.dropped
        options.advance(part.end if stream.is_plain else stream.position)
    file.stream_damage = stream.damage
    return file
