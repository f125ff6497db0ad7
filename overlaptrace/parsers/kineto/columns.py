"""Turns decoded events into compact columns, a batch at a time.

Workers run this, so it imports neither numpy nor polars at its start.
"""

import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple, Self, TypeVar

from overlaptrace.parsers.chrome.events import ABSENT
from overlaptrace.parsers.chrome.repair import decode_args
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.parsers.kineto import events as kinds
from overlaptrace.parsers.kineto.events import (
    DeviceArgs,
    ExactEvent,
    HostArgs,
    KinetoEvent,
    MessageArgs,
    Shapes,
    SyncArgs,
)
from overlaptrace.parsers.runtime_calls import call_kind
from overlaptrace.parsers.sizes import byte_count, input_bytes, natural

_K = TypeVar("_K")
_Id = int | str

_NO_STREAM = 2**32 - 1
# The profiler lists it among the Python functions, even where it records none of those.
_GARBAGE_COLLECTION = "Python GC"
_MARKS = "overlaptrace:"
_LISTS_A_GPU = re.compile(rb'"(device|compute)Properties"\s*:\s*\[\s*\{')
_WITH_STACK = re.compile(rb'"with_stack"\s*:\s*(1|true)')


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

    pid: _Id
    rank: _Id | None


class _Numbering(dict[_K, int]):
    """Numbers keys in the order in which they are first seen."""

    def __missing__(self, key: _K) -> int:
        self[key] = len(self)
        return self[key]


class Rows:
    """Named, timed events of one kind. Times are microseconds, as in the file."""

    def __init__(self) -> None:
        self.names = _Numbering[str]()
        self.columns: defaultdict[str, bytearray] = defaultdict(bytearray)
        """Eight bytes a row: floats in `ts` and `dur`, and integers in the others."""
        self.messages: list[Message] = []

    def __len__(self) -> int:
        return len(self.columns["ts"]) // 8

    def add(self, events: list[KinetoEvent], exact_times: bool, **integers: list[int]) -> None:
        names = self.names
        integers["name"] = [names[event.name] for event in events]
        times = [event.ts for event in events]
        if exact_times:
            parts = [_whole_and_fraction(time) for time in times]
            times = [whole for whole, _ in parts]
            integers["fraction_ns"] = [fraction for _, fraction in parts]
        # `struct` packs three times as fast as `array`.
        floats = struct.Struct(f"{len(events)}d")
        self.columns["ts"] += floats.pack(*times)
        self.columns["dur"] += floats.pack(*[event.dur for event in events])
        for column, values in integers.items():
            self.columns[column] += _packed(values)

    def extend(self, following: Self, origins: list[int]) -> None:
        """`origins` has the number here of each origin there."""
        import numpy as np

        first = len(self)
        self.messages += [each._replace(row=first + each.row) for each in following.messages]
        numberings = {"name": [self.names[name] for name in following.names], "origin": origins}
        for column, values in following.columns.items():
            if numbers := numberings.get(column):
                renumbered = np.array(numbers, np.int64)[np.frombuffer(values, np.int64)]
                self.columns[column] += renumbered.tobytes()
            else:
                self.columns[column] += values


def _packed(integers: list[int]) -> bytes:
    try:
        return struct.pack(f"{len(integers)}q", *integers)
    except struct.error:
        return _packed(list(map(_in_63_bits, integers)))


def _in_63_bits(identifier: int) -> int:
    """An id that fits a column. A larger one is an address, whose low bits tell it apart."""
    return identifier if -(2**63) <= identifier < 2**63 else 2**62 + identifier % 2**62


def _whole_and_fraction(time: float | Decimal) -> tuple[float, int]:
    exact = Decimal(time)
    if not exact.is_finite() or not 0 < exact < kinds.LATEST_MICROSECOND:
        return ABSENT, 0
    return int(exact), round(exact % 1 * 1000)


def id_number(identifier: _Id) -> int:
    """An id as a number. Old files write them as text, such as `stream 7`."""
    if isinstance(identifier, int):
        return _in_63_bits(identifier)
    digits = re.fullmatch(r"\D{0,20}?(-?[0-9]{1,18})\D{0,2}", identifier)
    return int(digits[1]) if digits else zlib.crc32(identifier.encode())


def _devices(events: list[KinetoEvent], args: list[DeviceArgs] | list[SyncArgs]) -> list[int]:
    return _or_from([each.device for each in args], (event.pid for event in events))


def _or_from(numbers: list[int], ids: Iterable[_Id]) -> list[int]:
    """`numbers`, of which those that are absent come from `ids`."""
    if min(numbers) >= 0:
        return numbers
    return [n if n >= 0 else id_number(each) for n, each in zip(numbers, ids, strict=True)]


def _host_args(events: list[KinetoEvent]) -> list[HostArgs]:
    return decode_args(events, HostArgs)[0]


def _origins(events: list[KinetoEvent], args: list[HostArgs]) -> set[tuple[_Id, _Id | None]]:
    return {(event.pid, own.rank) for event, own in zip(events, args, strict=True)}


def _text(value: object) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None


def _number(value: object) -> int:
    return ABSENT if (number := natural(value)) is None else number


class Detail(NamedTuple):
    """What to keep beyond the least. Each costs time."""

    exact_times: bool = False
    origins: bool = False
    """Gives each row an `origin`, its position in `Columns.origins`."""
    ops: bool = True
    """Without, only the ops that may be steps, labels or collectives are kept."""
    autograd: bool = False


@dataclass
class Columns:
    """What a stretch of the event list holds."""

    detail: Detail
    tables: defaultdict[str, Rows] = field(default_factory=lambda: defaultdict(Rows))
    origins: _Numbering[Origin] = field(default_factory=_Numbering)
    groups: set[tuple[str, str | None, int | None, str | None]] = field(default_factory=set)
    """Name, description, size and members, as the arguments of collectives give them."""
    kernel_sources: set[tuple[_Id, _Id | None, int]] = field(default_factory=set)
    """The pid, rank and device of the kernels."""
    call_sources: set[tuple[_Id, _Id | None]] = field(default_factory=set)
    op_sources: set[tuple[_Id, _Id | None]] = field(default_factory=set)
    categories: set[str] = field(default_factory=set)
    pid: int = ABSENT
    repaired: int = 0
    """The device work and collectives that had a damaged argument."""

    @property
    def event_type(self) -> type[KinetoEvent]:
        return ExactEvent if self.detail.exact_times else KinetoEvent

    def extend(self, following: Self) -> None:
        origins = [self.origins[each] for each in following.origins]
        for name, rows in following.tables.items():
            self.tables[name].extend(rows, origins)
        self.groups |= following.groups
        self.kernel_sources |= following.kernel_sources
        self.call_sources |= following.call_sources
        self.op_sources |= following.op_sources
        self.categories |= following.categories
        self.pid = following.pid if self.pid < 0 else self.pid
        self.repaired += following.repaired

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
        args, damaged = decode_args(events, DeviceArgs)
        self.repaired += damaged
        if activity == "kernel":
            rows = [row for row, each in enumerate(args) if each.collective is not None]
            messages, damaged = decode_args([events[row] for row in rows], MessageArgs)
            self.repaired += damaged
            self._add_messages(activity, zip(rows, messages, strict=True))
            self.kernel_sources |= {
                (e.pid, a.rank, a.device) for e, a in zip(events, args, strict=True)
            }
            own = {
                "grid": [(grid := each.grid).x * grid.y * grid.z for each in args],
                "block": [(block := each.block).x * block.y * block.z for each in args],
            }
        else:
            own = {"bytes": [each.bytes for each in args]}
        self._add_rows(
            activity,
            events,
            device=_devices(events, args),
            stream=_or_from([each.stream for each in args], (event.tid for event in events)),
            correlation=[each.correlation for each in args],
            **own,
        )

    def _add_calls(self, events: list[KinetoEvent]) -> None:
        calls = [event for event in events if call_kind(event.name)]
        args = _host_args(calls)
        self.call_sources |= _origins(calls, args)
        self._add_host_rows("calls", calls, correlation=[each.correlation for each in args])

    def _add_annotations(self, events: list[KinetoEvent]) -> None:
        self._add_host_rows("annotations", events, bytes=list(map(_message_bytes, events)))

    def _add_ops(self, events: list[KinetoEvent]) -> None:
        self._note_pid(events)
        # `record_param_comms`, which describes a collective, is one of these.
        bare = [event for event in events if "::" not in event.name]
        self._add_host_rows("ops", events if self.detail.ops else bare)
        if self.detail.ops and not self.call_sources:
            self._note_op_sources(events)
        if self.detail.autograd:
            self._add_autograd(events)
        args, damaged = decode_args(bare, MessageArgs)
        self.repaired += damaged
        if described := [row for row, each in enumerate(args) if each.collective is not None]:
            self._add_messages("messages", enumerate(args[row] for row in described))
            self._add_host_rows("messages", [bare[row] for row in described])

    def _note_op_sources(self, ops: list[KinetoEvent]) -> None:
        """Ops tell processes apart where nothing is enqueued."""
        # A script that adds ranks adds them to all of a trace's events.
        if any(each.rank is not None for each in _host_args([ops[0], ops[-1]])):
            self.op_sources |= _origins(ops, _host_args(ops))
        else:
            self.op_sources |= {(pid, None) for pid in {op.pid for op in ops}}

    def _add_autograd(self, ops: list[KinetoEvent]) -> None:
        own = [
            (op, args)
            for op, args in zip(ops, _host_args(ops), strict=True)
            if args.sequence is not None or "autograd::" in op.name
        ]
        self._add_host_rows(
            "autograd",
            [op for op, _ in own],
            sequence=[_number(args.sequence) for _, args in own],
            forward_thread=[_number(args.forward_thread) for _, args in own],
        )

    def _add_python_functions(self, events: list[KinetoEvent]) -> None:
        self._note_pid(events)
        if collections := [event for event in events if event.name == _GARBAGE_COLLECTION]:
            self._add_annotations(collections)
            events = [event for event in events if event.name != _GARBAGE_COLLECTION]
        if self.detail.ops:
            for table, is_mark in (("python", False), ("marks", True)):
                own = [e for e in events if e.name.startswith(_MARKS) == is_mark]
                self._add_host_rows(table, own)

    def _add_syncs(self, events: list[KinetoEvent]) -> None:
        def known(values: list[object]) -> list[int]:
            numbers = (each if type(each) is int else natural(each) for each in values)
            return [ABSENT if each in (None, _NO_STREAM) else each or 0 for each in numbers]

        args, _ = decode_args(events, SyncArgs)
        self._add_rows(
            "syncs" if kinds.category_of(events[0].cat) == kinds.SYNC else "records",
            events,
            device=_devices(events, args),
            correlation=[each.correlation for each in args],
            own_stream=known([each.stream for each in args]),
            on_stream=known([each.on_stream for each in args]),
            on_correlation=known([each.on_correlation for each in args]),
        )

    def _add_messages(self, table: str, described: Iterable[tuple[int, MessageArgs]]) -> None:
        """`described` counts from the first of the rows that are about to be added."""
        rows = self.tables[table]
        for row, args in described:
            rows.messages.append(message := _message(len(rows) + row, args))
            if message.group is not None:
                description, ranks = _text(args.group_description), _text(args.group_ranks)
                self.groups.add((message.group, description, message.group_size, ranks))

    def _note_pid(self, events: list[KinetoEvent]) -> None:
        if self.pid < 0:
            self.pid = id_number(events[0].pid)

    def _add_host_rows(self, table: str, events: list[KinetoEvent], **integers: list[int]) -> None:
        if events:
            self._note_pid(events)
            threads = [tid if type(tid := e.tid) is int else id_number(tid) for e in events]
            self._add_rows(table, events, thread=threads, **integers)

    def _add_rows(self, table: str, events: list[KinetoEvent], **integers: list[int]) -> None:
        if self.detail.origins:
            pairs = zip(events, _host_args(events), strict=True)
            integers["origin"] = [self.origins[Origin(e.pid, args.rank)] for e, args in pairs]
        self.tables[table].add(events, self.detail.exact_times, **integers)


def columns_for(host: bool, header: bytes) -> Columns:
    """Empty columns, with the detail that a file with this header will likely need."""
    # On a CPU the ops are the work. Elsewhere they are most of the file, and no figure needs them.
    ops = host or not _LISTS_A_GPU.search(header)
    return Columns(Detail(ops=ops, autograd=ops and bool(_WITH_STACK.search(header))))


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
    (shapes,), _ = decode_args([event], Shapes)
    size = input_bytes(shapes.dims, shapes.types)
    return ABSENT if size is None else size


def _message(row: int, args: MessageArgs) -> Message:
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
