"""Reads a link as people type it."""

import os
import re
from pathlib import Path

from overlaptrace.links.link import Link, Rate
from overlaptrace.links.measured import measured_link
from overlaptrace.links.presets import GPUS, Preset
from overlaptrace.support.errors import InputError
from overlaptrace.support.units import both_readings, bytes_per_second

_PRESET = re.compile(rf"({'|'.join(GPUS)})(?: ?\+ ?ib(\d{{1,9}}(?:\.\d{{1,4}})?))?")
_FORMS = (
    "a factor such as 2x, a rate such as 50GB/s or 400Gb/s, "
    f"a node ({', '.join(GPUS)}), nodes and their network such as h100+ib400, "
    "or a file from nccl-tests"
)


def parse_link(text: str) -> Link:
    """A rate, a preset or a file of nccl-tests, in that order: `./h100` is a file."""
    try:
        return _parse(text)
    except InputError as error:
        cause = str(error)
    except OSError as error:
        cause = f"The file cannot be read: {error.strerror}."
    file = text if os.path.exists(text) else None  # noqa: PTH110 - never raises
    raise InputError(f"--link {text}: expected {_FORMS}. {cause}", file=file)


def named_link(text: str) -> Link | None:
    """A rate or a preset; None for any other text."""
    word = text.strip()
    rate = bytes_per_second(word)
    if rate and word[-1].isalpha():
        if rate < 1e3:
            raise InputError("A rate must be at least 1kB/s.")
        return Rate(rate)
    if preset := _PRESET.fullmatch(word.lower()):
        if preset[2] and not float(preset[2]):
            raise InputError("The network's rate must be above 0.")
        return Preset(preset[1], float(preset[2]) if preset[2] else None)
    return None


def _parse(text: str) -> Link:
    if link := named_link(text):
        return link
    word = text.strip()
    # A shell leaves the ~ in AXIS=~/file alone. Path's own method raises for an unknown user.
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if word and path.exists():
        return measured_link(text, path)
    if bytes_per_second(word):
        raise InputError("A number needs its unit.")
    raise InputError(both_readings(word) or "It is none of these, and no file has that name.")
