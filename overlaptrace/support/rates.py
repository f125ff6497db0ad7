"""Reads a link's rate as people type it."""

import math
import re

_RATE = re.compile(
    r"(?P<number>\d+\.?\d*(e[+-]?\d+)?) ?((?P<prefix>[kKMGT]i?)?(?P<unit>B|bit)(/s)?)?"
)


def bytes_per_second(text: str) -> float | None:
    """From text such as `200MB/s`, `1GiB/s`, `10Gbit/s` or `2e8`. None if it is no rate above 0."""
    if not (match := _RATE.fullmatch(text.strip())):
        return None
    rate = float(match["number"]) / (8 if match["unit"] == "bit" else 1)
    if prefix := match["prefix"]:
        rate *= (1024 if prefix[-1] == "i" else 1000) ** ("KMGT".index(prefix[0].upper()) + 1)
    return rate if 0 < rate < math.inf else None
