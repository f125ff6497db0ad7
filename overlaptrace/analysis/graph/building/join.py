"""Joins the ranks' parts into one graph, through their matched collectives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building.parts import Parts, RankFacts
from overlaptrace.analysis.graph.building.rank_graph import rank_graph
from overlaptrace.analysis.graph.edges import GPU, NONE, Basis, Edges, Kind, Positions
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import CycleError, topological_order
from overlaptrace.analysis.overlap.cost import kernel_costs
from overlaptrace.analysis.ranks.calls import SYNCHRONISES
from overlaptrace.analysis.ranks.matching import Matching, match_ranks
from overlaptrace.model.job import Job
from overlaptrace.model.results import Source
from overlaptrace.model.spans import Ints
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.lookup import as_text, take


def build_graph(job: Job) -> Graph:
    parts = Parts()
    reduced = job.reduce(rank_graph, host=True, keep=parts.add)
    return join_ranks(parts, reduced.source, reduced.warnings)


@dataclass
class _Nodes:
    """The recorded time and the owner of each node."""

    times: Ints
    owners: Positions
    edges: list[Edges] = field(default_factory=list)

    def add(self, times: Ints, owners: Ints) -> Ints:
        first = len(self.times)
        self.times = np.append(self.times, times)
        self.owners = np.concatenate([self.owners, owners], dtype=np.int32)
        return np.arange(first, len(self.times))


def join_ranks(parts: Parts, source: Source, warnings: Sequence[TraceWarning] = ()) -> Graph:
    """Builds the job's graph, and empties `parts`."""
    matching = match_ranks(parts.calls, source.world_size)
    parts.calls.clear()
    ranks = _ranks(parts.ranks, matching)
    shifts = ranks["shift_ns"].to_numpy()
    sections = [parts.counts[name] for name in ("rows", "rows", "moments")]
    sizes = np.array([*sections, list(map(len, parts.bounds_ns))]).T
    rows = _with_collectives(parts.take_table("rows"), ranks, matching)
    moments, steps, ranges = map(parts.take_table, ("moments", "steps", "ranges"))
    owners = np.repeat(np.tile(np.arange(len(sizes), dtype=np.int32), 4), sizes.T.ravel())
    times = [own.to_numpy() for own in (rows["start_ns"], rows["end_ns"], moments["time_ns"])]
    nodes = _Nodes(np.concatenate([*times, *parts.bounds_ns]) + shifts[owners], owners)
    numbering = _Numbering(sizes)

    def placed(name: str) -> Edges:
        edges, owner = parts.take_edges(name), parts.owners(name)
        length = np.where(edges.kind == Kind.ORIGIN, edges.length + shifts[owner], edges.length)
        length[(edges.source == NONE) & (edges.kind != Kind.ORIGIN)] = 0
        for ends in (edges.source, edges.target):
            ends[:] = numbering.node(owner, ends)
        return replace(edges, length=length)

    at = np.arange(rows.height)
    durations = (rows["end_ns"] - rows["start_ns"]).to_numpy()
    work, host = Edges.of(Kind.WORK, at, rows.height + at, durations), placed("host_edges")
    _join_collectives(rows, work, nodes)
    _block_hosts(rows, host, numbering.waits(parts.take_table("host_waits")), nodes)
    stream, launch, others = map(placed, ("stream_edges", "launch_edges", "other_edges"))
    edges = Edges.concat([work, stream, launch, host, others, *nodes.edges])
    recorded, owners = np.append(nodes.times, 0), nodes.owners
    del work, stream, launch, host, others, nodes, times  # Ordering the edges needs the room.
    owner = steps["owner"].to_numpy()
    bounds = {key: numbering.node(owner, steps[key].to_numpy()) for key in ("first", "last")}
    return Graph(
        source=source,
        warnings=list(warnings),
        matching=matching,
        ranks=ranks,
        rows=rows,
        moments=moments,
        steps=steps.with_columns(**bounds),
        ranges=as_text(ranges),
        edges=edges,
        order=_order_without_cycles(edges, recorded, rows.height),
        recorded=recorded,
        owners=owners,
        kernel_costs=kernel_costs(parts.take_table("kernel_samples")),
    )


def _ranks(facts: Sequence[RankFacts], matching: Matching) -> pl.DataFrame:
    """Each launch's clock starts just before the first thing that any of its ranks did."""
    offsets = [matching.clocks[each.launch, each.rank].offset_ns for each in facts]
    ranks = pl.DataFrame(facts, RankFacts._fields, orient="row").hstack(
        [pl.Series("offset", offsets)]
    )
    shift = pl.col("offset") - (pl.col("first_ns") + pl.col("offset")).min().over("launch") + 1
    return ranks.with_columns(shift_ns=shift).drop("offset", "first_ns")


def _with_collectives(rows: pl.DataFrame, ranks: pl.DataFrame, matching: Matching) -> pl.DataFrame:
    """Adds what matching knows of each row's call, whose group may have come from another rank."""
    rows = rows.hstack(ranks.select("launch", "rank").cast(pl.Int32)[rows["owner"]])
    key = ("launch", "rank", "device", "call")
    known = matching.calls.select(
        pl.col("launch", "rank", "call", "collective_id").cast(pl.Int32),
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


class _Numbering:
    """From a rank's own numbers to the job's, in which all starts come first, then all ends."""

    def __init__(self, sizes: Ints) -> None:
        self._own_ends = np.cumsum(sizes, axis=1)
        flat = sizes.T.ravel()
        self._firsts = (np.cumsum(flat) - flat).reshape(4, -1).T
        self._moves = self._firsts - (self._own_ends - sizes)

    def node(self, owners: Ints, nodes: Ints) -> Ints:
        section = sum((nodes >= self._own_ends[owners, at]).astype(np.int8) for at in range(3))
        return np.where(nodes == NONE, NONE, nodes + self._moves[owners, section])

    def waits(self, waits: pl.DataFrame) -> Edges:
        """From the awaited rows' starts to the moments."""
        owners, rows, moments = (waits[key].to_numpy() for key in ("owner", "row", "moment"))
        firsts = self._firsts[owners]
        basis = waits["basis"].to_numpy()
        return Edges.of(Kind.SYNC, firsts[:, 0] + rows, firsts[:, 2] + moments, 0, basis)


def _join_collectives(rows: pl.DataFrame, work: Edges, nodes: _Nodes) -> None:
    """Makes each member's end follow the arrival of the others, by the time of the transfer.

    Each arrival has a node that follows all earlier ones. A member that can leave early, such as
    a broadcast's root, follows the last arrival before it left.
    """
    count = rows.height
    member, operation = ("owner", "device", "call"), "collective_id"
    needs_all = SYNCHRONISES | pl.col("collective").is_in(["recv", "send_recv"]) | pl.col("posted")
    matched = (
        rows.select(
            *(*member, operation, "row", "transfer_ns", "posted"),
            start=nodes.times[:count],
            end=nodes.times[count : 2 * count],
            needs_all=needs_all,
            # For a call of one row no clock is then needed: the shortest stay is the transfer.
            by_duration=SYNCHRONISES & pl.col("device").is_not_null(),
        )
        .drop_nulls(operation)
        .sort("start", "row")
    )
    if matched.is_empty():
        return
    members = (
        matched.group_by(member, maintain_order=True)
        .agg(pl.exclude("end").first(), pl.max("end"), pl.len())
        .with_columns(pl.col("by_duration") & (pl.col("len") == 1))
        .sort(operation, "start", maintain_order=True)
    )
    gates = nodes.add(members["start"].to_numpy(), members["owner"].to_numpy())
    follows = np.flatnonzero(np.diff(members[operation].to_numpy()) == 0)
    nodes.edges.append(Edges.of(Kind.ARRIVAL, members["row"].to_numpy(), gates))
    nodes.edges.append(Edges.of(Kind.ARRIVAL, gates[follows], gates[follows + 1]))
    arrivals = members.select(operation, arrival="start", gate=gates)
    left = pl.when("needs_all").then(pl.col("start").max().over(operation)).otherwise("end")
    members = (
        members.with_columns(left=left, by_duration=pl.col("by_duration").all().over(operation))
        .sort("left")
        .join_asof(
            arrivals.sort("arrival", "gate"),
            left_on="left",
            right_on="arrival",
            by=operation,
            check_sortedness=False,
        )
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
    at, tails = waiting["row"].to_numpy(), waiting["tail"].to_numpy()
    work.source[at], work.length[at] = waiting["gate"].to_numpy(), tails
    later = ~np.isin(at, members["row"].to_numpy())
    nodes.edges.append(Edges.of(Kind.ORDER, at[later], count + at[later], tails[later]))
    posted = waiting["posted"].to_numpy()
    nodes.times[count + at[posted]] = (waiting["arrival"].to_numpy() + tails)[posted]


def _block_hosts(rows: pl.DataFrame, host: Edges, waits: Edges, nodes: _Nodes) -> None:
    """Gives each wait a node at which the host is free again, and takes the blocked time out of
    the host's own. A wait that is only presumed takes nothing out."""
    count, first = rows.height, 2 * rows.height
    on_cpu = rows["device"].null_count() == count
    times = nodes.times
    # A CUDA call that returned before its row had ended waited only for the row's turn.
    has_ended = (times[count + waits.source] <= times[waits.target] + GPU.skew_ns) | on_cpu
    waits.source[has_ended] += count
    waits.length[:] = np.minimum(times[waits.target] - times[waits.source], 0)
    shown = (waits.basis <= Basis.LOOSE) & (host.source[waits.target - first] != NONE)
    moments, which = np.unique(waits.target[shown] - first, return_inverse=True)
    free = times[host.source[moments]]
    np.maximum.at(free, which, times[waits.source[shown]] + waits.length[shown])
    freed = nodes.add(free, nodes.owners[first + moments])
    waits.target[shown] = freed[which]
    nodes.edges += [waits, Edges.of(Kind.ORDER, host.source[moments], freed)]
    host.source[moments], host.length[moments] = freed, times[first + moments] - free


def _order_without_cycles(edges: Edges, recorded: Ints, rows: int) -> Positions:
    """Cuts the cycles that clock error or a wrong inference made. The fit then shows the cost.

    What happened has no cycle, so each has an edge that runs backwards in time, or not forwards.
    """
    while True:
        try:
            return topological_order(edges, len(recorded) - 1)
        except CycleError as error:
            elapsed = recorded[edges.target] - recorded[edges.source]
            is_inferred = edges.basis > Basis.RECORDED
            crosses = (edges.kind == Kind.WORK) & (edges.source >= 2 * rows)
            is_wait = np.isin(edges.kind, (Kind.WAIT, Kind.SYNC, Kind.QUEUE))
            suspects = (
                is_inferred & (elapsed < 0),
                (is_wait | crosses) & (elapsed < 0),
                is_inferred,
                is_wait | crosses,
                elapsed <= 0,
            )
            cut = next(
                each & error.on_cycles for each in suspects if (each & error.on_cycles).any()
            )
            alone, dropped = np.flatnonzero(cut & crosses), cut & ~crosses
            edges.source[alone] = alone
            edges.length[alone] = recorded[rows + alone] - recorded[alone]
            edges.source[dropped], edges.length[dropped], edges.kind[dropped] = NONE, 0, Kind.ORDER
