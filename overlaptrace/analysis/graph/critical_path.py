"""The chain of edges that decided when a replay ended."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.derivation import edge_parts
from overlaptrace.analysis.graph.edges import NONE, Edges, Kind
from overlaptrace.analysis.graph.ordering import deciding_edges
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.model.spans import Spans, innermost
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import as_text, numbers_of, take

_ROW_COLUMNS = ("device", "stream", "name", "label", "collective", "category")


def critical_path(replay: Replay) -> pl.DataFrame:
    """The path's stretches in order of time, for each launch.

    kind                    compute, transfer, copy, host, or latency: the delay before a row starts
    launch, rank, step, row
    name, label, ...        the row's. For the host, `label` is the range that it was in.
    start_ns, end_ns        where the stretch lies in the trace, on the rank's own clock
    replayed_start_ns, replayed_end_ns
    time_ns                 its length within the replay's steps
    step_time_ns            what it adds to the typical step, so the column sums to about one
    """
    edges = edge_parts(replay.program, replay.costs)
    sources, kinds = deciding_edges(edges, replay.times, replay.basis)
    steps = replay.program.steps.with_columns(
        began=replay.bounds("first"), ended=replay.bounds("last")
    )
    parts = []
    for own in steps.partition_by("launch"):
        last = own.sort("ended", -pl.col("owner")).row(-1, named=True)
        nodes, before = [replay.program.first_bound + last["last"]], sources.data
        while before[nodes[-1]] != NONE:
            nodes.append(before[nodes[-1]])
        reached = np.array(nodes[-2::-1], np.int64)
        path = Edges.of(kinds[reached], sources[reached], reached)
        own = own.with_columns(pl.sum("weight").over("step")).filter(owner=last["owner"])
        parts.append(_stretches(replay, path, own))
    return pl.concat(parts)


def _stretches(replay: Replay, path: Edges, steps: pl.DataFrame) -> pl.DataFrame:
    program, count = replay.program, replay.program.row_count
    # A row can start before the kernel that held it ends, whose rest is then off the path.
    ends = np.minimum.accumulate(replay.times[path.target][::-1])[::-1]
    starts = np.minimum(replay.times[path.source], ends)
    began, ended, weights = (steps[key].to_numpy() for key in ("began", "ended", "weight"))
    lengths = Spans.union_of(began, ended).covered(starts, ends)
    kept = (lengths > 0) & (path.target < program.first_bound)
    path, starts, ends, lengths = path[kept], starts[kept], ends[kept], lengths[kept]
    so_far = np.cumsum(np.append(0, weights * (ended - began)))
    knots = np.stack([began, ended]).T.ravel(), np.repeat(so_far, 2)[1:-1]
    nodes, is_host = path.target, path.kind == Kind.HOST
    rows, is_work = program.row_of(nodes), path.kind == Kind.WORK
    moments = take(
        program.moments.select("step", "owner", "time_ns", "recorded_ns"), nodes - 2 * count
    )
    of_row = program.rows.select(
        "kind", "step", "owner", "row", "start_ns", "end_ns", "recorded_ns", *_ROW_COLUMNS
    )
    of_row = as_text(take(of_row, numbers_of(rows)))
    owners = of_row["owner"].fill_null(moments["owner"]).to_numpy()
    of_kernel = of_row["end_ns"].zip_with(pl.Series(is_work), of_row["start_ns"])
    recorded_end = of_kernel.fill_null(moments["time_ns"]).to_numpy()
    recorded_start = recorded_end - np.where(
        is_work | is_host,
        of_row["recorded_ns"].fill_null(moments["recorded_ns"]).to_numpy(),
        ends - starts,
    )
    shifts, middles = program.shifts[owners], (recorded_start + recorded_end) // 2
    kinds = pl.Series(np.where(is_host, "host", "latency"), dtype=pl.String)
    kinds = of_row["kind"].replace("comm", "transfer").zip_with(pl.Series(is_work), kinds)
    return (
        program.ranks.select("launch", "rank")[owners]
        .hstack(of_row.select(_ROW_COLUMNS))
        .with_columns(
            label=pl.coalesce(ranges_at(program, owners, middles, is_host), "label"),
            kind=kinds,
            step=pl.coalesce(of_row["step"], moments["step"]),
            row=of_row["row"],
            start_ns=recorded_start,
            end_ns=recorded_end,
            replayed_start_ns=starts - shifts,
            replayed_end_ns=ends - shifts,
            time_ns=lengths,
            step_time_ns=np.interp(ends, *knots) - np.interp(starts, *knots),
        )
    )


def ranges_at(program: Program, owners: Ints, times: Ints, asked: Ints) -> pl.Series:
    """The innermost of the user's ranges around each time, or else the innermost long operator."""
    found = np.full(len(times), NONE)
    every, at = program.ranges["owner"].to_numpy(), np.flatnonzero(asked)
    starts, ends, library = (
        program.ranges[key].to_numpy() for key in ("start_ns", "end_ns", "library")
    )
    at = at[np.argsort(owners[at], kind="stable")]
    for own in np.split(at, np.flatnonzero(np.diff(owners[at])) + 1) if len(at) else ():
        theirs = np.arange(*np.searchsorted(every, [owners[own[0]], owners[own[0]] + 1]))
        for chosen in (theirs[library[theirs]], theirs[~library[theirs]]):
            inner = innermost(starts[chosen], ends[chosen], times[own])
            found[own[inner != NONE]] = chosen[inner[inner != NONE]]
    return take(program.ranges.select("name"), found)["name"]
