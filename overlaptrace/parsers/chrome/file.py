"""One pass over a file, from its header to its tail."""

import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic, TypeVar

from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.chrome.segments import C, scan_in_order, scan_in_parallel
from overlaptrace.parsers.content import ByteStream
from overlaptrace.parsers.head import Head
from overlaptrace.parsers.reader import ReadOptions

_P = TypeVar("_P")
_SHARE_OF_FREE_SPACE = 0.25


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
    most_bytes = options.limits.max_trace_bytes
    stream = ByteStream(path, most_bytes)
    if options.segment_map is None or not Head(path).compressed:
        return _scan(stream, options, collect, finish)
    with TemporaryDirectory(prefix="overlaptrace-") as folder:
        # Processes can share only a plain file.
        if _unpack(stream, plain := Path(folder, "trace.json")):
            share = path.stat().st_size / max(plain.stat().st_size, 1)
            scaled = replace(options, advance=lambda done: options.advance(int(share * done)))
            file = _scan(ByteStream(plain, most_bytes), scaled, collect, finish)
            return replace(file, stream_damage=stream.damage)
    return _scan(ByteStream(path, most_bytes), options, collect, finish)


def _unpack(stream: ByteStream, target: Path) -> bool:
    """Writes the content to `target`, and says whether there was room for it."""
    room = _SHARE_OF_FREE_SPACE * shutil.disk_usage(target.parent).free
    try:
        with target.open("wb") as file:
            for block in stream:
                if file.tell() + len(block) > room:
                    return False
                file.write(block)
    except OSError:  # A quota, or another writer that filled the disk.
        return False
    return True


def _scan(
    stream: ByteStream, options: ReadOptions, collect: Callable[[], C], finish: Callable[[C], _P]
) -> ScannedFile[_P]:
    path = stream.path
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
