"""Finds the longest path to every node, with most of the work left to numpy.

Most edges only lead along a chain: from a host's moment to its next, or from a row to the one
behind it on its stream. There a node's time is the sum of the lengths so far, plus its *lag*: how
long the chain has been held up by edges that *cross* to it. A lag never falls along a chain.

A chain is cut into *runs*, in each of which all crossings arrive before the first one leaves. All
that leave a run so see one lag, and only those lags have to be worked out one after another.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Mask, Positions
from overlaptrace.analysis.graph.ordering import components
from overlaptrace.support.arrays import Ints, changes

_NEVER = np.iinfo(np.int64).min // 2


class _Placed(NamedTuple):
    """Edges from place to place."""

    source: Positions
    target: Positions
    slot: Positions
    basis: NDArray[np.uint8]

    def then(self, *others: "_Placed") -> "_Placed":
        return _Placed(*map(np.concatenate, zip(self, *others, strict=True)))

    def only(self, chosen: Positions | Mask) -> "_Placed":
        return _Placed._make(column[chosen] for column in self)


@dataclass(frozen=True, eq=False)
class _Crossings:
    """Sorted so that those into a run come before those out of it, and in bundles: one for each
    pair of runs."""

    edges: _Placed
    bundles: Positions
    """Where each begins."""
    from_run: Positions
    to_run: Positions


@dataclass(frozen=True, eq=False)
class Chains:
    """A graph's edges, arranged for many replays. In each, its first edges get new lengths.

    Nodes are known here by their places in `nodes`. A *slot* says where an edge's length is, among
    the given ones and then the `constants`.
    """

    nodes: Positions
    links: Positions
    """For each place, the slot of the edge from the place before it; or NONE, of length 0."""
    runs: Positions
    """The place at which each begins."""
    crossings: _Crossings
    constants: Ints

    @classmethod
    def of(cls, parts: Iterable[Edges], nodes: Positions, given: int = 0) -> Self | None:
        """None if there is a cycle. The first `given` parts may get any lengths, but none below 0.

        Any order of the `nodes` gives the same times. The more edges lead from one of them to the
        next, the sooner.
        """
        nodes = np.append(nodes, np.int32(len(nodes)))  # The origin, which is also node NONE.
        links, constants, edges = _linked(parts, nodes, given)
        runs = _runs(links, edges)
        # Where a chain is cut, its link crosses from one run to the next.
        cuts = runs[links[runs] != NONE]
        edges = edges.then(_Placed(cuts - 1, cuts, links[cuts], np.zeros(len(cuts), np.uint8)))
        crossings = _in_order(edges, runs, len(nodes))
        return cls(nodes, links, runs, crossings, constants) if crossings else None

    def lengths(self, given: Ints) -> Ints:
        """One for each slot."""
        return np.append(given, self.constants)

    def longest_paths(self, lengths: Ints, basis: Basis = Basis.TIGHT) -> Ints:
        """The earliest time of each node, and then of the origin, which is 0."""
        edges, bundles = self.crossings.edges, self.crossings.bundles
        elapsed = self._elapsed(lengths)
        asked = lengths[edges.slot]
        asked += elapsed[edges.source]
        asked -= elapsed[edges.target]
        asked[edges.basis > basis] = _NEVER
        # No node comes before time 0. The sums are made again below, to spare a third such array.
        lags = np.negative(elapsed, out=elapsed)
        of_runs = self._lags_of_runs(lags[self.runs], asked)
        asked += np.repeat(of_runs[self.crossings.from_run], np.diff(bundles, append=len(asked)))
        np.maximum.at(lags, edges.target, asked)
        del asked
        _raise_to_running_maximum(lags, self.runs, of_runs)
        times = self._elapsed(lengths)
        lags += times
        times[self.nodes] = lags
        return times

    def slack(self, times: Ints, lengths: Ints, low: Basis, high: Basis) -> Ints:
        """How much longer each edge could be, of those whose basis is past `low`, up to `high`."""
        edges = self.crossings.edges
        edges = edges.only((edges.basis > low) & (edges.basis <= high))
        apart = times[self.nodes[edges.target]] - times[self.nodes[edges.source]]
        return np.asarray(apart - lengths[edges.slot])

    def _elapsed(self, lengths: Ints) -> Ints:
        along = lengths[self.links]
        return np.cumsum(along, out=along)

    def _lags_of_runs(self, least: Ints, asked: Ints) -> Ints:
        """A crossing `asked` for that much more lag at its target than its source has."""
        own = self.crossings
        most = np.maximum.reduceat(asked, own.bundles)
        columns = (each[most > _NEVER].data for each in (own.from_run, own.to_run, most))
        lags = least.tolist()
        for source, target, more in zip(*columns, strict=True):
            lag = lags[source] + more
            if lag > lags[target]:
                lags[target] = lag
        return np.array(lags, np.int64)


def _linked(
    parts: Iterable[Edges], nodes: Positions, given: int
) -> tuple[Positions, Ints, _Placed]:
    """The links, the constants, and the edges that are no links."""
    places, links = np.empty(len(nodes), np.int32), np.full(len(nodes), NONE, np.int32)
    places[nodes] = np.arange(len(nodes), dtype=np.int32)
    slots, constants, others = 0, [], []
    for number, part in enumerate(parts):
        # Constants that are equal and stand side by side share a slot.
        is_new = changes(part.length) | (number < given)
        constants += [part.length[is_new]] if number >= given else []
        slot = slots - 1 + np.cumsum(is_new, dtype=np.int32)
        slots += int(is_new.sum())
        edges = _Placed(places[part.source], places[part.target], slot, part.basis)
        may_link = (edges.target - edges.source == 1) & (links[edges.target] == NONE)
        may_link &= (part.basis == Basis.RECORDED) & (part.length >= 0)
        links[edges.target[may_link]] = slot[may_link]
        others.append(edges.only(~may_link | (links[edges.target] != slot)))
    return links, np.concatenate([*constants, [0]]), _Placed.then(*others)


def _runs(links: Positions, crossings: _Placed) -> Positions:
    """A run begins with its chain, and where a crossing arrives after one has left."""
    begins, (leaves, arrives) = links == NONE, np.zeros((2, len(links)), bool)
    leaves[crossings.source], arrives[crossings.target] = True, True
    at = np.flatnonzero(begins | leaves | arrives)
    return np.asarray(at[begins[at] | (arrives[at] & np.roll(leaves[at], 1))], np.int32)


def _in_order(edges: _Placed, runs: Positions, places: int) -> _Crossings | None:
    """None if they make a cycle."""
    run_of = np.repeat(np.arange(len(runs), dtype=np.int32), np.diff(runs, append=places))
    from_run, to_run = run_of[edges.source], run_of[edges.target]
    del run_of
    labels = components(from_run, to_run, len(runs))
    if (labels[from_run] == labels[to_run]).any():
        return None
    order = np.argsort(from_run - (labels[to_run].astype(np.int64) << 32)).astype(np.int32)
    from_run, to_run = from_run[order], to_run[order]
    bundles = np.flatnonzero(changes(from_run, to_run)).astype(np.int32)
    return _Crossings(edges.only(order), bundles, from_run[bundles], to_run[bundles])


def _raise_to_running_maximum(values: Ints, firsts: Positions, largest: Ints) -> None:
    """Within each run. Each is lifted above the `largest` of the one before, for a single pass."""
    lifts = np.cumsum(np.roll(largest, 1) - values[firsts])
    lifts = np.repeat(lifts, np.diff(firsts, append=len(values)))
    values += lifts
    np.maximum.accumulate(values, out=values)
    values -= lifts
