"""What recurs counts, and what happens once does not. A usual step takes 200 ms, 40 exposed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from overlaptrace.analysis.overlap.typical import typical_of_ranks
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.output.regression.comparison import comparison_document
from overlaptrace.output.render.markdown import to_markdown
from overlaptrace.regression.compare import compare_results
from tests.regression.results import MS, Step, analysis, gate, outcomes, steady, varying

USUAL, SLOW, STALL = Step(), Step(exposed=440, time=600), Step(exposed=9040, time=9200)
REDUCING = Step(exposed=240, time=400, calls=2)


def run(*launches):
    return analysis([[steps] for steps in launches])


def cycle(steps, period, odd, first=0):
    return [odd if at % period == first else USUAL for at in range(steps)]


@pytest.mark.parametrize("launches", [1, 2, 5])
@pytest.mark.parametrize("position", [0, 3, 7])
def test_one_stall_decides_nothing_on_either_side_and_gets_a_note(launches, position):
    stalled = run(cycle(8, 8, STALL, position), *[[USUAL] * 8] * (launches - 1))
    for sides in ((steady(launches=launches), stalled), (stalled, steady(launches=launches))):
        result = gate(*sides)
        assert (result.verdict, [check.change for check in result.checks]) == ("pass", [0, 0, 0])
        (note,) = result.notes
        assert f"Step {position}" in note
        assert "stalled for 9.00 s" in note


def test_a_comparison_names_the_side_of_a_stall_once():
    stalled = analysis([[cycle(8, 8, STALL, 3)]], name="reordered")
    comparison = compare_results(steady(launches=1), [stalled], GateSettings())
    lines = to_markdown(comparison_document(comparison), []).splitlines()
    (note,) = (line for line in lines if "stalled" in line)
    assert note.startswith("- reordered: Step 3 stalled")


def test_a_stall_in_the_base_does_not_excuse_a_regression():
    base = run(cycle(8, 8, STALL, 2))
    assert gate(base, steady(Step(140, 60, 300), launches=1, steps=8)).verdict == "regression"


def test_a_stall_of_one_rank_in_many_is_set_aside_too():
    ranks = [[USUAL] * 8] * 63 + [cycle(8, 8, Step(exposed=140), 5)]
    result = gate(steady(*[USUAL] * 64, launches=1, steps=8), analysis([ranks]))
    assert result.verdict == "pass"


@pytest.mark.parametrize(("period", "steps"), [(2, 4), (2, 7), (3, 8), (5, 11), (7, 30)])
def test_a_periodic_slow_step_counts_once_a_period_in_one_launch(period, steps):
    typical = typical_of_ranks(run(cycle(steps, period, SLOW, first=period - 1)).ranks)
    assert typical.cycle_steps == period
    assert typical.step_ns == pytest.approx((200 + 400 / period) * MS)


@pytest.mark.parametrize(("slow_launches", "verdict"), [(2, "pass"), (3, "inconclusive")])
def test_a_slow_step_moves_the_verdict_from_three_launches_on(slow_launches, verdict):
    launches = [cycle(8, 8, SLOW, at) if at < slow_launches else [USUAL] * 8 for at in range(5)]
    assert gate(steady(), run(*launches)).verdict == verdict


@pytest.mark.parametrize("slow", [SLOW, Step(exposed=0, hidden=0, time=600)])
def test_a_slow_step_anywhere_in_each_launch_fails(slow):
    result = gate(steady(launches=3), run(*(cycle(8, 8, slow, at) for at in (1, 6, 3))))
    assert (result.verdict, result.checks[2].change) == ("regression", pytest.approx(50 * MS))


def test_a_stall_beside_slow_steps_that_recur_counts_like_them():
    launches = [cycle(8, 8, STALL if at == 2 else SLOW, at) for at in range(5)]
    assert gate(steady(), run(*launches)).checks[2].change == pytest.approx(50 * MS, rel=0.11)


@given(
    period=st.integers(2, 5),
    lengths=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    firsts=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    launches=st.sampled_from([1, 3]),
)
def test_accumulation_is_the_same_however_it_is_captured(period, lengths, firsts, launches):
    short, long = period + lengths[0], 2 * period + lengths[1]
    sides = [
        run(*[cycle(steps, period, REDUCING, first % period)] * launches)
        for steps, first in zip((short, long), firsts, strict=True)
    ]
    for base, candidate in (sides, sides[::-1]):
        result = gate(base, candidate, max_calls="base")
        assert result.verdict == "pass"
        assert result.candidate.typical.step_ns == pytest.approx((200 + 200 / period) * MS)


@pytest.mark.parametrize("launches", [1, 5])
def test_a_cycle_that_neither_side_shows_twice_is_still_compared(launches):
    six, seven = (run(*[cycle(steps, 4, REDUCING, 3)] * launches) for steps in (6, 7))
    assert [gate(*sides).verdict for sides in ((six, seven), (seven, six))] == ["pass", "pass"]
    longer = run(*[cycle(6, 4, Step(exposed=940, time=1100, calls=2), 3)] * launches)
    assert gate(seven, longer).verdict != "pass"


@pytest.mark.parametrize("odd", [USUAL, REDUCING])
def test_a_slow_first_step_weighs_the_same_in_short_and_long_captures(odd):
    short, long = (run(*[[STALL, *cycle(steps, 4, odd, 3)[1:]]] * 3) for steps in (12, 24))
    assert gate(long, short).checks[2].change == pytest.approx(0, abs=1)


def test_a_stray_call_or_a_stall_does_not_hide_the_cycle():
    steps = cycle(12, 4, REDUCING, 3)
    steps[1], steps[6] = Step(calls=2), STALL
    typical = typical_of_ranks(run(steps).ranks)
    assert (typical.cycle_steps, typical.step_ns) == (4, pytest.approx(250 * MS))


@pytest.mark.parametrize("long", [cycle(8, 4, REDUCING, 3), cycle(6, 4, REDUCING, 3)])
def test_a_capture_that_missed_the_periodic_step_is_inconclusive(long):
    sides = run(*[[USUAL] * 3] * 5), run(*[long] * 5)
    for result in (gate(*sides, max_calls="base"), gate(*sides[::-1])):
        assert result.verdict == "inconclusive"
        assert "3 steps of" in result.message


def with_gaps(result, gaps_ms):
    def entry(each):
        # The gap before the first step of a capture is not recorded.
        gaps = [None, *(gap * MS for gap in gaps_ms[1:])]
        steps = [replace(step, gap_ns=gap) for step, gap in zip(each.steps, gaps, strict=True)]
        return replace(each, steps=steps)

    return replace(result, ranks=list(map(entry, result.ranks)))


def test_gaps_count_the_same_in_short_and_long_captures():
    short, long = (with_gaps(steady(steps=steps), [200] * steps) for steps in (2, 12))
    assert [check.change for check in gate(short, long).checks] == [0, 0, 0]
    assert gate(with_gaps(steady(), [0] * 3), short).checks[2].change == 200 * MS


def test_a_gap_counts_if_it_recurs():
    base = with_gaps(steady(steps=9, launches=1), [0] * 9)
    assert gate(base, with_gaps(base, [0] * 4 + [9000] + [0] * 4)).verdict == "pass"
    result = gate(base, with_gaps(base, [600, 0, 0] * 3))
    assert (result.verdict, result.checks[2].change) == ("regression", pytest.approx(200 * MS))


def test_gaps_are_left_out_if_one_side_has_none_recorded():
    result = gate(steady(steps=1), with_gaps(steady(), [200] * 3))
    assert (result.verdict, result.warnings[-1].code) == ("pass", "left_out")


def test_a_faster_step_excuses_more_exposed_time_unless_strict_or_over_budget():
    faster = steady(Step(exposed=70, hidden=30, time=180))
    result = gate(steady(), faster)
    assert (result.verdict, result.checks[1].change) == ("pass", 30 * MS)
    assert "up to 70.0 ms a step, which is 30.0 ms more" in result.notes[0]
    assert gate(steady(), faster, strict=True).verdict == "regression"
    assert gate(steady(), faster, max_exposed="50ms").verdict == "regression"


@pytest.mark.parametrize(("shorter", "verdict"), [(18, "regression"), (19, "pass")])
def test_faster_is_a_one_sided_test_at_five_per_cent(shorter, verdict):
    # The spread is 15.8 ms, so the error is 10 ms, and t is 1.86 at 8 degrees of freedom.
    times = 180, 190, 200, 210, 220
    base = varying(*(Step(time=time) for time in times))
    assert gate(base, varying(*(Step(70, 30, time - shorter) for time in times))).verdict == verdict


def one_launch(step, **settings):
    return gate(steady(launches=1, steps=5), steady(step, launches=1, steps=5), **settings)


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (Step(52, 78, 260), "inconclusive"),  # Everything 30 % slower, as on a busy machine.
        (Step(120, 180, 200), "regression"),
        (Step(time=400), "regression"),
        (Step(50, 50), "regression"),  # Drift leaves a ratio alone.
        (Step(50, 50, 137), "regression"),  # A lucky launch may take 68 % of the time.
        (Step(50, 50, 135), "pass"),
    ],
)
def test_one_launch_allows_for_drift_but_only_before_failing(candidate, verdict):
    assert one_launch(candidate).verdict == verdict


def test_a_stated_drift_replaces_the_assumed_one():
    slower = Step(time=230)
    assert [one_launch(slower, drift=each).exit_code for each in (2, 10)] == [1, 3]
    # 2.71 standard deviations of a difference, each of them 2 % times the root of 2.
    assert one_launch(slower, drift=2).checks[2].drift_allowance == pytest.approx(16e6, rel=0.01)
    assert outcomes(one_launch(Step(50, 50), overlap_drift=5))["overlap"] == "inconclusive"


def test_compare_shows_the_values_that_it_judges():
    base, candidate = run(*[cycle(6, 4, REDUCING, 3)] * 3), run(*[cycle(8, 4, REDUCING, 3)] * 3)
    comparison = compare_results(base, [candidate], GateSettings())
    assert comparison.base.typical.step_ns == comparison.candidates[0].checks[2].base == 250 * MS
    assert comparison.base.duration_ns == 250 * MS


@pytest.mark.parametrize("stall", [STALL, Step(time=9200)])
@pytest.mark.parametrize("positions", [(4, 4), (1, 6)])
def test_a_stall_in_both_launches_is_no_pass_unless_the_base_has_it_too(stall, positions):
    stalled = run(*(cycle(8, 8, stall, at) for at in positions))
    result = gate(steady(launches=2, steps=8), stalled)
    assert result.verdict == "inconclusive"
    assert "adds 1.12 s a step" in result.message  # 9 s in 8 steps.
    assert gate(run(*[cycle(8, 8, SLOW, 2)] * 2), stalled).verdict == "inconclusive"
    assert gate(stalled, stalled).verdict == "pass"
    assert gate(stalled, steady(launches=2, steps=8)).verdict == "pass"


def test_a_stall_in_both_launches_that_could_not_matter_passes():
    slow = run(*[cycle(40, 40, Step(time=500), 4)] * 2)  # 7.5 ms a step, of the 10 that may be.
    assert gate(steady(launches=2), slow).verdict == "pass"
