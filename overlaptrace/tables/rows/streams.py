"""Makes each stream do one thing at a time, except where the trace shows that it did not."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import Ints, one_after_another
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.text import count_of, duration, number_ranges, shorten
from overlaptrace.tables.rows.kernel_names import short_name

_MANY_COVERED = 8


def one_row_at_a_time(rows: pl.DataFrame, warnings: list[TraceWarning]) -> pl.DataFrame:
    """Where rows of one stream overlap, the later one starts when the earlier one ends.

    A kernel may be started early, but it ends after the one before it. So a collective that lies
    wholly inside another kernel shows that the profiler gave several streams one id. There the
    communication and the rest each keep their own times.
    """
    recorded_starts, recorded_ends = rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy()
    starts, ends = recorded_starts.copy(), recorded_ends.copy()
    is_comm = (rows["kind"] == "comm").to_numpy()
    streams, merged = rows["stream"].to_numpy(), []
    for own in _runs(rows["device"].fill_null(0).to_numpy(), streams):
        lanes = [own]
        if _holds_a_collective(starts[own], ends[own], is_comm[own]):
            lanes = [own[is_comm[own]], own[~is_comm[own]]]
            merged.append(int(streams[own[0]]))
        for lane in lanes:
            starts[lane], ends[lane] = one_after_another(starts[lane], ends[lane])
    if merged:
        message = (
            f"collectives lie wholly inside other kernels of stream {number_ranges(set(merged))}, "
            "so the profiler gave several streams one id. They are counted as running side by side."
        )
        warnings.append(TraceWarning(Code.MERGED_STREAMS, message))
    if np.array_equal(starts, recorded_starts):
        return rows
    warnings += _overlong_warnings(rows, ends == recorded_ends)
    return rows.with_columns(pl.Series("start_ns", starts), pl.Series("end_ns", ends))


def _runs(devices: Ints, streams: Ints) -> Iterator[Ints]:
    changes = np.flatnonzero((devices[1:] != devices[:-1]) | (streams[1:] != streams[:-1])) + 1
    return (np.arange(first, stop) for first, stop in pairwise([0, *changes, len(streams)]))


def _holds_a_collective(starts: Ints, ends: Ints, is_comm: NDArray[np.bool]) -> bool:
    if is_comm.all() or not is_comm.any():
        return False
    others = np.flatnonzero(~is_comm)
    before = np.searchsorted(starts[others], starts[is_comm], side="right") - 1
    reach = np.maximum.accumulate(ends[others])[before]
    lasts = ends[is_comm] > starts[is_comm]
    return bool(((before >= 0) & lasts & (ends[is_comm] <= reach)).any())


def _overlong_warnings(rows: pl.DataFrame, survives: NDArray[np.bool]) -> list[TraceWarning]:
    survivors = np.flatnonzero(survives)
    covered = np.diff(survivors, append=len(survives)) - 1
    if covered.max() < _MANY_COVERED:
        return []
    worst = rows.row(int(survivors[covered.argmax()]), named=True)
    such_rows = count_of(int((covered >= _MANY_COVERED).sum()), "such row")
    message = (
        f"{shorten(short_name(worst['name']), 60)} on stream {worst['stream']} lasts "
        f"{duration(worst['end_ns'] - worst['start_ns'])} and covers {covered.max():,} later "
        f"rows of its stream ({such_rows} in all). Its duration is probably wrong, and so is "
        "the overlap; record it again."
    )
    return [TraceWarning(Code.OVERLONG_ROW, message)]
