"""The statistics, against scipy's own tests and against simulation."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.gate_simulated import SCENARIOS, verdicts
from overlaptrace.regression.statistics.inference import estimate, launches_to_detect, planned


def launches(values):
    return [[value] for value in values]


@pytest.mark.parametrize(
    ("base", "candidate"),
    [([40, 43, 39, 41, 44], [35, 33, 38, 36, 31]), ([40, 43, 39, 41, 44], [30])],
)
def test_interval_between_launches_is_students(base, candidate):
    found = estimate(launches(base), launches(candidate))
    low, high = stats.ttest_ind(candidate, base).confidence_interval(0.995)
    assert found.basis == "launches"
    assert found.change - found.margin(0.0025) == pytest.approx(low)
    assert found.change + found.margin(0.0025) == pytest.approx(high)


def test_every_launch_counts_the_same_however_many_steps_it_has():
    found = estimate([[10, 11, 12], [21], [31]], [[20, 22]] * 3)
    assert (found.base, found.candidate) == (21, 21)


def test_more_steps_do_not_stand_in_for_launches():
    base, candidate = [40, 43, 39], [35, 33, 38]
    many = estimate([[value] * 100 for value in base], [[value] * 100 for value in candidate])
    assert many == estimate(launches(base), launches(candidate))


def test_error_between_uncorrelated_steps_is_students():
    base, candidate = [40, 45, 39, 44, 38, 46, 41, 47], [30, 36, 29, 35, 31, 37, 28]
    found, student = estimate([base], [candidate]), stats.ttest_ind(candidate, base)
    assert (found.basis, found.freedom) == ("steps", student.df)
    assert found.change / found.error == pytest.approx(student.statistic)


def test_steps_that_trend_count_for_less_than_the_same_steps_shuffled():
    trending, shuffled = [1, 2, 3, 4, 5, 6, 7, 8], [1, 8, 2, 7, 3, 6, 4, 5]
    assert estimate([trending], [trending]).error > 1.5 * estimate([shuffled], [shuffled]).error


@pytest.mark.parametrize(
    ("base", "candidate", "basis"),
    [
        ([[1, 2]] * 3, [[1, 2]] * 3, "launches"),
        ([[1, 2]] * 2, [[1, 2]] * 2, "steps"),
        ([[1]] * 2, [[1, 2]], "steps"),
        ([[1, 2, 3]], [[1]], "tolerance"),
    ],
)
def test_the_sample_depends_on_what_there_is(base, candidate, basis):
    assert estimate(base, candidate).basis == basis


def caught(change, spread, count, tolerance=0):
    base, candidate = np.random.default_rng(0).normal(0, spread, (2, count, 20_000))
    candidate += change
    significant = stats.ttest_ind(candidate, base, alternative="greater").pvalue < 0.0025
    return np.mean(significant & (candidate.mean(axis=0) - base.mean(axis=0) > tolerance))


@pytest.mark.parametrize("tolerance", [0, 3, 12])
def test_the_detectable_change_is_caught_four_times_in_five(tolerance):
    change = planned(2, 5).detectable(tolerance, 0.0025)
    assert caught(change, 2, 5, tolerance) == pytest.approx(0.8, abs=0.03)


def test_the_launches_needed_are_the_fewest_that_do():
    count = launches_to_detect(4, 3, 0.0025)
    assert caught(4, 3, count - 1) < 0.8 < caught(4, 3, count) + 0.01


def scenario(name):
    return next(each for each in SCENARIOS if each.name == name)


@pytest.mark.slow
def test_simulated_noise_is_rarely_a_regression():
    assert verdicts(scenario("no change"), 300)["regression"] <= 3


@pytest.mark.slow
def test_a_simulated_drop_is_caught():
    assert verdicts(scenario("10-point drop, spread 2"), 200)["regression"] >= 190


@pytest.mark.slow
def test_calibration_ends_most_inconclusive_verdicts():
    assert verdicts(scenario("no change"), 100)["inconclusive"] > 25
    assert verdicts(scenario("no change, calibrated"), 100)["inconclusive"] <= 8
