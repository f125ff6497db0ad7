"""Data as it is stored in a page."""

import re
from base64 import b64encode
from collections.abc import Iterable

import msgspec
from isal import isal_zlib

from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import printable, shorten
from overlaptrace.tables.rows.kernel_names import short_name

_LONGEST_NAME = 1500
_WORD = re.compile(r"[^\W_]+")


def pack(data: object) -> str:
    """Deflated JSON in base64, in which no name from a trace can close a script element."""
    return b64encode(isal_zlib.compress(msgspec.json.encode(data), 3)).decode("ascii")


def shown(name: str) -> str:
    """A name from a trace in full, unless it is so long that it would swell the page."""
    return printable(shorten(name, _LONGEST_NAME))


def told_apart(kernels: Iterable[str], width: int) -> dict[str, str]:
    """Each kernel's short name. Where several share one, the words in which they differ follow."""
    names = {}
    for short, own in grouped(set(kernels), lambda name: shorten(short_name(name), width)).items():
        words = {name: _WORD.findall(name) for name in own}
        common = set.intersection(*map(set, words.values()))
        for name in own:
            differing = " ".join(dict.fromkeys(each for each in words[name] if each not in common))
            names[name] = f"{short} ({shorten(differing, width)})" if differing else short
        for alike in grouped(sorted(own), names.__getitem__).values():
            if len(alike) > 1:
                names |= {name: f"{names[name]} #{at}" for at, name in enumerate(alike, 1)}
    return names
