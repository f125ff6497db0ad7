"""Two-sample t-tests on launches or steps: a change, its error, and what it takes to see one."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import NormalDist, fmean

from overlaptrace.analysis.overlap.typical import Samples, mean_of
from overlaptrace.model.comparison import Basis

POWER = 0.8
# Over both sides. Below it the t distribution is so wide that next to nothing is significant.
MIN_LAUNCHES = 6
MAX_LAUNCHES_A_SIDE = 10_000

_MAX_CORRELATION = 0.6
# Past this only the noise in the estimated spread matters, and the exact search grows slow.
_FAR_TAIL = 30


@lru_cache(maxsize=4096)
def t_above(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with probability `tail`."""
    from scipy.special import stdtrit  # Slow to import, and one-step comparisons never need it.

    return float(-stdtrit(freedom, tail))


@lru_cache(maxsize=4096)
def _noncentrality(level: float, freedom: int, power: float) -> float:
    """How many standard errors a true change must be to come out significant at `power`."""
    from scipy.special import chdtri, nctdtrinc

    critical = t_above(level, freedom)
    if critical > _FAR_TAIL:
        return critical * math.sqrt(chdtri(freedom, 1 - power) / freedom)
    return float(nctdtrinc(freedom, 1 - power, critical))


@dataclass(frozen=True)
class Estimate:
    """The change from base to candidate. With no noise to measure, its error is 0."""

    base: float
    candidate: float
    basis: Basis
    error: float = 0.0
    freedom: int = 0
    spread: float = 0.0
    """The standard deviation of one sample."""

    @property
    def change(self) -> float:
        return self.candidate - self.base

    def margin(self, level: float) -> float:
        """How far noise alone moves the change in one direction, with probability `level`."""
        return self.error * t_above(level, self.freedom) if self.error else 0.0

    def detectable(self, tolerance: float, level: float, power: float = POWER) -> float:
        """The true change that comes out both beyond tolerance and significant at `power`."""
        if not self.error:
            return tolerance
        beyond_tolerance = tolerance + self.error * NormalDist().inv_cdf(power)
        return max(beyond_tolerance, self.error * _noncentrality(level, self.freedom, power))


def estimate(base: Samples, candidate: Samples) -> Estimate | None:
    """Uses launches where there are enough, else steps. None if a side has no values."""
    before, after = mean_of(base), mean_of(candidate)
    if before is None or after is None:
        return None
    if len(base) + len(candidate) >= MIN_LAUNCHES:
        return Estimate(before, after, "launches", *_launch_error(base, candidate))
    steps = [[value for launch in side for value in launch] for side in (base, candidate)]
    if min(map(len, steps)) > 1:
        return Estimate(before, after, "steps", *_step_error(steps))
    return Estimate(before, after, "tolerance")


def planned(spread: float, launches: int) -> Estimate:
    """What a comparison of an unchanged build would look like, at `launches` a side."""
    return Estimate(0, 0, "launches", spread * math.sqrt(2 / launches), 2 * launches - 2, spread)


def launches_to_detect(change: float, spread: float, level: float, power: float = POWER) -> int:
    """The fewest launches a side at which a true `change` is significant at `power`."""
    counts = range(MIN_LAUNCHES // 2, MAX_LAUNCHES_A_SIDE)
    return counts.start + bisect_left(
        counts, True, key=lambda count: planned(spread, count).detectable(0, level, power) <= change
    )


def _launch_error(base: Samples, candidate: Samples) -> tuple[float, int, float]:
    # Pooled, not Welch: an unchanged build has one variance, and at 3 launches a side Welch's
    # 2 degrees of freedom would let even a total loss of overlap off as inconclusive.
    freedom = len(base) + len(candidate) - 2
    squares = sum(_squares(list(map(fmean, side))) for side in (base, candidate))
    spread = math.sqrt(squares / freedom)
    return spread * math.sqrt(1 / len(base) + 1 / len(candidate)), freedom, spread


def _step_error(sides: Sequence[Sequence[float]]) -> tuple[float, int, float]:
    """The error of the difference of two means of steps, widened for correlated neighbours."""
    residuals = list(map(_centred, sides))
    freedom = sum(map(len, sides)) - 2
    squares = sum(value * value for side in residuals for value in side)
    if not squares:
        return 0.0, freedom, 0.0
    neighbours = sum(first * second for side in residuals for first, second in pairwise(side))
    correlation = min(max(neighbours / squares, 0), _MAX_CORRELATION)
    spread = math.sqrt(squares / freedom)
    widening = math.sqrt((1 + correlation) / (1 - correlation))
    return widening * spread * math.sqrt(sum(1 / len(side) for side in sides)), freedom, spread


def _centred(values: Sequence[float]) -> list[float]:
    shifted = [value - values[0] for value in values]  # Equal values then give exactly 0.
    mean = fmean(shifted)
    return [value - mean for value in shifted]


def _squares(values: Sequence[float]) -> float:
    return sum(value * value for value in _centred(values))
