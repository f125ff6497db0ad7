"""The `[gate]` table of the settings."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

Points = Annotated[float, Meta(ge=0, le=100)]
Percent = Annotated[float, Meta(ge=0, le=1e6)]
Mismatch = Literal["device", "world-size", "ranks", "link", "steps"]

# A µ or a no-break space that was saved in a code page is read as U+FFFD.
_NS_PER_UNIT = {"ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "\ufffds": 1e3, "ms": 1e6, "s": 1e9}
_TIME = re.compile(rf"(\d{{1,15}}(?:\.\d*)?|\.\d+)[\s\ufffd]*?({'|'.join(_NS_PER_UNIT)})")


def time_ns(text: str | float) -> float:
    """Reads "2.5 ms". A bare number other than 0 is refused: its unit would be a guess."""
    if text in (0, "0"):
        return 0.0
    match = _TIME.fullmatch(str(text).strip().lower())
    if match is None:
        raise ValueError(f'{text!r} is not a time with a unit. Write it like "2.5ms" or "800us"')
    return float(match[1]) * _NS_PER_UNIT[match[2]]


class Budget(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A limit on the exposed time per step of one collective, one label, or both together."""

    collective: str | None = None
    label: str | None = None
    max_exposed: str | float

    def __post_init__(self) -> None:
        if self.collective is None and self.label is None:
            raise ValueError("a budget needs a collective or a label")
        time_ns(self.max_exposed)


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
    skip_steps: Annotated[int, Meta(ge=0)] = 0
    launches: Annotated[int, Meta(ge=1)] | None = None
    """The launches a side that the tolerances were calibrated for."""
    min_overlap: Points | None = None
    max_exposed: str | float | None = None
    budgets: tuple[Budget, ...] = ()
    allow: tuple[Mismatch, ...] = ()
    on_inconclusive: Literal["pass", "fail"] | None = None

    def __post_init__(self) -> None:
        time_ns(self.time_floor)
        if self.max_exposed is not None:
            time_ns(self.max_exposed)
