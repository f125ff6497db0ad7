"""Selects rows by what a user sees in the results.

A selector is a label, a collective, a group, a kernel's name or a range around the launch. In it
`*` stands for any text and `#` for any number. A prefix such as `label:` limits it to one of
those. ` | ` joins alternatives and ` & ` conditions, as in `all_gather | all_reduce & rank:3`. A
last condition such as `nth:1,5-9/2` counts what the others selected in each step of each rank.
"""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import reduce
from typing import TypeVar

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import Mask
from overlaptrace.analysis.graph.program import Program
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import ENQUEUED
from overlaptrace.support.arrays import Ints
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import shorten
from overlaptrace.tables.rows.kernel_names import function_name, short_name

_COLUMNS = {"label": "label", "collective": "collective", "group": "group", "kernel": "name"}
_FIELDS = (*_COLUMNS, "range", "category", "axis", "phase", "rank")
_NTH = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?:/([1-9][0-9]{0,8}))?)?")
_NEAREST = 5
_Value = TypeVar("_Value")


def select_rows(program: Program, selector: str) -> Mask:
    chosen = np.ones(program.row_count, bool)
    for term in selector.split(" & "):
        if term.startswith("nth:"):
            chosen = _nth(program, chosen, term)
        else:
            chosen &= reduce(np.logical_or, (_rows(program, each) for each in term.split(" | ")))
    if not chosen.any():
        raise InputError(
            f"no row meets all the conditions of {selector!r}.",
            "Try them one by one.",
            code="no_match",
        )
    return chosen


def select_communication(program: Program, selector: str) -> Mask:
    chosen = select_rows(program, selector) & program.where(pl.col("kind") == "comm")
    if not chosen.any() and program.where(pl.col("kind").is_null()).any():
        raise InputError(f"{selector!r} selects no communication that other changes have left.")
    if not chosen.any():
        kinds = ", ".join(program.rows["collective"].drop_nulls().unique().sort()) or "none"
        raise InputError(f"{selector!r} selects no communication. The collectives here: {kinds}.")
    return chosen


def narrowest_first(
    flag: str, asked: Sequence[tuple[str, Mask, _Value]]
) -> list[tuple[Mask, _Value]]:
    """Gives each thing one value, from the text, the things and the value of each use of a flag.

    A choice that lies wholly inside another overrides it. Any other disagreement is refused.
    """
    ordered, found = sorted(asked, key=lambda each: each[1].sum()), []
    for at, (text, chosen, value) in enumerate(ordered):
        rest = chosen.copy()
        for other_text, other, other_value in ordered[:at]:
            is_inside = not (other & ~chosen).any() and other.sum() < chosen.sum()
            if other_value != value and (other & chosen).any() and not is_inside:
                raise contradiction(flag, other_text, text)
            rest &= ~other
        found.append((rest, value))
    return found


def contradiction(flag: str, first: object, second: object) -> InputError:
    return InputError(
        f"{flag} {first} and {flag} {second} give one thing two values. Keep one, or try each in "
        "a run of its own."
    )


def matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    """An exact name is taken as it is, even if it holds a wildcard."""
    names = list(names)
    if pattern in names:
        return [pattern]
    wildcards = {"*": ".*", "#": r"(?:[0-9]+|\#)"}
    pieces = re.split(r"([*#])", re.sub(r"\*+", "*", pattern))
    expression = "".join(wildcards.get(piece, _literal(piece)) for piece in pieces)
    known = pl.Series(names, dtype=pl.String)
    return known.filter(known.str.contains(f"(?s)^{expression}$")).to_list()


def _literal(text: str) -> str:
    return str(pl.escape_regex(text))


def nothing_matches(what: str, pattern: str, names: Iterable[str]) -> InputError:
    known = sorted({shorten(name, 80) for name in names})
    lowered = {name.lower(): name for name in known}
    holding = [name for name in known if pattern.lower() in name.lower()]
    close = [lowered[name] for name in get_close_matches(pattern.lower(), lowered, _NEAREST, 0.2)]
    nearest = list(dict.fromkeys([*holding, *close]))[:_NEAREST] or known[:_NEAREST]
    hint = f"The nearest are {', '.join(map(repr, nearest))}." if nearest else "The trace has none."
    return InputError(f"{pattern!r} matches no {what}. {hint}", code="no_match")


def time_in_ranges(
    program: Program, names: list[str], owners: Ints, starts: Ints, ends: Ints
) -> Ints:
    """How much of each stretch of a rank's own time lies in its ranges of these names."""
    ranges = program.ranges.filter(pl.col("name").is_in(names))
    if ranges.is_empty():
        return np.zeros(len(owners), np.int64)
    # The ranks' ranges are laid end to end on one axis, so that one search serves them all.
    own, own_starts, own_ends = (ranges[key].to_numpy() for key in ("owner", "start_ns", "end_ns"))
    extents = ranges.group_by("owner").agg(pl.min("start_ns"), pl.max("end_ns"))
    first, last = np.zeros((2, program.ranks.height), np.int64)
    first[extents["owner"]], last[extents["owner"]] = extents["start_ns"], extents["end_ns"]
    offsets = np.cumsum(last - first) - last
    spans = Spans.union_of(own_starts + offsets[own], own_ends + offsets[own])
    low, high, offset = first[owners], last[owners], offsets[owners]
    return spans.covered(np.clip(starts, low, high) + offset, np.clip(ends, low, high) + offset)


def enqueued_in_ranges(program: Program, names: list[str]) -> Mask:
    enqueues = program.rows["launch_ns"].fill_null(0).to_numpy()
    return (
        time_in_ranges(program, names, program.rows["owner"].to_numpy(), enqueues, enqueues + 1) > 0
    )


def range_names(program: Program) -> list[str]:
    return program.ranges["name"].drop_nulls().unique().to_list()


def _nth(program: Program, chosen: Mask, term: str) -> Mask:
    place, wanted = pl.col("place"), pl.lit(False)
    for part in term.removeprefix("nth:").split(","):
        if not (match := _NTH.fullmatch(part.strip())):
            raise InputError(f"{term!r}: expected numbers from 1, such as nth:1,3 or nth:2-64/2.")
        first, last, stride = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        wanted |= place.is_between(first, last) & ((place - first) % stride == 0)
    rows = with_places(program.rows.filter(chosen))
    return program.where(pl.col("row").is_in(rows.filter(wanted)["row"].implode()))


def with_places(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds each row's `place` among these in its step, from 1. A call's rows share one."""
    is_new = pl.col("call").is_null() | pl.col("call").is_first_distinct()
    return rows.sort(ENQUEUED, "start_ns", "row").with_columns(
        place=is_new.cast(pl.Int64).cum_sum().over("owner", "device", "step")
    )


def _rows(program: Program, term: str) -> Mask:
    field, _, rest = term.partition(":")
    if field in _FIELDS and not rest.startswith(":"):
        fields, pattern = [field], rest
    else:
        fields, pattern = [*_COLUMNS, "range"], term
    chosen = np.zeros(program.row_count, bool)
    for field in fields:
        chosen |= _in_field(program, field, pattern)
    if not chosen.any() and "kernel" in fields and pattern:
        # Kernels' names are too long to type, so a part of one will do.
        chosen = _in_field(program, "kernel", f"*{pattern}*")
    if chosen.any():
        return chosen
    if "range" in fields and matching_names(pattern, range_names(program)):
        raise InputError(
            f"nothing is launched in the range {pattern!r}. For the host's own time in it, use "
            "--scale-host."
        )
    known = (name for field in fields for name in _names(program, field))
    what = fields[0] if len(fields) == 1 else "label, collective, group or kernel"
    raise nothing_matches(what, pattern, map(_shown, known))


def _shown(name: str) -> str:
    return short_name(name) if len(name) > 60 else name


def _names(program: Program, field: str) -> list[str]:
    if field == "range":
        return range_names(program)
    table = program.ranks if field == "rank" else program.rows
    return table[_COLUMNS.get(field, field)].unique().drop_nulls().cast(pl.String).to_list()


def _in_field(program: Program, field: str, pattern: str) -> Mask:
    names = _names(program, field)
    found = matching_names(pattern, names)
    if field == "range":
        return enqueued_in_ranges(program, found)
    if field == "rank":
        return program.where(pl.col("rank").is_in(list(map(int, found))))
    if field == "kernel":
        found += [name for name in names if pattern in (short_name(name), function_name(name))]
    values = pl.Series(found, dtype=pl.String).implode()
    return program.where(pl.col(_COLUMNS.get(field, field)).is_in(values))
