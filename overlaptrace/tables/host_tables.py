"""The tables of what the host did and knew: `calls`, `ranges` and `groups`."""

import numpy as np
import polars as pl

from overlaptrace.model.spans import nesting_depths
from overlaptrace.model.trace import CALLS, GROUPS, RANGES, conform
from overlaptrace.parsers.host_ranges import NAME, outermost
from overlaptrace.parsers.identity import Group
from overlaptrace.parsers.runtime_calls import call_kind
from overlaptrace.support.lookup import take
from overlaptrace.tables.batch import (
    PROCESS,
    THREAD,
    RawBatch,
    by_correlation,
    correlated,
    enclosing,
    process_bounds,
    processes_in,
    with_process,
)

_IS_ATEN = NAME.str.starts_with("aten::")
# The tables `calls` and `waits` hold what these say.
_IS_BOOKKEEPING = NAME.str.contains(r"^(stream:(launch|wait|sync) |overlaptrace:call )")


def runtime_calls(batch: RawBatch) -> pl.DataFrame:
    """The GPU processes' calls in order, each with what the profiler noted of its target."""
    on_gpu = PROCESS.is_in(processes_in(batch.work))
    calls, syncs = batch.calls.filter(on_gpu), batch.syncs.filter(on_gpu)
    names = calls["name"].unique()
    kinds = pl.Series(list(map(call_kind, names)), dtype=pl.String)
    noted = by_correlation(syncs, calls, "kind", "device", "stream", "on_stream", "on_correlation")
    enqueued = by_correlation(batch.work, calls, "device", "stream")
    described = calls.with_columns(
        noted["on_stream"],
        noted["on_correlation"],
        kind=pl.when(enqueued["stream"].is_not_null())
        .then(pl.lit("launch"))
        .otherwise(pl.coalesce(noted["kind"], NAME.replace_strict(names, kinds))),
        device=pl.coalesce(noted["device"], enqueued["device"]),
        stream=pl.coalesce(noted["stream"], enqueued["stream"]),
    )
    # A record whose call was not kept still says who waited, and when.
    alone = syncs.filter(correlated(calls, syncs) < 0).drop_nulls("start_ns")
    parts = [conform(part, with_process(CALLS)) for part in (described, alone)]
    return pl.concat(parts).sort("process", "start_ns", "correlation", maintain_order=True)


def with_operators(calls: pl.DataFrame, batch: RawBatch) -> pl.DataFrame:
    """Adds `op`, the outermost `aten::` operator around each call, such as `aten::item`."""
    as_ranges = ~PROCESS.is_in(np.flatnonzero(batch.has_ops).tolist())
    sources = batch.ops.filter(_IS_ATEN), batch.ranges.filter(as_ranges & _IS_ATEN)
    timed = (each.select(*THREAD, "start_ns", "end_ns", "name") for each in sources)
    ops = outermost(pl.concat(timed), THREAD)
    # Under emit_nvtx an operator's range ends in its ids.
    names = ops.select(op=NAME.str.replace(r", (op_id|seq|sizes) = .*", ""))
    return calls.with_columns(take(names, enclosing(ops, calls, "start_ns")))


def with_event_counts(calls: pl.DataFrame, batch: RawBatch) -> pl.DataFrame:
    """Adds `events`, which the profiler's overhead is shared out by."""
    counts, times = np.zeros(calls.height, np.int64), calls["start_ns"].to_numpy()
    starts = [
        [frame["start_ns"][first:stop] for first, stop in process_bounds(frame, len(batch))]
        for frame in (batch.ranges, batch.ops)
    ]
    for (first, stop), *events in zip(process_bounds(calls, len(batch)), *starts, strict=True):
        so_far = np.searchsorted(np.sort(np.concatenate(events)), times[first:stop])
        counts[first:stop] = np.diff(so_far, prepend=0) + 1
    return calls.with_columns(events=counts)


def nested_ranges(batch: RawBatch, with_ops: bool) -> pl.DataFrame:
    """The ranges by thread and start. `aten::` operators and Python functions are left out."""
    ranges, schema = batch.ranges, with_process(RANGES)
    if with_ops:
        ops = batch.ops.filter(~_IS_ATEN & ~pl.col("python"))
        ranges = pl.concat([conform(ranges, schema), conform(ops, schema, library=True)])
    ranges = ranges.filter(~_IS_BOOKKEEPING & ~_IS_ATEN & (with_ops | ~pl.col("library")))
    starts, ends, *keys = (ranges[name].to_numpy() for name in ("start_ns", "end_ns", *THREAD))
    order = np.lexsort((-ends, starts, *keys[::-1]))
    depths = nesting_depths(starts[order], ends[order], [key[order] for key in keys])
    return ranges[order].with_columns(pl.Series("depth", depths))


def groups(batch: RawBatch, rows: pl.DataFrame) -> pl.DataFrame:
    """The groups that each trace lists, and those that only its collectives name."""
    listed = [{group.name: group for group in each.groups} for each in batch.identities]
    known = [dict(own) for own in listed]
    named = rows.select("process", "group", "group_size").drop_nulls("group").unique()
    for process, name, size in named.sort(pl.all()).iter_rows():
        known[process][name] = listed[process].get(name, Group(name=name, size=size))
    fields = [
        (process, each.name, each.description, each.size, each.ranks)
        for process, own in enumerate(known)
        for each in own.values()
    ]
    schema = {name: GROUPS[name] for name in ("name", "description", "size", "ranks")}
    return pl.DataFrame(fields, with_process(schema), orient="row")
