"""The longest-path pass, against a plain recursion."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.analysis.graph.edges import NONE, Edges, Kind
from overlaptrace.analysis.graph.ordering import (
    CycleError,
    deciding_edges,
    longest_paths,
    shortest_cycle,
    topological_order,
)

NODES = 12


def edges_of(triples):
    return Edges.of(Kind.WAIT, *np.array(triples, np.int64).reshape(-1, 3).T)


@st.composite
def acyclic(draw):
    order = [NONE, *draw(st.permutations(range(NODES)))]
    pair = st.lists(st.integers(0, NODES), min_size=2, max_size=2, unique=True).map(sorted)
    drawn = draw(st.lists(st.tuples(pair, st.integers(-20, 100)), max_size=40))
    return [(order[first], order[second], length) for (first, second), length in drawn]


@given(acyclic())
def test_each_node_is_as_early_as_its_edges_allow(triples):
    @cache
    def time(node):
        return max([0, *(time(a) + length for a, b, length in triples if b == node)])

    edges = edges_of(triples)
    times = longest_paths(edges, topological_order(edges))
    assert times.tolist() == [*map(time, range(edges.node_count)), 0]


def test_the_longer_way_round_decides():
    edges = edges_of([(NONE, 0, 1), (0, 1, 2), (0, 2, 5), (1, 3, 4), (2, 3, 2)])
    times = longest_paths(edges, topological_order(edges))
    assert times[:4].tolist() == [1, 3, 6, 8]
    assert deciding_edges(edges, times, np.ones(5, bool))[:4].tolist() == [0, 1, 2, 4]
    assert deciding_edges(edges, times, np.arange(5) % 4 != 0)[:4].tolist() == [NONE, 1, 2, 3]


def test_a_cycle_is_told_from_what_only_leads_into_it():
    edges = edges_of([(0, 1, 1), (1, 2, 1), (2, 3, 1), (3, 1, 1), (1, 3, 1), (3, 4, 1)])
    with pytest.raises(CycleError) as caught:
        topological_order(edges)
    assert caught.value.on_cycles.tolist() == [False, True, True, True, True, False]
    assert shortest_cycle(edges, through=3) == [1, 3]
