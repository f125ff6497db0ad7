"""Turns the options of `predict`, from the command line or from Python, into changes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from typing import Any, TypeAlias, TypedDict, TypeVar

import numpy as np

from overlaptrace.analysis.changes.buckets import Rebucket
from overlaptrace.analysis.changes.cuda_graphs import CudaGraphs
from overlaptrace.analysis.changes.durations import (
    Drop,
    FasterHost,
    FreeSms,
    RemoveSync,
    Scale,
    ScaleHost,
)
from overlaptrace.analysis.changes.link import AsReduceScatter, AxisLinks, OtherLinks
from overlaptrace.analysis.changes.order import Hide, Move, Prefetch
from overlaptrace.analysis.changes.overlap import IssueEarly, Overlap
from overlaptrace.analysis.changes.queues import OwnQueue, Serialize
from overlaptrace.analysis.changes.selection import contradiction
from overlaptrace.analysis.changes.straggler import FixStraggler
from overlaptrace.analysis.changes.world_size import WorldSize
from overlaptrace.analysis.graph.draft import Change
from overlaptrace.links.forms import parse_link
from overlaptrace.links.link import Link
from overlaptrace.support.errors import InputError, unknown_name
from overlaptrace.support.units import time_ns

Selectors: TypeAlias = str | Sequence[str]
Factors: TypeAlias = Mapping[str, float] | Selectors
_Link: TypeAlias = str | float | PathLike[str]
Links: TypeAlias = Mapping[str, _Link] | Sequence[_Link] | _Link | None
Number: TypeAlias = float | Selectors | None
_Value = TypeVar("_Value")

# Past these a replay's nanoseconds could overflow, and the answer would mean nothing anyway.
_LARGEST_FACTOR = 1e4
_MOST_RANKS = 1_000_000
_FACTOR = re.compile(r"[-+]?([0-9.e+-]*|nan|inf) ?[x\N{MULTIPLICATION SIGN}]", re.IGNORECASE)
_OF_AN_AXIS = re.compile(r"([A-Za-z]\w*) *= *(.*)")


class Options(TypedDict, total=False):
    """Each is the flag of the same name."""

    link: Links
    world_size: int | Sequence[int] | Selectors | None
    bucket_mb: Number
    unprofiled_step: Number
    """A time with its unit, or nanoseconds."""
    fix_straggler: bool | int | Sequence[int] | None
    drop: Selectors
    hide: Selectors
    move: str | Sequence[tuple[str, str, str]] | None
    """A selector, with `after` or `before`; or several of (selector, "after", selector)."""
    after: str | None
    before: str | None
    prefetch: Selectors
    as_reduce_scatter: Selectors
    scale: Factors
    host: Number
    scale_host: Factors
    cuda_graphs: bool
    remove_sync: Selectors
    free_sms: Selectors
    own_queue: Selectors
    serialize: Selectors
    overlap: Selectors
    issue_early: Selectors


@dataclass(frozen=True)
class Question:
    changes: list[Change]
    """Of several sizes, they have the largest."""
    world_sizes: list[int]
    unprofiled_steps_ns: Mapping[str | None, int]

    def at_size(self, ranks: int) -> list[Change]:
        return [
            replace(own, ranks=ranks) if isinstance(own, WorldSize) else own for own in self.changes
        ]


def question_from(options: Options) -> Question:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(unknown_name("option", min(unknown), Options.__annotations__))
    sizes = _world_sizes(options)
    return Question(
        _changes(options, sizes), sizes, unprofiled_steps_ns(options.get("unprofiled_step"))
    )


def _changes(options: Options, sizes: Sequence[int]) -> list[Change]:
    """In an order in which they compose: peers are read before anything is scaled, a message has
    its size before its link, and waits are removed before rows move."""
    links = links_from(options.get("link"))
    scales = tuple(dict.fromkeys(_factors("--scale", options.get("scale"))))
    host_scales = tuple(dict.fromkeys(_factors("--scale-host", options.get("scale_host"))))
    named = tuple(axis for axis, link in links if not isinstance(link, float))
    return [
        *_straggler(options.get("fix_straggler")),
        *map(Drop, _each(options.get("drop"))),
        *map(Rebucket, _one("--bucket-mb", options.get("bucket_mb"), _bucket_mb)),
        *(WorldSize(size, named) for size in sorted(sizes)[-1:]),
        *([OtherLinks(links)] if links else []),
        *map(AsReduceScatter, _each(options.get("as_reduce_scatter"))),
        *([Scale(scales)] if scales else []),
        *([ScaleHost(host_scales)] if host_scales else []),
        *map(FasterHost, _one("--host", options.get("host"), lambda text: _speed("--host", text))),
        *([CudaGraphs()] if options.get("cuda_graphs") else []),
        *map(RemoveSync, _each(options.get("remove_sync"))),
        *map(FreeSms, _each(options.get("free_sms"))),
        *map(OwnQueue, _each(options.get("own_queue"))),
        *map(Serialize, _each(options.get("serialize"))),
        *_moves(options),
        *map(Prefetch, _each(options.get("prefetch"))),
        *map(Overlap, _each(options.get("overlap"))),
        *map(IssueEarly, _each(options.get("issue_early"))),
        *map(Hide, _each(options.get("hide"))),
    ]


def _world_sizes(options: Options) -> list[int]:
    words = [word.strip() for each in _each(options.get("world_size")) for word in each.split(",")]
    for word in words:
        if not re.fullmatch("[1-9][0-9]{0,6}", word) or int(word) > _MOST_RANKS:
            raise InputError(
                f"--world-size {word}: expected a number of ranks up to {_MOST_RANKS}, or several, "
                "as in 8,64,512."
            )
    return list(dict.fromkeys(map(int, words)))


def unprofiled_steps_ns(given: Number) -> dict[str | None, int]:
    """The time for each kind of step that is named, as in `decode=6ms`, or else for None."""

    def read(text: str) -> int:
        try:
            time = float(given) if isinstance(given, int | float) else time_ns(text)
        except ValueError as error:
            raise InputError(f"--unprofiled-step: {error}.") from None
        if not 1 <= time < 2**62:
            raise InputError(f"--unprofiled-step {text}: expected a time above 0, such as 120ms.")
        return round(time)

    times: dict[str | None, list[str]] = {}
    for kind, _, time in (text.rpartition("=") for text in _each(given)):
        times.setdefault(kind.strip().lower() or None, []).append(time)
    return {kind: _one("--unprofiled-step", own, read)[0] for kind, own in times.items()}


def links_from(given: Links) -> AxisLinks:
    def read(text: str) -> Link | float:
        return _speed("--link", text) if _FACTOR.fullmatch(text) else parse_link(text)

    forms: dict[str | None, list[str]] = {}
    for text in _each(given, _link_text):
        named = _OF_AN_AXIS.fullmatch(text.strip())
        forms.setdefault(named and named[1].lower(), []).append(named[2] if named else text.strip())
    return tuple((axis, _one("--link", own, read)[0]) for axis, own in forms.items())


def _link_text(link: object) -> str:
    """A number is a speed. Text is not, since `--link 50` more likely lacks its unit."""
    if isinstance(link, bool | np.bool_):
        raise InputError(f"link={link}: expected how many times as fast, such as 2, or a link.")
    return f"{float(link)!r}".removesuffix(".0") + "x" if isinstance(link, Real) else str(link)


def _each(given: Any, typed: Callable[[object], str] = str) -> list[str]:
    """The distinct uses of a flag, as they would be typed."""
    if isinstance(given, Mapping):
        return [f"{key}={typed(value)}" for key, value in given.items()]
    many = isinstance(given, Iterable) and not isinstance(given, str)
    return list(dict.fromkeys(map(typed, given if many else [] if given is None else [given])))


def _one(flag: str, given: Any, read: Callable[[str], _Value]) -> list[_Value]:
    """The one value of a flag, if it was given."""
    values = [(text, read(text)) for text in _each(given)]
    for text, value in values:
        if value != values[0][1]:
            raise contradiction(flag, values[0][0], text)
    return [value for _, value in values[:1]]


def _number(text: str, largest: float = _LARGEST_FACTOR) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number <= largest else None


def _bucket_mb(text: str) -> float:
    if not (size := _number(text, largest=1e7)):
        raise InputError(f"--bucket-mb {text}: expected a number of MiB above 0, such as 25.")
    return size


def _speed(flag: str, text: str) -> float:
    speed = _number(text.strip().rstrip("xX\N{MULTIPLICATION SIGN}"))
    if speed is None or speed < 1 / _LARGEST_FACTOR:
        raise InputError(
            f"{flag} {text}: expected how many times as fast, such as 2x or 0.5x, between "
            f"{1 / _LARGEST_FACTOR:g}x and {_LARGEST_FACTOR:g}x."
        )
    return speed


def _factors(flag: str, given: Factors | None) -> Iterator[tuple[str, float]]:
    for text in _each(given):
        selector, _, number = text.rpartition("=")
        if not selector or (factor := _number(number)) is None:
            raise InputError(
                f"{flag} {text}: expected NAME=FACTOR, where the factor multiplies its time and "
                f"lies between 0 and {_LARGEST_FACTOR:g}. NAME=0.5 halves the time."
            )
        yield selector, factor


def _straggler(given: bool | int | Sequence[int] | None) -> list[FixStraggler]:
    if isinstance(given, bool) or given is None:
        return [FixStraggler()] if given else []
    ranks = tuple(sorted(set(given))) if isinstance(given, Sequence) else (int(given),)
    return [FixStraggler(ranks)] if ranks else []


def _moves(options: Options) -> list[Move]:
    move, after, before = options.get("move"), options.get("after"), options.get("before")
    places = [
        (side, own) for side, own in (("after", after), ("before", before)) if own is not None
    ]
    if isinstance(move, str) and len(places) == 1:
        move, places = [(move, *places[0])], []
    if (
        isinstance(move, str)
        or places
        or any(each[1] not in ("after", "before") for each in move or ())
    ):
        raise InputError("give each --move one --after or one --before, to say where it goes.")
    moves: dict[str, Move] = {}
    for selector, side, anchor in move or ():
        own = Move(selector, anchor, side == "after")
        if moves.setdefault(selector, own) != own:
            raise contradiction(
                "--move", *(" ".join(m.arguments[1:]) for m in (moves[selector], own))
            )
    return list(moves.values())
