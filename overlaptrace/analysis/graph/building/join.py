"""Joins the ranks' programs through their matched collectives, and takes the waiting out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.batch_graph import batch_graph
from overlaptrace.analysis.graph.building.parts import Parts
from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.derivation import chains_of, edge_parts, node_count
from overlaptrace.analysis.graph.edges import GPU, NONE, Basis, Edges, Kind, Mask
from overlaptrace.analysis.graph.graph import Graph, recorded_times
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.overlap.sampling import batch_sizes
from overlaptrace.analysis.overlap.timeline import on_timelines
from overlaptrace.analysis.overlap.typical import weighted_steps
from overlaptrace.analysis.ranks.calls import SYNCHRONISES
from overlaptrace.analysis.ranks.matching import Matching, match_ranks
from overlaptrace.model.job import Job
from overlaptrace.model.results import RankFigures, Source
from overlaptrace.model.trace import DURATION
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import as_text, take


def build_graph(job: Job) -> Graph:
    parts = Parts()
    reduced = job.reduce(on_timelines(batch_graph), host=True, keep=parts.add)
    return join_ranks(parts, reduced.source, reduced.warnings)


def join_ranks(parts: Parts, source: Source, warnings: Sequence[TraceWarning] = ()) -> Graph:
    """Builds the job's graph, and empties `parts`."""
    matching = match_ranks(parts.calls, source.world_size, emulated=bool(source.emulation))
    parts.calls.clear()
    program = _stacked(parts, _ranks(pl.concat(parts.ranks), matching))
    program.rows = _with_collectives(program.rows, program.ranks, matching)
    if source.step_kind is not None:
        matching = _in_steps(matching, program)
    program.rows = program.rows.with_columns(done_ns="end_ns", prompt=False)
    _take_out_waiting_for_ranks(program)
    _take_out_blocking(program)
    program.rows = program.rows.with_columns(recorded_ns="cost_ns")
    program.moments = program.moments.with_columns(recorded_ns="gap_ns")
    chains_of(program, partial(_suspects, program))  # It cuts what cannot be replayed.
    known: dict[str, Any] = {"source": source, "warnings": list(warnings), "matching": matching}
    return Graph(**vars(program), **known, meetings=_meetings(program))


def _suspects(program: Program, edges: Edges) -> Iterator[Mask]:
    """Clock error or a wrong inference can make a cycle. The fit shows what a cut costs."""
    first = program.first_bound
    known = np.append(recorded_times(program), np.zeros(edges.node_count + 1 - first, np.int64))
    later = edges[edges.target >= first]
    for _ in range(2):  # Any other node follows a known one, or another such node.
        np.maximum.at(known, later.target, known[later.source])
    backwards, is_inferred = known[edges.target] < known[edges.source], edges.basis > Basis.RECORDED
    is_wait = np.isin(edges.kind, (Kind.WAIT, Kind.COMMUNICATOR, Kind.SYNC, Kind.QUEUE))
    is_wait |= (edges.kind == Kind.WORK) & (edges.source >= first)
    yield from (is_inferred & backwards, is_wait & backwards, is_inferred, is_wait)


def _meetings(program: Program) -> Ints:
    """Replays the nodes that have no recorded time, from those that have one."""
    first = program.first_bound
    edges = Edges.concat([own[own.target >= first] for own in edge_parts(program)])
    is_known = edges.source < first
    since = np.append(recorded_times(program), 0)[np.where(is_known, edges.source, NONE)]
    sources = np.where(is_known, NONE, edges.source - first)
    own = Edges.of(edges.kind, sources, edges.target - first, since + edges.length)
    chains = Chains.of([own], np.arange(node_count(program) - first))
    assert chains is not None
    return chains.longest_paths(chains.constants)


def _in_steps(matching: Matching, program: Program) -> Matching:
    """Leaves out the calls of other kinds of step, once the program has been joined by them."""
    steps = program.ranks.select("launch", "rank")[program.steps["owner"]]
    steps = steps.with_columns(program.steps["step"])
    kept = matching.calls.join(steps, on=steps.columns, how="semi", maintain_order="left")
    return replace(matching, calls=kept)


def _ranks(ranks: pl.DataFrame, matching: Matching) -> pl.DataFrame:
    """Each launch's clock starts just before the first thing that any of its ranks did."""
    offsets = [matching.clocks[key].offset_ns for key in ranks["launch", "rank"].iter_rows()]
    ranks = ranks.with_columns(offset=pl.Series(offsets))
    shift = pl.col("offset") - (pl.col("first_ns") + pl.col("offset")).min().over("launch") + 1
    return ranks.with_columns(shift_ns=shift).drop("offset", "first_ns")


def _stacked(parts: Parts, ranks: pl.DataFrame) -> Program:
    """The ranks' frames as one, in which each reference is to a line of the whole."""
    counts = {**parts.counts, "bounds": ranks["bounds"].to_list()}

    def placed(frame: pl.DataFrame, **tables: str) -> pl.DataFrame:
        def moved(column: str) -> pl.Expr:
            firsts = np.cumsum([0, *counts[tables[column]]], dtype=np.int32)[frame["owner"]]
            return pl.col(column) + pl.Series(firsts) * (pl.col(column) != NONE)

        return frame.with_columns(map(moved, tables))

    rows = placed(parts.take_table("rows"), order="rows", moment="moments", bound="bounds")
    steps = placed(parts.take_table("steps"), first="bounds", last="bounds", lender="bounds")
    return Program(
        ranks=placed(ranks.with_row_index("owner"), first_row="rows").drop("owner"),
        rows=rows,
        waits=placed(parts.take_table("waits"), source="rows", row="rows").drop("owner"),
        moments=placed(parts.take_table("moments"), before="moments", bound="bounds"),
        host_waits=placed(parts.take_table("host_waits"), row="rows", moment="moments").drop(
            "owner"
        ),
        steps=_with_weights(steps, ranks, parts.figures),
        ranges=as_text(parts.take_table("ranges")),
    )


def _with_weights(
    steps: pl.DataFrame, ranks: pl.DataFrame, figures: Sequence[RankFigures]
) -> pl.DataFrame:
    """Each rank's share of the weight that its step has in the typical step, and its `batch`."""
    weights = [
        (each.steps.launch, each.sampling.cycle, *pair)
        for each in weighted_steps(figures)
        for pair in zip(each.steps.numbers, batch_sizes(each.steps), each.weights, strict=True)
    ]
    known = pl.DataFrame(
        weights,
        {"launch": int, "cycle": int, "step": int, "batch": int, "weight": float},
        orient="row",
    )
    steps = steps.with_columns(launch=ranks["launch"].gather(steps["owner"]))
    steps = steps.join(known, on=["launch", "step"], how="left", maintain_order="left")
    share = pl.col("weight").fill_null(0) / pl.len().over("launch", "step")
    return steps.with_columns(weight=(share / share.sum()).fill_nan(0))


def _with_collectives(rows: pl.DataFrame, ranks: pl.DataFrame, matching: Matching) -> pl.DataFrame:
    """Adds what matching knows of each row's call, whose group may have come from another rank."""
    rows = rows.hstack(ranks.select("launch", "rank").cast(pl.Int32)[rows["owner"]])
    key = ("launch", "rank", "device", "call")
    known = matching.calls.select(
        pl.col("launch", "rank", "call", "collective_id", "partner").cast(pl.Int32),
        pl.col("device", "transfer_ns", "between_two"),
        pl.col("group").cast(pl.Categorical),
        group_size="size",
        unmatched=pl.col("unmatched").is_not_null(),
        call_bytes="bytes",
    )
    calls = rows.select(*key, row=pl.int_range(pl.len())).drop_nulls("call")
    calls = calls.join(known, on=key, nulls_equal=True)
    found = np.full(rows.height, NONE)
    found[calls["row"].to_numpy()] = np.arange(calls.height)
    return (
        rows.hstack(take(calls.drop(*key, "row"), found))
        .with_columns(
            pl.coalesce("bytes", "call_bytes"), row=pl.int_range(pl.len(), dtype=pl.Int32)
        )
        .drop("call_bytes")
        .rechunk()
    )


def _take_out_waiting_for_ranks(program: Program) -> None:
    """Gives each row its cost: for a matched collective, the time after the arrival that it needs.

    A member that can leave early, such as a broadcast's root, needs the last before it left.
    """
    rows, count, times = program.rows, program.row_count, recorded_times(program)
    member, operation = ("owner", "device", "call"), "collective_id"
    matched = (
        rows.select(
            *(*member, operation, "row", "transfer_ns", "posted"),
            start=times[:count],
            end=times[count : 2 * count],
            # In a ring a member needs only its neighbours, and so can leave early.
            needs_all=SYNCHRONISES
            | (pl.col("collective").is_in(["recv", "send_recv"]) & pl.col("between_two"))
            | pl.col("posted"),
            # For a call of one row no clock is then needed: the shortest stay is the transfer.
            by_duration=SYNCHRONISES & pl.col("device").is_not_null(),
        )
        .drop_nulls(operation)
        .sort("start", "row")
    )
    members = (
        matched.group_by(member, maintain_order=True)
        .agg(pl.exclude("end").first(), pl.max("end"), pl.len())
        .with_columns(
            (pl.col("by_duration") & (pl.col("len") == 1)).all().over(operation),
            turn=pl.int_range(pl.len(), dtype=pl.Int32).over(operation),
            left=pl.when("needs_all").then(pl.col("start").max().over(operation)).otherwise("end"),
        )
    )
    arrivals = members.select(operation, arrival="start", needs="turn")
    members = members.sort("left").join_asof(
        arrivals, left_on="left", right_on="arrival", by=operation, check_sortedness=False
    )
    # Of a call's rows, the one that waited is the one that the last arrival fell in.
    tail = (pl.col("end") - pl.max_horizontal("arrival", "start")).clip(0)
    waiting = (
        matched.select(*member, "row", "start", "end")
        .join(members.drop("row", "start").rename({"end": "last"}), on=member, nulls_equal=True)
        .filter(pl.col("end") >= pl.min_horizontal("arrival", "last"))
        .sort("start", "row")
        .unique(member, keep="first", maintain_order=True)
        .with_columns(
            tail=pl.when("by_duration")
            .then("transfer_ns")
            # A posted call's span lasts until the host looks, which may be long after it is done.
            .when("posted")
            .then(tail.min().over(operation))
            .otherwise(tail)
        )
    )
    unset, at = pl.Series(dtype=pl.Int32).clear(count), waiting["row"]
    program.rows = rows.drop("transfer_ns").with_columns(
        cost_ns=rows.select(DURATION).to_series().scatter(at, waiting["tail"]),
        turn=unset.clone().scatter(members["row"], members["turn"]),
        needs=unset.clone().scatter(at, waiting["needs"]),
    )
    if (posted := waiting.filter("posted")).height:
        done = posted["arrival"] + posted["tail"] - program.shifts[posted["owner"]]
        program.rows = program.rows.with_columns(rows["done_ns"].scatter(posted["row"], done))


def _take_out_blocking(program: Program) -> None:
    """Gives each moment its gap: the time since the one before, less what the host was blocked.

    A wait that is only presumed takes nothing out.
    """
    count, waits, moments = program.row_count, program.host_waits, program.moments
    row, moment, kind, basis = (each.to_numpy() for each in waits)
    times = recorded_times(program)
    happened, before = times[2 * count :], moments["before"].to_numpy()
    is_sync = kind == Kind.SYNC
    # A CUDA call that returned before its row had ended waited only for the row's turn.
    to_start = (
        is_sync & (times[count + row] > happened[moment] + GPU.skew_ns) & (not program.on_cpu)
    )
    done = times[row + count * ~to_start]
    lead = np.maximum(done - happened[moment], 0) * is_sync
    free = np.where(before == NONE, 0, happened[before])
    shown = is_sync & (basis <= Basis.LOOSE) & (before[moment] != NONE)
    blocked = np.maximum(done - lead - free[moment], 0) * shown
    np.maximum.at(free, moment[shown], (done - lead)[shown])
    gaps = np.maximum(happened - free - moments["held_ns"].to_numpy(), 0)
    program.host_waits = waits.with_columns(to_start=to_start, lead_ns=lead, blocked_ns=blocked)
    density = pl.col("events") / pl.col("gap_ns").clip(1) * ~pl.col("fixed")
    moments = moments.with_columns(gap_ns=gaps).with_columns(events_per_ns=density.cast(pl.Float32))
    program.moments = moments.drop("held_ns", "events")
