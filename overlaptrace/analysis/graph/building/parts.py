"""Collects the ranks' parts of a graph as they arrive, until they can be joined."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.rank_graph import RankGraph
from overlaptrace.analysis.graph.edges import Edges, Positions
from overlaptrace.analysis.ranks.calls import RankCalls
from overlaptrace.model.spans import Ints
from overlaptrace.support.lookup import compacted

_TABLES = ("rows", "moments", "steps", "ranges", "host_waits", "kernel_samples")
_EDGES = ("stream_edges", "launch_edges", "host_edges", "other_edges")
# A small frame takes several times the memory of its rows, so those of this many ranks are merged.
_BATCH = 64


class RankFacts(NamedTuple):
    launch: int
    rank: int
    first_ns: int
    """When the first of its nodes happened."""
    unexplained_ns: int
    waits_recorded: bool


class Parts:
    """Each `take` hands something over for good, so that a large job is never held twice."""

    def __init__(self) -> None:
        self.ranks: list[RankFacts] = []
        self.calls: list[RankCalls] = []
        self.bounds_ns: list[Ints] = []
        self.counts = defaultdict[str, list[int]](list)
        """Each rank's length of each table, and of each kind of edge."""
        self._tables = defaultdict[str, list[pl.DataFrame]](list)

    def add(self, part: RankGraph) -> None:
        times = (part.rows["start_ns"], part.moments["time_ns"], part.bounds_ns)
        owner, first_ns = (part.calls.launch, part.calls.rank), int(np.concatenate(times).min())
        self.ranks.append(RankFacts(*owner, first_ns, part.unexplained_ns, part.waits_recorded))
        self.calls.append(part.calls)
        self.bounds_ns.append(part.bounds_ns)
        tables = {name: getattr(part, name) for name in _TABLES}
        # Edges wait as frames too: polars hands freed memory back, and numpy's heap would not.
        tables |= {name: pl.DataFrame(vars(getattr(part, name))) for name in _EDGES}
        for name, frame in tables.items():
            self.counts[name].append(frame.height)
            (frames := self._tables[name]).append(frame)
            if len(self.ranks) % _BATCH == 0:
                frames[-_BATCH:] = [_stacked(frames[-_BATCH:])]

    def take_table(self, name: str) -> pl.DataFrame:
        """The ranks' frames as one, with `owner`."""
        return _stacked(self._tables.pop(name)).with_columns(owner=self.owners(name))

    def take_edges(self, name: str) -> Edges:
        """The ranks' edges, each still between its rank's own nodes."""
        frame = pl.concat(self._tables.pop(name), rechunk=False)
        return Edges(**{column.name: column.to_numpy(writable=True) for column in frame})

    def owners(self, name: str) -> Positions:
        return np.repeat(np.arange(len(self.ranks), dtype=np.int32), self.counts[name])


def _stacked(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Empties `frames` into one, a column at a time."""
    columns = pl.concat(frames, how="vertical_relaxed", rechunk=False).get_columns()
    frames.clear()
    for at, column in enumerate(columns):
        columns[at] = compacted(column)
    return pl.DataFrame(columns)
