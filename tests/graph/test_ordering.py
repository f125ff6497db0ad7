"""The longest-path pass, against a plain recursion."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind
from overlaptrace.analysis.graph.ordering import deciding_edges, on_cycles, shortest_cycle

NODES = 12


def edges_of(triples, basis=Basis.RECORDED):
    return Edges.of(Kind.WAIT, *np.array(triples, np.int64).reshape(-1, 3).T, basis)


@st.composite
def acyclic(draw):
    """Edges, the first of which form chains, and an order of the nodes that may follow those."""
    order = [NONE, *draw(st.permutations(range(NODES)))]
    chain_of = draw(st.lists(st.integers(0, 2), min_size=NODES, max_size=NODES))
    along = sorted(order[1:], key=chain_of.__getitem__)
    links = [(a, b) for a, b in pairwise(along) if chain_of[a] == chain_of[b]]
    pair = st.lists(st.integers(0, NODES), min_size=2, max_size=2, unique=True).map(sorted)
    drawn = draw(
        st.lists(st.tuples(pair, st.integers(-20, 100), st.sampled_from(Basis)), max_size=30)
    )
    others = [(order[first], order[second], *rest) for (first, second), *rest in drawn]
    return links, others, draw(st.just(along) | st.permutations(along))


@given(acyclic(), st.lists(st.integers(0, 50), min_size=NODES), st.sampled_from(Basis))
@example(([(0, 1)], [(NONE, 1, 2**60, 0), (1, 2, 1, 0)], range(NODES)), [3] * NODES, Basis.LOOSE)
def test_each_node_is_as_early_as_its_edges_allow(graph, lengths, basis):
    links, others, nodes = graph
    lengths = lengths[: len(links)]
    taken = [(*link, length) for link, length in zip(links, lengths, strict=True)]
    taken += [edge for *edge, own in others if own <= basis]

    @cache
    def time(node):
        return max([0, *(time(a) + length for a, b, length in taken if b == node)])

    others = np.array(others, np.int64).reshape(-1, 4)
    parts = edges_of([(*link, 7) for link in links]), edges_of(others[:, :3], others[:, 3])
    chains = Chains.of(parts, np.array(nodes), given=1)
    times = chains.longest_paths(chains.lengths(np.array(lengths, np.int64)), basis)
    assert times.tolist() == [*map(time, range(NODES)), 0]


def test_the_longer_way_round_decides():
    edges = edges_of([(NONE, 0, 1), (0, 1, 2), (0, 2, 5), (1, 3, 4), (2, 3, 2)])
    chains = Chains.of([edges], np.arange(4))
    times = chains.longest_paths(chains.constants)
    assert times[:4].tolist() == [1, 3, 6, 8]
    sources, _ = deciding_edges([edges[:4], edges[4:]], times, Basis.TIGHT)
    assert sources.tolist() == [NONE, 0, 0, 2, NONE]
    presumed = replace(edges, basis=np.array([0, 0, 0, 0, Basis.TIGHT], np.uint8))
    assert deciding_edges([presumed], times, Basis.POOLED)[0][3] == 1


@given(st.permutations([(Kind.WAIT, 0), (Kind.STREAM, 1), (Kind.LAUNCH, 2)]))
def test_of_edges_that_bind_alike_the_earliest_kind_decides(into):
    parts = [Edges.of(kind, source, np.array([3]), 5) for kind, source in into]
    sources, kinds = deciding_edges(parts, np.array([0, 0, 0, 5, 0]), Basis.TIGHT)
    assert (sources[3], kinds[3]) == (1, Kind.STREAM)


@given(st.permutations(range(5)))
def test_a_cycle_is_told_from_what_only_leads_into_it(nodes):
    edges = edges_of([(0, 1, 1), (1, 2, 1), (2, 3, 1), (3, 1, 1), (1, 3, 1), (3, 4, 1)])
    assert Chains.of([edges], np.array(nodes)) is None
    assert on_cycles(edges).tolist() == [False, True, True, True, True, False]
    assert shortest_cycle(edges, through=3) == [1, 3]
