"""The interval algebra against sets of integers."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from overlaptrace.model.spans import Spans, innermost, one_after_another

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


@settings(max_examples=300)
@given(stretches)
def test_innermost(pairs):
    times = np.arange(-22, 90)
    for time, found in zip(times, innermost(*columns(pairs), times), strict=True):
        holding = [(start, -end) for start, end in pairs if start <= time < end]
        assert (found >= 0) == bool(holding)
        if holding:
            assert (pairs[found][0], -pairs[found][1]) == max(holding)
