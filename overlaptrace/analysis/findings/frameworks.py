"""Which frameworks a trace shows, and a finding's remedy in their terms, from `knobs.toml`."""

import re
import tomllib
from collections.abc import Collection
from functools import cache
from pathlib import Path

import msgspec

from overlaptrace.model.settings import Axis
from overlaptrace.model.trace import Trace

KNOBS_FILE = Path(__file__).with_name("knobs.toml")


class _Evidence(msgspec.Struct, forbid_unknown_fields=True):
    ranges: str
    groups: str | None = None
    kernels: str | None = None
    unless: str | None = None


class _Knob(msgspec.Struct, forbid_unknown_fields=True):
    framework: str
    text: str
    axes: tuple[Axis, ...] = ()


class _Remedy(msgspec.Struct, forbid_unknown_fields=True):
    general: str
    knobs: tuple[_Knob, ...] = ()


class _KnobsFile(msgspec.Struct, forbid_unknown_fields=True):
    frameworks: dict[str, _Evidence]
    remedies: dict[str, _Remedy]


@cache
def _knobs_file() -> _KnobsFile:
    return msgspec.convert(tomllib.loads(KNOBS_FILE.read_text(encoding="utf-8")), _KnobsFile)


def frameworks_in(trace: Trace) -> frozenset[str]:
    """The frameworks that left their own names in a rank's trace, built with host=True."""
    frameworks = _knobs_file().frameworks
    sources = {
        "ranges": trace.ranges["name"],
        "groups": trace.groups["description"],
        "kernels": trace.intervals["name"],
    }
    found = set[str]()
    for field, column in sources.items():
        patterns = {key: text for key, own in frameworks.items() if (text := getattr(own, field))}
        # One search for all patterns leaves few names to try each of them on.
        names = column.unique()
        names = names.filter(names.str.contains("|".join(patterns.values())))
        found |= {key for name in names for key, text in patterns.items() if re.search(text, name)}
    return frozenset(each for each in found if frameworks[each].unless not in found)


def remedy_for(code: str, frameworks: Collection[str], axis: str | None) -> str:
    """The first remedy that fits one of the job's frameworks and the axis, else the general one."""
    remedy = _knobs_file().remedies[code]
    fitting = (
        knob.text
        for knob in remedy.knobs
        if knob.framework in frameworks and (not knob.axes or axis in knob.axes)
    )
    return next(fitting, remedy.general)
