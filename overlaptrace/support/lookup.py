"""Gives each row of a large frame a row of another, without copying the large one."""

import numpy as np
import polars as pl

from overlaptrace.model.spans import Ints


def take(frame: pl.DataFrame, rows: Ints) -> pl.DataFrame:
    """The given rows, with nulls for -1."""
    if frame.is_empty():
        return frame.clear(len(rows))
    index = pl.Series(rows)
    return frame.select(pl.all().gather(index.set(index < 0, None)))


def positions(known: pl.Series, keys: pl.Series) -> Ints:
    """For each integer key, where it first stands in `known`, or -1.

    Ids come nearly in order, which makes this several times faster than a hash join.
    """
    rows = np.flatnonzero(known.is_not_null().to_numpy())
    if not len(rows):
        return np.full(len(keys), -1)
    values, wanted = known.drop_nulls().to_numpy(), keys.fill_null(0).to_numpy()
    order = np.argsort(values, kind="stable")
    found = order[np.minimum(np.searchsorted(values[order], wanted), len(order) - 1)]
    return np.where((values[found] == wanted) & keys.is_not_null().to_numpy(), rows[found], -1)


def look_up(table: pl.DataFrame, keys: pl.Series) -> pl.DataFrame:
    """For each key, the other columns of the first row that has it in the column of its name."""
    return take(table.drop(keys.name), positions(table[keys.name], keys))
