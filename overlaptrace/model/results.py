"""What `analyze` returns. Its JSON form is the saved result that `gate` and `report` accept."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from overlaptrace.model.frames import check_table, for_pandas, frame_of, kinds_html, tables_html
from overlaptrace.model.warnings import TraceWarning

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

SCHEMA_VERSION = 1

# Names that stand in the tables of kernels and of idle time.
OTHER_KERNELS = "(other kernels)"
OTHER_RANGES = "(other ranges)"
BETWEEN_STEPS = "(between steps)"
NO_RANGE = "(no range)"

STEP_KINDS = ("mixed", "prefill", "verify", "decode", "idle")
"""What a server does in a step, the heaviest first."""
READS_PROMPTS = ("mixed", "prefill")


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


class StepBudget(Struct, frozen=True, kw_only=True):
    """Where the time from one step to the next goes. The four parts sum to `step_ns`."""

    step_ns: int
    compute_ns: int
    exposed_ns: int
    copy_ns: int
    """Copies with neither compute nor communication beside them."""
    idle_ns: int


PART_NAMES = {
    "compute": "compute",
    "exposed": "exposed communication",
    "copy": "copies",
    "idle": "idle time",
}
"""What each part of a `StepBudget` is called."""


class StepFigures(Figures, frozen=True, kw_only=True):
    step: int
    duration_ns: int
    host_ns: int | None = None
    """The length of the step's host range; null when the trace marks no steps."""
    start_ns: int | None = None
    """Where `duration_ns` begins, on the clock of the interval table."""
    comm_rows: int | None = None
    gap_ns: int | None = None
    """From the end of the step before to `start_ns`; null for the first step of a capture."""
    budget: StepBudget | None = None
    """With the gap, or the rank's median one where that is null. Null if the parts are unknown."""
    kind: str | None = None
    """For a server, one of `STEP_KINDS`."""
    batch: int | None = None
    """The tokens of a step that reads prompts, and the requests of any other; null if unknown."""


class Operation(Struct, frozen=True, kw_only=True):
    """One rank's exposed time in one collective under one label."""

    collective: str | None
    label: str | None
    exposed_ns: int
    step_exposed_ns: list[int]
    """One value for each of the rank's steps, in their order."""
    calls: int | None = None
    """Null if unknown."""
    step_calls: list[int] | None = None
    bytes: int | None = None
    """As `comm_bytes`, and like it null unless all sizes are known."""
    step_bytes: list[int] | None = None
    hidden_by: dict[str, int] = {}
    """Its hidden time in steps, under the few labels, or else kernels, that hide most of it."""


class RankFigures(Figures, frozen=True, kw_only=True):
    """One rank on one device in one launch, over the whole trace."""

    launch: int
    rank: int
    device: int | None = None
    wait_ns: int = 0
    """Communication in kernels that only wait or signal."""
    fused_ns: int = 0
    """Communication in kernels that also compute."""
    duration_ns: int | None = None
    """From its first row to the end of its last."""
    comm_rows: int | None = None
    start_wait_ns: int = 0
    """Exposed time of a first collective that seems to wait for a profiler that started later."""
    steps: list[StepFigures]
    operations: list[Operation] = []
    call_orders: dict[str, int] | None = None
    """Each order of a step's calls, as "all_gather/8*2 all_reduce/8", and the last step with it."""


class TypicalStep(Struct, frozen=True, kw_only=True):
    """The step that every command shows and the gate judges, for one rank.

    It is a mean over whole cycles of steps, with the time between them and without one-off stalls.
    """

    step_ns: float
    exposed_ns: float
    comm_ns: float
    comm_bytes: float | None
    overlap_pct: float | None
    cycle_steps: int = 1
    """After how many steps they repeat; 1 if they are all alike."""


class Summary(Figures, frozen=True, kw_only=True):
    """Sums over all ranks and launches, and values for one step of one rank.

    The `step_*` keys are the values of `typical`, rounded. Those of communication are null if all
    of it lies outside the steps.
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
    typical: TypicalStep
    budget: StepBudget | None = None
    """The plain mean of all steps and ranks; null if the steps have none."""


class KernelTime(Struct, frozen=True, kw_only=True):
    """A compute kernel in the mean step of one rank. Kernels that run at once each count fully."""

    name: str
    """Without parameters, template arguments and outer namespaces."""
    category: str | None
    time_ns: int
    calls: float
    on_side_stream: bool
    """Whether it never ran on the stream that computes most."""
    step_time_ns: list[list[int]]
    """For each launch, its mean over ranks in each step, by rising step number."""


class IdleTime(Struct, frozen=True, kw_only=True):
    """Idle time in the mean step of one rank, while the host was in one innermost range."""

    range: str
    """Numbers in the name are replaced by N."""
    time_ns: int
    step_time_ns: list[list[int]]


class Link(Struct, frozen=True, kw_only=True):
    """The emulated link of a CPU run."""

    bytes_per_s: float


class Emulation(Struct, frozen=True, kw_only=True):
    """The job that one process stood for, under `--emulate`."""

    world_size: int
    rank: int
    links: list[str]
    """As `--link` takes them, but `file NAME` for a file."""
    link_digest: str
    """Equal for two runs of this size and rank if their collectives take the same times."""


class Overhead(Struct, frozen=True, kw_only=True):
    """Median host step time with and without the profiler; null where no such step ran."""

    profiled_step_ns: int | None = None
    unprofiled_step_ns: int | None = None
    """Taken from the next two: on CUDA the shorter, since CUPTI stays attached after a capture."""
    step_before_capture_ns: int | None = None
    step_after_capture_ns: int | None = None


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
    """How the steps were found: `marker`, `engine`, `profiler`, `ranges`, `optimizer`, `graphs`."""
    step_kind: str | None = None
    """For a server: the kind of step that every figure for a step is about."""
    link: Link | None = None
    emulation: Emulation | None = None
    peak_memory_bytes: int | None = None
    """The most that tensors held on any rank's GPU; on a CPU, a rank's resident memory."""
    overhead: Overhead | None = None
    frameworks: tuple[str, ...] = ()
    """Those that `record` saw in use."""
    stacks: bool = False
    """Whether it was recorded with `--stacks`, which slows the host."""
    git_commit: str | None = None
    created: str | None = None


class Analysis(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    source: Source = Source()
    summary: Summary
    ranks: list[RankFigures]
    kernels: list[KernelTime] = []
    """Longest first, as is `idle`."""
    idle: list[IdleTime] = []
    warnings: list[TraceWarning] = []
    kinds: list["Analysis"] = []
    """For a server with several kinds of step: the result for each, with decode first.

    This result then has the sums and the `ranks` of all steps, and the rest from the first kind.
    """

    def of_kind(self, kind: str | None = None) -> "Analysis":
        """The result for that kind of step, or else for the first; itself if it has no `kinds`."""
        named = [own for own in self.kinds if own.source.step_kind == kind]
        return (named or self.kinds or [self])[0]

    def to_polars(self, table: str = "ranks") -> "pl.DataFrame":
        """`ranks`, `kernels`, `idle`, or the `steps` or `operations` of every rank."""
        models: dict[str, type[Struct]] = {"steps": StepFigures, "operations": Operation}
        of_job: dict[str, type[Struct]] = {"kernels": KernelTime, "idle": IdleTime}
        check_table(table, ["ranks", *models, *of_job])
        if table in of_job:
            return frame_of(of_job[table], getattr(self, table))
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

    def _repr_html_(self) -> str:
        if self.kinds:
            return kinds_html(self.kinds)
        return tables_html(self, "ranks", "kernels", "idle")
