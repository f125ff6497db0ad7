"""What `predict` returns. Times are those of the typical step of one rank."""

from html import escape
from typing import TYPE_CHECKING

from msgspec import Struct

from overlaptrace.model.explanation import Location
from overlaptrace.model.frames import check_table, for_pandas, frame_of, html_of, kinds_html
from overlaptrace.model.results import SCHEMA_VERSION, Source
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.text import duration, percent

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_TABLES = ("critical_path", "predicted_critical_path", "scaling")


class Fit(Struct, frozen=True, kw_only=True):
    """How far the unchanged replay is from the trace."""

    step_error_pct: float
    worst_step_error_pct: float
    """Of one step, as a mean over ranks."""
    exposed_error_pct: float | None
    row_start_error_ns: int
    """The median error of a row's start, counted from the start of its step."""
    unexplained_pct: float
    """The share of step time in which a row was ready, and waited for no known reason."""
    recorded_waits: int
    inferred_waits: int


class PathItem(Struct, frozen=True, kw_only=True):
    """The critical path's time on one rank, in work of one kind, name and label."""

    rank: int
    kind: str
    """compute, transfer, copy, host, or latency: the delays before rows start."""
    name: str | None
    label: str | None
    """`#` stands for a number in which labels differ. For the host, the range that it was in."""
    time_ns: int
    share_pct: float
    longest: Location
    """Where its longest stretch lies in the trace."""


class Scaling(Struct, frozen=True, kw_only=True):
    """The job at one size."""

    world_size: int
    step_ns: int
    step_range_ns: tuple[int, int]
    efficiency_pct: float
    """Each rank's throughput, against that at the recorded size with the same other changes."""


class Prediction(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    source: Source
    launches: int = 1
    ranks: int
    steps: int
    """The most steps that one rank recorded in one launch."""
    changes: list[str]
    """Each as the command line gives it."""
    measured_step_ns: int
    replayed_step_ns: int
    base_step_ns: int
    """The step without the profiler where that is known, and otherwise the replayed one."""
    predicted_step_ns: int
    gain_ns: int
    """The base step less the predicted one: positive when the step gets shorter."""
    gain_range_ns: tuple[int, int]
    gain_is_bound: bool
    """True when the real change, be it a gain or a loss, is at most this large."""
    scaling: list[Scaling]
    """With `--world-size`: each size that was asked for, and the recorded one."""
    assumptions: list[str]
    fit: Fit
    copied_host_pct: float
    """The share of the critical path that is the host's time, as the trace gives it."""
    critical_path: list[PathItem]
    """Of the unchanged replay, largest first."""
    predicted_critical_path: list[PathItem]
    """After the changes. Empty if there are none."""
    warnings: list[TraceWarning]
    kinds: list["Prediction"] = []
    """For a server with several kinds of step: the result for each. This one repeats the first."""

    def to_polars(self, table: str = "critical_path") -> "pl.DataFrame":
        """`critical_path` or `predicted_critical_path`, less their places in time, or `scaling`."""
        check_table(table, _TABLES)
        return frame_of(Scaling if table == "scaling" else PathItem, getattr(self, table))

    def to_pandas(self, table: str = "critical_path") -> "pd.DataFrame":
        return for_pandas(self.to_polars(table))

    def _repr_html_(self) -> str:
        if self.kinds:
            return kinds_html(self.kinds)
        lines = [
            f"The step replays in {duration(self.replayed_step_ns)} against "
            f"{duration(self.measured_step_ns)} measured "
            f"({percent(self.fit.step_error_pct, signed=True)})."
        ]
        if self.changes:
            gain = describe_gain(self.gain_ns, self.gain_range_ns, self.gain_is_bound)
            steps = f"{duration(self.predicted_step_ns)} in place of {duration(self.base_step_ns)}"
            lines.append(f"With {' '.join(self.changes)} it takes {steps}, and {gain}.")
        text = "".join(f"<p>{escape(line)}</p>" for line in (*lines, *self.assumptions))
        tables = {name: self.to_polars(name) for name in _TABLES if getattr(self, name)}
        return text + html_of(tables, self.warnings)


def describe_gain(gain_ns: int, range_ns: tuple[int, int], is_bound: bool) -> str:
    """`gains 1.20 ms (range 900 µs to 1.30 ms)`, `gains ≤ 1.20 ms`, or `loses …`."""
    spread = describe_range(gain_ns, range_ns, is_bound)
    text = f"{'loses' if gain_ns < 0 else 'gains'} {'≤ ' * is_bound}{duration(abs(gain_ns))}"
    return f"{text} (range {spread})" if spread else text


def describe_range(gain_ns: int, range_ns: tuple[int, int], is_bound: bool) -> str | None:
    """`900 µs to 1.30 ms`, of the gain or the loss. None if it would add nothing."""
    sign = -1 if gain_ns < 0 else 1
    low, high = (
        duration(sign * each) if sign * each >= 0 else f"-{duration(abs(each))}"
        for each in sorted(range_ns, reverse=sign < 0)
    )
    return None if low == high or (is_bound and 0 in range_ns) else f"{low} to {high}"
