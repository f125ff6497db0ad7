"""Lasting changes in a series of results."""

import random

import pytest

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.statistics.lasting import find_levels
from tests.regression.results import MS


def changes(times, noise=0.0, seed=0):
    draw = random.Random(seed)
    noisy = [time * MS * draw.lognormvariate(0, noise) for time in times]
    return [level.positions[0] for level in find_levels(noisy, 5, GateSettings())[1:]]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([200] * 3 + [260] * 3, [3]),
        ([200] * 6 + [260] * 6 + [200] * 6, [6, 12]),
        ([200] * 5 + [400] + [200] * 5 + [260] * 5, [11]),
        ([200] * 9 + [260], []),
        ([200] * 5 + [260] + [200] * 5, []),
        ([200] * 10 + [208] * 10, []),
        ([200], []),
    ],
)
def test_a_change_must_last_and_be_beyond_tolerance(times, expected):
    assert changes(times, noise=0.005) == expected


def test_with_noise_of_6_percent_a_change_is_found_and_noise_is_not():
    seeds = range(100)
    assert sum(bool(changes([200] * 20, 0.06, seed)) for seed in seeds) <= 2
    assert sum(changes([200] * 10 + [260] * 10, 0.06, seed) == [10] for seed in seeds) >= 90
