"""The chain of edges that decided when a replay ended."""

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import NONE, Edges, Kind
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import deciding_edges
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.model.spans import Ints, Spans, innermost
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
    step_time_ns            what it adds to the mean step, so that the column sums to about one step
    """
    graph, edges = replay.graph, replay.edges
    decided = deciding_edges(edges, replay.times, edges.basis <= replay.basis)
    sources = np.where(decided == NONE, NONE, edges.source[decided]).data
    steps = graph.steps.with_columns(
        launch=graph.ranks["launch"].gather(graph.steps["owner"]),
        began=replay.times[graph.steps["first"].to_numpy()],
        ended=replay.times[graph.steps["last"].to_numpy()],
    )
    launches = steps.partition_by("launch")
    parts = []
    for own in launches:
        last = own.sort("ended", -pl.col("owner")).row(-1, named=True)
        nodes = [last["last"]]
        while sources[nodes[-1]] != NONE:
            nodes.append(sources[nodes[-1]])
        path = edges[decided[nodes[-2::-1]]] if len(nodes) > 1 else edges[:0]
        parts.append(_stretches(replay, path, own.filter(owner=last["owner"]), len(launches)))
    return pl.concat(parts)


def _stretches(replay: Replay, path: Edges, steps: pl.DataFrame, launches: int) -> pl.DataFrame:
    graph = replay.graph
    # A row can start before the kernel that held it ends, whose rest is then off the path.
    ends = np.minimum.accumulate(replay.times[path.target][::-1])[::-1]
    starts = np.minimum(replay.times[path.source], ends)
    within = Spans.union_of(steps["began"].to_numpy(), steps["ended"].to_numpy())
    lengths = within.covered(starts, ends)
    kept = lengths > 0
    path, starts, ends, lengths = path[kept], starts[kept], ends[kept], lengths[kept]
    # A change may add nodes, which stand for the row that follows them.
    known = np.where(path.target < graph.node_count, path.target, NONE)
    known = pl.Series(known).replace(NONE, None).backward_fill().fill_null(0).to_numpy()
    owners, rows = graph.owners[known], graph.row_of(known)
    shifts, is_host = graph.shifts[owners], path.kind == Kind.HOST
    is_work = (known >= graph.row_count) & rows.is_not_null().to_numpy()
    recorded_end = graph.recorded[known]
    own_length = np.zeros(len(known), np.int64)
    own_length[is_work] = graph.edges.length[known[is_work] - graph.row_count]
    own_length[is_host] = graph.edges.length[known[is_host] + graph.row_count]
    recorded_start = recorded_end - np.where(is_work | is_host, own_length, ends - starts)
    moments = take(
        graph.moments.select("step"), np.where(is_host, known - 2 * graph.row_count, NONE)
    )
    middles = (recorded_start + recorded_end) // 2 - shifts
    of_row = graph.rows.select("kind", "step", *_ROW_COLUMNS)
    of_row = as_text(take(of_row, numbers_of(rows)))
    kinds = pl.Series(np.where(is_host, "host", "latency"), dtype=pl.String)
    kinds = of_row["kind"].replace("comm", "transfer").zip_with(pl.Series(is_work), kinds)
    return (
        graph.ranks.select("launch", "rank")[owners]
        .hstack(of_row.select(_ROW_COLUMNS))
        .with_columns(
            label=pl.coalesce(ranges_at(graph, owners, middles, is_host), "label"),
            kind=kinds,
            step=pl.coalesce(of_row["step"], moments["step"]),
            row=rows,
            start_ns=recorded_start - shifts,
            end_ns=recorded_end - shifts,
            replayed_start_ns=starts - shifts,
            replayed_end_ns=ends - shifts,
            time_ns=lengths,
            step_time_ns=lengths / (steps.height * launches),
        )
    )


def ranges_at(graph: Graph, owners: Ints, times: Ints, asked: Ints) -> pl.Series:
    """The innermost of the user's ranges around each time, or else the innermost long operator."""
    found = np.full(len(times), NONE)
    every, at = graph.ranges["owner"].to_numpy(), np.flatnonzero(asked)
    starts, ends, library = (
        graph.ranges[key].to_numpy() for key in ("start_ns", "end_ns", "library")
    )
    at = at[np.argsort(owners[at], kind="stable")]
    for own in np.split(at, np.flatnonzero(np.diff(owners[at])) + 1) if len(at) else ():
        theirs = np.arange(*np.searchsorted(every, [owners[own[0]], owners[own[0]] + 1]))
        for chosen in (theirs[library[theirs]], theirs[~library[theirs]]):
            inner = innermost(starts[chosen], ends[chosen], times[own])
            found[own[inner != NONE]] = chosen[inner[inner != NONE]]
    return take(graph.ranges.select("name"), found)["name"]
