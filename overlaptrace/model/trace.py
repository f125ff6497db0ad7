"""The stream-interval table and the small tables that go with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from overlaptrace.model.frames import check_table, for_pandas
from overlaptrace.model.results import Source
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.arrays import Ints, lines_in
from overlaptrace.support.collectives import ONE_SHARE_STAYS, POINT_TO_POINT
from overlaptrace.support.lookup import numbers_in

if TYPE_CHECKING:
    import pandas as pd

Schema = Mapping[str, type[pl.DataType] | pl.DataType]

_OWNER: Schema = {"launch": pl.Int64, "rank": pl.Int64}

# `phase`, `axis`, `module` and `source` are filled only in a rank that is built with host=True.
INTERVALS: Schema = {
    **_OWNER,
    "device": pl.Int64,
    "stream": pl.Int64,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "kind": pl.String,
    "name": pl.String,
    "step": pl.Int64,
    "label": pl.String,
    "launch_ns": pl.Int64,
    "correlation": pl.Int64,
    "grid": pl.Int64,
    "block": pl.Int64,
    "collective": pl.String,
    "role": pl.String,
    "bytes": pl.Int64,
    "group": pl.String,
    "group_size": pl.Int64,
    "seq": pl.Int64,
    "thread": pl.Int64,
    "peer": pl.Int64,
    "category": pl.String,
    "phase": pl.String,
    "axis": pl.String,
    "part_of": pl.Int64,
    "module": pl.String,
    "source": pl.String,
}
# `marked` is false for the one step that stands in when a trace marks none. `capture` rises with
# each file of a rank, and after a server's wait for requests: the time before belongs to no step.
# `kind` and `batch` are those of `StepFigures`.
STEPS: Schema = {
    **_OWNER,
    "step": pl.Int64,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "marked": pl.Boolean,
    "capture": pl.Int64,
    "kind": pl.String,
    "batch": pl.Int64,
}
# From `correlation` on, `stream` waits for the work on `on_stream` up to `on_correlation`. Those
# two are null where the source was not recorded. The host asked for the wait at `launch_ns`.
WAITS: Schema = {
    **_OWNER,
    "device": pl.Int64,
    "stream": pl.Int64,
    "correlation": pl.Int64,
    "on_stream": pl.Int64,
    "on_correlation": pl.Int64,
    "launch_ns": pl.Int64,
}
# `kind` is launch, record, wait, event_sync, stream_sync, device_sync or other. `stream` is the one
# that is recorded on, told to wait or synchronised. A wait or an event_sync waits for the work on
# `on_stream` up to `on_correlation`. `op` is the outermost operator around the call. `events`
# counts the call, and the ranges and operators that began since the call before it.
CALLS: Schema = {
    **_OWNER,
    "thread": pl.Int64,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "kind": pl.String,
    "name": pl.String,
    "correlation": pl.Int64,
    "device": pl.Int64,
    "stream": pl.Int64,
    "on_stream": pl.Int64,
    "on_correlation": pl.Int64,
    "op": pl.String,
    "events": pl.Int64,
}
# `depth` counts the ranges around it on its thread. `library` marks an operator, or a range of a
# library such as NCCL; what users and frameworks write with record_function or NVTX is neither.
RANGES: Schema = {
    **_OWNER,
    "thread": pl.Int64,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "name": pl.String,
    "depth": pl.Int64,
    "library": pl.Boolean,
}
# Where in the user's code the host was: the main thread or, in a backward pass, autograd's.
STACKS: Schema = {
    **_OWNER,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "module": pl.String,
    "source": pl.String,
}
# The groups that a rank is in. `name` is the `group` of the intervals; `ranks` is null if unknown.
GROUPS: Schema = {
    **_OWNER,
    "name": pl.String,
    "description": pl.String,
    "size": pl.Int64,
    "ranks": pl.List(pl.Int64),
    "axis": pl.String,
}
DEVICES: Schema = {**_OWNER, "device": pl.Int64, "name": pl.String, "sm_count": pl.Int64}
STREAMS: Schema = {**_OWNER, "stream": pl.Int64, "name": pl.String}
TASKS: Schema = {
    **_OWNER,
    "correlation": pl.Int64,
    "name": pl.String,
    "stream": pl.Int64,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
}

TABLES: Mapping[str, Schema] = {
    "intervals": INTERVALS,
    "steps": STEPS,
    "waits": WAITS,
    "devices": DEVICES,
    "streams": STREAMS,
    "tasks": TASKS,
    "calls": CALLS,
    "ranges": RANGES,
    "groups": GROUPS,
    "stacks": STACKS,
}

IS_COMM = pl.col("kind") == "comm"
IS_COMPUTE = pl.col("kind") == "compute"
IS_POINT_TO_POINT = pl.col("collective").is_in(POINT_TO_POINT).fill_null(False)
IS_DOWNLOAD = pl.col("name").cast(pl.String).str.contains("DtoH|Device-to-Host|Device to Host")
IS_UPLOAD = pl.col("name").cast(pl.String).str.contains("HtoD|Host-to-Device|Host to Device")
DURATION = pl.col("end_ns") - pl.col("start_ns")
ENQUEUED = pl.coalesce("launch_ns", "start_ns")

# What nccl-tests multiplies a message's size by, for the bytes that cross one rank's link.
_SHARE_OF_PEERS = (pl.col("group_size") - 1) / pl.col("group_size").replace(0, None)
BUS_FACTOR = (
    pl.when(pl.col("collective") == "all_reduce")
    .then(2 * _SHARE_OF_PEERS)
    .when(pl.col("collective").is_in(ONE_SHARE_STAYS))
    .then(_SHARE_OF_PEERS)
    .otherwise(1.0)
)


def conform(frame: pl.DataFrame, schema: Schema, **constants: object) -> pl.DataFrame:
    """Exactly the schema's columns and types. Those in neither `frame` nor `constants` are null."""
    if frame.is_empty():
        return empty(schema)
    present = dict(zip(frame.columns, frame.get_columns(), strict=True))

    def column(name: str, dtype: type[pl.DataType] | pl.DataType) -> pl.Series:
        if name in present and name not in constants:
            return present[name] if present[name].dtype == dtype else present[name].cast(dtype)
        return _one_value(name, constants.get(name), dtype).new_from_index(0, frame.height)

    return pl.DataFrame([column(name, dtype) for name, dtype in schema.items()])


def empty(schema: Schema) -> pl.DataFrame:
    return _empty(tuple(schema.items())).clone()


# Each of thousands of small files is parsed alone, and would make these again.
@lru_cache(maxsize=256, typed=True)
def _one_value(name: str, value: object, dtype: type[pl.DataType] | pl.DataType) -> pl.Series:
    return pl.Series(name, [value], dtype)


@lru_cache(maxsize=64)
def _empty(columns: tuple[tuple[str, type[pl.DataType] | pl.DataType], ...]) -> pl.DataFrame:
    return pl.DataFrame(schema=dict(columns))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Trace:
    """Any number of ranks and launches, as polars frames."""

    intervals: pl.DataFrame
    steps: pl.DataFrame
    waits: pl.DataFrame
    devices: pl.DataFrame
    streams: pl.DataFrame
    """Names of streams, where the trace gives any."""
    tasks: pl.DataFrame = field(default_factory=lambda: empty(TASKS))
    """On a CPU: each enqueued compute task, whose ops share its correlation."""
    calls: pl.DataFrame = field(default_factory=lambda: empty(CALLS))
    """Host calls that launch, record, wait or synchronise."""
    ranges: pl.DataFrame = field(default_factory=lambda: empty(RANGES))
    """The host ranges of the user and of frameworks."""
    groups: pl.DataFrame = field(default_factory=lambda: empty(GROUPS))
    """The process groups of each rank."""
    stacks: pl.DataFrame = field(default_factory=lambda: empty(STACKS))
    """The module and line that the host was in at each time, if the trace has Python stacks."""
    source: Source = field(default_factory=Source)
    warnings: Sequence[TraceWarning] = ()
    step_kind: str | None = None
    """If set, only the steps of this kind count. The tables still hold the others."""

    def to_pandas(self, table: str = "intervals") -> "pd.DataFrame":
        check_table(table, TABLES)
        return for_pandas(getattr(self, table))

    def _with_tables(self, tables: Mapping[str, Any]) -> Self:
        return replace(self, **tables)

    def __repr__(self) -> str:
        ranks = self.steps["rank"].n_unique()
        return f"<Trace {self.source.name!r}: {self.intervals.height} rows, {ranks} ranks>"


def from_tables(tables: Mapping[str, Any]) -> Trace:
    return Trace(**tables)


def tables_of(trace: Trace) -> dict[str, pl.DataFrame]:
    return {name: getattr(trace, name) for name in TABLES}


def concat_traces(traces: Sequence[Trace]) -> Trace:
    """All rows of `traces`, with the source and warnings of the first."""
    tables = {name: pl.concat([getattr(trace, name) for trace in traces]) for name in TABLES}
    for name in ("devices", "streams", "groups"):  # Each capture of a rank lists them again.
        columns = [column for column in TABLES[name] if column != "axis"]
        tables[name] = tables[name].unique(columns, keep="first", maintain_order=True)
    return traces[0]._with_tables(tables)


def ranks_of(trace: Trace) -> pl.DataFrame:
    """The `launch` and `rank` of each rank of a batch. Its position here is its `owner`."""
    return trace.steps.select(*_OWNER).unique(maintain_order=True)


def owners_of(table: pl.DataFrame, ranks: pl.DataFrame) -> Ints:
    """For each line of a table, the position of its rank in `ranks`, or -1."""
    return lines_in(numbers_in(ranks, *_OWNER), numbers_in(table, *_OWNER))


def as_batch(trace: Trace) -> Trace:
    """The trace with each table in order of rank, and with only the ranks that have steps."""
    ranks = ranks_of(trace).sort(*_OWNER)

    def in_order(table: pl.DataFrame) -> pl.DataFrame:
        owners = owners_of(table, ranks)
        if (np.diff(owners, prepend=0) >= 0).all():
            return table
        return table[owners.argsort(kind="stable")[(owners < 0).sum() :]]

    return trace._with_tables({name: in_order(each) for name, each in tables_of(trace).items()})


def split_ranks(trace: Trace) -> Iterator[Trace]:
    """The trace of each rank of each launch, in order."""
    parts = {
        name: frame.partition_by("launch", "rank", as_dict=True)
        for name, frame in tables_of(trace).items()
    }
    for launch, rank in sorted(parts["steps"]):
        tables = {name: parts[name].get((launch, rank), empty(TABLES[name])) for name in TABLES}
        yield trace._with_tables(tables)
