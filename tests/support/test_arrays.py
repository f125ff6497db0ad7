"""Grouping on arrays against the same on Python's tuples."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.support.arrays import group_numbers, lines_in, nth_in_group, places_by_total

KEY = st.sampled_from([-1, 0, 1, 2**62])
PAIRS = st.lists(st.tuples(KEY, KEY))


def columns(lines, count=2):
    return list(np.array(lines, np.int64).reshape(-1, count).T)


@given(PAIRS)
def test_groups_are_numbered_in_the_order_of_their_keys(lines):
    distinct = sorted(set(lines))
    assert group_numbers(*columns(lines)).tolist() == list(map(distinct.index, lines))


@given(st.lists(KEY))
def test_each_line_counts_those_before_it_with_its_key(keys):
    expected = [keys[:at].count(key) for at, key in enumerate(keys)]
    assert nth_in_group(np.array(keys, np.int64)).tolist() == expected


@given(PAIRS, PAIRS)
def test_each_line_finds_the_first_that_equals_it(known, lines):
    expected = [known.index(line) if line in known else -1 for line in lines]
    assert lines_in(columns(known), columns(lines)).tolist() == expected


@given(st.lists(st.tuples(KEY, KEY, st.integers(0, 3))))
def test_keys_are_placed_by_their_totals_within_a_group(lines):
    totals = Counter()
    for group, key, value in lines:
        totals[group, key] += value

    def place(group, key):
        own = (-totals[group, key], key)
        return sum(g == group and (-total, k) < own for (g, k), total in totals.items())

    assert places_by_total(*columns(lines, 3)).tolist() == [place(g, k) for g, k, _ in lines]
