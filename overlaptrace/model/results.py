"""What `analyze` returns. Its JSON form is the saved result that `gate` and `report` accept."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from overlaptrace.model.frames import check_table, for_pandas, frame_of
from overlaptrace.model.warnings import TraceWarning

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

SCHEMA_VERSION = 1


def overlap_pct(hidden_ns: float, comm_ns: float) -> float | None:
    """The hidden share of communication; None when there is no communication."""
    return 100 * hidden_ns / comm_ns if comm_ns else None


class Figures(Struct, frozen=True, kw_only=True):
    comm_ns: int
    compute_ns: int
    hidden_ns: int
    exposed_ns: int
    overlap_pct: float | None
    comm_bytes: int | None = None
    """Bytes over a rank's link, by nccl-tests' bus formulas; null unless all are known."""


def add_figures(parts: Sequence[Figures]) -> dict[str, Any]:
    """The fields of `Figures` for separate stretches of time. Overlap is a ratio of sums."""
    sizes = [part.comm_bytes for part in parts if part.comm_bytes is not None]
    return figure_fields(
        sum(part.comm_ns for part in parts),
        sum(part.compute_ns for part in parts),
        sum(part.hidden_ns for part in parts),
        sum(sizes) if len(sizes) == len(parts) else None,
    )


def figure_fields(comm: int, compute: int, hidden: int, size: int | None) -> dict[str, Any]:
    return {
        "comm_ns": comm,
        "compute_ns": compute,
        "hidden_ns": hidden,
        "exposed_ns": comm - hidden,
        "overlap_pct": overlap_pct(hidden, comm),
        "comm_bytes": size,
    }


class StepFigures(Figures, frozen=True, kw_only=True):
    step: int
    duration_ns: int
    host_ns: int | None = None
    """The length of the step's host range; null when the trace marks no steps."""
    start_ns: int | None = None
    """Where `duration_ns` begins, on the clock of the interval table."""
    comm_rows: int | None = None


class Operation(Struct, frozen=True, kw_only=True):
    """One rank's exposed time in one collective under one label."""

    collective: str | None
    label: str | None
    exposed_ns: int
    step_exposed_ns: list[int]
    """One value for each of the rank's steps, in their order."""


class RankFigures(Figures, frozen=True, kw_only=True):
    """One rank on one device in one launch, over the whole trace."""

    launch: int
    rank: int
    device: int | None = None
    wait_ns: int = 0
    """Communication in kernels that only wait or signal."""
    fused_ns: int = 0
    """Communication in kernels that also compute."""
    steps: list[StepFigures]
    operations: list[Operation] = []


class Summary(Figures, frozen=True, kw_only=True):
    """Sums over all ranks and launches, and typical values for one step of one rank.

    A typical value is the median over launches of the median over a launch's steps, where a
    step's value is its mean over ranks. `sampling` says what stands in for steps that differ.
    """

    launches: int = 1
    ranks: int = 1
    steps: int = 1
    """The most steps that one rank recorded in one launch."""
    step_time_ns: int | None = None
    step_exposed_ns: int | None = None
    step_comm_ns: int | None = None
    step_comm_bytes: int | None = None
    worst_rank: int | None = None
    """The rank with the lowest overlap."""
    worst_rank_overlap_pct: float | None = None


def working_steps(entry: RankFigures) -> list[StepFigures]:
    """Those that count for a typical step: a loop that ends on `step()` leaves an empty one."""
    return [step for step in entry.steps if step.comm_ns or step.compute_ns] or entry.steps


class Link(Struct, frozen=True, kw_only=True):
    """The emulated link of a CPU run."""

    bytes_per_s: float


class Overhead(Struct, frozen=True, kw_only=True):
    """Median host step time with and without the profiler; null where no such step ran."""

    profiled_step_ns: int | None = None
    unprofiled_step_ns: int | None = None


class Source(Struct, frozen=True, kw_only=True):
    """What was measured, as far as the traces and the manifest say."""

    name: str = ""
    """The variant, or else the file or folder name."""
    workload: str | None = None
    variant: str | None = None
    profiler: str | None = None
    device: str | None = None
    """"cpu", or the GPU model."""
    world_size: int | None = None
    step_marker: str | None = None
    """The pattern that found the steps; null if none was found, and the trace is one step."""
    steps_from: str | None = None
    """`marker`, `profiler`, `ranges`, `optimizer` or `graphs`: how the steps were found."""
    link: Link | None = None
    overhead: Overhead | None = None
    git_commit: str | None = None
    created: str | None = None


class Analysis(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    source: Source = Source()
    summary: Summary
    ranks: list[RankFigures]
    warnings: list[TraceWarning] = []

    def to_polars(self, table: str = "ranks") -> "pl.DataFrame":
        """`ranks`, or the `steps` or `operations` of every rank, with a row for each."""
        models: dict[str, type[Struct]] = {"steps": StepFigures, "operations": Operation}
        check_table(table, ["ranks", *models])
        ranks = frame_of(RankFigures, self.ranks)
        owners = ranks.select("launch", "rank", "device")
        if table == "ranks":
            return owners.hstack(ranks.drop(owners.columns))
        parts = [getattr(entry, table) for entry in self.ranks]
        positions = [position for position, own in enumerate(parts) for _ in own]
        rows = frame_of(models[table], (row for own in parts for row in own))
        return owners.gather(positions).hstack(rows)

    def to_pandas(self, table: str = "ranks") -> "pd.DataFrame":
        return for_pandas(self.to_polars(table))
