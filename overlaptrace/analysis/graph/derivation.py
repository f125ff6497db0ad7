"""Derives a program's edges. Nothing else makes one."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind, Mask, Positions
from overlaptrace.analysis.graph.ordering import CycleError, on_cycles
from overlaptrace.analysis.graph.program import DELAYS, IS_QUEUED, Program
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import numbers_of

_OPERATION = "collective_id"


def edge_parts(program: Program, costs: Ints | None = None) -> Iterator[Edges]:
    """The edges, a kind at a time, so that a large job's need never be held all at once.

    The first parts have an edge for each row's work, each moment's gap, each wait and each host
    wait. `costs` are other lengths for the first two. With R rows, row r starts at node r and ends
    at node R + r. Then come the moments, the bounds of steps, and the points at which a collective
    can begin or a blocked host can go on.
    """
    count, at = program.row_count, np.arange(program.row_count, dtype=np.int32)
    after_stream, after_enqueue, after_wait, after_sms = DELAYS
    work, gaps = np.split(program.costs if costs is None else costs, [count])
    begins, arrivals = _collectives(program)
    yield Edges.of(Kind.WORK, begins, count + at, work)
    host, host_waits, entries = _host(program, gaps)
    yield host
    del costs, work, gaps, begins, host

    def delays(column: str, rows: Positions) -> Ints:
        return np.where(program.numbers("prompt")[rows], 0, program.numbers(column)[rows])

    def behind(kind: Kind, first: int, sources: Ints, delay: str) -> Edges:
        own = at[sources != NONE]
        return Edges.of(kind, first + sources[own], own, delays(delay, own))

    source, row, kind, basis = (each.to_numpy() for each in program.waits)
    delay = np.where(kind == Kind.SMS, delays(after_sms, row), delays(after_wait, row))
    yield from (Edges.of(kind, count + source, row, delay, basis), host_waits, entries, arrivals)
    queued = program.where(IS_QUEUED)
    ahead = program.previous("lane", queued)
    yield from (behind(Kind.STREAM, count, ahead, after_stream), _steps(program, ahead))
    lane = program.numbers("lane")
    ahead = program.previous("communicator", program.numbers("communicator") != NONE)
    ahead[queued & (lane[ahead] == lane)] = NONE
    yield behind(Kind.COMMUNICATOR, count, ahead, after_wait)
    yield behind(Kind.LAUNCH, 2 * count, program.numbers("moment"), after_enqueue)
    own = at[program.numbers("pinned")]
    began = program.numbers("start_ns")[own] + program.shifts[program.numbers("owner")[own]]
    yield Edges.of(Kind.ORIGIN, NONE, own, began)


def edges_of(program: Program) -> Edges:
    return Edges.concat(list(edge_parts(program)))


def node_count(program: Program) -> int:
    meets = pl.col(_OPERATION).is_not_null() & pl.coalesce("turn", "needs").is_not_null()
    return _first_gate(program) + int(program.where(meets).sum()) + len(_blocked(program)[1])


def _first_gate(program: Program) -> int:
    return program.first_bound + int(program.ranks["bounds"].sum())


def _collectives(program: Program) -> tuple[Positions, Edges]:
    """The node from which each row's cost counts, and the edges into those.

    Each arrival has a node that follows all earlier ones, so the edges grow linearly with a group.
    """
    rows, free = (
        program.with_at(_OPERATION, "turn", "needs").drop_nulls(_OPERATION),
        _first_gate(program),
    )
    arrivals = rows.drop_nulls("turn").sort(_OPERATION, "turn", "at")
    gates = free + np.arange(arrivals.height)
    follows = np.flatnonzero(np.diff(arrivals[_OPERATION].to_numpy()) == 0)
    waiting = rows.join(
        arrivals.select(_OPERATION, needs="turn", gate=gates), on=[_OPERATION, "needs"]
    )
    at, gate = waiting["at"].to_numpy(), waiting["gate"].to_numpy()
    # A call's later row may begin after the last arrival.
    is_later = waiting["turn"].is_null().to_numpy()
    both = free + len(gates) + np.arange(is_later.sum())
    begins = np.arange(program.row_count, dtype=np.int32)
    begins[at], begins[at[is_later]] = gate, both
    links = [(arrivals["at"].to_numpy(), gates), (gates[follows], gates[follows + 1])]
    links += [(gate[is_later], both), (at[is_later], both)]
    return begins, Edges.concat([Edges.of(Kind.ARRIVAL, *link) for link in links])


def _blocked(program: Program) -> tuple[Mask, Ints]:
    """Which of the host's waits the trace shows, and the moments that have such a one."""
    moment, kind, basis = (
        program.host_waits[key].to_numpy() for key in ("moment", "kind", "basis")
    )
    has_gap = program.moments["before"].to_numpy()[moment] != NONE
    is_shown = (kind == Kind.SYNC) & (basis <= Basis.LOOSE) & has_gap
    return is_shown, np.unique(moment[is_shown])


def _host(program: Program, gaps: Ints) -> tuple[Edges, Edges, Edges]:
    """The gaps, the waits, and the edges into the points at which a host that waited is free.

    The gap comes after a wait that the trace shows, and beside one that is only presumed.
    """
    first, before = 2 * program.row_count, program.moments["before"].to_numpy()
    row, moment, kind, basis, to_start, lead = (
        program.host_waits[key].to_numpy()
        for key in ("row", "moment", "kind", "basis", "to_start", "lead_ns")
    )
    (is_shown, blocked), last = _blocked(program), node_count(program)
    freed, targets = np.arange(last - len(blocked), last), first + moment
    sources = np.where(before == NONE, NONE, first + before)
    entries = Edges.of(Kind.ORDER, sources[blocked], freed)
    sources[blocked], targets[is_shown] = freed, freed[np.searchsorted(blocked, moment[is_shown])]
    kinds = np.where(before == NONE, Kind.ORIGIN, Kind.HOST)
    return (
        Edges.of(kinds, sources, first + np.arange(len(before)), gaps),
        Edges.of(kind, row + program.row_count * ~to_start, targets, -lead, basis),
        entries,
    )


def _steps(program: Program, previous: Ints) -> Edges:
    """A step's bound follows its mark, its last work on each stream, and the bound before."""
    count, first = program.row_count, program.first_bound
    bound, mark = program.numbers("bound"), numbers_of(program.moments["bound"])
    is_last = bound != NONE
    is_last[previous[(previous != NONE) & (bound[previous] == bound)]] = False
    lasts, marks = np.flatnonzero(is_last), np.flatnonzero(mark != NONE)
    counts, first_row = (numbers_of(program.ranks[key]) for key in ("bounds", "first_row"))
    openings = np.cumsum(counts) - counts
    later = np.delete(np.arange(counts.sum()), openings)
    links = [(count + lasts, bound[lasts]), (2 * count + marks, mark[marks])]
    links += [
        (first + later - 1, later),
        (first_row[first_row != NONE], openings[first_row != NONE]),
    ]
    return Edges.concat([Edges.of(Kind.ORDER, source, first + own) for source, own in links])


def chains_of(
    program: Program, suspects: Callable[[Edges], Iterable[Mask]] = lambda _: ()
) -> Chains:
    """The program's edges, arranged for replays that give the rows' work and the gaps new times.

    To break a cycle, the program loses the waits behind the first of the `suspects` that lie on
    one. Raises `CycleError` if none does.
    """
    while True:
        if chains := Chains.of(edge_parts(program), _along_chains(program), given=2):
            return chains
        edges = edges_of(program)
        cyclic = on_cycles(edges)
        found = (each & cyclic for each in suspects(edges))
        if (cut := next((each for each in found if each.any()), None)) is None:
            raise CycleError(edges[cyclic])
        sizes = program.row_count, program.moments.height, program.waits.height
        work, _, waits, host_waits, _ = np.split(
            cut, np.cumsum([*sizes, program.host_waits.height])
        )
        held = program.mask(edges.target[cut & (edges.kind == Kind.COMMUNICATOR)])
        program.waits = program.waits.filter(~waits)
        program.host_waits = program.host_waits.filter(~host_waits)
        program.rows = program.rows.with_columns(
            cost_ns=pl.when(work).then(pl.col("end_ns") - pl.col("start_ns")).otherwise("cost_ns"),
            needs=pl.when(~work).then("needs"),
            communicator=pl.when(~held).then("communicator"),
        )


def _along_chains(program: Program) -> Positions:
    """The nodes, stream by stream and then host by host."""
    count, (_, blocked) = program.row_count, _blocked(program)
    rows = np.lexsort([program.numbers(key) for key in ("order", "lane", "owner")])
    # The points at which a host can go on are the last nodes. Each stands before its moment.
    nodes = np.arange(2 * count, node_count(program), dtype=np.int32)
    others, freed = np.split(nodes, [len(nodes) - len(blocked)])
    on_streams = np.stack([rows, count + rows], axis=1, dtype=np.int32).ravel()
    return np.append(on_streams, np.insert(others, blocked, freed))
