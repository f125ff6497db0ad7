"""Numbers and names as people read them. Rounding happens here and nowhere else."""

import json
import re
from collections.abc import Iterable

MISSING = "n/a"

# Control and direction-changing characters could move the cursor or reorder a line.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """`text` on one line, with anything that a terminal or XML would act on spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _scaled(value: float, units: tuple[str, ...], signed: bool) -> str:
    position = 0
    while abs(value) >= 999.5 and position < len(units) - 1:
        value /= 1000
        position += 1
    decimals = 0 if position == 0 or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:{'+' if signed else ''}z.{decimals}f} {units[position]}"


def duration(ns: float | None, *, signed: bool = False) -> str:
    return MISSING if ns is None else _scaled(ns, ("ns", "µs", "ms", "s"), signed)


def size(count: float | None, *, signed: bool = False) -> str:
    return MISSING if count is None else _scaled(count, ("B", "kB", "MB", "GB", "TB"), signed)


def rate(bytes_per_s: float | None) -> str:
    return MISSING if bytes_per_s is None else f"{size(bytes_per_s)}/s"


def percent(value: float | None, *, signed: bool = False, decimals: int = 2) -> str:
    return MISSING if value is None else f"{value:{'+' if signed else ''}z.{decimals}f} %"


def count_of(count: int, noun: str) -> str:
    """`1 launch`, `2 launches`."""
    suffix = "" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{suffix}"


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def clipped(text: str, width: int) -> str:
    """At most `width` bytes as JSON. The middle goes, since a line number or remedy comes last."""
    half, shown = width // 2, text
    while len(json.dumps(shown)) > width:
        half = half * 7 // 8
        shown = f"{text[:half]}…{text[-half:]}"
    return shown


def shell_path(path: object) -> str:
    """A path as an argument, which must not be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def number_ranges(numbers: Iterable[int], most: int = 6) -> str:
    """`0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    return ", ".join(shown) + (", …" if len(runs) > most else "")
