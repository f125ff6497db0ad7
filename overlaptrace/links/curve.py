"""A table of times by size, read between its rows."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate


class Curve:
    """Straight lines through two or more points from size 0. The last line runs on for ever."""

    def __init__(self, times: Mapping[float, float]) -> None:
        self._sizes = sorted(times)
        # Noise only adds time, so a size that was slower than a larger one is the outlier.
        self._times = list(accumulate((times[size] for size in reversed(self._sizes)), min))[::-1]

    def __call__(self, size: float) -> float:
        right = min(bisect_right(self._sizes, size), len(self._sizes) - 1)
        small, large = self._sizes[right - 1 : right + 1]
        short, long = self._times[right - 1 : right + 1]
        time = short + (long - short) * ((size - small) / (large - small))
        return min(time, long) if size <= large else max(time, long)  # Against rounding.
