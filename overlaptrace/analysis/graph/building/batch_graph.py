"""Reduces a batch of ranks to their programs. This runs in the workers.

Table work is done once for the batch. What follows a rank's streams or threads is numpy on its
`Lines`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.costs.slowdown import is_sized_by_grid
from overlaptrace.analysis.graph.building.host import Host, event_counts, moments_of
from overlaptrace.analysis.graph.building.host_waits import host_waits
from overlaptrace.analysis.graph.building.lines import Columns, Lines, by_rank, stacked
from overlaptrace.analysis.graph.building.ranges import ranges_of
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.building.rows import Rows, rows_of
from overlaptrace.analysis.graph.building.starts import starts_of
from overlaptrace.analysis.graph.building.step_bounds import bounds_of, step_of, working_steps
from overlaptrace.analysis.graph.building.tables import Tables, lie_in, tables_of
from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.overlap.figures import timeline_figures
from overlaptrace.analysis.overlap.timeline import Timelines
from overlaptrace.analysis.ranks.calls import RankCalls, rank_calls
from overlaptrace.model.results import RankFigures
from overlaptrace.support.arrays import lines_in
from overlaptrace.support.lookup import numbers_in

_ACCUMULATES = "autograd::AccumulateGrad"
_AS_CATEGORIES = pl.col(pl.String).cast(pl.Categorical)


@dataclass(frozen=True, eq=False)
class BatchGraph:
    """The frames of `Program`. Here they refer to their `owner`'s own lines, on its own clock."""

    calls: RankCalls
    figures: list[RankFigures]
    ranks: pl.DataFrame
    """`launch`, `rank`, `first_row`, `waits_recorded`, how many `bounds` its steps have, and
    `first_ns`, when the first of its nodes happened."""
    rows: pl.DataFrame
    waits: pl.DataFrame
    moments: pl.DataFrame
    host_waits: pl.DataFrame
    steps: pl.DataFrame
    ranges: pl.DataFrame


class _Rank(NamedTuple):
    facts: dict[str, int]
    rows: Columns
    waits: Columns
    moments: Columns
    host_waits: Columns
    steps: Columns


def batch_graph(timelines: Timelines) -> BatchGraph:
    """Their trace must have its host tables."""
    tables = tables_of(timelines)
    rows = rows_of(tables)
    moments = moments_of(tables, rows)
    lines = (by_rank(table, len(rows)) for table in (moments, tables.steps, tables.waits))
    ranks = list(map(_rank, rows, *lines))
    graph = BatchGraph(
        calls=rank_calls(timelines),
        figures=timeline_figures(timelines),
        ranks=tables.ranks.select("launch", "rank").hstack(pl.DataFrame([r.facts for r in ranks])),
        rows=_rows(tables, stacked([each.rows for each in ranks])),
        waits=stacked([each.waits for each in ranks]),
        moments=moments.select("time_ns", "phase", "name", "op")
        .hstack(stacked([each.moments for each in ranks]))
        .with_columns(_or_null("bound")),
        host_waits=stacked([each.host_waits for each in ranks]),
        steps=stacked([each.steps for each in ranks]),
        ranges=ranges_of(tables).with_columns(_AS_CATEGORIES),
    )
    kind = timelines.trace.step_kind
    return graph if kind is None else _within(graph, tables.steps.filter(kind=kind))


def _rank(rows: Rows, moments: Lines, steps: Lines, stream_waits: Lines) -> _Rank:
    host, recorded = Host(rows, moments), RecordedWaits(rows, stream_waits)
    starts, waits, stalls = starts_of(rows, host, recorded)
    awaited, held_ns, blocked = host_waits(rows, host, recorded)
    bounds = bounds_of(rows, host, steps)
    return _Rank(
        facts={
            "first_ns": int(np.concatenate([rows.start, host.times, bounds.times]).min()),
            "bounds": len(bounds.times),
            "first_row": bounds.first_row,
            "waits_recorded": recorded.exist and not recorded.unsourced.any(),
        },
        rows={**starts, "bound": bounds.of_rows.astype(np.int32), "issued": rows.issued},
        waits=waits,
        moments={
            "step": step_of(steps, host.times),
            "is_sync": host.numbers("sync") != NONE,
            "before": host.before.astype(np.int32),
            "held_ns": held_ns,
            "events": event_counts(rows, host),
            "bound": bounds.of_moments.astype(np.int32),
            "fixed": (host.times <= steps.numbers("start_ns")[0]) | (host.before == NONE),
        },
        host_waits=awaited,
        steps=working_steps(rows, steps, bounds, stalls, blocked),
    )


def _rows(tables: Tables, found: pl.DataFrame) -> pl.DataFrame:
    rows, members = tables.rows, pl.col("ranks").list
    strides = (
        tables.groups.filter(pl.col("name") != "", members.len() > 1)
        .select("owner", group="name", stride=members.get(1) - members.get(0))
        .unique(["owner", "group"], keep="last")
    )
    strides = rows.select("owner", "group").join(
        strides, on=["owner", "group"], how="left", maintain_order="left"
    )
    sm_counts = tables.ranks["sm_count"].gather(rows["owner"])
    sized = pl.any_horizontal(
        is_sized_by_grid(count) & sm_counts.eq_missing(count)
        for count in tables.ranks["sm_count"].unique()
    )
    hooks = tables.ranges.filter(pl.col("name").str.contains(_ACCUMULATES, literal=True))
    return (
        rows.drop("owner", "thread", "group", "group_size")
        .hstack(found)
        .with_columns(
            _AS_CATEGORIES,
            pl.col("lane", "block").cast(pl.Int32),
            *map(_or_null, ("moment", "communicator", "bound")),
            fixed=pl.col("bound") == 0,
            stride=strides["stride"].cast(pl.Int32),
            sized=sized & ~tables.on_cpu(rows),
            accumulates=lie_in(hooks, rows, found["issued"].to_numpy(), "owner"),
        )
        .drop("issued")
    )


def _or_null(column: str) -> pl.Expr:
    return pl.when(pl.col(column) != NONE).then(column)


def _within(graph: BatchGraph, steps: pl.DataFrame) -> BatchGraph:
    """All is still replayed, but what lies in other steps than these then lies in none."""

    def counts(table: pl.DataFrame) -> pl.Series:
        own, theirs = (numbers_in(each, "owner", "step") for each in (table, steps))
        return pl.Series(lines_in(theirs, own) != NONE)

    return replace(
        graph,
        rows=graph.rows.with_columns(pl.when(counts(graph.rows)).then("step")),
        moments=graph.moments.with_columns(pl.when(counts(graph.moments)).then("step")),
        steps=graph.steps.filter(counts(graph.steps)),
    )
