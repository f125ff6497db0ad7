from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace import InputError
from overlaptrace.analysis.changes.selection import select_rows, time_in_ranges
from tests.graph.programs import reducing

REDUCE = "all_reduce"


@pytest.fixture(scope="module")
def graph(traced):
    return traced(reducing).graph


@pytest.mark.parametrize(
    ("selector", "names", "count"),
    [
        ("produce", {"produce"}, 4),
        ("rodu", {"produce"}, 4),
        ("all_reduce", {REDUCE}, 4),
        ("gradients", {REDUCE}, 4),
        ("group:0", {REDUCE}, 4),
        ("layer 2", {"beside"}, 4),
        ("layer #", {"produce", "beside"}, 8),
        ("label:l*", {"produce", "beside"}, 8),
        ("produce | consume", {"produce", "consume"}, 8),
        ("produce | consume & rank:1", {"produce", "consume"}, 4),
        ("layer # & nth:2", {"beside"}, 4),
        ("kernel:* & nth:1-4/3", {"produce", "consume"}, 8),
    ],
)
def test_selectors(graph, selector, names, count):
    rows = graph.rows.filter(select_rows(graph, selector))
    assert (set(rows["collective"].fill_null(rows["name"])), rows.height) == (names, count)


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("allreduce", "'allreduce' matches no label, .* The nearest are .*'all_reduce'"),
        ("prodcue", "The nearest are 'produce'"),
        ("label:produce", "matches no label. The nearest are .*'gradients'"),
        ("produce & consume", "no row meets all the conditions"),
        ("produce & nth:first", "expected numbers from 1"),
        ("", "matches no"),
    ],
)
def test_a_selector_that_matches_nothing(graph, selector, message):
    with pytest.raises(InputError, match=message):
        select_rows(graph, selector)


PIECES = [*"*#\\([.?$-/,:0é\n", " & ", " | ", "nth:", "rank:", "range:", "axis:", "layer ", "1"]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_text_selects_rows_or_is_refused(graph, selector):
    try:
        chosen = select_rows(graph, selector)
    except InputError:
        return
    assert chosen.any()


STRETCHES = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 30)))


@given(STRETCHES, STRETCHES)
def test_a_rank_is_only_ever_inside_its_own_ranges(graph, ranges, asked):
    def columns(stretches):
        owners, first, second = np.array(stretches, np.int64).reshape(-1, 3).T
        return owners, np.minimum(first, second), np.maximum(first, second)

    def moments(stretches):
        triples = zip(*columns(stretches), strict=True)
        return {(owner, time) for owner, start, end in triples for time in range(start, end)}

    table = pl.DataFrame(dict(zip(("owner", "start_ns", "end_ns"), columns(ranges), strict=True)))
    graph = replace(graph, ranges=table.with_columns(name=pl.lit("load")))
    expected = [len(moments([each]) & moments(ranges)) for each in asked]
    assert time_in_ranges(graph, ["load"], *columns(asked)).tolist() == expected
