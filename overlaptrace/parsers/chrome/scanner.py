"""Walks the event list in chunks, and narrows in on whatever the typed decoder refuses.

A chunk is cut where an event appears to end. The guess needs no check of its own: a cut inside a
string or a nested value leaves invalid JSON, just as damage does. Either way the stretch is halved
until one event is left, which `repair` reads.

msgspec skips what is not needed, and so decodes in under half the time of polars' `read_json`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.chrome.events import Event
from overlaptrace.parsers.chrome.repair import (
    EVENT_OPENING,
    LIST_END,
    REFUSALS,
    list_decoder,
    nests_deeper,
    read_event,
)
from overlaptrace.support.errors import InputError

# Small enough that a chunk and its decoded events stay in the processor's cache.
CHUNK_BYTES = 128 << 10
_SMALLEST_CHUNK = 256
_LOOKAHEAD = 32 << 10
_DECODER_DEPTH = Limits().max_nesting

_BOUNDARY = re.compile(rb"\}\s*+,\s*+(?=" + EVENT_OPENING + rb")")
_SEPARATORS = re.compile(rb"[\s,]*+")
_SOUND_SEPARATOR = re.compile(rb"\s*+(?:,\s*+[^,\]]|\]|,?\s*+\Z)")
_BARE_LIST = re.compile(rb"\s*+\[")
_LIST_OPENING = re.compile(rb'(?<!\\)"traceEvents"\s*+:\s*+\[')


@cache
def _keep_freed_memory() -> None:
    """Spares each chunk the page faults of fresh memory, which cost a fifth of a small file's time.

    glibc holds on to twice the largest block that was ever freed (see mallopt(3)).
    """
    bytes(4 << 20)


class Scanner:
    """Reads from `blocks`, which begin `offset` bytes into the file's content."""

    def __init__(self, path: Path, blocks: Iterator[bytes], limits: Limits, offset: int = 0):
        _keep_freed_memory()
        self._path = path
        self._blocks = blocks
        self._limits = limits
        self._data = b""
        self._at = 0
        self._data_offset = offset
        self._exhausted = False
        self.repaired = 0
        self.dropped: Counter[tuple[str, str]] = Counter()
        """What is left of the category and name of each event that was beyond repair."""
        self.finished = False
        self.tail: bytes | None = None
        """What follows the event list; None until the list is closed."""

    @property
    def offset(self) -> int:
        return self._data_offset + self._at

    @property
    def file_end(self) -> int | None:
        """The content's length, once all of it has been read."""
        return self._data_offset + len(self._data) if self._exhausted else None

    def read_header(self) -> bytes | None:
        """Moves to the first event and returns what came before; None for a bare list."""
        self._fill(_LOOKAHEAD)
        if bare := _BARE_LIST.match(self._data):
            self._at = bare.end()
            return None
        while not (opening := _LIST_OPENING.search(self._data)):
            if self._exhausted:
                raise InputError.about(
                    self._path,
                    "damaged",
                    "it has no traceEvents list, so it was cut off before its "
                    "first event or is not a torch.profiler trace.",
                    "Record it again.",
                )
            self._read_further("the metadata")
        self._at = opening.end()
        self._check(self._data[: self._at], "the metadata")
        return self._data[: opening.start()]

    def seek_event(self) -> None:
        """Moves to what looks like the start of an event, from anywhere in the list."""
        self._fill(_LOOKAHEAD)
        if boundary := _BOUNDARY.search(self._data, self._at):
            self._at = boundary.end()

    def events(self, model: type[Event], stop: int | None = None) -> Iterator[list[Event]]:
        """Yields events up to the first that follows a boundary at or after `stop`."""
        chunk_bytes = CHUNK_BYTES
        suspect_end = 0
        while (stop is None or self.offset <= stop) and self._at_event():
            suspect = suspect_end - self.offset
            size = chunk_bytes if suspect <= 0 else suspect // 2 if suspect > _SMALLEST_CHUNK else 0
            if stop is not None:
                size = max(0, min(size, stop - self.offset))
            events = self._decode_chunk(model, size)
            if events is not None:
                yield events
                chunk_bytes = min(2 * chunk_bytes, CHUNK_BYTES) if suspect <= 0 else chunk_bytes
            elif size > 0:
                suspect_end, chunk_bytes = self.offset + size, _SMALLEST_CHUNK
            else:
                yield self._read_one(model)

    def _decode_chunk(self, model: type[Event], size: int) -> list[Event] | None:
        self._fill(size + _LOOKAHEAD)
        earliest = self._at + size
        boundary = _BOUNDARY.search(self._data, earliest, earliest + _LOOKAHEAD)
        if boundary is None or boundary.start() - self._at >= self._limits.max_event_bytes:
            return None
        chunk = b"".join((b"[", memoryview(self._data)[self._at : boundary.start() + 1], b"]"))
        # The decoder gives up by itself at about the default depth, so only a lower limit costs.
        limit = self._limits.max_nesting
        if limit < _DECODER_DEPTH and nests_deeper(chunk, limit + 1):
            return None
        try:
            events = list_decoder(model).decode(chunk)
        except REFUSALS:
            return None
        self._at = boundary.end()
        return events

    def _read_one(self, model: type[Event]) -> list[Event]:
        while (reading := read_event(self._data, self._at, self._exhausted, model)) is None:
            self._check(self._data[self._at :], "an event")
            if self._exhausted:
                self._at = len(self._data)
                return []
            self._read_further("an event")
        self._check(self._data[self._at : self._at + reading.length], "an event")
        self._at += reading.length
        if not reading.usable:
            self.dropped[reading.event.cat[:100], reading.event.name[:1000]] += 1
            return []
        self.repaired += reading.repaired or not _SOUND_SEPARATOR.match(self._data, self._at)
        return [reading.event]

    def _at_event(self) -> bool:
        """Skips separators. False at the end of the list or of the file."""
        while True:
            self._fill(_LOOKAHEAD)
            separators = _SEPARATORS.match(self._data, self._at)
            if self._exhausted or (separators and separators.end() + 256 < len(self._data)):
                break
            self._read_further("the space between two events")
        if separators:
            opens_list = self._data[self._at - 1 : self._at] == b"["
            self.repaired += opens_list and b"," in separators[0]
            self._at = separators.end()
        if LIST_END.match(self._data, self._at):
            while not self._exhausted:
                self._read_further("the metadata")
            self.tail = self._data[self._at + 1 :]
            self._check(self.tail, "the metadata")
            self._at = len(self._data)
        self.finished = self._at == len(self._data)
        return not self.finished

    def _fill(self, needed: int) -> None:
        held = len(self._data) - self._at
        if held >= needed or self._exhausted:
            return
        # A little of what was read stays, as it shows `repair` the layout.
        kept_from = max(0, self._at - 16)
        parts: list[bytes | memoryview] = [memoryview(self._data)[kept_from:]]
        while held < needed:
            block = next(self._blocks, None)
            if block is None:
                self._exhausted = True
                break
            parts.append(block)
            held += len(block)
        self._data = b"".join(parts)
        self._data_offset += kept_from
        self._at -= kept_from

    def _read_further(self, what: str) -> None:
        held = len(self._data) - self._at
        limit = self._limits.max_event_bytes
        if held > limit + _LOOKAHEAD:
            raise self._past_limit(what, f"longer than {limit:,} bytes", "max_event_bytes")
        self._fill(min(4 * held, limit + _LOOKAHEAD) + 1)

    def _check(self, text: bytes, what: str) -> None:
        size, depth = self._limits.max_event_bytes, self._limits.max_nesting
        if len(text) > size:
            raise self._past_limit(what, f"longer than {size:,} bytes", "max_event_bytes")
        if nests_deeper(text, depth):
            raise self._past_limit(what, f"nested more than {depth:,} deep", "max_nesting")

    def _past_limit(self, what: str, how: str, setting: str) -> InputError:
        return InputError.about(
            self._path,
            "too_large",
            f"{what} near byte {self.offset:,} is {how}.",
            f"If the file is sound, raise limits.{setting} in the settings.",
        )
