"""What `compare`, `gate` and `calibrate` return.

Every figure is for the typical step of one rank, unless it says otherwise. A change is the
candidate minus the base.
"""

from html import escape
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from overlaptrace.model.frames import html_of
from overlaptrace.model.results import SCHEMA_VERSION, Source, TypicalStep
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.text import MISSING, count_of, duration, percent, size

Verdict = Literal["pass", "regression", "inconclusive"]
CheckStatus = Literal["pass", "regression", "inconclusive", "skipped"]
Metric = Literal["overlap_pct", "exposed_ns", "duration_ns", "comm_bytes", "calls", "order"]
BudgetPart = Literal["compute", "exposed", "copy", "idle"]
Basis = Literal["launches", "steps", "tolerance"]
"""What served as the sample; with `tolerance` nothing did, and there are no intervals."""


def metric_text(metric: Metric, value: float | None) -> str:
    """A value in the metric's unit."""
    if metric == "order":
        return (
            MISSING
            if value is None
            else f"other on {count_of(int(value), 'rank')}"
            if value
            else "same"
        )
    if metric == "calls":
        return MISSING if value is None else f"{round(value, 3):,.16g}"
    if metric == "comm_bytes":
        return size(value)
    return percent(value) if metric == "overlap_pct" else duration(value)


class RunFigures(Struct, frozen=True, kw_only=True):
    """One side of a comparison: the base, or a candidate."""

    name: str
    """The source's name, made different from those of the other sides."""
    source: Source
    launches: int
    ranks: int
    steps: int
    """The steps that were used, over all launches."""
    typical: TypicalStep
    """What is shown and judged."""
    overlap_pct: float | None
    """This and the rest repeat the values of `typical`, and are null for a side with no steps."""
    exposed_ns: float | None
    duration_ns: float | None
    comm_ns: float | None
    comm_bytes: float | None


class Check(Struct, frozen=True, kw_only=True):
    """One judged figure. Numbers are in the metric's unit: points, ns, bytes, calls or ranks."""

    name: Literal["overlap", "exposed", "step_time", "worst_rank", "budget"]
    title: str
    """For display, such as "Exposed time of worst rank 3"."""
    metric: Metric
    outcome: CheckStatus
    base: float | None = None
    candidate: float | None = None
    change: float | None = None
    """What is judged: the candidate minus the base, less `drift`."""
    change_pct: float | None = None
    """The change of a time as a share of the base."""
    interval: tuple[float, float] | None = None
    """The confidence interval of the change. It excludes 0 when the change is significant."""
    confidence_pct: float | None = None
    tolerance: float | None = None
    drift_allowance: float | None = None
    """The worsening that drift could explain, where it was neither measured nor taken out."""
    drift: float | None = None
    """The part of the difference that was taken out, as due to the speed of the machines."""
    budget: float | None = None
    """The limit on the candidate's own value; a budget has no tolerance or interval."""
    cause: str | None = None
    """For a broken budget: the operations that broke it, in words."""
    improved: bool = False
    """Better by more than the tolerance, than noise and than drift."""
    detectable: float | None = None
    """The smallest worsening that this check would call a regression four times in five."""
    launches_needed: int | None = None
    """For an inconclusive check, the launches a side that should settle it."""


class Shift(Struct, frozen=True, kw_only=True):
    """How the exposed time of one part changed."""

    base_ns: float
    candidate_ns: float
    change_ns: float


class OperationShift(Shift, frozen=True, kw_only=True):
    collective: str | None
    label: str | None


class RankShift(Shift, frozen=True, kw_only=True):
    rank: int
    device: int | None = None
    """Set only where one process drives several GPUs."""


class Move(Shift, frozen=True, kw_only=True):
    """An operation whose exposed time changed, followed across a change of label or collective."""

    base_collectives: list[str | None]
    candidate_collectives: list[str | None]
    base_labels: list[str | None]
    candidate_labels: list[str | None]
    overlap: Literal["began", "more", "less", "ended"] | None = None
    """How it overlaps `compute` now; null if its overlap does not explain the change."""
    compute: str | None = None
    """The label, or else the kernel, of the compute that it moved under or out from under."""


class TrafficChange(Struct, frozen=True, kw_only=True):
    """A collective whose calls or bytes changed. Null is unknown."""

    collective: str | None
    base_calls: float | None
    candidate_calls: float | None
    base_bytes: float | None
    candidate_bytes: float | None


class PartChange(Struct, frozen=True, kw_only=True):
    """How one part of the step budget changed, and what changed most in it, in that direction."""

    part: BudgetPart
    base_ns: float
    candidate_ns: float
    change_ns: float
    name: str | None = None
    """The kernel, operation or host range."""
    name_change_ns: float | None = None
    rank: int | None = None
    """Set where the part grew on one rank much more than on the others."""
    rank_change_ns: float | None = None


class Drift(Struct, frozen=True, kw_only=True):
    """How much longer the same work took in the candidate, in per cent. It was taken out."""

    kernels: int
    """How many were the same on both sides, and so served as the control."""
    compute_pct: float
    compute_range_pct: tuple[float, float]
    """The least and the most of any rank."""
    link_pct: float | None
    """Of transfers, without their waiting. This and `host_pct` need the traces of both sides."""
    host_pct: float | None
    method: Literal["replay", "bounds", "some_ranks"]
    """Without a graph, its effect is only bounded. With ranks missing, theirs is unknown."""


class GateResult(Struct, frozen=True, kw_only=True):
    """One candidate judged against the base."""

    schema_version: int = SCHEMA_VERSION
    verdict: Verdict | None
    """Null only inside a `Comparison`, where `refusals` then says why, or in `kinds`."""
    exit_code: int
    """What `gate` exits with, after `on_inconclusive`."""
    message: str
    """The reason for the verdict, in a sentence or two."""
    basis: Basis
    base: RunFigures
    candidate: RunFigures
    checks: list[Check]
    drift: Drift | None = None
    """Where it is set, the lists of changes below are without it too."""
    by_operation: list[OperationShift] = []
    """Largest rise in exposed time first, largest fall last; `by_rank` and `moves` likewise."""
    by_rank: list[RankShift] = []
    moves: list[Move] = []
    traffic: list[TrafficChange] = []
    by_part: list[PartChange] = []
    """The four parts of the step budget; empty if those of a side are unknown."""
    notes: list[str] = []
    """Trade-offs, such as traffic that was removed and not overlapped."""
    refusals: list[str] = []
    warnings: list[TraceWarning] = []
    kinds: list["GateResult"] = []
    """For servers with several kinds of step: the result for each that both sides ran.

    This result then has the verdict and the checks of all, and the rest from the first kind.
    """

    def _repr_html_(self) -> str:
        """How a notebook shows it: the verdict with its reasons, and the checks."""
        import polars as pl

        title = f"{self.candidate.name} against {self.base.name}: {self.verdict or 'not judged'}"
        reasons = "".join(f"<p>{escape(text)}</p>" for text in (self.message, *self.notes))
        checks = pl.DataFrame(
            {
                "check": check.title,
                "outcome": check.outcome,
                "base": metric_text(check.metric, check.base),
                "candidate": metric_text(check.metric, check.candidate),
            }
            for check in (self.checks if self.verdict else [])
        )
        return f"<h3>{escape(title)}</h3>{reasons}{html_of({'checks': checks}, self.warnings)}"


class Refusal(Struct, frozen=True, kw_only=True):
    """What `gate --json FILE` holds when nothing could be judged."""

    schema_version: int = SCHEMA_VERSION
    verdict: None = None
    message: str


class Comparison(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    base: RunFigures
    candidates: list[GateResult]
    warnings: list[TraceWarning] = []
    """Those of all sides, each once."""

    def _repr_html_(self) -> str:
        """How a notebook shows it: the sides in one table, then each verdict."""
        import polars as pl

        sides = pl.DataFrame(
            {
                "side": side.name,
                "overlap": percent(side.typical.overlap_pct),
                "exposed": duration(side.typical.exposed_ns),
                "step time": duration(side.typical.step_ns),
            }
            for side in (self.base, *(result.candidate for result in self.candidates))
        )
        verdicts = (replace(result, warnings=[])._repr_html_() for result in self.candidates)
        return html_of({"the typical step of one rank": sides}, self.warnings) + "".join(verdicts)


class Noise(Struct, frozen=True, kw_only=True):
    """How one figure varies between launches of one build."""

    setting: str
    title: str
    metric: Metric
    spread: float
    """The standard deviation. This and the rest are in points of overlap, or per cent of a time."""
    tolerance: float
    detectable: float
    drift_setting: str | None = None
    """The setting that takes `spread`, for comparisons of too few launches to measure it."""


class Calibration(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    measured: RunFigures
    launches: int
    """The launches a side for which the tolerances hold."""
    skip_steps: int
    noise: list[Noise]
    warnings: list[TraceWarning] = []
