"""The raw events of several processes in one set of tables.

A polars query costs as much to plan as to run on a few thousand rows, so a job of many small ranks
is read a batch at a time. Rules that few processes need are applied to each of those alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import innermost
from overlaptrace.model.trace import Schema
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.parsers.host_ranges import surrounding
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import positions, take

PROCESS = pl.col("process")
PROCESS_TYPE = pl.Int32
THREAD = ("process", "thread")


@dataclass(kw_only=True)
class RawBatch:
    """The tables of `RawProcess`, each sorted by the column `process`, which indexes the lists."""

    identities: list[Identity]
    warnings: list[list[TraceWarning]]
    dropped: list[dict[str, dict[str, int]]]
    has_ops: list[bool]
    work: pl.DataFrame
    calls: pl.DataFrame
    syncs: pl.DataFrame
    ranges: pl.DataFrame
    messages: pl.DataFrame
    ops: pl.DataFrame
    marks: pl.DataFrame
    autograd: pl.DataFrame

    def __len__(self) -> int:
        return len(self.identities)

    def __getitem__(self, process: int) -> RawProcess:
        """One process. It shares the batch's rows and its list of warnings."""
        return RawProcess(
            identity=self.identities[process],
            warnings=self.warnings[process],
            dropped=self.dropped[process],
            work=of_process(self.work, process),
            calls=of_process(self.calls, process),
            syncs=of_process(self.syncs, process),
            ranges=of_process(self.ranges, process),
            messages=of_process(self.messages, process),
            ops=of_process(self.ops, process) if self.has_ops[process] else None,
            marks=of_process(self.marks, process),
            autograd=of_process(self.autograd, process),
        )

    def counts(self, frame: pl.DataFrame, where: pl.Series | None = None) -> Ints:
        """How many of the frame's rows each process has."""
        processes = frame["process"] if where is None else frame["process"].filter(where)
        return np.bincount(processes.to_numpy(), minlength=len(self))


def with_process(schema: Schema) -> Schema:
    return {"process": PROCESS_TYPE, **schema}


def of_process(frame: pl.DataFrame, process: int) -> pl.DataFrame:
    """One process's rows of a frame that is sorted by `process`."""
    first, stop = np.searchsorted(frame["process"].to_numpy(), np.array([0, 1], "i4") + process)
    return frame.slice(first, stop - first)


def process_bounds(frame: pl.DataFrame, count: int) -> list[tuple[int, int]]:
    """The first row of each of `count` processes, and the row after its last."""
    bounds = np.searchsorted(frame["process"].to_numpy(), np.arange(count + 1, dtype="i4"))
    return list(pairwise(bounds.tolist()))


def processes_in(frame: pl.DataFrame) -> list[int]:
    return np.flatnonzero(np.bincount(frame["process"].to_numpy())).tolist()


def process_column(counts: Iterable[int]) -> pl.Series:
    """The column `process` of a frame with so many rows for each."""
    repeats = np.fromiter(counts, np.int64)
    return pl.Series("process", np.repeat(np.arange(len(repeats), dtype="i4"), repeats))


def for_process(values: Iterable[int | None]) -> pl.Expr:
    """For each row, its process's value."""
    return pl.lit(pl.Series(list(values), dtype=pl.Int64)).gather(PROCESS)


def merged(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Frames that are each sorted by `process`, as one that is."""
    first, *others = frames
    filled = [frame for frame in (first, *others) if frame.height]
    if len(filled) < 2:
        return filled[0] if filled else first
    return pl.concat(filled).sort("process", maintain_order=True)


def enclosing(ranges: pl.DataFrame, rows: pl.DataFrame, at: str = "launch_ns") -> Ints:
    """For each row, the innermost range around it on its own thread, or -1."""
    return surrounding(ranges, rows["thread"], rows[at], rows["process"])


def holding(ranges: pl.DataFrame, processes: pl.Series, times: NDArray[np.int64]) -> Ints:
    """For each process and time, the innermost range there on any thread, or -1."""
    starts, ends, own = (ranges[name].to_numpy() for name in ("start_ns", "end_ns", "process"))
    return innermost(starts, ends, times, [(own, processes.to_numpy())])


def correlated(table: pl.DataFrame, rows: pl.DataFrame) -> Ints:
    """For each row, the first one of `table` with its process and `correlation`, or -1."""
    found = np.full(rows.height, -1)
    count = rows["process"][-1] + 1 if rows.height and table.height else 0
    known, wanted = table["correlation"], rows["correlation"]
    for (first, stop), (start, end) in zip(
        process_bounds(table, count), process_bounds(rows, count), strict=True
    ):
        own = positions(known.slice(first, stop - first), wanted.slice(start, end - start))
        found[start:end] = np.where(own >= 0, own + first, -1)
    return found


def by_correlation(table: pl.DataFrame, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Those columns of each row's match in `table`, or nulls."""
    return take(table.select(columns), correlated(table, rows))
