"""The interval algebra against sets of integers."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from overlaptrace.model.spans import Spans, disjoint_within, innermost, one_after_another

stretches = st.lists(
    st.tuples(st.integers(-20, 60), st.integers(0, 25)).map(lambda p: (p[0], p[0] + p[1])),
    max_size=12,
)


def columns(pairs):
    return (np.array([pair[side] for pair in pairs], np.int64) for side in (0, 1))


def points(pairs):
    return {time for start, end in pairs for time in range(start, end)}


def points_of(spans):
    assert (spans.starts < spans.ends).all()
    assert (spans.ends[:-1] < spans.starts[1:]).all()
    return points(zip(spans.starts, spans.ends, strict=True))


@settings(max_examples=300)
@given(stretches, stretches)
def test_set_operations(first, second):
    one, other = Spans.union_of(*columns(first)), Spans.union_of(*columns(second))
    assert points_of(one) == points(first)
    assert one.length == len(points(first))
    assert points_of(one & other) == points(first) & points(second)
    assert points_of(one - other) == points(first) - points(second)


@settings(max_examples=300)
@given(stretches, stretches)
def test_covered_and_clip(members, asked):
    spans = Spans.union_of(*columns(members))
    inside = [points([pair]) & points(members) for pair in asked]
    assert spans.covered(*columns(asked)).tolist() == list(map(len, inside))
    owners, starts, ends = spans.clip(*columns(asked))
    for index, expected in enumerate(inside):
        assert points(zip(starts[owners == index], ends[owners == index], strict=True)) == expected


@given(stretches.map(sorted))
def test_taking_turns_gives_each_moment_to_the_first_that_holds_it(pairs):
    starts, ends = one_after_another(*columns(pairs))
    for index, pair in enumerate(pairs):
        assert points([(starts[index], ends[index])]) == points([pair]) - points(pairs[:index])


@given(st.lists(stretches, max_size=3), st.randoms())
def test_each_group_takes_turns_on_its_own(groups, random):
    far = 2**62  # Times of today leave no room to lift one group above another.
    lines = [(at, far + start, far + end) for at, own in enumerate(groups) for start, end in own]
    random.shuffle(lines)
    found, starts, ends = disjoint_within(*np.array(lines, np.int64).reshape(-1, 3).T)
    for at, own in enumerate(groups):
        pieces = list(zip(starts[found == at] - far, ends[found == at] - far, strict=True))
        assert points(pieces) == points(own)
        assert sum(end - start for start, end in pieces) == len(points(own))


@settings(max_examples=300)
@given(stretches)
def test_innermost(pairs):
    times = np.arange(-22, 90)
    for time, found in zip(times, innermost(*columns(pairs), times), strict=True):
        holding = [(start, -end) for start, end in pairs if start <= time < end]
        assert (found >= 0) == bool(holding)
        if holding:
            assert (pairs[found][0], -pairs[found][1]) == max(holding)


@settings(max_examples=200)
@given(stretches, st.data())
def test_innermost_keeps_to_its_keys(pairs, data):
    keys = st.tuples(st.sampled_from([-(2**62), 0, 5]), st.integers(0, 1))
    own = data.draw(st.lists(keys, min_size=len(pairs), max_size=len(pairs)))
    asked = [(t, a, b) for t in range(-22, 90, 3) for a in (5, 1, 0, -(2**62)) for b in (0, 2, 1)]
    times, *wanted = np.array(asked).T
    found = innermost(*columns(pairs), times, list(zip(columns(own), wanted, strict=True)))
    for (time, *key), index in zip(asked, found, strict=True):
        holding = [
            (start, -end)
            for (start, end), its in zip(pairs, own, strict=True)
            if start <= time < end and list(its) == key
        ]
        assert (index >= 0) == bool(holding)
        if holding:
            assert (pairs[index][0], -pairs[index][1], list(own[index])) == (*max(holding), key)
