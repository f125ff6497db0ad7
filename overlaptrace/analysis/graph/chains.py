"""Finds the longest path to every node, with most of the work left to numpy.

Most edges only lead along a chain: from a host's moment to its next, or from a row to the one
behind it on its stream. There a node's time is the sum of the lengths so far, plus its *lag*: how
long the chain has been held up by edges that *cross* to it. A lag never falls along a chain.

A chain is cut into *runs*, in each of which all crossings arrive before the first one leaves. All
that leave a run so see one lag, and only those lags have to be worked out one after another.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Positions
from overlaptrace.analysis.graph.ordering import CycleError, components
from overlaptrace.model.spans import Ints

_NEVER = np.iinfo(np.int64).min // 2


@dataclass(frozen=True, eq=False)
class _Crossings:
    """Sorted so that those into a run come before those out of it, and in bundles: one for each
    pair of runs."""

    source: Positions
    target: Positions
    slot: Positions
    basis: NDArray[np.uint8]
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
    """For each place, the slot of the edge from the place before it, or NONE."""
    runs: Positions
    """The place at which each begins."""
    crossings: _Crossings
    constants: Ints

    @classmethod
    def of(cls, edges: Edges, nodes: Positions, given: int = 0) -> Self:
        """Raises `CycleError`. The first `given` edges may get any length, but none below 0.

        Any order of the `nodes` gives the same times. The more edges lead from one of them to the
        next, the sooner.
        """
        nodes = np.append(nodes, len(nodes)).astype(np.int32)  # The origin is also node NONE.
        places = np.empty_like(nodes)
        places[nodes] = np.arange(len(nodes), dtype=np.int32)
        links = _links(edges, places)
        crosses = np.ones(len(edges) + 1, bool)
        crosses[links] = False
        at = np.flatnonzero(crosses[:-1])
        runs = _runs(links, places[edges.source[at]], places[edges.target[at]])
        crosses[links[runs]] = True
        at = np.flatnonzero(crosses[:-1]).astype(np.int32)
        constants, slots = _slots(edges.length, given)
        crossings = _in_order(edges, at, places, runs, slots)
        return cls(nodes, slots[links], runs, crossings, constants)

    def longest_paths(self, given: Ints, basis: Basis = Basis.TIGHT) -> Ints:
        """The earliest time of each node, and then of the origin, which is 0."""
        lengths, crossings = np.append(given, self.constants), self.crossings
        elapsed = lengths[self.links]
        np.cumsum(elapsed, out=elapsed)
        asked = lengths[crossings.slot] + elapsed[crossings.source] - elapsed[crossings.target]
        asked[crossings.basis > basis] = _NEVER
        del lengths
        # No node comes before time 0, so its lag is at least `-elapsed`.
        of_runs = self._lags_of_runs(-elapsed[self.runs], asked)
        asked += np.repeat(
            of_runs[crossings.from_run], np.diff(crossings.bundles, append=len(asked))
        )
        lags = -elapsed
        np.maximum.at(lags, crossings.target, asked)
        del asked
        _raise_to_running_maximum(lags, self.runs, of_runs)
        elapsed += lags
        lags[self.nodes] = elapsed
        return lags

    def slack(self, times: Ints, given: Ints, low: Basis, high: Basis) -> Ints:
        """How much longer each edge could be, of those whose basis is past `low`, up to `high`."""
        own = self.crossings
        at = np.flatnonzero((own.basis > low) & (own.basis <= high))
        apart = times[self.nodes[own.target[at]]] - times[self.nodes[own.source[at]]]
        return np.asarray(apart - np.append(given, self.constants)[own.slot[at]])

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


def _links(edges: Edges, places: Positions) -> Positions:
    """For each place, an edge from the one before it that every replay takes, or NONE."""
    targets = places[edges.target]
    is_next = targets - places[edges.source] == 1
    at = np.flatnonzero(is_next & (edges.basis == Basis.RECORDED) & (edges.length >= 0))
    links = np.full(len(places), NONE, np.int32)
    links[targets[at]] = at
    return links


def _runs(links: Positions, sources: Positions, targets: Positions) -> Positions:
    """A run begins with its chain, and where a crossing arrives after one has left."""
    begins, (leaves, arrives) = links == NONE, np.zeros((2, len(links)), bool)
    leaves[sources], arrives[targets] = True, True
    at = np.flatnonzero(begins | leaves | arrives)
    return np.asarray(at[begins[at] | (arrives[at] & np.roll(leaves[at], 1))], np.int32)


def _slots(lengths: Ints, given: int) -> tuple[Ints, Positions]:
    """The constants and each edge's slot. Equal neighbours share one, and NONE has a length 0."""
    is_new = np.ones(len(lengths) + 1, bool)
    is_new[given + 1 : -1] = lengths[given + 1 :] != lengths[given:-1]
    slots = np.cumsum(is_new, dtype=np.int32)
    slots -= 1
    return np.append(lengths[given:][is_new[given:-1]], 0), slots


def _in_order(
    edges: Edges, at: Positions, places: Positions, runs: Positions, slots: Positions
) -> _Crossings:
    """The edges at these positions."""
    run_of = np.repeat(np.arange(len(runs), dtype=np.int32), np.diff(runs, append=len(places)))
    source, target = places[edges.source[at]], places[edges.target[at]]
    from_run, to_run = run_of[source], run_of[target]
    del run_of
    labels = components(from_run, to_run, len(runs))
    if (labels[from_run] == labels[to_run]).any():
        raise CycleError(edges)
    keys = from_run - (labels[to_run].astype(np.int64) << 32)
    order = np.argsort(keys)
    bundles = np.flatnonzero(np.diff(keys[order], prepend=_NEVER)).astype(np.int32)
    at, firsts = at[order], order[bundles]
    return _Crossings(
        *(source[order], target[order], slots[at], edges.basis[at]),
        *(bundles, from_run[firsts], to_run[firsts]),
    )


def _raise_to_running_maximum(values: Ints, firsts: Positions, largest: Ints) -> None:
    """Within each run. Each is lifted above the `largest` of the one before, for a single pass."""
    lifts = np.cumsum(np.roll(largest, 1) - values[firsts])
    lifts = np.repeat(lifts, np.diff(firsts, append=len(values)))
    values += lifts
    np.maximum.accumulate(values, out=values)
    values -= lifts
