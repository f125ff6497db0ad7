"""What `explain` returns. Times are totals over the whole trace unless a name says otherwise."""

from enum import StrEnum
from typing import TYPE_CHECKING

from msgspec import Struct

from overlaptrace.model.frames import check_table, for_pandas, frame_of, kinds_html, tables_html
from overlaptrace.model.results import SCHEMA_VERSION, Source, Summary
from overlaptrace.model.warnings import TraceWarning

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


class Cause(StrEnum):
    SAME_STREAM = "same_stream"
    STREAM_WAIT = "stream_wait"
    HOST_LATE = "host_late"
    TAIL = "tail"
    UNKNOWN = "unknown"


CAUSE_MEANINGS = {
    Cause.SAME_STREAM: "the collective sits on the compute stream",
    Cause.STREAM_WAIT: "compute was queued and waiting",
    Cause.HOST_LATE: "no compute had been launched",
    Cause.TAIL: "the step had no compute left",
    Cause.UNKNOWN: "a short gap between kernels, or the trace does not show why",
}


CAUSE_REMEDIES = {
    Cause.SAME_STREAM: "Issue it asynchronously, on a stream of its own, beside independent work.",
    Cause.STREAM_WAIT: "Start it earlier, or enqueue independent work before what waits for it.",
    Cause.HOST_LATE: "Launch compute before the host blocks, or remove the synchronisation.",
    Cause.TAIL: "Start it earlier in the step, or let it run on under the next step.",
    Cause.UNKNOWN: "Record the launches and stream waits too, to see more.",
}


class Activity(StrEnum):
    """What the host was doing while its device was idle."""

    DATA_LOADING = "data_loading"
    GARBAGE_COLLECTION = "garbage_collection"
    CHECKPOINT = "checkpoint"
    ALLOCATION = "allocation"
    HOST_COLLECTIVE = "host_collective"
    SYNCHRONIZATION = "synchronization"
    LAUNCH_OVERHEAD = "launch_overhead"
    HOST_WORK = "host_work"


ACTIVITY_NAMES = {
    Activity.DATA_LOADING: "data loading",
    Activity.GARBAGE_COLLECTION: "garbage collection",
    Activity.CHECKPOINT: "a checkpoint",
    Activity.ALLOCATION: "the allocator",
    Activity.HOST_COLLECTIVE: "a gloo call",
    Activity.SYNCHRONIZATION: "after synchronising",
    Activity.LAUNCH_OVERHEAD: "launch overhead",
    Activity.HOST_WORK: "other host work",
}


class Location(Struct, frozen=True, kw_only=True):
    """A place to look in the timeline, on the clock of the interval table."""

    launch: int
    rank: int
    device: int | None
    step: int | None
    start_ns: int
    end_ns: int
    offset_ns: int
    """From the start of the step, or of the rank's first step for work in no step."""
    kernels: list[str]


class Exposure(Struct, frozen=True, kw_only=True):
    """One rank's exposed time for one collective, group, label, phase, module, line and cause."""

    launch: int
    rank: int
    device: int | None
    label: str | None
    collective: str | None
    group: str | None
    cause: str
    exposed_ns: int
    next_kernel: str | None
    """For `stream_wait`: the kernel that ran next, after the longest stretch."""
    longest: Location
    axis: str | None = None
    phase: str | None = None
    module: str | None = None
    source: str | None = None
    """`file:line` in the user's code."""


class CodeExposure(Struct, frozen=True, kw_only=True):
    """The exposed time of one module or line. The other names are those that hold most of it."""

    module: str | None
    source: str | None
    collective: str | None
    cause: str
    exposed_ns: int
    share_pct: float
    """Of all exposed time."""


class IdleActivity(Struct, frozen=True, kw_only=True):
    """Idle time while the host was doing one thing, in one range."""

    activity: str
    range: str
    """The innermost; after synchronising, the one that made the call. Numbers become N."""
    call: str | None
    """The operator or call that synchronised."""
    per_step_ns: int


class ComputeTime(Struct, frozen=True, kw_only=True):
    category: str | None
    name: str
    calls: float
    per_step_ns: int


class Stage(Struct, frozen=True, kw_only=True):
    """A pipeline's stage, in the mean step of one of its ranks."""

    stage: int
    ranks: list[int]
    step_ns: int
    busy_ns: int
    """Its compute."""
    bubble_ns: int
    """Exposed waiting for other stages."""
    transfer_ns: int
    """The exposed time in which data moved between stages."""
    implied_bubble_ns: int | None
    """What stages of equal work would wait, with this many micro-batches."""


class CollectiveStats(Struct, frozen=True, kw_only=True):
    """One collective under one label, summed over ranks and launches."""

    collective: str | None
    label: str | None
    group: str | None
    """Null when unknown, or when the row covers sibling groups."""
    group_size: int | None
    calls: int
    comm_ns: int
    exposed_ns: int
    bytes_per_call: int | None
    matched_calls: int
    """Calls found on every rank of their group. Transfer and waiting cover only those."""
    transfer_ns: int | None
    wait_ns: int | None
    algorithm_bytes_per_s: float | None
    """With no matched calls, waiting cannot be taken out and both rates are lower bounds."""
    bus_bytes_per_s: float | None
    straggler: int | None
    """The rank that kept the others waiting longest."""
    example: Location


class KernelCost(Struct, frozen=True, kw_only=True):
    """One kernel and launch shape, timed with and without communication beside it."""

    name: str
    grid: int | None
    block: int | None
    alone_count: int
    alone_ns: int
    """The median duration on each rank, averaged over ranks by their counts."""
    overlapped_count: int
    overlapped_ns: int
    slowdown_pct: float
    hidden_ns: int
    """Communication that the overlapped calls hid."""
    lost_ns: int
    net_gain_ns: int


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    message: str
    remedy: str
    candidate: bool
    """True when a trace cannot prove that the remedy applies."""
    at_stake_ns: int
    """The time that the pattern holds, which need not be on the critical path."""
    at_stake_per_step_ns: int
    """For one step of one rank, on average. So are the gains."""
    predicted_gain_ns: int
    gain_range_ns: tuple[int, int]
    gain_is_bound: bool
    limit: str | None
    """If it gains next to nothing: what limits the step instead."""
    assumptions: list[str]
    change: list[str]
    """The arguments with which `predict` replays the remedy; none if that cannot be done."""
    command: str | None
    """The whole command line for that."""
    axis: str | None
    ranks: list[int]
    """The ranks at fault, if some are."""
    evidence: list[Location]
    module: str | None = None
    source: str | None = None
    """`file:line` in the user's code. Both are those of the first evidence."""


class Explanation(Struct, frozen=True, kw_only=True):
    """Every list is ranked, largest first."""

    schema_version: int = SCHEMA_VERSION
    source: Source
    summary: Summary
    rank_steps: int
    """Steps summed over ranks and launches: divide a total by this for one step of one rank."""
    exposed: list[Exposure]
    collectives: list[CollectiveStats]
    overlap_cost: list[KernelCost]
    findings: list[Finding]
    idle: list[IdleActivity] = []
    compute: list[ComputeTime] = []
    stages: list[Stage] = []
    """In the pipeline's order."""
    by_module: list[CodeExposure] = []
    by_source: list[CodeExposure] = []
    """Empty if the trace gives no exposed communication a module, or a line."""
    frameworks: list[str] = []
    """Those that the trace shows, and whose knobs the remedies may name."""
    warnings: list[TraceWarning]
    kinds: list["Explanation"] = []
    """For a server with several kinds of step: the result for each. This one repeats the first."""

    def to_polars(self, table: str = "exposed") -> "pl.DataFrame":
        """One of the lists, less the fields that are lists or places in time."""
        models: dict[str, type[Struct]] = {
            "exposed": Exposure,
            "collectives": CollectiveStats,
            "overlap_cost": KernelCost,
            "findings": Finding,
            "idle": IdleActivity,
            "compute": ComputeTime,
            "stages": Stage,
            "by_module": CodeExposure,
            "by_source": CodeExposure,
        }
        check_table(table, models)
        return frame_of(models[table], getattr(self, table))

    def to_pandas(self, table: str = "exposed") -> "pd.DataFrame":
        return for_pandas(self.to_polars(table))

    def _repr_html_(self) -> str:
        if self.kinds:
            return kinds_html(self.kinds)
        return tables_html(self, "findings", "exposed", "stages", "idle", "compute")
