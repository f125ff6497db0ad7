"""Data as it is stored in a page."""

from base64 import b64encode

import msgspec
from isal import isal_zlib

from overlaptrace.support.text import printable, shorten

_LONGEST_NAME = 1500


def pack(data: object) -> str:
    """Deflated JSON in base64, in which no name from a trace can close a script element."""
    return b64encode(isal_zlib.compress(msgspec.json.encode(data), 3)).decode("ascii")


def shown(name: str) -> str:
    """A name from a trace in full, unless it is so long that it would swell the page."""
    return printable(shorten(name, _LONGEST_NAME))
