"""Makes each stream do one thing at a time, except where the trace shows that it did not."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.spans import one_after_another
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.arrays import Ints, run_bounds
from overlaptrace.support.text import count_of, duration, number_ranges, shorten
from overlaptrace.tables.batch import process_bounds
from overlaptrace.tables.rows.kernel_names import short_name

_MANY_COVERED = 8


def one_row_at_a_time(rows: pl.DataFrame) -> tuple[pl.DataFrame, dict[int, list[TraceWarning]]]:
    """Where rows of one stream overlap, the later one starts when the earlier one ends.

    A kernel may be started early, but it ends after the one before it. So a collective that lies
    wholly inside another kernel shows that the profiler gave several streams one id. There the
    communication and the rest each keep their own times. The warnings are by process.
    """
    recorded_starts, recorded_ends = rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy()
    starts, ends = recorded_starts.copy(), recorded_ends.copy()
    is_comm = (rows["kind"] == "comm").to_numpy()
    processes, streams = rows["process"].to_numpy(), rows["stream"].to_numpy()
    merged, warnings = defaultdict(set), defaultdict(list)
    devices = rows["device"].fill_null(0).to_numpy()
    for first, stop in pairwise(run_bounds(processes, devices, streams)):
        lanes = [own := np.arange(first, stop)]
        if _holds_a_collective(starts[own], ends[own], is_comm[own]):
            lanes = [own[is_comm[own]], own[~is_comm[own]]]
            merged[int(processes[first])].add(int(streams[first]))
        for lane in lanes:
            starts[lane], ends[lane] = one_after_another(starts[lane], ends[lane])
    for process, numbers in merged.items():
        message = (
            f"collectives lie wholly inside other kernels of stream {number_ranges(numbers)}, so "
            "the profiler gave several streams one id. They are counted as running side by side."
        )
        warnings[process].append(TraceWarning(Code.MERGED_STREAMS, message))
    if not (moved := np.unique(processes[starts != recorded_starts]).tolist()):
        return rows, warnings
    survives, bounds = ends == recorded_ends, process_bounds(rows, moved[-1] + 1)
    for process in moved:
        its = slice(*bounds[process])
        warnings[process] += _overlong_warnings(rows[its], survives[its])
    return rows.with_columns(pl.Series("start_ns", starts), pl.Series("end_ns", ends)), warnings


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
