"""Reads a link's rate as people type it."""

import math
import re
from decimal import Decimal

_NUMBER = r"(?P<number>\d+\.?\d*(e[+-]?\d{1,4})?) ?"
_RATE = re.compile(_NUMBER + r"((?P<prefix>[kKMGT]i?)?(?P<unit>B|b|bit)(/s|ps)?)?")
_LOOSE_RATE = re.compile(_NUMBER + r"(?P<prefix>[kmgt]i?)b?(/s|ps)?", re.IGNORECASE)


def bytes_per_second(text: str) -> float | None:
    """From text such as `200MB/s`, `1GiB/s`, `10Gb/s` or `2e8`. None if it is no rate above 0."""
    if not (match := _RATE.fullmatch(text.strip())):
        return None
    # In decimal, so that 1.1GB/s and 1100MB/s are the same float.
    rate = Decimal(match["number"]) / (8 if match["unit"] in ("b", "bit") else 1)
    if prefix := match["prefix"]:
        rate *= (1024 if prefix[-1] == "i" else 1000) ** ("KMGT".index(prefix[0].upper()) + 1)
    return float(rate) if 0 < float(rate) < math.inf else None


def both_readings(text: str) -> str | None:
    """Advice for a spelling such as `400gb/s`, which may be bits or bytes. None for other text."""
    if _RATE.fullmatch(text.strip()) or not (match := _LOOSE_RATE.fullmatch(text.strip())):
        return None
    amount = match["number"] + match["prefix"].capitalize()
    return f"Write {amount}b/s for bits, or {amount}B/s for bytes."
