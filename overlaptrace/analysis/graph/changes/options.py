"""Turns the options of `predict`, from the command line or from Python, into changes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, TypedDict

from overlaptrace.analysis.graph.changes.draft import Change
from overlaptrace.analysis.graph.changes.durations import (
    FasterHost,
    FreeSms,
    RemoveSync,
    Scale,
    ScaleHost,
)
from overlaptrace.analysis.graph.changes.link import AsReduceScatter, Link
from overlaptrace.analysis.graph.changes.order import Hide, Move, Prefetch
from overlaptrace.analysis.graph.changes.overlap import IssueEarly, Overlap
from overlaptrace.analysis.graph.changes.straggler import FixStraggler
from overlaptrace.support.errors import InputError, unknown_name
from overlaptrace.support.rates import bytes_per_second

Selectors: TypeAlias = str | Sequence[str]
Factors: TypeAlias = Mapping[str, float] | Selectors

# Past these a replay's nanoseconds could overflow, and the answer would mean nothing anyway.
_LARGEST_FACTOR = 1e4
_SLOWEST_BYTES_PER_S = 1e3


class Options(TypedDict, total=False):
    """Each is the flag of the same name."""

    link: str | None
    fix_straggler: bool | int | Sequence[int] | None
    hide: Selectors
    move: str | Sequence[tuple[str, str, str]] | None
    """A selector, with `after` or `before`; or several of (selector, "after", selector)."""
    after: str | None
    before: str | None
    prefetch: Selectors
    as_reduce_scatter: Selectors
    scale: Factors
    host: str | float | None
    scale_host: Factors
    remove_sync: Selectors
    free_sms: Selectors
    overlap: Selectors
    issue_early: Selectors


def changes_from(options: Options) -> list[Change]:
    """In an order in which they compose: a straggler's peers are read before anything is scaled,
    and waits are removed before rows move."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(unknown_name("option", min(unknown), Options.__annotations__))
    link, host = options.get("link"), options.get("host")
    return [
        *_straggler(options.get("fix_straggler")),
        *(Scale(*each) for each in _factors("--scale", options.get("scale"))),
        *(ScaleHost(*each) for each in _factors("--scale-host", options.get("scale_host"))),
        *([] if host is None else [FasterHost(_speed("--host", str(host)))]),
        *map(AsReduceScatter, _each(options.get("as_reduce_scatter"))),
        *([] if link is None else [_link(str(link))]),
        *map(RemoveSync, _each(options.get("remove_sync"))),
        *map(FreeSms, _each(options.get("free_sms"))),
        *map(Overlap, _each(options.get("overlap"))),
        *map(IssueEarly, _each(options.get("issue_early"))),
        *_moves(options),
        *map(Prefetch, _each(options.get("prefetch"))),
        *map(Hide, _each(options.get("hide"))),
    ]


def _each(given: Selectors | None) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number <= _LARGEST_FACTOR else None


def _speed(flag: str, text: str) -> float:
    speed = _number(text.strip().rstrip("xX\N{MULTIPLICATION SIGN}"))
    if speed is None or speed < 1 / _LARGEST_FACTOR:
        raise InputError(
            f"{flag} {text}: expected how many times as fast, such as 2x or 0.5x, between "
            f"{1 / _LARGEST_FACTOR:g}x and {_LARGEST_FACTOR:g}x."
        )
    return speed


def _link(text: str) -> Link:
    if text.strip().endswith(("x", "X", "\N{MULTIPLICATION SIGN}")):
        return Link(speed=_speed("--link", text))
    rate = bytes_per_second(text)
    if rate is None or rate < _SLOWEST_BYTES_PER_S:
        raise InputError(
            f"--link {text}: expected how many times as fast, such as 2x, or a rate of at least "
            "1kB/s, such as 50GB/s or 400Gbit/s."
        )
    return Link(bytes_per_s=rate)


def _factors(flag: str, given: Factors | None) -> Iterator[tuple[str, float]]:
    texts = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else _each(given)
    for text in texts:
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
    return [Move(selector, anchor, side == "after") for selector, side, anchor in move or ()]
