"""Reads the values of `--set` and `--link`."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from overlaptrace.support.errors import InputError, unknown_name
from overlaptrace.support.units import bytes_per_second

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    dict: "a JSON object",
    list: "a JSON list",
}


def apply_assignments(defaults: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """`defaults` with each `KEY=VALUE` read by the type of its default; KEY may be dotted."""
    settings = copy.deepcopy(dict(defaults))
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        path = key.split(".") if key not in settings else [key]
        if not equals or not all(path):
            raise InputError(f"--set {assignment}: expected KEY=VALUE.")
        if path[0] not in settings:
            raise InputError(unknown_name("setting", path[0], settings))
        table = settings
        for part in path[:-1]:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"--set {assignment}: {part} is a single value, without keys.")
        try:
            table[path[-1]] = _read(text, table.get(path[-1]))
        except (ValueError, KeyError, RecursionError):
            expected = _EXPECTED.get(type(table.get(path[-1])), "a JSON value")
            raise InputError(f"--set {assignment}: {key} must be {expected}.") from None
    return settings


def _read(text: str, default: object) -> object:
    match default:
        case bool():
            return _TRUTH[text.lower()]
        case int():
            return int(text)
        case float():
            if not math.isfinite(number := float(text)):
                raise ValueError(text)
            return number
        case str():
            return text
    expected = type(default) if isinstance(default, dict | list) else Any
    try:
        return msgspec.json.decode(text, type=expected)
    except msgspec.DecodeError as error:
        if expected is not Any or isinstance(error, msgspec.ValidationError):
            raise ValueError(text) from None
        return {"True": True, "False": False}.get(text, text)


def read_rate(text: str) -> float | None:
    """Bytes per second from text such as `200MB/s`, `1GiB/s`, `10Gbit/s` or `2e8`; or `none`."""
    if text.lower() == "none":
        return None
    if (rate := bytes_per_second(text)) is None:
        raise InputError(
            f"--link {text}: expected a rate above 0, such as 200MB/s or 10Gbit/s, or none. "
            "Other links need --emulate N."
        )
    return rate
