"""What `record` returns for an experiment: its variants, ranked by step time."""

from typing import Literal

from msgspec import Struct

from overlaptrace.model.comparison import Comparison
from overlaptrace.model.results import SCHEMA_VERSION
from overlaptrace.model.warnings import TraceWarning

State = Literal["fastest", "tied", "undecided", "slower", "not judged", "damaged", "failed"]
"""Against the first variant, the gate's check of step time passes (`tied`), is inconclusive
(`undecided`) or fails (`slower`). The first is `fastest` only if all that ran are slower."""


class LaunchFigures(Struct, frozen=True, kw_only=True):
    step_ns: float
    exposed_ns: float
    unprofiled_step_ns: int | None = None
    peak_memory_bytes: int | None = None
    """Of the rank that needed the most."""


class StepTime(Struct, frozen=True, kw_only=True):
    """One way of timing a variant's step, over its launches."""

    mean_ns: float
    interval_ns: tuple[float, float] | None
    """The 95 % confidence interval of the mean; null for one launch."""
    tied_with: list[str]
    """The variants that this one cannot be told apart from."""


class RankedVariant(Struct, frozen=True, kw_only=True):
    name: str
    ref: str | None
    git_commit: str | None
    swept: dict[str, str]
    state: State
    reason: str | None = None
    """What the gate says, where that is more than the state."""
    slower_pct: float | None = None
    """The gate's change of step time from the first variant."""
    failure: str | None = None
    """Why it has no figures."""
    step: StepTime | None = None
    unprofiled_step: StepTime | None = None
    exposed_ns: float | None = None
    peak_memory_bytes: int | None = None
    launches: list[LaunchFigures] = []


class Ranking(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    variants: list[RankedVariant]
    """The fastest first, and those that are damaged or failed last."""
    comparison: Comparison | None = None
    """Of commits: each judged against the first, as by `compare`."""
    warnings: list[TraceWarning] = []
