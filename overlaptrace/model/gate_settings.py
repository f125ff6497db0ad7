"""The `[gate]` table of the settings."""

import re
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from overlaptrace.support.units import size_bytes, time_ns

Points = Annotated[float, Meta(ge=0, le=100)]
Percent = Annotated[float, Meta(ge=0, le=1e6)]
Drift = Annotated[float, Meta(ge=0, le=100)]
Mismatch = Literal[
    "device", "world-size", "ranks", "link", "emulation", "steps", "stacks", "kernels"
]

BASE: Final = "base"
"""As a limit on bytes or calls: no more than the base."""
DRIFT_SETTINGS = {
    "overlap_pct": "overlap_drift",
    "exposed_ns": "exposed_drift",
    "duration_ns": "drift",
}
# In real launches, exposed time varies up to twice as much as step time, and overlap by about a
# point for each 5 %.
_DRIFT_OVER_STEP_DRIFT = {"overlap_pct": 0.2, "exposed_ns": 2, "duration_ns": 1}

_COUNT = re.compile(r"\d{1,15}(\.\d*)?|\.\d+")


def _check_limits(limits: "Budget | GateSettings") -> None:
    if limits.max_exposed is not None:
        time_ns(limits.max_exposed)
    if (size := limits.max_bytes) is not None and size != BASE and size_bytes(size) is None:
        raise ValueError(f'{size!r} is not a size. Write it like "1.5GB" or "512MiB", or "{BASE}"')
    if limits.max_calls not in (None, BASE) and not _COUNT.fullmatch(str(limits.max_calls).strip()):
        raise ValueError(f'{limits.max_calls!r} is not a number of calls, nor "{BASE}"')


class Budget(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Limits for one step on one collective, one label, or both together."""

    collective: str | None = None
    label: str | None = None
    max_exposed: str | float | None = None
    max_bytes: str | float | None = None
    max_calls: str | float | None = None

    def __post_init__(self) -> None:
        if self.collective is None and self.label is None:
            raise ValueError("a budget needs a collective or a label")
        if (self.max_exposed, self.max_bytes, self.max_calls) == (None, None, None):
            raise ValueError("a budget needs max_exposed, max_bytes or max_calls")
        _check_limits(self)

    def covers(self, operation: tuple[str | None, str | None]) -> bool:
        collective, label = operation
        return self.collective in (None, collective) and self.label in (None, label)


class GateSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    overlap_tolerance: Points = 3.0
    exposed_tolerance: Percent = 5.0
    step_time_tolerance: Percent = 5.0
    rank_overlap_tolerance: Points | None = None
    """One rank is noisier than the mean of all. Unset, these two follow the ones above."""
    rank_exposed_tolerance: Percent | None = None
    time_floor: str | float = "10us"
    """No tolerance of a time is smaller than this."""
    significance: Annotated[float, Meta(ge=1e-6, le=0.25)] = 0.01
    """The accepted chance of a false regression, over all checks together."""
    strict: bool = False
    """Whether more exposed time is a regression even in a step that is shown to be faster."""
    drift: Drift = 10.0
    """The standard deviation of step time between launches, assumed where too few were recorded."""
    exposed_drift: Drift | None = None
    """Likewise in per cent, and `overlap_drift` in points. Unset, they follow `drift`."""
    overlap_drift: Drift | None = None
    skip_steps: Annotated[int, Meta(ge=0)] = 0
    launches: Annotated[int, Meta(ge=1)] | None = None
    """The launches a side that the tolerances were calibrated for."""
    min_overlap: Points | None = None
    max_exposed: str | float | None = None
    max_bytes: str | float | None = None
    max_calls: str | float | None = None
    same_order: bool = False
    """Whether the candidate must make its calls in the order of the base."""
    budgets: tuple[Budget, ...] = ()
    budgets_only: bool = False
    """Whether to judge no change of a time, as on a machine that is not the job's own."""
    allow: tuple[Mismatch, ...] = ()
    on_inconclusive: Literal["pass", "fail"] | None = None

    def __post_init__(self) -> None:
        time_ns(self.time_floor)
        _check_limits(self)

    @property
    def has_budgets(self) -> bool:
        limits = self.min_overlap, self.max_exposed, self.max_bytes, self.max_calls
        return self.same_order or bool(self.budgets) or any(each is not None for each in limits)

    def drift_of(self, metric: str) -> float:
        stated: float | None = getattr(self, DRIFT_SETTINGS[metric])
        return self.drift * _DRIFT_OVER_STEP_DRIFT[metric] if stated is None else stated
