"""Reads times, sizes and rates as people type them: a number, and then its unit.

Case is ignored, except that in a rate `B` is bytes and `b` is bits. That letter is believed only
where the rest of the unit is in its proper case, so `400gb/s` is refused.
"""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

# A µ or a no-break space that was saved in a code page is read as U+FFFD.
_QUANTITY = re.compile(
    r"((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?0*\d{1,4})?)[\s\ufffd]*?(\ufffds|[a-zµμ/]*)", re.IGNORECASE
)
_NANOSECONDS = {"ns": 1, "ms": 10**6, "s": 10**9} | {f"{u}s": 10**3 for u in "uµμ\ufffd"}
_PREFIXES = {"": 1} | {
    letter + binary: base**power
    for power, letter in enumerate("kmgt", 1)
    for binary, base in (("", 1000), ("i", 1024))
}
_BYTES = {prefix + symbol: size for prefix, size in _PREFIXES.items() for symbol in ("", "b")}
_RATE_UNIT = re.compile(r"(?:[kKMGT]i?)?[Bb](?:/s|ps)?|(?i:(?:[kmgt]i?)?bit(?:/s|ps)?)|")
_UNCLEAR_RATE_UNIT = re.compile(r"([kmgt]i?)b?(?:/s|ps)?", re.IGNORECASE)


def time_ns(text: str | float) -> float:
    """Reads "2.5 ms". A bare number other than 0 is refused: its unit would be a guess."""
    if text in (0, "0"):
        return 0.0
    if (time := _read(str(text), _NANOSECONDS)) is None:
        raise ValueError(f'{text!r} is not a time with a unit. Write it like "2.5ms" or "800us"')
    return time


def size_bytes(text: str | float) -> float | None:
    """Reads "1.5 GB", "512MiB", or a number of bytes. None if it is no size."""
    return _read(str(text), _BYTES)


def bytes_per_second(text: str) -> float | None:
    """Reads "200MB/s", "1GiB/s", "10Gb/s" or "2e8". None if it is no rate above 0."""
    if not ((found := _QUANTITY.fullmatch(text.strip())) and _RATE_UNIT.fullmatch(found[2])):
        return None
    prefix, _, rest = found[2].lower().partition("b")
    is_bits = "b" in found[2] or rest.startswith("it")
    return _read(found[1] + prefix, {prefix: Decimal(_PREFIXES[prefix]) / 8**is_bits}) or None


def both_readings(text: str) -> str | None:
    """Advice for a rate such as `400gb/s`, which may be bits or bytes. None for other text."""
    if not (found := _QUANTITY.fullmatch(text.strip())) or _RATE_UNIT.fullmatch(found[2]):
        return None
    if not (unit := _UNCLEAR_RATE_UNIT.fullmatch(found[2])):
        return None
    amount = found[1] + unit[1].capitalize()
    return f"Write {amount}b/s for bits, or {amount}B/s for bytes."


def _read(text: str, units: Mapping[str, int | Decimal]) -> float | None:
    if not (found := _QUANTITY.fullmatch(text.strip())) or found[2].lower() not in units:
        return None
    # In decimal, so that 1.1GB and 1100MB are the same float.
    value = float(Decimal(found[1]) * units[found[2].lower()])
    return value if math.isfinite(value) else None
