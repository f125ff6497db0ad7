"""Finds the host ranges whose names say something, and the launches inside them."""

from collections.abc import Callable

import polars as pl

from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.support.lookup import take
from overlaptrace.tables.batch import enclosing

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
    return take(ranges, enclosing(ranges, rows))


def inside(ranges: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    return pl.Series(enclosing(ranges, rows) >= 0)
