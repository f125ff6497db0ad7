"""Turns decoded events into compact columns, a chunk at a time.

Nothing here imports numpy or polars, so that a worker process starts quickly.
"""

import re
import zlib
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from overlaptrace.parsers.kineto import events as kinds
from overlaptrace.parsers.kineto.events import ABSENT, Args, Event
from overlaptrace.parsers.runtime_calls import call_kind
from overlaptrace.parsers.sizes import byte_count, input_bytes, natural


class Wanted(NamedTuple):
    """What a scan keeps beyond the usual. Each costs time, and few traces need it."""

    ops: bool = False
    exact_times: bool = False
    step_marker: str | None = None


class CollectiveArgs(NamedTuple):
    row: int
    collective_name: str
    bytes_in: int | None
    bytes_out: int | None
    group: str | None
    group_size: int | None
    seq: int | None


class Wait(NamedTuple):
    device: int
    stream: int
    correlation: int
    on_stream: int | None
    on_correlation: int | None


class _Numbering(dict[str, int]):
    """Numbers names in the order in which they are first seen."""

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]


class Rows:
    """Named, timed events of one kind. Times are microseconds, as in the file."""

    def __init__(self) -> None:
        self.names = _Numbering()
        self.ts = array("d")
        self.dur = array("d")
        self.integers: defaultdict[str, array[int]] = defaultdict(_integers)

    def __len__(self) -> int:
        return len(self.ts)

    def add(self, events: list[Event], exact_times: bool, **integers: list[int]) -> None:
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
            self.integers[column].fromlist(values)


def _integers() -> "array[int]":
    return array("q")


def _whole_and_fraction(time: float | Decimal) -> tuple[float, int]:
    exact = Decimal(time)
    if not exact.is_finite() or not 0 < exact < kinds.LATEST_MICROSECOND:
        return ABSENT, 0
    return int(exact), round(exact % 1 * 1000)


def _number(identifier: int | str) -> int:
    """Old files write ids as text, such as `stream 7`."""
    if isinstance(identifier, int):
        return identifier
    digits = re.fullmatch(r"\D{0,20}?(-?[0-9]{1,18})\D{0,2}", identifier)
    return int(digits[1]) if digits else zlib.crc32(identifier.encode())


def _threads(events: list[Event]) -> list[int]:
    return [tid if type(tid := event.tid) is int else _number(tid) for event in events]


def _text(value: object) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None


@dataclass
class Columns:
    """What a stretch of the event list holds."""

    wanted: Wanted
    work: defaultdict[str, Rows] = field(default_factory=lambda: defaultdict(Rows))
    collectives: list[CollectiveArgs] = field(default_factory=list)
    calls: Rows = field(default_factory=Rows)
    annotations: Rows = field(default_factory=Rows)
    ops: Rows = field(default_factory=Rows)
    waits: list[Wait] = field(default_factory=list)
    pid: int | None = None
    call_pids: set[int | str] = field(default_factory=set)
    op_pids: set[int | str] = field(default_factory=set)

    def add(self, events: list[Event]) -> None:
        by_category: defaultdict[str, list[Event]] = defaultdict(list)
        for event in events:
            by_category[event.cat].append(event)
        for category, own in by_category.items():
            if category in _READERS:
                _READERS[category](self, own)

    def _add_work(self, events: list[Event]) -> None:
        category = kinds.WORK_CATEGORIES[events[0].cat]
        rows = self.work[category]
        args = [event.args for event in events]
        if category == "kernel":
            self.collectives += [
                _collective(row, each)
                for row, each in enumerate(args, len(rows))
                if each.collective is not None
            ]
            own = {
                "grid": [(grid := each.grid).x * grid.y * grid.z for each in args],
                "block": [(block := each.block).x * block.y * block.z for each in args],
            }
        else:
            own = {"bytes": [each.bytes for each in args]}
        rows.add(
            events,
            self.wanted.exact_times,
            device=[e.args.device if e.args.device >= 0 else _number(e.pid) for e in events],
            stream=[e.args.stream if e.args.stream >= 0 else _number(e.tid) for e in events],
            correlation=[each.correlation for each in args],
            **own,
        )

    def _add_calls(self, events: list[Event]) -> None:
        calls = [event for event in events if call_kind(event.name)]
        self.call_pids |= {event.pid for event in calls}
        correlations = [event.args.correlation for event in calls]
        self._add_host_rows(self.calls, calls, correlation=correlations)

    def _add_annotations(self, events: list[Event]) -> None:
        self._add_host_rows(self.annotations, events, bytes=list(map(_message_bytes, events)))

    def _add_ops(self, events: list[Event]) -> None:
        if not self.wanted.ops:
            # Before 2022 steps and labels were ops too. Unlike real ops they have no namespace.
            marker = self.wanted.step_marker
            events = [
                event
                for event in events
                if "::" not in event.name or (marker and re.search(marker, event.name))
            ]
        else:
            self.op_pids |= {event.pid for event in events}
        self._add_host_rows(self.ops, events)

    def _add_python_functions(self, events: list[Event]) -> None:
        if marker := self.wanted.step_marker:
            self._add_host_rows(self.ops, [e for e in events if re.search(marker, e.name)])

    def _add_host_rows(self, rows: Rows, events: list[Event], **integers: list[int]) -> None:
        if events:
            self.pid = _number(events[0].pid) if self.pid is None else self.pid
            rows.add(events, self.wanted.exact_times, thread=_threads(events), **integers)

    def _add_waits(self, events: list[Event]) -> None:
        self.waits += [
            Wait(
                event.args.device if event.args.device >= 0 else _number(event.pid),
                event.args.stream,
                event.args.correlation,
                natural(event.args.on_stream),
                natural(event.args.on_correlation),
            )
            for event in events
            if event.name == "Stream Wait Event" and event.args.correlation != ABSENT
        ]


_READERS = {
    **dict.fromkeys(kinds.WORK_CATEGORIES, Columns._add_work),
    **dict.fromkeys(kinds.CALL_CATEGORIES, Columns._add_calls),
    **dict.fromkeys(kinds.OP_CATEGORIES, Columns._add_ops),
    kinds.ANNOTATION: Columns._add_annotations,
    kinds.PYTHON_FUNCTION: Columns._add_python_functions,
    kinds.SYNC: Columns._add_waits,
}


def _message_bytes(event: Event) -> int:
    if not event.name.startswith(("nccl:", "gloo:")):
        return ABSENT
    size = input_bytes(bytes(event.args.input_dims), bytes(event.args.input_types))
    return ABSENT if size is None else size


def _collective(row: int, args: Args) -> CollectiveArgs:
    return CollectiveArgs(
        row,
        _text(args.collective) or "",
        byte_count(natural(args.elements_in), args.dtype),
        byte_count(natural(args.elements_out), args.dtype),
        _text(args.group),
        natural(args.group_size),
        natural(args.seq),
    )
