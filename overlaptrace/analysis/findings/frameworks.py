"""Which frameworks a trace shows, and a finding's remedy in their terms."""

import re
import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import Literal

import msgspec

from overlaptrace.model.settings import Axis
from overlaptrace.model.trace import Trace


class Evidence(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of `frameworks.toml`."""

    ranges: str | None = None
    groups: str | None = None
    kernels: str | None = None
    unless: str | None = None


class Remedy(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of `knobs.toml`."""

    text: str
    framework: str | None = None
    axes: tuple[Axis | Literal["unknown"], ...] = ()


def _read(name: str) -> object:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


@cache
def evidence() -> dict[str, Evidence]:
    return msgspec.convert(_read("frameworks.toml"), dict[str, Evidence])


@cache
def remedies() -> dict[str, list[Remedy]]:
    return msgspec.convert(_read("knobs.toml"), dict[str, list[Remedy]])


def frameworks_in(trace: Trace) -> frozenset[str]:
    """The frameworks that left their own names in a rank's trace, built with host=True."""
    frameworks = evidence()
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


def remedy_for(
    key: str, frameworks: Collection[str], axis: str | None, values: Mapping[str, str] = {}
) -> str:
    """The first text that fits the job's frameworks and the axis, and has all of its values."""
    fitting = (
        Template(remedy.text)
        for remedy in remedies()[key]
        if (remedy.framework is None or remedy.framework in frameworks)
        and (not remedy.axes or (axis or "unknown") in remedy.axes)
    )
    complete = (text for text in fitting if values.keys() >= set(text.get_identifiers()))
    return next(complete).substitute(values)
