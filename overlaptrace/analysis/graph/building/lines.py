"""A rank's part of a batch's table, as numpy.

A polars query costs the same for one small rank as for thirty, so each column or condition is
worked out once for the whole batch, when the first rank asks for it. The ranks get slices.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.graph.edges import Mask
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import numbers_of

Columns = Mapping[str, NDArray[Any]]
"""A table that one rank's numpy work gives back."""


@dataclass(frozen=True, eq=False)
class Lines:
    """An expression is known by its identity, so pass a constant. One that looks at other lines
    than its own must be taken `.over("owner")`."""

    _batch: pl.DataFrame
    _known: dict[object, tuple[object, NDArray[Any]]]
    first: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.first

    def numbers(self, column: str | pl.Expr) -> Ints:
        """With NONE for null. For text, numbers that are equal where it is."""
        return self._array(column, _numbers)

    def where(self, condition: str | pl.Expr) -> Mask:
        return self._array(condition, _mask)

    def tuples(self, *columns: str) -> list[tuple[Any, ...]]:
        return self._batch[self.first : self.stop][columns].rows() if len(self) else []

    def _array(self, column: str | pl.Expr, convert: Callable[[pl.Series], Any]) -> NDArray[Any]:
        key = column if isinstance(column, str) else id(column)
        if key not in self._known:
            self._known[key] = column, convert(self._batch.select(column).to_series())
        return self._known[key][1][self.first : self.stop]


def _numbers(column: pl.Series) -> Ints:
    if not column.dtype.is_numeric():
        column = column.cast(pl.Categorical).to_physical().cast(pl.Int64)
    return numbers_of(column)


def _mask(column: pl.Series) -> Mask:
    return column.fill_null(False).to_numpy()


def by_rank(table: pl.DataFrame, count: int) -> list[Lines]:
    """The lines of each of `count` ranks, from a table that is sorted by `owner`."""
    bounds = table["owner"].to_numpy().searchsorted(np.arange(count + 1)).tolist()
    known: dict[object, tuple[object, NDArray[Any]]] = {}
    return [Lines(table, known, first, stop) for first, stop in pairwise(bounds)]


def own_lines(table: pl.DataFrame) -> Ints:
    """For each line of a table that is sorted by `owner`, its position among its rank's."""
    owners = table["owner"].to_numpy()
    return np.arange(len(owners)) - owners.searchsorted(owners)


def in_batch(table: pl.DataFrame, owners: pl.Series, lines: pl.Series) -> Ints:
    """The reverse of `own_lines`: the positions in `table` of some of these ranks' lines."""
    return np.asarray(table["owner"].to_numpy().searchsorted(owners.to_numpy()) + lines.to_numpy())


def stacked(tables: Sequence[Columns]) -> pl.DataFrame:
    """Each rank's table as one, with `owner`."""
    columns = {name: np.concatenate([own[name] for own in tables]) for name in tables[0]}
    counts = [len(next(iter(own.values()))) for own in tables]
    return pl.DataFrame(columns | {"owner": np.arange(len(tables), dtype=np.int32).repeat(counts)})
