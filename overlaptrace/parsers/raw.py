"""What a reader hands over for one process: its events, before any rule or step marker applies."""

from dataclasses import dataclass, field

import polars as pl

from overlaptrace.model.trace import Schema, empty
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.parsers.identity import Identity

_TIMED: Schema = {"start_ns": pl.Int64, "end_ns": pl.Int64, "name": pl.String}
MESSAGE: Schema = {
    "collective": pl.String,
    "bytes": pl.Int64,
    "group": pl.String,
    "group_size": pl.Int64,
    "seq": pl.Int64,
    "peer": pl.Int64,
}
# `activity` is kernel, memcpy or memset.
WORK: Schema = {
    **_TIMED,
    "activity": pl.String,
    "device": pl.Int64,
    "stream": pl.Int64,
    "correlation": pl.Int64,
    "grid": pl.Int64,
    "block": pl.Int64,
    **MESSAGE,
}
# The runtime and driver calls that `runtime_calls.call_kind` gives a kind.
CALLS: Schema = {**_TIMED, "thread": pl.Int64, "correlation": pl.Int64}
# What the profiler noted about the record, wait or synchronise call with the same `correlation`.
# The columns mean what they do in the table `calls`, and are null where nothing was noted.
SYNCS: Schema = {
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "kind": pl.String,
    "correlation": pl.Int64,
    "device": pl.Int64,
    "stream": pl.Int64,
    "on_stream": pl.Int64,
    "on_correlation": pl.Int64,
}
# `bytes` is a collective's input. `library` marks a range that no user wrote, and `unfinished` one
# that was still open when the capture ended.
RANGES: Schema = {
    **_TIMED,
    "thread": pl.Int64,
    "bytes": pl.Int64,
    "library": pl.Boolean,
    "unfinished": pl.Boolean,
}
# Host ops that describe the collective which is launched inside them.
MESSAGES: Schema = {"start_ns": pl.Int64, "end_ns": pl.Int64, "thread": pl.Int64, **MESSAGE}
# `python` marks a Python function, as opposed to one of PyTorch's operators.
OPS: Schema = {**_TIMED, "thread": pl.Int64, "python": pl.Boolean}
# The modules and lines that `record --stacks` adds. They cost the job nothing, unlike the OPS.
MARKS: Schema = {**_TIMED, "thread": pl.Int64}
# In a trace with stacks: backward nodes, and the ops that may have made them. A node has the
# `sequence` number of its op, and in `forward_thread` autograd's own id of that op's thread.
AUTOGRAD: Schema = {**_TIMED, "thread": pl.Int64, "sequence": pl.Int64, "forward_thread": pl.Int64}

NO_USABLE_TIME = "with no usable time or duration"
HOST_EVENT = "(host event)"
"""Stands for the name of a dropped event that is known to be no work."""


@dataclass(kw_only=True)
class RawProcess:
    """One process's events, in terms that all profilers share."""

    identity: Identity
    work: pl.DataFrame = field(default_factory=lambda: empty(WORK))
    calls: pl.DataFrame = field(default_factory=lambda: empty(CALLS))
    syncs: pl.DataFrame = field(default_factory=lambda: empty(SYNCS))
    ranges: pl.DataFrame = field(default_factory=lambda: empty(RANGES))
    messages: pl.DataFrame = field(default_factory=lambda: empty(MESSAGES))
    ops: pl.DataFrame | None = None
    """Host ops; None from a profiler that records none."""
    marks: pl.DataFrame = field(default_factory=lambda: empty(MARKS))
    autograd: pl.DataFrame = field(default_factory=lambda: empty(AUTOGRAD))
    has_host: bool = True
    """If false, the three before, `syncs`, `block` and calls that launch nothing may be absent."""
    warnings: list[TraceWarning] = field(default_factory=list)
    dropped: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each reason, how many events of each name had to be left out."""
