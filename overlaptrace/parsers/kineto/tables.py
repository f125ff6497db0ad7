"""From scanned columns to the frames that all readers hand over."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.trace import conform
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.kineto.columns import Columns, Rows
from overlaptrace.parsers.kineto.events import LATEST_MICROSECOND, SYNC_KINDS
from overlaptrace.parsers.raw import (
    AUTOGRAD,
    CALLS,
    MARKS,
    MESSAGE,
    MESSAGES,
    OPS,
    RANGES,
    SYNCS,
    WORK,
    RawProcess,
)
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import positions, take

ACTIVITIES = ("kernel", "memcpy", "memset")
_LONGEST_MICROSECONDS = 1e13
# Past this many microseconds a float no longer holds every nanosecond.
_EXACT_FLOAT_LIMIT = 2.0**43
# Written in place of a missing value; 0 is no launch shape either.
_SMALLEST_VALID = {
    **dict.fromkeys(("correlation", "bytes", "own_stream", "on_stream", "on_correlation"), 0),
    **dict.fromkeys(("sequence", "forward_thread"), 0),
    **dict.fromkeys(("grid", "block"), 1),
}
# Autograd nodes and ops without a namespace, which old files cannot tell from labels.
_OP_NAME = r"::|Backward|^(detach_?|record_param_comms)$|\(\d+\): "

Frames = Mapping[str, pl.DataFrame]
"""By the names that `Columns.tables` has. A table without rows is absent."""


@dataclass
class Tables:
    """A file's events as frames, with times since the epoch."""

    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    untimed: Counter[str] = field(default_factory=Counter)
    """The names of the rows that were dropped for want of a usable time."""
    lost_precision: bool = False

    @property
    def has_kernels(self) -> bool:
        return len(self.frames.get("kernel", ())) > 0


def to_tables(columns: Columns, base_ns: int) -> Tables:
    """Moves the rows out of `columns`, so that a large file is never held twice."""
    tables = Tables()
    while columns.tables:
        name, rows = columns.tables.popitem()
        if len(rows):
            tables.frames[name] = _frame(name, rows, base_ns, tables)
    return tables


def _frame(table: str, rows: Rows, base_ns: int, tables: Tables) -> pl.DataFrame:
    ts, dur = np.frombuffer(rows.columns.pop("ts")), np.frombuffer(rows.columns.pop("dur"))
    integers = {name: np.frombuffer(values, np.int64) for name, values in rows.columns.items()}
    timed = (ts > 0) & (ts < LATEST_MICROSECOND) & (dur >= 0) & (dur < _LONGEST_MICROSECONDS)
    if not timed.all():
        ts, dur = np.where(timed, ts, 0), np.where(timed, dur, 0)
    # Durations count too: a small fraction of such a time may have been rounded away.
    if ts.max() > _EXACT_FLOAT_LIMIT and any((np.floor(each) != each).any() for each in (ts, dur)):
        tables.lost_precision = True
    start = _nanoseconds(ts) + (base_ns + integers.pop("fraction_ns", 0))
    codes = pl.Series(integers.pop("name").astype(np.uint32))
    names = pl.Series("name", list(rows.names), pl.String)[codes]
    series = [pl.Series("start_ns", start), pl.Series("end_ns", start + _nanoseconds(dur)), names]
    for name, values in integers.items():
        column = pl.Series(name, values)
        if name in _SMALLEST_VALID and (missing := values < _SMALLEST_VALID[name]).any():
            column = column.clone().scatter(np.flatnonzero(missing), None)
        series.append(column)
    frame = pl.DataFrame(series)
    if rows.messages:
        messages = pl.DataFrame(rows.messages, {"row": pl.Int64, **MESSAGE}, orient="row")
        found = positions(messages["row"], pl.Series(np.arange(len(ts))))
        frame = frame.hstack(take(messages.drop("row"), found))
    if timed.all():
        return frame
    if table in ("syncs", "records"):  # Their order still holds.
        return frame.with_columns(pl.when(pl.Series(timed)).then(pl.col("start_ns", "end_ns")))
    if table in (*ACTIVITIES, "calls", "annotations"):
        tables.untimed.update(names.filter(pl.Series(~timed)))
    return frame.filter(pl.Series(timed))


def _nanoseconds(microseconds: NDArray[np.float64]) -> Ints:
    """Whole and fractional parts are converted apart: scaling their sum can be a unit off."""
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def raw_process(frames: Frames, identity: Identity) -> RawProcess:
    process = RawProcess(identity=identity)
    work = [conform(frames[name], WORK, activity=name) for name in ACTIVITIES if name in frames]
    if work:
        process.work = pl.concat(work, rechunk=False)
    if "calls" in frames:
        process.calls = conform(frames["calls"], CALLS)
    if "messages" in frames:
        process.messages = conform(frames["messages"], MESSAGES)
    if "marks" in frames:
        process.marks = conform(frames["marks"], MARKS)
    if "autograd" in frames:
        process.autograd = conform(frames["autograd"], AUTOGRAD)
    if syncs := [_syncs(name, frames[name]) for name in ("syncs", "records") if name in frames]:
        process.syncs = pl.concat(syncs)
    ops = [
        conform(frames[name], OPS, python=name == "python")
        for name in ("ops", "python")
        if name in frames
    ]
    process.ops = pl.concat(ops, rechunk=False) if ops else conform(pl.DataFrame(), OPS)
    if "annotations" in frames:
        process.ranges = conform(frames["annotations"], RANGES, library=False, unfinished=False)
    elif process.ops["name"].str.starts_with("ProfilerStep#").any():
        # Before 2022 steps and labels were ops too. Unlike real ops they have no namespace.
        is_op = process.ops["name"].str.contains(_OP_NAME) | process.ops["python"]
        labels = process.ops.filter(~is_op)
        process.ranges = conform(labels, RANGES, library=False, unfinished=False)
        process.ops = process.ops.filter(is_op)
    return process


def _syncs(table: str, frame: pl.DataFrame) -> pl.DataFrame:
    kind = pl.col("name").replace_strict(SYNC_KINDS, default=None, return_dtype=pl.String)
    named = frame.with_columns(
        kind=kind if table == "syncs" else pl.lit("record"), stream="own_stream"
    )
    return conform(named.drop_nulls(["kind", "correlation"]), SYNCS)
