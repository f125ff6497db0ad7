"""Reads one event that the typed decoder refused, keeping every field that is still sound."""

import json
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from overlaptrace.parsers.chrome.events import ABSENT, Event

_S = TypeVar("_S", bound=msgspec.Struct)

REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What the typed decoder raises."""

_KEYS = rb"(?:ph|cat|name|pid|tid|ts|dur|args|id|bp|s)"
EVENT_OPENING = rb'\{\s*+"' + _KEYS + rb'"\s*+:'
LIST_END = re.compile(rb'\]\s*+(?:,\s*+(?:"(?!' + _KEYS + rb'")|\}\s*+\Z|\Z)|\}|\Z)')

_NEXT_ON_ITS_OWN_LINE = re.compile(rb"\n[ \t]*+(?=" + EVENT_OPENING + rb")")
# Damage can wipe out the comma, so it may follow anything that does not open a value or a name.
_NEXT_ANYWHERE = re.compile(rb'[^:\["\s]\s*+(?=' + EVENT_OPENING + rb")")
_LAST_EVENT_END = re.compile(rb"\}\s*+,?\s*+(?=" + LIST_END.pattern + rb")")
_TIMESTAMP = re.compile(rb'"ts"\s*+:')

_STRING = r'"(?:[^"\\]|\\.)*+"'
_FIELD = re.compile(
    rf'"([\w ]{{1,40}})"\s*+:\s*+({_STRING}|[-+.\w]++|\[(?:[^\[\]{{}}]|\[[^\[\]{{}}]*+\])*+\])'
    r"(?=\s*+[,}])"
)
_NAME_OPENING = re.compile(r'"name"\s*+:\s*+"')
_NAME_CLOSING = re.compile(r'"\s*+(?:,\s*+"(?:ph|cat|pid|tid|ts|dur|args|bp)"\s*+:|\}[\s,]*+\Z)')
_ARGS = re.compile(r'"args"\s*+:\s*+\{')
_STRING_OR_BRACKET = re.compile(_STRING.encode() + rb"|[\[\]{}]")

# Numbers stay text until their field's type is known, so that no digit is lost. 7.0 is 7.
_JSON = json.JSONDecoder(parse_float=partial(re.compile(r"\.0+$").sub, ""), parse_int=str)
_MOST_CLOSINGS = 100
_HOLE = bytes(16)
_FIRST_LOOK = 4096
_LONGEST_TOKEN = 16


class Reading(NamedTuple):
    length: int
    event: Event
    repaired: bool
    usable: bool = True


def read_event(data: bytes, start: int, at_end: bool, model: type[Event]) -> Reading | None:
    """The event at `start`, or None when `data` ends before the event does."""
    valid = _valid_json(data, start)
    if valid is not None and isinstance(valid[0], dict):
        event, whole = _convert(valid[0], model)
        return Reading(valid[1], event, not whole and event.is_work)
    end = _damaged_end(data, start, at_end)
    if end is None:
        return None
    if _HOLE in data[start:end]:  # Whatever lies on its two sides may be two events' remains.
        return Reading(end - start, model(), True, usable=False)
    fields = _salvage(data[start:end].decode(errors="replace"))
    event, _ = _convert(fields, model)
    has_no_duration = fields.get("ph") in ("M", "i", "I", "s", "t", "f", "C")
    is_whole = event.cat and event.name and event.ts != ABSENT and event.dur != ABSENT
    return Reading(end - start, event, True, bool(is_whole or has_no_duration))


def decode_args(events: Sequence[Event], model: type[_S]) -> tuple[list[_S], int]:
    """The arguments of each event, and how many of the events had a damaged one among them."""
    try:
        return list_decoder(model).decode(b"[%b]" % b",".join([each.args for each in events])), 0
    except REFUSALS:
        if len(events) > 1:
            apart = [decode_args([event], model) for event in events]
            return [args for (args,), _ in apart], sum(damaged for _, damaged in apart)
    text = bytes(events[0].args).decode(errors="replace")
    given = _value(text)
    args, whole = _convert(given if isinstance(given, dict) else {}, model)
    return [args], not whole or "\ufffd" in text


@cache
def list_decoder(model: type[_S]) -> "msgspec.json.Decoder[list[_S]]":
    return msgspec.json.Decoder(list[model], strict=False)  # type: ignore[valid-type]


def nests_deeper(data: bytes, limit: int) -> bool:
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth > limit:
                return True
        elif token[0] in (b"]", b"}"):
            depth -= 1
    return False


def _valid_json(data: bytes, start: int) -> tuple[Any, int] | None:
    """The JSON value at `start` and its length, if its syntax is sound."""
    size = _FIRST_LOOK
    while True:
        text = data[start : start + size].decode(errors="surrogateescape")
        try:
            value, end = _JSON.raw_decode(text)
            return value, len(text[:end].encode())
        except (RecursionError, UnicodeEncodeError):
            return None
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            if not ran_out or start + size >= len(data):
                return None
        size *= 8


def _damaged_end(data: bytes, start: int, at_end: bool) -> int | None:
    """Where the next event, or the end of the list, begins."""
    following = _NEXT_ANYWHERE.search(data, start)
    end = following.end() if following else len(data)
    if following and b"\n" in data[max(0, start - 16) : start]:
        # Events begin on lines of their own here, so an opening in mid-line may be part of a name.
        on_own_line = _NEXT_ON_ITS_OWN_LINE.search(data, start, end + _FIRST_LOOK)
        if on_own_line and len(_TIMESTAMP.findall(data, start, on_own_line.end())) <= 1:
            end = on_own_line.end()
    timestamp = _TIMESTAMP.search(data, start, end)
    if following and _TIMESTAMP.search(data, end):
        return end
    if not at_end:
        return None
    # No event follows. A nested list can end just as the event list does, but leaves more open.
    closings = list(_LAST_EVENT_END.finditer(data, timestamp.end() if timestamp else start))
    balanced = (
        each for each in closings[:_MOST_CLOSINGS] if _is_whole_tail(data[each.end() + 1 :])
    )
    last = next(balanced, closings[0] if closings else None)
    return last.end() if last else end if following else None


def _is_whole_tail(tail: bytes) -> bool:
    closed = tail.count(b"}") - tail.count(b"{")
    return tail.count(b"[") == tail.count(b"]") and (closed == 1 or not tail.strip())


def _salvage(text: str) -> dict[str, Any]:
    """Every well-formed `"key": value` in a damaged event, and its name however it is quoted."""
    fields: dict[str, Any] = {}
    opening = _NAME_OPENING.search(text)
    closing = _NAME_CLOSING.search(text, opening.end()) if opening else None
    if opening and closing:
        name = text[opening.end() : closing.start()]
        fields["name"] = _value(f'"{name}"') or name
        text = text[: opening.start()] + text[closing.start() + 1 :]
    pairs = [(match.start(), match[1], _value(match[2])) for match in _FIELD.finditer(text)]
    keys = [key for _, key, _ in pairs]
    if sum(keys.count(key) > 1 for key in ("ts", "dur", "cat", "pid", "tid")) > 1:
        return {}  # The remains of two events: which field belongs to which is unknown.
    args = _ARGS.search(text)
    fields["args"] = {key: value for at, key, value in pairs if args and at > args.start()}
    # An argument may share a field's key. Sorted keys put the arguments first.
    args_come_first = args is not None and all(at > args.start() for at, _, _ in pairs)
    for _, key, value in reversed(pairs) if args_come_first else pairs:
        fields.setdefault(key, value)
    return fields


def _value(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except (json.JSONDecodeError, RecursionError):
        return None


_fields = cache(msgspec.structs.fields)


def _convert(given: dict[str, Any], model: type[_S]) -> tuple[_S, bool]:
    """The fields that have a usable type, and whether all had."""
    sound: dict[str, Any] = {}
    whole = True
    for field in _fields(model):
        value = given.get(field.encode_name)
        if value is None:
            continue
        if isinstance(value, str):
            value = value.encode(errors="replace").decode()  # A lone surrogate is not text.
        try:
            if field.type is msgspec.Raw:
                sound[field.name] = msgspec.Raw(json.dumps(value).encode())
            else:
                sound[field.name] = msgspec.convert(value, field.type, strict=False)
        except (msgspec.ValidationError, RecursionError):
            whole = False
    return model(**sound), whole
