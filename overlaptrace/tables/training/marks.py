"""Finds the host ranges whose names say something, and the launches inside them."""

from collections.abc import Callable

import polars as pl

from overlaptrace.parsers.host_ranges import NAME, surrounding
from overlaptrace.support.lookup import take

AUTOGRAD_NODE = "autograd::engine::evaluate_function: "


def by_name(names: pl.Series, meaning: Callable[[str], str | None]) -> pl.Series:
    """`meaning` of each name, worked out once for each distinct one."""
    distinct = names.drop_nulls().unique()
    meanings = pl.Series(list(map(meaning, distinct)), dtype=pl.String)
    if distinct.is_empty():
        return meanings.clear(len(names))
    return names.replace_strict(distinct, meanings, default=None, return_dtype=pl.String)


def named(ranges: pl.DataFrame, pattern: str) -> pl.DataFrame:
    names = ranges["name"].unique()
    return ranges.filter(NAME.is_in(names.filter(names.str.contains(pattern)).implode()))


def around(ranges: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """For each row, the innermost range around its launch on its own thread, or nulls."""
    return take(ranges, surrounding(ranges, rows["thread"], rows["launch_ns"]))


def inside(ranges: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    return pl.Series(surrounding(ranges, rows["thread"], rows["launch_ns"]) >= 0)
