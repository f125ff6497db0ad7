"""Collects the batches' parts of a graph as they arrive, until they can be joined."""

from collections import defaultdict

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.batch_graph import BatchGraph
from overlaptrace.analysis.ranks.calls import RankCalls
from overlaptrace.model.results import RankFigures
from overlaptrace.support.lookup import compacted

_TABLES = ("rows", "moments", "steps", "ranges", "waits", "host_waits")
_SMALL_NUMBERS = ("device", "stream", "step", "correlation", "grid")


class Parts:
    """Each `take` hands something over for good, so that a large job is never held twice."""

    def __init__(self) -> None:
        self.ranks: list[pl.DataFrame] = []
        self.calls: list[RankCalls] = []
        self.figures: list[RankFigures] = []
        self.counts = defaultdict[str, list[int]](list)
        """Each rank's length of each table."""
        self._tables = defaultdict[str, list[pl.DataFrame]](list)

    def add(self, part: BatchGraph) -> None:
        self.ranks.append(part.ranks)
        self.calls.append(part.calls)
        self.figures += part.figures
        for name in _TABLES:
            frame = getattr(part, name)
            self.counts[name] += np.bincount(frame["owner"], minlength=part.ranks.height).tolist()
            self._tables[name].append(pl.DataFrame(list(map(_small, frame.drop("owner")))))

    def take_table(self, name: str) -> pl.DataFrame:
        """The ranks' frames as one, with `owner`."""
        owners = np.arange(len(self.counts[name]), dtype=np.int32).repeat(self.counts[name])
        frames = self._tables.pop(name)
        columns = pl.concat(frames, how="vertical_relaxed", rechunk=False).get_columns()
        del frames
        for at, column in enumerate(columns):  # One at a time, to free each as it is copied.
            columns[at] = compacted(column)
        return pl.DataFrame(columns).with_columns(owner=owners)


def _small(column: pl.Series) -> pl.Series:
    """Narrows what nearly always fits in 32 bits, where it does."""
    if column.name in _SMALL_NUMBERS:
        narrow = column.cast(pl.Int32, strict=False)
        column = narrow if narrow.null_count() == column.null_count() else column
    return compacted(column)
