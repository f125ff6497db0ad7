"""Gives each row of a large frame a row of another, without copying the large one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.support.arrays import Ints


def take(frame: pl.DataFrame, rows: Ints) -> pl.DataFrame:
    """The given rows, with nulls for -1."""
    index = pl.Series(np.maximum(rows, 0).astype(np.uint32))
    if len(missing := np.flatnonzero(rows < 0)):
        index.scatter(missing, None)

    def taken(column: pl.Series) -> pl.Series:
        if is_all_null(column) or len(missing) == len(rows):
            return _nulls(column, len(rows))
        return column.rechunk()[index]  # From several chunks, every row's text would be copied.

    return pl.DataFrame(list(map(taken, frame)))


def as_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns the frame with its categories as text, of which each is held once."""

    def text(column: pl.Series) -> pl.Series:  # A cast would copy the text for every row.
        distinct = column.unique().drop_nulls()
        rows = positions(*(each.to_physical().cast(pl.Int64) for each in (distinct, column)))
        return take(distinct.cast(pl.String).to_frame(), rows).to_series()

    return pl.DataFrame([text(each) if each.dtype == pl.Categorical else each for each in frame])


def encode(column: pl.Series) -> tuple[list[Any], Ints]:
    """None and then a text column's values in order, and the position of each row's among them."""
    values = column.unique().drop_nulls().sort()
    codes = column.cast(pl.Enum(values)).to_physical().cast(pl.Int64) + 1
    return [None, *values], codes.fill_null(0).to_numpy()


def encode_as(column: pl.Series, rename: Callable[[str], str]) -> tuple[list[str], Ints]:
    """As `encode`, for the values under new names, of which several may be one. Null is ""."""
    values, codes = encode(column)
    renamed = [rename(value or "") for value in values]
    position = {name: at for at, name in enumerate(sorted(set(renamed)))}
    return list(position), np.array([position[name] for name in renamed])[codes]


def compacted(column: pl.Series) -> pl.Series:
    """Returns the column in one chunk, which takes no memory if it is all null."""
    if is_all_null(column):
        return _nulls(column, len(column))
    return column.rechunk()


def is_all_null(column: pl.Series) -> bool:
    return column.null_count() == len(column)


def _nulls(like: pl.Series, count: int) -> pl.Series:
    """Nulls made this way take no memory."""
    return pl.Series(like.name, [None], like.dtype).new_from_index(0, count)


def numbers_of(column: pl.Series) -> Ints:
    """A column of integers with -1 for null."""
    return (column.fill_null(-1) if column.has_nulls() else column).to_numpy()


def numbers_in(frame: pl.DataFrame, *columns: str) -> list[Ints]:
    return [numbers_of(frame[name]) for name in columns]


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
    others = pl.DataFrame([column for column in table if column.name != keys.name])
    return take(others, positions(table[keys.name], keys))
