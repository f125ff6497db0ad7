"""The tables of what the host did and knew: `calls`, `ranges` and `groups`."""

import numpy as np
import polars as pl

from overlaptrace.model.spans import nesting_depths
from overlaptrace.model.trace import CALLS, GROUPS, RANGES, conform
from overlaptrace.parsers.host_ranges import NAME, outermost, surrounding
from overlaptrace.parsers.identity import Group, Identity
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.parsers.runtime_calls import call_kind
from overlaptrace.support.lookup import look_up, positions, take

_IS_ATEN = NAME.str.starts_with("aten::")
# The tables `calls` and `waits` hold what these say.
_IS_BOOKKEEPING = NAME.str.contains(r"^(stream:(launch|wait|sync) |overlaptrace:call )")


def runtime_calls(process: RawProcess) -> pl.DataFrame:
    """A GPU process's calls in order, each with what the profiler noted of its target."""
    calls, syncs = process.calls, process.syncs
    names = calls["name"].unique()
    kinds = pl.Series(list(map(call_kind, names)), dtype=pl.String)
    noted = look_up(syncs.drop("start_ns", "end_ns"), calls["correlation"])
    enqueued = look_up(process.work.select("correlation", "device", "stream"), calls["correlation"])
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
    alone = syncs.filter(positions(calls["correlation"], syncs["correlation"]) < 0)
    parts = [conform(part, CALLS) for part in (described, alone.drop_nulls("start_ns"))]
    return pl.concat(parts).sort("start_ns", "correlation", maintain_order=True)


def with_operators(calls: pl.DataFrame, process: RawProcess) -> pl.DataFrame:
    """Adds `op`, the outermost `aten::` operator around each call, such as `aten::item`."""
    source = process.ranges if process.ops is None else process.ops
    ops = outermost(source.filter(_IS_ATEN))
    # Under emit_nvtx an operator's range ends in its ids.
    names = ops.select(op=NAME.str.replace(r", (op_id|seq|sizes) = .*", ""))
    return calls.with_columns(take(names, surrounding(ops, calls["thread"], calls["start_ns"])))


def with_event_counts(calls: pl.DataFrame, process: RawProcess) -> pl.DataFrame:
    """Adds `events`, which the profiler's overhead is shared out by."""
    events = [
        own["start_ns"].to_numpy() for own in (process.ranges, process.ops) if own is not None
    ]
    calls = calls.sort("start_ns", maintain_order=True)
    so_far = np.searchsorted(np.sort(np.concatenate(events)), calls["start_ns"].to_numpy())
    return calls.with_columns(events=np.diff(so_far, prepend=0) + 1)


def nested_ranges(process: RawProcess, with_ops: bool) -> pl.DataFrame:
    """The ranges by thread and start. `aten::` operators and Python functions are left out."""
    ranges = process.ranges
    if with_ops and process.ops is not None:
        ops = process.ops.filter(~_IS_ATEN & ~pl.col("python"))
        ranges = pl.concat([conform(ranges, RANGES), conform(ops, RANGES, library=True)])
    wanted = ~_IS_BOOKKEEPING & ~_IS_ATEN & (with_ops | ~pl.col("library"))
    ranges = ranges.filter(wanted)
    threads, starts, ends = (ranges[name].to_numpy() for name in ("thread", "start_ns", "end_ns"))
    order = np.lexsort((-ends, starts, threads))
    depths = nesting_depths(starts[order], ends[order], [threads[order]])
    return ranges[order].with_columns(pl.Series("depth", depths))


def groups(identity: Identity, rows: pl.DataFrame) -> pl.DataFrame:
    """The groups that the trace lists, and those that only its collectives name."""
    known = {group.name: group for group in identity.groups}
    if not known.keys() >= set(rows["group"].drop_nulls().unique()):
        named = rows.select("group", "group_size").drop_nulls("group").unique().sort(pl.all())
        listed = set(known)
        known |= {n: Group(name=n, size=size) for n, size in named.iter_rows() if n not in listed}
    fields = [(each.name, each.description, each.size, each.ranks) for each in known.values()]
    schema = {name: GROUPS[name] for name in ("name", "description", "size", "ranks")}
    return pl.DataFrame(fields, schema, orient="row")
