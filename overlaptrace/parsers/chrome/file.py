"""One pass over a file, from its header to its tail."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic

from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.chrome.segments import (
    C,
    Scanned,
    SegmentMap,
    scan_in_order,
    scan_in_parallel,
    scan_segment,
)
from overlaptrace.parsers.content import ByteStream
from overlaptrace.parsers.reader import ReadOptions

_SHARE_OF_FREE_SPACE = 0.25


class _NoRoomError(Exception):
    """The temporary folder cannot take a file's content."""


@dataclass
class ScannedFile(Generic[C]):
    header: bytes | None
    """What precedes the event list; None for a bare list."""
    collected: C
    tail: bytes | None = None
    """What follows it; None if the list was never closed."""
    repaired: int = 0
    dropped: Counter[tuple[str, str]] = field(default_factory=Counter)
    """What is left of the category and name of each event that was beyond repair."""
    stream_damage: str | None = None

    def add(self, part: Scanned[C]) -> None:
        if part.collected is not self.collected:
            self.collected.extend(part.collected)
        self.tail = part.tail
        self.repaired += part.repaired
        self.dropped += part.dropped


def scan_file(path: Path, options: ReadOptions, collect: Callable[[bytes], C]) -> ScannedFile[C]:
    """Gives all events to the collector that `collect` makes for the file's header."""
    stream = ByteStream(path, options.limits.max_trace_bytes)
    scanner = Scanner(options.shown, iter(stream), options.limits)
    header = scanner.read_header()
    file = ScannedFile(header, collect(header or b""))
    if options.segment_map is not None:
        with suppress(_NoRoomError):
            _scan_apart(file, stream, scanner.offset, options, options.segment_map)
            return file
    for part in scan_in_order(scanner, file.collected):
        file.add(part)
        options.advance(stream.position)
    file.stream_damage = stream.damage
    return file


def _scan_apart(
    file: ScannedFile[C],
    stream: ByteStream,
    first_event: int,
    options: ReadOptions,
    segment_map: SegmentMap,
) -> None:
    """Processes can share only a plain file, so any other is unpacked as they read it."""
    size = stream.path.stat().st_size
    with ExitStack() as stack:
        plain, sizes = stream.path, iter([size])
        if not stream.is_plain:
            folder = stack.enter_context(TemporaryDirectory(prefix="overlaptrace-"))
            stream = ByteStream(stream.path, options.limits.max_trace_bytes)
            plain = Path(folder, "trace.json")
            sizes = _unpack(stream, plain)
        scan = partial(scan_segment, plain, options.shown, options.limits, deepcopy(file.collected))
        for part in scan_in_parallel(scan, first_event, sizes, segment_map):
            file.add(part)
            options.advance(part.end * size // plain.stat().st_size)
    file.stream_damage = stream.damage


def _unpack(stream: ByteStream, target: Path) -> Iterator[int]:
    """Writes the content to `target`, and yields its size as it grows."""
    room = _SHARE_OF_FREE_SPACE * shutil.disk_usage(target.parent).free
    try:
        with target.open("wb") as file:
            for block in stream:
                if file.tell() + len(block) > room:
                    raise _NoRoomError
                file.write(block)
                file.flush()
                yield file.tell()
    except OSError:  # A quota, or another writer that filled the disk.
        raise _NoRoomError from None
