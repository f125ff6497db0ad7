"""Turns decoded events into compact columns, a chunk at a time.

Nothing here imports numpy or polars, so that a worker process starts quickly.
"""

import re
import zlib
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple, TypeVar, cast

from overlaptrace.parsers.chrome.events import ABSENT
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.parsers.kineto import events as kinds
from overlaptrace.parsers.kineto.events import Args, AutogradEvent, ExactEvent, KinetoEvent
from overlaptrace.parsers.runtime_calls import call_kind
from overlaptrace.parsers.sizes import byte_count, input_bytes, natural

_K = TypeVar("_K")

_NO_STREAM = 2**32 - 1
# The profiler lists it among the Python functions, even where it records none of those.
_GARBAGE_COLLECTION = "Python GC"
_MARKS = "overlaptrace:"


class Message(NamedTuple):
    """What torch recorded of the collective in one row of its table."""

    row: int
    collective: str | None
    bytes: int | None
    group: str | None
    group_size: int | None
    seq: int | None
    peer: int | None


class Origin(NamedTuple):
    """All that an event says of the process that it came from."""

    pid: int | str
    rank: int | str | None


class _Numbering(dict[_K, int]):
    """Numbers keys in the order in which they are first seen."""

    def __missing__(self, key: _K) -> int:
        self[key] = len(self)
        return self[key]


class Rows:
    """Named, timed events of one kind. Times are microseconds, as in the file."""

    def __init__(self) -> None:
        self.names = _Numbering[str]()
        self.ts = array("d")
        self.dur = array("d")
        self.integers: defaultdict[str, array[int]] = defaultdict(_integers)
        self.messages: list[Message] = []

    def __len__(self) -> int:
        return len(self.ts)

    def add(self, events: list[KinetoEvent], exact_times: bool, **integers: list[int]) -> None:
        names = self.names
        integers["name"] = [names[event.name] for event in events]
        times = [event.ts for event in events]
        if exact_times:
            parts = [_whole_and_fraction(time) for time in times]
            times = [whole for whole, _ in parts]
            integers["fraction_ns"] = [fraction for _, fraction in parts]
        self.ts.fromlist(times)
        self.dur.fromlist([event.dur for event in events])
        for column, values in integers.items():
            try:
                self.integers[column].fromlist(values)
            except OverflowError:
                self.integers[column].fromlist(list(map(_in_63_bits, values)))


def _integers() -> "array[int]":
    return array("q")


def _in_63_bits(identifier: int) -> int:
    """An id that fits a column. A larger one is an address, whose low bits tell it apart."""
    return identifier if -(2**63) <= identifier < 2**63 else 2**62 + identifier % 2**62


def _whole_and_fraction(time: float | Decimal) -> tuple[float, int]:
    exact = Decimal(time)
    if not exact.is_finite() or not 0 < exact < kinds.LATEST_MICROSECOND:
        return ABSENT, 0
    return int(exact), round(exact % 1 * 1000)


def id_number(identifier: int | str) -> int:
    """An id as a number. Old files write them as text, such as `stream 7`."""
    if isinstance(identifier, int):
        return _in_63_bits(identifier)
    digits = re.fullmatch(r"\D{0,20}?(-?[0-9]{1,18})\D{0,2}", identifier)
    return int(digits[1]) if digits else zlib.crc32(identifier.encode())


def _devices(events: list[KinetoEvent]) -> list[int]:
    return [e.args.device if e.args.device >= 0 else id_number(e.pid) for e in events]


def _text(value: object) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None


def _number(value: object) -> int:
    return ABSENT if (number := natural(value)) is None else number


@dataclass
class Columns:
    """What a stretch of the event list holds. Each option costs time."""

    exact_times: bool = False
    with_origins: bool = False
    """Gives each row an `origin`, its position in `origins`."""
    with_ops: bool = True
    """Without, only the ops that may be steps, labels or collectives are kept."""
    with_autograd: bool = False
    tables: defaultdict[str, Rows] = field(default_factory=lambda: defaultdict(Rows))
    origins: _Numbering[Origin] = field(default_factory=_Numbering)
    groups: set[tuple[str, str | None, int | None, str | None]] = field(default_factory=set)
    """Name, description, size and members, as the arguments of collectives give them."""
    kernel_sources: set[tuple[int | str, int | str | None, int]] = field(default_factory=set)
    """The pid, rank and device of the kernels."""
    call_sources: set[tuple[int | str, int | str | None]] = field(default_factory=set)
    op_sources: set[tuple[int | str, int | str | None]] = field(default_factory=set)
    categories: set[str] = field(default_factory=set)
    pid: int | None = None

    @property
    def event_type(self) -> type[KinetoEvent]:
        if self.exact_times:
            return ExactEvent
        return AutogradEvent if self.with_autograd else KinetoEvent

    def add(self, events: list[KinetoEvent]) -> None:
        by_category: defaultdict[str, list[KinetoEvent]] = defaultdict(list)
        for event in events:
            by_category[event.cat].append(event)
        for cat, own in by_category.items():
            self.categories.add(category := kinds.category_of(cat))
            if category in _READERS:
                _READERS[category](self, own)

    def _add_work(self, events: list[KinetoEvent]) -> None:
        activity = kinds.WORK_CATEGORIES[kinds.category_of(events[0].cat)]
        args = [event.args for event in events]
        if activity == "kernel":
            self._add_messages(activity, args)
            self.kernel_sources |= {(e.pid, e.args.rank, e.args.device) for e in events}
            own = {
                "grid": [(grid := each.grid).x * grid.y * grid.z for each in args],
                "block": [(block := each.block).x * block.y * block.z for each in args],
            }
        else:
            own = {"bytes": [each.bytes for each in args]}
        self._add_rows(
            activity,
            events,
            device=_devices(events),
            stream=[e.args.stream if e.args.stream >= 0 else id_number(e.tid) for e in events],
            correlation=[each.correlation for each in args],
            **own,
        )

    def _add_calls(self, events: list[KinetoEvent]) -> None:
        calls = [event for event in events if call_kind(event.name)]
        self.call_sources |= {(event.pid, event.args.rank) for event in calls}
        self._add_host_rows("calls", calls, correlation=[e.args.correlation for e in calls])

    def _add_annotations(self, events: list[KinetoEvent]) -> None:
        self._add_host_rows("annotations", events, bytes=list(map(_message_bytes, events)))

    def _add_ops(self, events: list[KinetoEvent]) -> None:
        if self.with_ops:
            if not self.call_sources:  # Ops tell processes apart only where nothing is launched.
                self.op_sources |= {(event.pid, event.args.rank) for event in events}
            self._add_host_rows("ops", events)
            if self.with_autograd:
                self._add_autograd(cast("list[AutogradEvent]", events))
        else:
            self._note_pid(events)
            self._add_host_rows("ops", [event for event in events if "::" not in event.name])
        if described := [event for event in events if event.args.collective is not None]:
            self._add_messages("messages", [event.args for event in described])
            self._add_host_rows("messages", described)

    def _add_autograd(self, ops: list[AutogradEvent]) -> None:
        own = [op for op in ops if op.args.sequence is not None or "autograd::" in op.name]
        self._add_host_rows(
            "autograd",
            list(own),
            sequence=[_number(op.args.sequence) for op in own],
            forward_thread=[_number(op.args.forward_thread) for op in own],
        )

    def _add_python_functions(self, events: list[KinetoEvent]) -> None:
        self._note_pid(events)
        if collections := [event for event in events if event.name == _GARBAGE_COLLECTION]:
            self._add_annotations(collections)
            events = [event for event in events if event.name != _GARBAGE_COLLECTION]
        if self.with_ops:
            for table, is_mark in (("python", False), ("marks", True)):
                own = [e for e in events if e.name.startswith(_MARKS) == is_mark]
                self._add_host_rows(table, own)

    def _add_syncs(self, events: list[KinetoEvent]) -> None:
        def known(values: list[object]) -> list[int]:
            numbers = (each if type(each) is int else natural(each) for each in values)
            return [ABSENT if each in (None, _NO_STREAM) else each or 0 for each in numbers]

        self._add_rows(
            "syncs" if kinds.category_of(events[0].cat) == kinds.SYNC else "records",
            events,
            device=_devices(events),
            correlation=[event.args.correlation for event in events],
            own_stream=known([event.args.stream for event in events]),
            on_stream=known([event.args.on_stream for event in events]),
            on_correlation=known([event.args.on_correlation for event in events]),
        )

    def _add_messages(self, table: str, args: list[Args]) -> None:
        rows = self.tables[table]
        for row, each in enumerate(args, len(rows)):
            if each.collective is not None:
                rows.messages.append(message := _message(row, each))
                if message.group is not None:
                    description, ranks = _text(each.group_description), _text(each.group_ranks)
                    self.groups.add((message.group, description, message.group_size, ranks))

    def _note_pid(self, events: list[KinetoEvent]) -> None:
        if self.pid is None:
            self.pid = id_number(events[0].pid)

    def _add_host_rows(self, table: str, events: list[KinetoEvent], **integers: list[int]) -> None:
        if events:
            self._note_pid(events)
            threads = [tid if type(tid := e.tid) is int else id_number(tid) for e in events]
            self._add_rows(table, events, thread=threads, **integers)

    def _add_rows(self, table: str, events: list[KinetoEvent], **integers: list[int]) -> None:
        if self.with_origins:
            integers["origin"] = [self.origins[Origin(e.pid, e.args.rank)] for e in events]
        self.tables[table].add(events, self.exact_times, **integers)


_READERS = {
    **dict.fromkeys(kinds.WORK_CATEGORIES, Columns._add_work),
    **dict.fromkeys(kinds.CALL_CATEGORIES, Columns._add_calls),
    **dict.fromkeys(kinds.OP_CATEGORIES, Columns._add_ops),
    kinds.ANNOTATION: Columns._add_annotations,
    kinds.PYTHON_FUNCTION: Columns._add_python_functions,
    kinds.SYNC: Columns._add_syncs,
    kinds.EVENT_RECORD: Columns._add_syncs,
}


def _message_bytes(event: KinetoEvent) -> int:
    if not event.name.startswith(("nccl:", "gloo:")):
        return ABSENT
    size = input_bytes(bytes(event.args.input_dims), bytes(event.args.input_types))
    return ABSENT if size is None else size


def _message(row: int, args: Args) -> Message:
    collective = collective_of(_text(args.collective) or "")
    fills_output = collective in ("all_gather", "gather", "recv")
    elements = args.elements_out if fills_output else args.elements_in
    return Message(
        row,
        collective,
        byte_count(natural(elements), args.dtype),
        _text(args.group),
        natural(args.group_size),
        natural(args.seq),
        natural(args.source if collective == "recv" else args.destination),
    )
