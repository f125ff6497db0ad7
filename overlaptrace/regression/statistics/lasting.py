"""Finds where a figure moves to a new level and stays there, in a series of results.

Two single launches can seldom tell a change from drift. A history has many on each side of it,
which measure the drift too. Each result starts as a stretch of its own, and the most similar
neighbours are joined until every boundary that is left passes the gate's test between launches.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.statistics.inference import estimate
from overlaptrace.support.units import time_ns

# A level that fewer results share has not lasted.
_FEWEST_RESULTS = 2
# In median differences between neighbours, which are about one standard deviation.
_SPIKE = 4


class Level(NamedTuple):
    """A stretch of results between two lasting changes."""

    positions: Sequence[int]
    """In the series, less those of lone spikes."""
    mean: float


def find_levels(
    times: Sequence[float], tolerance_pct: float, settings: GateSettings
) -> list[Level]:
    """Neighbouring levels differ by more than the tolerance, and by more than their noise."""
    kept = _without_spikes(times)
    values = [times[position] for position in kept]
    # Any result could have begun a change, in either direction and in either of two figures.
    level = settings.significance / (4 * len(times))

    @cache
    def boundary(start: int, middle: int, end: int) -> tuple[bool, float]:
        """Whether it stands, and the squared error that removing it would add."""
        sides = values[start:middle], values[middle:end]
        found = estimate(*([[value] for value in side] for side in sides))
        assert found is not None
        tolerance = max(found.base * tolerance_pct / 100, time_ns(settings.time_floor))
        stands = (
            found.basis == "launches"
            and min(map(len, sides)) >= _FEWEST_RESULTS
            and abs(found.change) > max(tolerance, found.margin(level))
        )
        return stands, found.change**2 / sum(1 / len(side) for side in sides)

    edges = list(range(len(values) + 1))
    while len(edges) > 2:
        (stands, _), at = min(
            (boundary(*edges[at - 1 : at + 2]), at) for at in range(1, len(edges) - 1)
        )
        if stands:
            break
        del edges[at]
    return [Level(kept[start:end], fmean(values[start:end])) for start, end in pairwise(edges)]


def _without_spikes(times: Sequence[float]) -> list[int]:
    """Leaves out a result far above or below both its neighbours: it would pass for noise."""
    if len(times) < 3:
        return list(range(len(times)))
    limit = _SPIKE * median(abs(after - before) for before, after in pairwise(times))
    # The first and the last result have one neighbour, which stands for both.
    padded = [times[1], *times, times[-2]]
    return [at for at, time in enumerate(times) if abs(time - median(padded[at : at + 3])) <= limit]
