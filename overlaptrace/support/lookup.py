"""Gives each row of a large frame a row of another, without copying the large one."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def take(frame: pl.DataFrame, rows: Ints) -> pl.DataFrame:
    """The given rows, with nulls for -1."""
    if frame.is_empty():
        return frame.clear(len(rows))
    index = pl.Series(np.maximum(rows, 0).astype(np.uint32))
    if (missing := np.flatnonzero(rows < 0)).size:
        index.scatter(missing, None)
    return pl.DataFrame([column.gather(index) for column in frame])


def known_values(column: pl.Series) -> tuple[Ints, NDArray[np.bool]]:
    """A column of integers with 0 for null, and which of them are not null."""
    if column.has_nulls():
        return column.fill_null(0).to_numpy(), column.is_not_null().to_numpy()
    return column.to_numpy(), np.ones(len(column), bool)


def positions(known: pl.Series, keys: pl.Series) -> Ints:
    """For each integer key, where it first stands in `known`, or -1.

    Ids come nearly in order, which makes this several times faster than a hash join.
    """
    (values, is_known), (wanted, is_key) = known_values(known), known_values(keys)
    rows = np.flatnonzero(is_known)
    if not len(rows):
        return np.full(len(keys), -1)
    rows = rows[np.argsort(values[rows], kind="stable")]
    found = rows[np.minimum(np.searchsorted(values[rows], wanted), len(rows) - 1)]
    return np.where((values[found] == wanted) & is_key, found, -1)


def look_up(table: pl.DataFrame, keys: pl.Series) -> pl.DataFrame:
    """For each key, the other columns of the first row that has it in the column of its name."""
    return take(table.drop(keys.name), positions(table[keys.name], keys))
