"""From scanned columns to the frames that both profilers' readers hand over."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import conform, empty
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.parsers.identity import Device, Identity
from overlaptrace.parsers.kineto.columns import CollectiveArgs, Columns, Rows, Wait
from overlaptrace.parsers.kineto.events import LATEST_MICROSECOND
from overlaptrace.parsers.kineto.metadata import Metadata
from overlaptrace.parsers.raw import CALLS, MESSAGE, OPS, RANGES, SYNCS, WORK, RawProcess

_LONGEST_MICROSECONDS = 1e13
# Written in place of a missing value; 0 is no launch shape either.
_SMALLEST_VALID = {"correlation": 0, "bytes": 0, "grid": 1, "block": 1}
# Autograd nodes and ops without a namespace, which old files cannot tell from labels.
_OP_NAME = r"::|Backward|^(detach_?|record_param_comms)$|\(\d+\): "


class Tables:
    """Joins the segments' columns into frames, dropping rows whose times are unusable."""

    def __init__(self, parts: list[Columns], metadata: Metadata) -> None:
        self._parts = parts
        self._metadata = metadata
        self.untimed = Counter[str]()
        """The names of the rows that were dropped."""

    def process(self) -> RawProcess:
        metadata, parts = self._metadata, self._parts
        ops = conform(self._frame(part.ops for part in parts), OPS)
        pids = [part.pid for part in parts if part.pid is not None and part.pid >= 0]
        return RawProcess(
            work=pl.concat([self._work(category) for category in ("kernel", "memcpy", "memset")]),
            calls=conform(self._frame(part.calls for part in parts), CALLS),
            ranges=self._ranges(ops),
            ops=ops,
            syncs=conform(
                pl.DataFrame(
                    [wait for part in parts for wait in part.waits],
                    dict.fromkeys(Wait._fields, pl.Int64),
                    orient="row",
                ).with_columns(kind=pl.lit("wait")),
                SYNCS,
            ),
            identity=Identity(
                profiler="torch",
                rank=metadata.rank,
                world_size=metadata.world_size,
                pid=pids[0] if pids else None,
                host=metadata.host,
                devices=tuple(Device(*each) for each in metadata.devices),
                only_group_size=metadata.world_size if metadata.group_count == 1 else None,
            ),
        )

    def _ranges(self, ops: pl.DataFrame) -> pl.DataFrame:
        annotations = self._frame(part.annotations for part in self._parts)
        others = ops.filter(~pl.col("name").str.starts_with("aten::"))
        # A file with steps among its ops is from before annotations had their own category.
        is_old = annotations.is_empty() and others["name"].str.starts_with("ProfilerStep#").any()
        return pl.concat(
            [
                conform(annotations.with_columns(library=False), RANGES),
                conform(
                    others.with_columns(
                        library=pl.col("name").str.contains(_OP_NAME) if is_old else True
                    ),
                    RANGES,
                ),
            ]
        )

    def _work(self, category: str) -> pl.DataFrame:
        parts = [part for part in self._parts if category in part.work]
        rows = self._frame((part.work[category] for part in parts), keep_row_numbers=True)
        if category == "kernel" and any(part.collectives for part in parts):
            rows = rows.join(_messages(parts), on="row", how="left", maintain_order="left")
        return conform(rows.with_columns(activity=pl.lit(category)), WORK)

    def _frame(self, each: Iterable[Rows], keep_row_numbers: bool = False) -> pl.DataFrame:
        parts = [rows for rows in each if len(rows)]
        if not parts:
            return empty(OPS)
        integers = {
            column: np.concatenate(
                [np.frombuffer(rows.integers[column], np.int64) for rows in parts]
            )
            for column in parts[0].integers
        }
        first_names = np.cumsum([0, *(len(rows.names) for rows in parts[:-1])])
        name_index = integers.pop("name") + np.repeat(first_names, [len(rows) for rows in parts])
        names = pl.Series([name for rows in parts for name in rows.names], dtype=pl.String)
        ts = np.concatenate([np.frombuffer(rows.ts) for rows in parts])
        dur = np.concatenate([np.frombuffer(rows.dur) for rows in parts])
        timed = (ts > 0) & (ts < LATEST_MICROSECOND) & (dur >= 0) & (dur < _LONGEST_MICROSECONDS)
        start = _nanoseconds(np.where(timed, ts, 0)) + integers.pop("fraction_ns", 0)
        start += self._metadata.base_ns
        end = start + _nanoseconds(np.where(timed, dur, 0))
        frame = pl.DataFrame(
            {"start_ns": start, "end_ns": end, "name": names.gather(name_index), **integers}
        ).with_columns(
            pl.when(pl.col(column) >= smallest).then(column).alias(column)
            for column, smallest in _SMALLEST_VALID.items()
            if column in integers
        )
        if keep_row_numbers:
            frame = frame.with_columns(row=pl.int_range(pl.len(), dtype=pl.Int64))
        if timed.all():
            return frame
        self.untimed.update(frame["name"].filter(pl.Series(~timed)))
        return frame.filter(pl.Series(timed))


def _nanoseconds(microseconds: NDArray[np.float64]) -> Ints:
    """Whole and fractional parts are converted apart: scaling their sum can be a unit off."""
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def _messages(parts: list[Columns]) -> pl.DataFrame:
    rows = []
    first_row = 0
    for part in parts:
        rows += [_message(args, first_row) for args in part.collectives]
        first_row += len(part.work["kernel"])
    return pl.DataFrame(rows, {"row": pl.Int64, **MESSAGE}, orient="row")


def _message(args: CollectiveArgs, first_row: int) -> tuple[int | str | None, ...]:
    collective = collective_of(args.collective_name)
    size = args.bytes_out if collective in ("all_gather", "recv") else args.bytes_in
    return first_row + args.row, collective, size, args.group, args.group_size, args.seq, None
