"""Everything that `overlaptrace.toml` or `[tool.overlaptrace]` can set."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from overlaptrace.model.gate_settings import GateSettings

PROFILER_STEP = r"^ProfilerStep#\d+"
Positive = Annotated[int, Meta(ge=1)]

Collective = Literal[
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
    "send_recv",
    "barrier",
]
Axis = Literal["dp", "fsdp", "tp", "cp", "pp", "ep"]


def _check_pattern(what: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{what} {pattern!r} is not a regular expression: {error}") from None


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Classifies the kernels in whose name, less its parameter list, `pattern` is found."""

    pattern: str
    kind: Literal["comm", "compute", "copy"] = "comm"
    collective: Collective | None = None
    role: Literal["transfer", "wait", "fused"] = "transfer"

    def __post_init__(self) -> None:
        _check_pattern("pattern", self.pattern)


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Input past these is refused."""

    max_trace_bytes: Positive = 64 << 30
    max_event_bytes: Positive = 64 << 20
    max_nesting: Annotated[int, Meta(ge=8)] = 1000


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    step_marker: str | None = None
    rules: tuple[Rule, ...] = ()
    axes: dict[str, Axis] = {}
    """The axis of the process groups with that name or description."""
    nsys: str | None = None
    jobs: Positive | None = None
    scheduler: str | None = None
    cache: bool = True
    max_cache_bytes: Positive = 4 << 30
    limits: Limits = Limits()
    gate: GateSettings = GateSettings()

    def __post_init__(self) -> None:
        if self.step_marker is not None:
            _check_pattern("step marker", self.step_marker)


class NamedSettings(Settings, frozen=True, kw_only=True):
    """Those of a file that the user named, which a command that we print must name too."""

    config: str
