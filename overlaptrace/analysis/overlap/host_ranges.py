"""The ranges that the host was in while it drove a device."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.overlap.timeline import Timeline, encode
from overlaptrace.model.results import NO_RANGE
from overlaptrace.model.spans import Ints, innermost
from overlaptrace.parsers.host_ranges import user_labels
from overlaptrace.support.text import shorten

NAME_WIDTH = 160
_GARBAGE_COLLECTION = "python:gc"
_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d+(?![A-Za-z0-9])")


class HostRanges(NamedTuple):
    names: list[str]
    """With `N` for each number. `codes` holds each range's position here."""
    codes: Ints
    starts: Ints
    ends: Ints

    def at(self, times: Ints) -> list[str]:
        """The innermost range at each time."""
        found = innermost(self.starts, self.ends, times).tolist()
        return [NO_RANGE if each < 0 else self.names[self.codes[each]] for each in found]


def host_ranges(timeline: Timeline) -> HostRanges:
    """The labels on the threads that launch work."""
    ranges = timeline.ranges
    if ranges.is_empty():
        none = np.empty(0, np.int64)
        return HostRanges([], none, none, none)
    names, codes = encode(ranges["name"])
    labels = _labels_among(tuple(sorted(names)))
    starts, ends, threads = (ranges[name].to_numpy() for name in ("start_ns", "end_ns", "thread"))
    steps = timeline.host_steps
    is_step = np.isin(starts, steps["start_ns"].to_numpy()) & np.isin(
        ends, steps["end_ns"].to_numpy()
    )
    drivers = np.append(timeline.rows["thread"].unique().drop_nulls().to_numpy(), threads[is_step])
    kept = np.array([name in labels for name in names])[codes] & ~ranges["library"].to_numpy()
    kept &= ~is_step & (np.isin(threads, drivers) if len(drivers) else True)
    return HostRanges(list(map(shown_name, names)), codes[kept], starts[kept], ends[kept])


def shown_name(name: str) -> str:
    """The name under which idle time in this range is listed."""
    return shorten(_NUMBER.sub("N", name), NAME_WIDTH)


@lru_cache(maxsize=4)
def _labels_among(names: tuple[str, ...]) -> frozenset[str]:
    """Cached, since all ranks of a job tend to have the same names."""
    ranges = pl.DataFrame({"name": names}).with_columns(library=False)
    return frozenset(user_labels(ranges)["name"]) | {_GARBAGE_COLLECTION}
