"""Which frameworks a trace shows, and a finding's remedy in their terms."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import Literal

import msgspec
import numpy as np
import polars as pl

from overlaptrace.model.settings import Axis
from overlaptrace.model.trace import Trace
from overlaptrace.support.arrays import changes
from overlaptrace.support.lookup import numbers_in, take

_RANK = ("launch", "rank")
_IS_BACKWARD = (pl.col("phase") == "backward") & pl.col("launch_ns").is_not_null()
_REDUCES = (pl.col("collective") == "all_reduce") & (pl.col("axis") == "dp")
# `tensor * number`. A division by a number is a BUnaryFunctor.
_SCALING_KERNEL = r"\bAUnaryFunctor<.*\bMulFunctor<"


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
    """The frameworks that left their marks in any rank of a trace, built with host=True."""
    frameworks = evidence()
    sources = {
        "ranges": (trace.ranges, "name"),
        "groups": (trace.groups, "description"),
        "kernels": (trace.intervals, "name"),
    }
    found = defaultdict[tuple[int, int], set[str]](set)
    for field, (table, column) in sources.items():
        patterns = {key: text for key, own in frameworks.items() if (text := getattr(own, field))}
        # One search for all patterns leaves few names to try each of them on.
        names = table[column].unique()
        shown = {
            name: {key for key, text in patterns.items() if re.search(text, name)}
            for name in names.filter(names.str.contains("|".join(patterns.values())))
        }
        marks = table.select(*_RANK, column).filter(pl.col(column).is_in(list(shown))).unique()
        for launch, rank, name in marks.iter_rows():
            found[launch, rank] |= shown[name]
    for launch, rank in _ranks_that_reduce_like_ddp(trace.intervals).iter_rows():
        found[launch, rank].add("ddp")
    return frozenset(
        each for own in found.values() for each in own if frameworks[each].unless not in own
    )


def _ranks_that_reduce_like_ddp(intervals: pl.DataFrame) -> pl.DataFrame:
    """Those whose backward pass enqueues what DDP's reducer does. Nsight has no DDP range.

    The reducer scales each gradient into its bucket, so every all-reduce follows such a kernel.
    After the last bucket it copies the gradients back, which hooks that reduce in place do not.
    """
    (at,) = intervals.select(_IS_BACKWARD).to_series().fill_null(False).to_numpy().nonzero()
    keys = [column[at] for column in numbers_in(intervals, *_RANK, "thread", "launch_ns")]
    order = np.lexsort(keys[::-1])
    at, begins = at[order], changes(*(key[order] for key in keys[:-1]))
    reduces = intervals.select(_REDUCES).to_series().fill_null(False).to_numpy()[at]
    before = np.where(begins, -1, np.roll(at, 1))[reduces]
    after = np.where(np.roll(begins, -1), -1, np.roll(at, -1))[reduces]
    names = intervals.select("name")
    reductions = take(intervals.select(_RANK), at[reduces]).with_columns(
        scaled=take(names, before)["name"].str.contains(_SCALING_KERNEL),
        copied=take(names, after)["name"].str.starts_with("Memcpy DtoD"),
    )
    by_rank = reductions.group_by(_RANK).agg(pl.col("scaled").all(), pl.col("copied").any())
    return by_rank.filter("scaled", "copied").select(_RANK)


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
