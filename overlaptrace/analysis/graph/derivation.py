"""Derives a program's edges. Nothing else makes one."""

from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind, Mask, Positions
from overlaptrace.analysis.graph.ordering import CycleError
from overlaptrace.analysis.graph.program import DELAYS, IS_QUEUED, Program
from overlaptrace.model.spans import Ints
from overlaptrace.support.lookup import numbers_of


def edges_of(program: Program) -> Edges:
    """The edges begin with one for each row's work, each moment's gap, each wait and host wait.

    With R rows, row r starts at node r and ends at node R + r. Then come the moments, the bounds of
    steps, and the points at which a collective can begin or a blocked host can go on.
    """
    count, at = program.row_count, np.arange(program.row_count, dtype=np.int32)
    after_stream, after_enqueue, after_wait, after_sms = map(program.numbers, DELAYS)
    free = program.first_bound + int(program.ranks["bounds"].sum())
    begins, arrivals, free = _collectives(program, free)
    work = Edges.of(Kind.WORK, begins, count + at, program.numbers("cost_ns"))
    host, host_waits, entries = _host(program, free)

    source, row, kind, basis = (each.to_numpy() for each in program.waits)
    delay = np.where(kind == Kind.SMS, after_sms[row], after_wait[row])
    waits = Edges.of(kind, count + source, row, delay, basis)

    previous = program.previous("lane", program.where(IS_QUEUED))
    stream = Edges.of(Kind.STREAM, count + previous, at, after_stream)[previous != NONE]
    lane = program.numbers("lane")
    ahead = program.previous("communicator", program.numbers("communicator") != NONE)
    in_turn = Edges.of(Kind.COMMUNICATOR, count + ahead, at, after_wait)
    moment, pinned = program.numbers("moment"), program.numbers("pinned_ns")
    parts = [
        *(work, host, waits, host_waits, entries, arrivals, stream, _steps(program, previous)),
        in_turn[(ahead != NONE) & (lane[ahead] != lane)],
        Edges.of(Kind.LAUNCH, 2 * count + moment, at, after_enqueue)[moment != NONE],
        Edges.of(Kind.ORIGIN, NONE, at, pinned)[pinned != NONE],
    ]
    return Edges.concat(parts)


def _collectives(program: Program, free: int) -> tuple[Ints, Edges, int]:
    """The node from which each row's cost counts, the edges into those, and the next free node.

    Each arrival has a node that follows all earlier ones, so the edges grow linearly with a group.
    """
    operation = "collective_id"
    rows = program.with_at(operation, "turn", "needs").drop_nulls(operation)
    arrivals = rows.drop_nulls("turn").sort(operation, "turn", "at")
    gates = free + np.arange(arrivals.height)
    follows = np.flatnonzero(np.diff(arrivals[operation].to_numpy()) == 0)
    waiting = rows.join(
        arrivals.select(operation, needs="turn", gate=gates), on=[operation, "needs"]
    )
    at, gate = waiting["at"].to_numpy(), waiting["gate"].to_numpy()
    # A call's later row may begin after the last arrival.
    is_later = waiting["turn"].is_null().to_numpy()
    both = free + len(gates) + np.arange(is_later.sum())
    begins = np.arange(program.row_count)
    begins[at], begins[at[is_later]] = gate, both
    links = [(arrivals["at"].to_numpy(), gates), (gates[follows], gates[follows + 1])]
    links += [(gate[is_later], both), (at[is_later], both)]
    edges = Edges.concat([Edges.of(Kind.ARRIVAL, *link) for link in links])
    return begins, edges, free + len(gates) + len(both)


def _host(program: Program, free: int) -> tuple[Edges, Edges, Edges]:
    """The gaps, the waits, and the edges into the points at which a host that waited is free.

    The gap comes after a wait that the trace shows, and beside one that is only presumed.
    """
    first, before = 2 * program.row_count, program.moments["before"].to_numpy()
    row, moment, kind, basis, to_start, lead = (
        program.host_waits[key].to_numpy()
        for key in ("row", "moment", "kind", "basis", "to_start", "lead_ns")
    )
    is_shown = (kind == Kind.SYNC) & (basis <= Basis.LOOSE) & (before[moment] != NONE)
    blocked, which = np.unique(moment[is_shown], return_inverse=True)
    freed, targets = free + np.arange(len(blocked)), first + moment
    sources = np.where(before == NONE, NONE, first + before)
    entries = Edges.of(Kind.ORDER, sources[blocked], freed)
    sources[blocked], targets[is_shown] = freed, freed[which]
    kinds, gaps = np.where(before == NONE, Kind.ORIGIN, Kind.HOST), program.moments["gap_ns"]
    return (
        Edges.of(kinds, sources, first + np.arange(len(before)), gaps.to_numpy()),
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
        edges = edges_of(program)
        try:
            given = program.row_count + program.moments.height
            return Chains.of(edges, _along_chains(program, edges), given)
        except CycleError as error:
            found = (each & error.on_cycles for each in suspects(edges))
            if (cut := next((each for each in found if each.any()), None)) is None:
                raise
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


def _along_chains(program: Program, edges: Edges) -> Positions:
    """The nodes, stream by stream and then host by host."""
    count, last = program.row_count, program.first_bound
    rows = np.lexsort([program.numbers(key) for key in ("order", "lane", "owner")])
    # The points at which a host can go on are the last nodes. Each stands before its moment.
    gaps_from = edges.source[count : last - count]
    blocked = np.flatnonzero(gaps_from >= last)
    parts = (
        np.stack([rows, count + rows], axis=1, dtype=np.int32).ravel(),
        np.insert(np.arange(2 * count, last, dtype=np.int32), blocked, gaps_from[blocked]),
        np.arange(last, edges.node_count - len(blocked), dtype=np.int32),
    )
    return np.concatenate(parts)
